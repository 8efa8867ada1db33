"""The Free Spoken Digit Dataset (Jackson et al.): six speakers, who say each digit 50 times."""

import hashlib
import re
import tempfile
from pathlib import Path

from filelock import FileLock

from snn.data.dataset import Dataset
from snn.data.io.archive import read_matching
from snn.data.io.class_folders import entries
from snn.data.io.download import RemoteFile, download
from snn.data.io.integrity import damaged
from snn.data.io.sound import LogMel
from snn.data.io.split_folders import Samples
from snn.data.sources.audio import from_sounds
from snn.errors import InputError, check_choice
from snn.registry import register

FOLDER = "free-spoken-digit-dataset"
NAME = re.compile(r"(?P<digit>[0-9])_(?P<speaker>\w+)_(?P<index>[0-9]+)\.wav")
TEST_INDICES = range(5)


def md5_of_recordings(archive: Path) -> str:
    """Of their names and bytes, since GitHub does not promise that an archive's own bytes stay the same."""
    digest = hashlib.md5(usedforsecurity=False)
    try:
        recordings = read_matching(archive, NAME.fullmatch)
    except InputError:  # What is no archive holds none, and so fails the comparison.
        recordings = {}
    for name, content in sorted(recordings.items()):
        digest.update(name.encode() + content)
    return digest.hexdigest()


REMOTE = RemoteFile(
    f"https://github.com/Jakobovski/{FOLDER}/archive/26eb9aaf76e81b692f806f9140c2d2777410d7a1.tar.gz",
    "6a6d1ec584542fd2c3e0f5b8fdade606",
    f"{FOLDER}/{FOLDER}.tar.gz",
    md5_of_recordings,
)


@register("data", "spoken_digits")
def load_spoken_digits(
    root: Path,
    timesteps: int,
    test_speaker: str | None = None,
    sample_rate: int = 8000,
    mels: int = 40,
    window_ms: float = 32.0,
    hop_ms: float = 16.0,
    normalize_peak: bool = False,
    truncate: bool = False,
) -> Dataset:
    log_mel = LogMel(sample_rate, mels, window_ms, hop_ms, normalize_peak, truncate)
    folders = (root / FOLDER / "recordings", root / "recordings", root)
    folder = next((folder for folder in folders if _recordings(folder)), None) or _fetch(folders[0])
    recordings = _recordings(folder)
    if test_speaker is not None:
        check_choice("data.test_speaker", test_speaker, {name["speaker"] for name in recordings})
    train: Samples = []
    test: Samples = []
    for name in recordings:
        tested = int(name["index"]) in TEST_INDICES if test_speaker is None else name["speaker"] == test_speaker
        (test if tested else train).append((folder / name[0], name["digit"]))
    if not (train and test):
        raise damaged(folder, f"has no recordings to {'test' if train else 'train'} on")
    split = "the official one, indices 0 to 4" if test_speaker is None else f"all that {test_speaker} says"
    return from_sounds(train, test, log_mel, timesteps, f"The test split is {split}.")


def _recordings(folder: Path) -> list[re.Match[str]]:
    return [name for path in entries(folder) if (name := NAME.fullmatch(path.name))] if folder.is_dir() else []


def _fetch(folder: Path) -> Path:
    """``folder`` appears with all its recordings or not at all."""
    download([REMOTE], folder.parent)
    archive = folder.parent / REMOTE.name
    with FileLock(folder.parent / ".download.lock"):
        if not _recordings(folder):  # Another process may have been first.
            if not (recordings := read_matching(archive, NAME.fullmatch)):
                raise damaged(archive, "holds no recordings")
            with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
                (partial := Path(scratch, folder.name)).mkdir()
                for name, content in recordings.items():
                    (partial / name).write_bytes(content)
                partial.rename(folder)
    return folder
