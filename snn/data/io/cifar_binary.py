"""CIFAR's binary version: records of one or two label bytes, then 3,072 pixel bytes."""

import numpy as np

from snn.data.io.integrity import damaged

PIXELS = 3 * 32 * 32


def read_records(file: str, content: bytes, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixels ``[N, 3072]`` and labels. Of CIFAR-100's two labels, the second is the fine one."""
    size = label_bytes + PIXELS
    if len(content) % size:
        raise damaged(file, f"is cut short: {len(content):,} bytes are not a whole number of {size:,}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def check_lengths(counts: dict[str, int]) -> None:
    """Catch a file that was cut between two records. ``counts`` has the training files, then the test file.

    The format has no header, so only the other files can tell. A set that is small throughout passes.
    """
    *train, test = counts
    published = dict.fromkeys(train, 50_000 // len(train)) | {test: 10_000}
    expected = dict.fromkeys(train, max(counts[file] for file in train))
    odd = [file for file in counts if counts[file] != published[file]]
    if len(odd) == 1:
        expected = published
    for file, count in expected.items():
        if counts[file] < count:
            raise damaged(file, f"is cut short: it has {counts[file]:,} images, and the other files imply {count:,}")
