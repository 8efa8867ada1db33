"""N-MNIST (Orchard et al., 2015): handwritten digits, as an event camera saw them."""

from pathlib import Path

import numpy as np

from snn.data.dataset import Dataset
from snn.data.download import WEB_PAGE
from snn.data.events import BinBy, Binning, Recordings, from_recordings
from snn.data.formats import Formats
from snn.data.sources.folder import labelled_files, subfolder
from snn.errors import InputError
from snn.registry import register

SENSOR = (34, 34, 2)
OVERFLOW = 240  # A record with this y is no event: it says that the clock has passed another 2 ** 13 microseconds.


@register("data", "nmnist")
def load_nmnist(
    root: Path, timesteps: int | None, bin_by: BinBy = "time", downsample: int = 1, bin_ms: float | None = None
) -> Dataset:
    binning = Binning(SENSOR, timesteps, bin_by, downsample, bin_ms)
    for folder in (subfolder(root, "n-mnist", "nmnist", "n_mnist") or root, root):
        if (train := subfolder(folder, "train")) and (test := subfolder(folder, "test")):
            return from_recordings({"train": _recordings(train), "test": _recordings(test)}, binning, [*"0123456789"])
    raise InputError(
        f"N-MNIST is missing from data.root={root}. Fetch Train.zip and Test.zip from "
        f"https://data.mendeley.com/datasets/468j46mzdv and extract them to {root / 'N-MNIST'}, so that it has "
        "Train/0/*.bin and Test/0/*.bin. Or let Tonic download it: data=tonic data.dataset=NMNIST."
    )


def parse_events(content: bytes) -> np.ndarray:
    """Five bytes an event: x, y, then a polarity bit and 23 bits of microseconds, big-endian."""
    if WEB_PAGE.match(content):
        raise InputError("is a web page, not data: replace it with a whole copy")
    if len(content) % 5:
        raise InputError(f"is cut short, at {len(content):,} bytes with 5 an event: replace it with a whole copy")
    x, y, high, middle, low = np.frombuffer(content, np.uint8).reshape(-1, 5).astype(np.int64).T
    times = ((high & 0x7F) << 16 | middle << 8 | low) + (np.cumsum(y == OVERFLOW) << 13)
    return np.rec.fromarrays([x, y, high >> 7, times], dtype=[(name, np.int64) for name in "xypt"])[y != OVERFLOW]


def _recordings(folder: Path) -> Recordings:
    files, digits = zip(*labelled_files(folder, Formats("recording", ".bin")), strict=True)
    return Recordings(lambda i: (parse_events(files[i].read_bytes()), digits[i]), [str(file) for file in files], files)
