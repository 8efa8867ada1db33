"""The checks that every reader makes, and the error that names a damaged file."""

import re
from pathlib import Path

import numpy as np
import torch

from snn.data.dataset import Split
from snn.errors import InputError

WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body)", re.IGNORECASE)


def damaged(file: Path | str, cause: str) -> InputError:
    return InputError(f"{file} {cause}. Replace it with a whole copy, or remove the dataset to download it again.")


def check_not_web_page(file: Path | str, content: bytes) -> None:
    """Login portals and error pages get saved under the name of the file that was asked for."""
    if WEB_PAGE.match(content):
        raise damaged(file, "is a web page, not data")


def checked_split(file: Path | str, images: np.ndarray, labels: np.ndarray, num_classes: int) -> Split:
    """A copy of ``images`` and ``labels`` as a split. ``file`` is where the labels came from."""
    if len(labels) != len(images):
        raise damaged(file, f"has {len(labels):,} labels for {len(images):,} images")
    if len(labels) == 0:
        raise damaged(file, "holds no samples")
    wrong = labels[(labels < 0) | (labels >= num_classes)]
    if len(wrong):
        raise damaged(file, f"has the label {wrong[0]}, but the classes are 0 to {num_classes - 1}")
    return Split(torch.from_numpy(images.copy()), torch.from_numpy(labels.astype(np.int64)))
