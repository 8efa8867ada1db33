"""Which samples are trained on, validated on and tested on, and the keys under ``data`` that all datasets share."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
import torch

from snn.data.augment import Augment
from snn.data.dataset import Dataset, Split
from snn.errors import InputError, check_count, check_range
from snn.seeds import seeded_generator

Item = TypeVar("Item")


@dataclass(frozen=True)
class DataSettings:
    root: str = "data"
    batch_size: int = 64
    val_fraction: float = 0.05
    split_seed: int = 0
    train_limit: int | None = None
    test_limit: int | None = None
    crop_padding: int = 0
    flip: bool = False
    randaugment: int = 0
    randaugment_magnitude: int = 9
    cutout: int = 0
    mixup: float = 0.0
    cutmix: float = 0.0
    time_shift: int = 0
    event_drop: float = 0.0

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_range("val_fraction", self.val_fraction, 0, 0.99)
        for name in ("train_limit", "test_limit"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        self.augment(0)  # It checks its own keys.

    def augment(self, num_classes: int) -> Augment:
        keys = {field.name: getattr(self, field.name) for field in fields(Augment) if field.name != "num_classes"}
        return Augment(**keys, num_classes=num_classes)


def make_splits(dataset: Dataset, settings: DataSettings) -> tuple[Split, Split | None, Split]:
    """The training, validation and test splits. ``val_fraction=0`` gives no validation split.

    ``train_limit`` caps training and validation together, as a random subset. ``test_limit`` keeps the first samples.
    """
    val_fraction, train_limit = settings.val_fraction, settings.train_limit
    generator = seeded_generator(settings.split_seed, "split")
    chosen = torch.randperm(len(dataset.train), generator=generator, device="cpu")[:train_limit]
    held_out = max(1, round(val_fraction * len(chosen))) if val_fraction else 0
    if len(chosen) - held_out < 2:
        limited = f" with data.train_limit={train_limit}" if len(chosen) < len(dataset.train) else ""
        raise InputError(
            f"data.val_fraction={val_fraction}{limited} leaves {len(chosen) - held_out} of {len(chosen):,} samples "
            "to train on, and training needs at least 2. Hold out fewer, or use more samples or shorter windows."
        )
    train = dataset.train.select(chosen[held_out:].sort().values)
    val = dataset.train.select(chosen[:held_out].sort().values) if held_out else None
    return train, val, dataset.test.select(slice(settings.test_limit))


def possible_classes(targets: list[np.ndarray]) -> list[set[Hashable]]:
    """Those in each sequence, if the targets could be classes: names, or whole numbers of which most recur."""
    if targets[0].dtype.kind in "USO":
        return [set(y.flatten().tolist()) - {""} for y in targets]
    found = [set(y[~np.isnan(y)].tolist()) for y in targets]
    values, counts = np.unique([value for values in found for value in values], return_counts=True)
    if targets[0].ndim == 1 and not (values % 1).any() and 2 * (counts > 1).sum() >= len(values):
        return found
    return [set() for _ in targets]


def choose_test(classes: Sequence[Set[Hashable]], test_fraction: float, *, each_class: bool = False) -> set[int]:
    """Which samples to hold out, given the classes that occur in each. It is the same under every seed.

    Samples with the same classes are drawn from in proportion, and every class stays in training. The fraction is
    rounded once for all samples, or for ``each_class``. Runs draw their split again, so neither way may change.
    """
    order = torch.randperm(len(classes), generator=seeded_generator(0, "test"), device="cpu").tolist()
    alike = defaultdict(list)
    for index in order:
        alike[frozenset(classes[index])].append(index)
    turn = {index: (rank + 0.5) / len(group) for group in alike.values() for rank, index in enumerate(group)}
    left, tested = Counter(label for labels in classes for label in labels), set[int]()
    for pool in alike.values() if each_class else [sorted(order, key=turn.__getitem__)]:
        wanted = len(tested) + min(len(pool) - 1, max(1, round(test_fraction * len(pool))))
        for index in pool:
            if len(tested) < wanted and all(left[label] > 1 for label in classes[index]):
                tested.add(index)
                left.subtract(classes[index])
    if not tested:
        raise InputError("The data has no test split, and one sample a class is too few to make one: add samples.")
    return tested


def parted(items: Sequence[Item], tested: Set[int]) -> tuple[list[Item], list[Item]]:
    """Those to train on, and those whose numbers are ``tested``."""
    train = [item for index, item in enumerate(items) if index not in tested]
    return train, [items[index] for index in sorted(tested)]


def check_test_fraction(test_fraction: float) -> None:
    check_range("data.test_fraction", test_fraction, 0, 0.9, exclude_low=True)


def hold_out_items(items: list[Item], targets: list[Any], test_fraction: float) -> tuple[list[Item], list[Item], str]:
    """The items to train on and those to test on, and a note that says so. The targets may be of any task."""
    train, test = parted(items, choose_test(possible_classes([np.atleast_1d(y) for y in targets]), test_fraction))
    return train, test, f"The data has no test split, so {len(test):,} of its {len(items):,} samples are held out."


def hold_out(split: Split, test_fraction: float) -> tuple[Split, Split, str]:
    """A training and a test split, and a note that says so."""
    tested = choose_test([{label} for label in split.labels.tolist()], test_fraction, each_class=True)
    train, test = (split.select(torch.tensor(rows, device="cpu")) for rows in parted(range(len(split)), tested))
    return train, test, f"The data has no test split, so {100 * test_fraction:g}% of each class is held out as one."
