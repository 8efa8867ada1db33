"""Other tools' files, told by their contents, so that a sound one is never called damaged."""

import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from snn.errors import InputError
from snn.files import read_tensors

_EXPORT = "snn exports such files, but reads none. Give the run folder that it came from, or run it"
_WEIGHTS = "Build its model in Python, and load the weights with model.load_state_dict."
_RUN = "Give a run folder, or its best.pt."

# By a pattern for the first bytes, or for an entry of a zip archive.
_HEADS = {
    rb"\x89HDF\r\n\x1a\n.*\0node\0": f"a NIR graph. {_EXPORT} in Norse, snnTorch or SpikingJelly.",
    rb"\x89HDF\r\n\x1a\n": f"an HDF5 file. {_RUN}",
    rb'.{4}\0{4}\{"': f"a safetensors file: weights without a config. {_WEIGHTS}",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": f"an ONNX model. {_EXPORT} in ONNX Runtime.",
    rb"\x93NUMPY": f"a NumPy array. {_RUN}",
}
_ENTRIES = {
    r"[^/]*/archive_format": f"a torch.export program (pt2). {_EXPORT} with torch.export.load.",
    r"[^/]*/constants\.pkl": f"a TorchScript model, which torch.jit.load runs. {_RUN}",
    r".*\.npy": f"an archive of NumPy arrays. {_RUN}",
}


def read_any_dict(path: Path) -> dict[str, Any]:
    """The dict that any program gave ``torch.save``. A file in another known format is refused by that name."""
    if path.is_file() and (kind := _other_format(path)):
        raise InputError(f"{path} is no checkpoint, but {kind}")
    return read_tensors(path, _numpy_scalars())


def _other_format(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(4096)
    kinds = [kind for pattern, kind in _HEADS.items() if re.match(pattern, head, re.DOTALL)]
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        kinds += [kind for pattern, kind in _ENTRIES.items() if any(re.fullmatch(pattern, name) for name in names)]
    return kinds[0] if kinds else None


def refusal_of(path: Path, contents: Mapping[str, Any]) -> InputError:
    """For a dict that another program gave ``torch.save``."""
    nested = [value for value in contents.values() if _is_state_dict(value)]
    keys = [str(key).removeprefix("module.") for weights in (contents, *nested) for key in weights]
    if contents.keys() == {"global_step", "state_dict", "accuracy"} or "bntt1.0.running_mean" in keys:
        kind = (
            "one of the BNTT authors' script. Load it in Python with snn.from_bntt(path, leak=0.95), giving the leak "
            "that it was trained with, and score it with snn.analysis.measure_errors."
        )
    elif _is_state_dict(contents):
        kind = f"a plain state_dict: weights without a config. {_WEIGHTS}"
    elif nested:
        kind = f"another program's, with a state_dict inside. {_WEIGHTS}"
    else:
        kind = f"some other dict from torch.save. {_RUN}"
    return InputError(f"{path} is no snn checkpoint, but {kind}")


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(entry, Tensor) for entry in value.values())


def _numpy_scalars() -> list[Any]:
    """What unpickles a NumPy scalar, under the module paths of NumPy 1 and 2. Scripts often save a score as one."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8")]
    return [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")] + [np.dtype, *dtypes]
