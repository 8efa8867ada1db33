"""Drawing a part of the samples, in proportion to their classes and with what belongs together on one side."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from snn.data.dataset import Origin, Split, are_masks, are_tags
from snn.data.splits import marks
from snn.seeds import seeded_generator

Mask = np.ndarray
"""A truth value for each sample, by its place."""


@dataclass(frozen=True)
class Pool:
    """All the samples of a dataset, by their places."""

    origin: Origin
    classes: np.ndarray
    """``[pairs, 2]``: a sample, and the number of a class that occurs in it."""
    marks: np.ndarray
    """The origin's, but for values so common that they are no copies of one another."""
    units: np.ndarray
    """Samples with one number stay together: a group, or else copies."""
    starts: np.ndarray
    """Where each begins, in its source or along the signal that it is a window of."""
    span: int
    """Samples overlap whose starts are closer than this."""
    by_target: bool
    """Whether they are sorted by a target that is no class, so that a block would hold only its extremes."""
    fewest: int
    """For a test split: one of each class where the labels can only be classes, and else one."""

    @classmethod
    def of(cls, splits: Sequence[Split], *, series: bool = False, independent: bool = False) -> "Pool":
        """The windows of a ``series`` do not overlap, and nor do ``independent`` samples."""
        splits = [split for split in splits if len(split)]
        origin, largest = Origin.joined(splits), max(splits, key=len)
        by_place, classes = origin.places.argsort(), classes_in(splits)
        origin, starts, span = origin[by_place], np.arange(len(by_place)), 1
        if not (series or independent):
            found = marks.lined_up(splits)
            starts, span = (found[0][by_place], found[1]) if found else (starts, marks.overlap(largest) + 1)
        # Where the class changes within a window's span, any one block has them all, and many blocks would overlap.
        along = classes[starts[classes[:, 0]].argsort(kind="stable"), 1]
        if series or _reach(starts, span) * np.count_nonzero(np.diff(along)) > len(starts):
            classes = classes[:0]
        kinds = int(classes[:, 1].max(initial=0)) + 1
        # A series is known by its rows. Whole windows of it may well be alike.
        telling = origin.marks[:, :-1] if series else _telling(origin.marks, kinds)
        by_target = not (len(classes) or series or span > 1) and _is_sorted(largest.y)
        units = _units(origin.groups if origin.grouped else telling[:, -1] * (not series))
        return cls(origin, classes, telling, units, starts, span, by_target, kinds if largest.y is None else 1)

    def __len__(self) -> int:
        return len(self.units)

    @property
    def reach(self) -> int:
        return _reach(self.starts, self.span)

    def none(self) -> Mask:
        return np.zeros(len(self), bool)

    def mask(self, places: np.ndarray) -> Mask:
        return np.isin(np.arange(len(self)), places)

    def near(self, chosen: Mask) -> Mask:
        """``chosen``, and all that would give one of them away: its group, its copies and what overlaps it."""
        near = self._with_copies(chosen)
        if self.span > 1:
            held = np.sort(self.starts[near])
            overlaps = held.searchsorted(self.starts + self.span) > held.searchsorted(self.starts - self.span + 1)
            near = self._with_copies(overlaps)
        return near | np.isin(self.units, self.units[chosen])

    def _with_copies(self, chosen: Mask) -> Mask:
        return chosen | marks.among(self.marks, self.marks[chosen].ravel())

    def backwards(self) -> np.ndarray:
        """The order of blocks that end with the last sample."""
        return self.shuffled(0, "test") if self.by_target else self.starts.argsort()[::-1]

    def shuffled(self, seed: int, purpose: str) -> np.ndarray:
        return permutation(len(self), seed, purpose)

    def spread(self, among: Mask, order: np.ndarray) -> np.ndarray:
        """The samples ``among`` these, such that any first few have the classes in proportion."""
        return self._queue(among, order, np.arange(len(self)))

    def draw(self, among: Mask, count: int, order: np.ndarray, *, rest: Mask, start: float = 0.0) -> Mask:
        """About ``count`` samples: of each class the first in ``order``, from the fraction ``start`` of it on.

        No class loses the last of its samples in the ``rest``.
        """
        queue = self._queue(among, order, self.units, start)
        turn = np.full(len(self), len(queue))
        turn[queue] = np.arange(len(queue))
        sample, label = self.classes[rest[self.classes[:, 0]]].T
        last = np.zeros(self.classes[:, 1].max(initial=0) + 1, np.int64)
        np.maximum.at(last, label, np.where(among[sample], turn[self.units[sample]], len(queue)))
        kept = last[np.unique(label)] if len(label) else [len(queue) - (not (rest & ~among).any())]
        queue = queue[~np.isin(np.arange(len(queue)), kept)]
        totals = np.bincount(self.units[among], minlength=len(self))[queue].cumsum()
        return among & np.isin(self.units, queue[: np.abs(totals - count).argmin() + 1] if len(queue) else [])

    def folds(self, among: Mask, count: int) -> list[Mask]:
        """Each has as many groups or samples as can be, in one block of each class."""
        queue = self._queue(among, self.backwards(), self.units, eager=False)
        return [among & np.isin(self.units, part) for part in np.array_split(queue, count)][::-1]

    def _queue(
        self, among: Mask, order: np.ndarray, units: np.ndarray, start: float = 0.0, eager: bool = True
    ) -> np.ndarray:
        """The units in the order of their turns. If ``eager``, every class has one before any has two."""
        met = units[order[among[order]]]
        queue = met[np.sort(np.unique(met, return_index=True)[1])]
        # A unit of several classes counts for the rarest.
        sample, label = self.classes[among[self.classes[:, 0]]].T
        rarity = np.bincount(label).argsort(kind="stable").argsort()
        strata = np.full(len(self), len(rarity))
        np.minimum.at(strata, units[sample], rarity[label])
        strata = strata[queue]
        sizes, by_stratum = np.bincount(strata), strata.argsort(kind="stable")
        ranks = np.empty(len(queue), np.int64)
        ranks[by_stratum] = np.arange(len(queue)) - (sizes.cumsum() - sizes)[strata[by_stratum]]
        ranks = (ranks - (start * sizes[strata]).astype(np.int64)) % sizes[strata]
        turns = (ranks + 0.5) / sizes[strata] - (eager & (ranks == 0))
        return queue[turns.argsort(kind="stable")]


