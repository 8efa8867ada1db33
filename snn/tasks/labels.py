"""Reading a dataset's ``y`` as one value for each sample, or as one for each step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from snn.data import Dataset, Split
from snn.data.labels import encode_labels
from snn.data.ragged import is_missing
from snn.errors import InputError


def with_classes(dataset: Dataset) -> Dataset:
    """One class for each sample."""
    if dataset.classes:
        return relabelled(dataset, [dataset.train.labels, dataset.test.labels], dataset.classes)
    values = given(dataset)
    if is_by_step(dataset):
        if (single := one_for_each_sequence(dataset)) is None:
            raise InputError(
                "The labels are not classes of whole sequences: some change from step to step, or have none. "
                "Give task=per_step for a class at each step, or task=regression for real numbers."
            )
        values = single
    train, test, classes = encode_labels(values[0], values[1], dataset.names)
    return relabelled(dataset, [train, test], classes)


def given(dataset: Dataset) -> list[np.ndarray]:
    """``y`` of the training and the test split. Where the reader knows only classes, it is their names."""
    splits = dataset.train, dataset.test
    return [np.array(dataset.classes)[split.labels.numpy()] if split.y is None else split.y for split in splits]


def is_by_step(dataset: Dataset) -> bool:
    """Whether ``y`` has a row for each step."""

    def fits(split: Split) -> bool:
        return split.y is not None and split.y.ndim in (2, 3) and split.y.shape[1] == split.inputs.shape[1]

    return dataset.train.sequence and fits(dataset.train) and fits(dataset.test)


def by_step(dataset: Dataset, warmup_steps: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each split, ``y`` as ``[N, T, K]``, and as ``[N, T]`` the steps that have one."""
    found = []
    for split, y in zip((dataset.train, dataset.test), given(dataset), strict=True):
        y = y.reshape(*y.shape[:2], -1)
        known = split.valid_steps().numpy() & ~is_missing(y).any(2)
        known[:, :warmup_steps] = False
        found.append((y, known))
    return found


def one_for_each_sequence(dataset: Dataset) -> list[np.ndarray] | None:
    """``[N, K]`` for each split, if each sequence has one value: repeated at its steps, or given at just some."""
    found = []
    for y, known in by_step(dataset):
        first = y[np.arange(len(y)), known.argmax(1)]
        if not known.any(1).all() or (known & (y != first[:, None]).any(2)).any():
            return None
        found.append(first)
    return found


def check_known(known: Sequence[np.ndarray], cure: str) -> None:
    for name, steps in zip(("training", "test"), known, strict=True):
        if not steps.any():
            raise InputError(f"No step of the {name} split has a target that counts. Check y, and {cure}.")


def relabelled(
    dataset: Dataset, labels: Sequence[Tensor], outputs: Sequence[str], each_step: bool = False, note: str = ""
) -> Dataset:
    splits = zip((dataset.train, dataset.test), labels, strict=True)
    train, test = (replace(split, labels=own, each_step=each_step, y=None) for split, own in splits)
    return replace(dataset, train=train, test=test, classes=tuple(outputs), note=f"{dataset.note} {note}".strip())
