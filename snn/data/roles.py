"""Which samples are trained on, validated on and tested on, given the data's own splits and what earlier runs saw."""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np
import torch

from snn.data import marks
from snn.data.dataset import Dataset, Origin
from snn.data.drawing import Mask, Pool, draw_unordered, permutation
from snn.data.marks import Learnt
from snn.data.settings import DataSettings
from snn.errors import InputError
from snn.seeds import derive_seed

_FEWEST_UNSEEN = 10  # A score on fewer, where more were asked for, would mean nothing.


class Role(IntEnum):
    UNUSED = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


def drawn_test(pool: Pool, among: Mask, fraction: float) -> Mask:
    rest = ~pool.origin.validates
    tested = pool.draw(among, max(pool.fewest, round(fraction * rest.sum())), pool.backwards(), rest=rest)
    if not tested.any() and among.sum() == rest.sum():
        few = "one group" if pool.origin.grouped else "one sample"
        raise InputError(f"The data has no test split, and {few} a class is too few to make one: add samples.")
    return tested


class Plan:
    """The role of each sample."""

    def __init__(
        self, dataset: Dataset, settings: DataSettings, sources: Mapping[str, Learnt], published: bool
    ) -> None:
        self._dataset, self._settings, self._sources, self._published = dataset, settings, sources, published
        self.pool = pool = Pool.of(dataset.splits, series=dataset.series, independent=published)
        self.in_test = np.isin(pool.origin.places, Origin.of(dataset.test).places)
        self.notes: list[str] = []
        self._fraction = dataset.test_fraction
        if published and self._fraction is None and (settings.folds or self._shared_group(self.in_test)):
            self._fraction = float(self.in_test.mean())
        self._given = self.in_test & (self._fraction is None)
        self._set_aside = pool.origin.validates & (not published or self._fraction == dataset.test_fraction)
        deciding = repr((self._fraction, settings.folds, settings.fold)).encode()
        self.checksum = marks.mark(pool.origin.marks[:, 0], pool.units, self._given, self._set_aside, deciding)
        # On the very same data the roles are exact, also for common values and for copies that the user has parted.
        same = [each.roles.numpy() for each in sources.values() if each.data == self.checksum]
        self._before = same[0] if same else np.zeros(len(pool), np.uint8)
        self._trained, self._validated = pool.none(), pool.none()
        for source in sources.values():
            trained, validated = (marks.among(pool.marks, each.numpy()) for each in (source.trained, source.validated))
            if source.data == self.checksum:
                roles = source.roles.numpy()
                trained, validated = (trained & (roles < Role.VAL)) | (roles == Role.TRAIN), roles == Role.VAL
            else:
                trained, validated = pool.near(trained), pool.near(validated)
            self._trained |= trained
            self._validated |= validated
        self._unordered = settings.split_at_random and not (
            settings.folds or pool.origin.grouped or self._trained.any()
        )

    def roles(self, trains: bool) -> np.ndarray:
        """A run that is only scored needs no validation split, and gets none that was not its own."""
        pool, settings = self.pool, self._settings
        for part in (self._given, self._set_aside):
            if group := self._shared_group(part):
                raise InputError(
                    f"The group {group!r} lies in two of the data's own splits. Move it to one, give the data as one "
                    "split, or leave the groups out."
                )
        test, val = self._fold() if settings.folds else (self._test(), self._set_aside)
        # The user's own splits stand as they are. Ours get a gap around them.
        rest = ~(test if self._given.any() or self._unordered else pool.near(test)) & ~self._given
        test = self._unseen(test, self._trained | self._validated, "test")
        if not val.any() or self._unordered:
            rest, val = self._limited_and_validated(rest & ~val, trains)
        else:
            rest &= ~(pool.near(val) if settings.folds else val)
            rest &= np.isin(np.arange(len(pool)), self._subset(rest)[: settings.train_limit])
            val = (
                self._unseen(val, self._trained, "validation") if trains and settings.val_fraction != 0 else pool.none()
            )
        if (trains and rest.sum() < 2) or not rest.any():
            limited = f" with data.train_limit={settings.train_limit}" if settings.train_limit else ""
            raise InputError(
                f"The validation and test splits{limited} leave {rest.sum()} of {len(pool):,} samples to train on, and "
                "training needs at least 2. Lower data.val_fraction, or use more samples or shorter windows."
            )
        return np.select([test, val, rest], [Role.TEST, Role.VAL, Role.TRAIN]).astype(np.uint8)

    def record(self, roles: np.ndarray) -> Learnt:
        def seen(role: Role, name: str) -> torch.Tensor:
            earlier = [getattr(source, name).numpy() for source in self._sources.values()]
            return torch.from_numpy(np.unique(np.concatenate([self.pool.marks[roles == role].ravel(), *earlier])))

        return Learnt(seen(Role.TRAIN, "trained"), seen(Role.VAL, "validated"), self.checksum, torch.from_numpy(roles))

    def described(self, roles: np.ndarray) -> str:
        settings, pool, tested = self._settings, self.pool, roles == Role.TEST
        held = roles == (Role.VAL if settings.folds and self._given.any() else Role.TEST)
        what = f"{held.sum():,} of its {len(pool):,} {'windows' if self._dataset.series else 'samples'}"
        if pool.origin.grouped:
            what += f", those of {', '.join(dict.fromkeys(pool.origin.groups[held].tolist())):.200}"
        if settings.folds:
            kind = "validation" if self._given.any() else "test"
            note = f"The {kind} split is fold {settings.fold} of the data's {settings.folds}: {what}."
        elif self._fraction is None or not tested.any():
            note = ""
        else:
            note = f"The data has no test split{' by groups' * pool.origin.grouped}, so one is held out: {what}."
        gaps = " The samples are overlapping windows, so those beside a held-out one are not trained on."
        return note + gaps * bool(pool.reach and not self._unordered)

    def _test(self) -> Mask:
        pool, seen = self.pool, self._trained | self._validated
        if self._fraction is None:
            return self._given
        if (self._before == Role.TEST).any():
            return self._before == Role.TEST
        if self._dataset.series and not (pool.origin.grouped or (self.in_test & seen).any()):
            return self.in_test  # Its reader has cut it at a row.
        if self._unordered:
            return draw_unordered(
                self._dataset.splits, ~self._set_aside, self._fraction, each_class=self._dataset.train.y is None
            )
        if seen.any():
            self.notes.append(
                f"{self._names} has seen {seen.sum():,} of these {len(pool):,} samples, so the test split is drawn "
                "from the others."
            )
        tested = drawn_test(pool, ~self._set_aside & ~seen, self._fraction)
        self._check_enough(tested, round(self._fraction * len(pool)) if seen.any() else 1, "test")
        return tested

    def _fold(self) -> tuple[Mask, Mask]:
        """The fold is the test split, or the validation split if the user has given a test split."""
        folds, fold = self._settings.folds or 0, self._settings.fold or 0
        if self._given.any() and self._set_aside.any():
            raise InputError("The data has its own validation and test splits, so data.folds has none to choose.")
        parts = self.pool.folds(~self._given & ~self._set_aside, folds)
        if filled := sum(part.any() for part in parts) % folds:
            units = "groups" if self.pool.origin.grouped else "different samples"
            raise InputError(f"data.folds={folds} is more than the data's {filled} {units}: give at most as many.")
        return (self._given, parts[fold]) if self._given.any() else (parts[fold], self._set_aside)

    def _limited_and_validated(self, rest: Mask, trains: bool) -> tuple[Mask, Mask]:
        """The training and the validation split. ``train_limit`` caps both together."""
        pool, settings = self.pool, self._settings
        queue = self._subset(rest)
        total = len(queue[: settings.train_limit])
        wanted = self._val_count(total)
        chosen, inherited = np.isin(np.arange(len(pool)), queue[:total]), (self._before == Role.VAL) & ~self._trained
        if not wanted or not (trains or inherited.any()):
            return chosen & ~(self._validated & (not trains)), pool.none()
        if self._unordered:
            val = np.isin(np.arange(len(pool)), queue[:wanted])
            return chosen & ~val, val
        if inherited.any() and (settings.train_limit is None or inherited.sum() <= wanted):
            val = inherited
            self.notes += [f"The validation split is that of {self._names}."] * trains
        else:
            # Blocks keep neighbours together. That of a series ends where the test split begins.
            order = pool.shuffled(settings.split_seed, "val") if self._published else pool.backwards()
            start = 0.0 if self._dataset.series else derive_seed(settings.split_seed, "val") / 2**63
            seen = self._trained & rest
            val = pool.draw(rest & ~seen if seen.any() else chosen, wanted, order, rest=rest, start=start)
            if seen.any():
                self.notes += [f"The validation split has only samples that {self._names} did not learn from."] * trains
                self._check_enough(val, wanted * trains, "validation")
            elif not val.any() and settings.val_fraction and total > 2:
                few = "group" if pool.origin.grouped else "sample"
                raise InputError(
                    f"No class has a {few} to spare for validation: add some, or give data.val_fraction=0."
                )
        others = queue[~pool.near(val)[queue]][: max(0, total - val.sum())]
        return np.isin(np.arange(len(pool)), others), val

    def _subset(self, among: Mask) -> np.ndarray:
        """The order in which ``train_limit`` takes samples."""
        pool, seed = self.pool, self._settings.split_seed
        if self._unordered:
            places = np.flatnonzero(among)
            return places[permutation(len(places), seed, "split")]
        return pool.spread(among, pool.shuffled(seed, "split"))

    def _val_count(self, total: int) -> int:
        if (fraction := self._settings.val_fraction) is not None:
            return max(1, round(fraction * total)) if fraction else 0
        enough = max(200, 5 * len(np.unique(self.pool.classes[:, 1])))
        return max(1, round(0.05 * total), min(round(0.2 * total), enough))

    def _unseen(self, held: Mask, seen: Mask, name: str) -> Mask:
        if count := (held & seen).sum():
            self._check_enough(held & ~seen, held.sum(), name)
            self.notes.append(
                f"{self._names} has seen {count:,} of the {held.sum():,} {name} samples: they are left out."
            )
        return held & ~seen

    def _check_enough(self, held: Mask, wanted: int, name: str) -> None:
        if held.sum() < min(wanted // 2 or wanted, _FEWEST_UNSEEN):
            cure = "data.val_fraction=0" if name == "validation" else "the data and the splits of that run"
            raise InputError(
                f"{self._names} has learnt from the samples that would be the {name} split, which leaves {held.sum()} "
                f"that it has not seen. A score on the others would be too high. Give new samples, or {cure}."
            )

    def _shared_group(self, part: Mask) -> str:
        """One that lies both in ``part`` and outside it."""
        groups = self.pool.origin.groups
        return min({*groups[part].tolist()} & {*groups[~part].tolist()} - {""}, default="")

    @property
    def _names(self) -> str:
        return " or ".join(self._sources)