def _reach(starts: np.ndarray, span: int) -> int:
    """With how many samples on each side one overlaps, at most."""
    starts = np.sort(starts)
    return int((starts.searchsorted(starts + span) - np.arange(len(starts))).max()) - 1


def _telling(own: np.ndarray, kinds: int) -> np.ndarray:
    """A fifth of a class is a kind of input, such as silence or a row of a truth table. So is all of every class."""
    most = max(10, len(own) / 5 / kinds) if len(np.unique(own[:, -1])) > kinds else 1
    return marks.without_common(own, most)


def _units(keys: np.ndarray) -> np.ndarray:
    """For each key the place of the first that is like it. An empty one, or 0, is like no other."""
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(keys == keys.dtype.type(), np.arange(len(keys)), first[which])


def _is_sorted(y: np.ndarray | None) -> bool:
    """Whether it has one number for each sample, and they only rise or only fall."""
    if y is None or y.dtype.kind in "USO" or not y.size == len(y) > 8:
        return False
    steps = np.diff(y.ravel().astype(float))
    return not ((steps < 0).any() and (steps > 0).any())


def permutation(count: int, seed: int, purpose: str) -> np.ndarray:
    return torch.randperm(count, generator=seeded_generator(seed, purpose), device="cpu").numpy()


def classes_in(splits: Sequence[Split], *, as_given: bool = False) -> np.ndarray:
    """``Pool.classes``. It is empty unless the targets could be classes: names, or whole numbers of which most recur.

    ``as_given`` goes by ``y`` even where a reader has numbered the classes.
    """
    samples, values = [], []
    for split in splits:
        numbered = split.y is None or (not as_given and bool((split.labels >= 0).all()))
        y = split.labels.numpy() if split.y is None or numbered else split.y
        owners = np.arange(len(y))
        if y.dtype == object:
            y, owners = np.concatenate(list(y))[:, None], owners.repeat([len(own) for own in y])
        named = y.dtype.kind in "US"
        whole = not (as_given or (split.sequence and y.shape[1:2] == split.inputs.shape[1:2]))  # and not by step
        if whole and are_tags(y):
            y = np.where(y, np.arange(y.shape[1]), np.nan)
        masks = whole and len(split.input_shape) == 3 and are_masks(y)
        if not (named or masks) and y.ndim > 2 + (split.lengths is not None and y.shape[-1] == 1):
            return np.empty((0, 2), np.int64)
        y = y.reshape(len(y), -1)
        # A run of one label is one pair, which spares sorting every step.
        fresh = np.concatenate([np.ones((len(y), 1), bool), y[:, 1:] != y[:, :-1]], 1)
        rows, steps = np.nonzero(fresh & (np.char.str_len(y) > 0 if named else y == y))
        samples.append(Origin.of(split).places[owners[rows]])
        values.append(y[rows, steps])
    distinct, labels = np.unique(np.concatenate(values), return_inverse=True)
    pairs = np.stack(np.divmod(np.unique(np.concatenate(samples) * len(distinct) + labels), max(1, len(distinct))), 1)
    if splits[0].y is None or splits[0].y.dtype.kind in "US" or distinct.dtype.kind in "US":
        return pairs
    recur = 2 * (np.bincount(pairs[:, 1]) > 1).sum() >= len(distinct)
    return pairs if recur and not (distinct % 1).any() else pairs[:0]


def draw_unordered(splits: Sequence[Split], among: Mask, fraction: float, *, each_class: bool) -> Mask:
    """The test split of ``data.split_at_random``. Runs of format 1 draw theirs again, so this may not change.

    Samples with the same classes are drawn from in proportion, and every class stays in training. The fraction is
    rounded once for all samples, or for ``each_class``.
    """
    places, classes = np.flatnonzero(among), defaultdict(set)
    for place, label in classes_in(splits, as_given=True).tolist():
        classes[place].add(label)
    order = places[permutation(len(places), 0, "test")].tolist()
    alike = defaultdict(list)
    for place in order:
        alike[frozenset(classes[place])].append(place)
    turn = {place: (rank + 0.5) / len(group) for group in alike.values() for rank, place in enumerate(group)}
    left, tested = Counter(label for place in order for label in classes[place]), list[int]()
    for pool in alike.values() if each_class else [sorted(order, key=turn.__getitem__)]:
        wanted = len(tested) + min(len(pool) - 1, max(1, round(fraction * len(pool))))
        for place in pool:
            if len(tested) < wanted and all(left[label] > 1 for label in classes[place]):
                tested.append(place)
                left.subtract(classes[place])
    return np.isin(np.arange(len(among)), tested)
