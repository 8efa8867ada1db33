"""Knowing a file that ``snn export`` wrote: every format carries the key ``snn_version`` in its metadata."""

import zipfile
from pathlib import Path

from snn.outputs import Kind, head

_KEY = "snn_version"


def _is_onnx(path: Path) -> bool:
    import onnx

    if b"pytorch" not in head(path)[:32]:  # The producer's name. A tool that converts the file writes its own.
        return False
    return any(entry.key == _KEY for entry in onnx.load_from_string(path.read_bytes()).metadata_props)


def _is_pt2(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/extra/{_KEY}") for name in archive.namelist())


def _is_nir(path: Path) -> bool:
    import nir

    return _KEY in nir.read(path).metadata


KINDS: dict[str, Kind] = {"onnx": _is_onnx, "pt2": _is_pt2, "nir": _is_nir}
