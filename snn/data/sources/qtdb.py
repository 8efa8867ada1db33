"""Electrocardiograms of the QT Database (Laguna et al., 1997), as Yin et al. (2021) encoded them in spikes."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from snn.data.arrays import from_arrays
from snn.data.dataset import Dataset
from snn.data.download import RemoteFile, check_not_web_page, damaged, download
from snn.registry import register

URL = "https://raw.githubusercontent.com/byin-cwi/Efficient-spiking-networks/bfd47cff62d26b0812bb2cc24c5f220245443a32"
MD5 = {"QTDB_train.mat": "39790ebc28587c94a2245fae7475e6f2", "QTDB_test.mat": "4deb6d02f9dae171ad99f2b372926cc0"}
CHANNELS = 4
CLASSES = tuple("012345")  # The files do not name them.


@register("data", "qtdb")
def load_qtdb(root: Path, timesteps: int) -> Dataset:
    folder = root if all((root / name).is_file() for name in MD5) else root / "QTDB"
    download([RemoteFile(f"{URL}/data/{name}", md5, f"QTDB/{name}") for name, md5 in MD5.items()], folder)
    (x_train, y_train), (x_test, y_test) = (_read(folder / name) for name in MD5)
    dataset = from_arrays(
        x_train, y_train.argmax(2), x_test, y_test.argmax(2), layout="NTF", classes=CLASSES, timesteps=timesteps
    )
    train, test = (1 - y.any(2).mean() for y in (y_train, y_test))
    note = (
        f"{train:.0%} of the training steps and {test:.0%} of the test steps have no label in the files. "
        "They count as class 0, as they do in published figures."
    )
    return replace(dataset, note=note)


def _read(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Spikes and one-hot labels, without the last step, which only marks the end."""
    from scipy.io import loadmat

    check_not_web_page(file, content := file.read_bytes())
    try:
        arrays = loadmat(io.BytesIO(content))
    except Exception as error:  # The decoder fails in many ways.
        raise damaged(file, f"is cut short, or is no MATLAB file ({error})") from error
    x, y = (arrays.get(name, np.empty(0)) for name in "xy")
    if x.shape[2:] != (CHANNELS,) or y.shape != (*x.shape[:2], len(CLASSES)):
        raise damaged(file, f"lacks an x of [N, T, {CHANNELS}] and a y of [N, T, {len(CLASSES)}]")
    if not np.isin(x[:, :-1], (0, 1)).all():
        raise damaged(file, "has values in x that are no spikes")
    return x[:, :-1].astype(np.uint8), y[:, :-1]
