"""Which samples are trained on, validated on and tested on, given the data's own splits and what earlier runs saw."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from snn.data.augment import AugmentKeys
from snn.data.dataset import Dataset, Origin
from snn.data.splits import marks
from snn.data.splits.drawing import Mask, Pool, draw_unordered, permutation
from snn.data.splits.marks import Learnt
from snn.errors import InputError, check_count, check_range
from snn.seeds import derive_seed

_FEWEST_UNSEEN = 10  # A score on fewer, where more were asked for, would mean nothing.


@dataclass(frozen=True)
class DataSettings(AugmentKeys):
    """The keys under ``data`` that all datasets share."""

    root: str = "data"
    batch_size: int = 64
    val_fraction: float | None = None
    split_seed: int = 0
    split_at_random: bool = False
    group: str | None = None
    folds: int | None = None
    fold: int | None = None
    train_limit: int | None = None
    test_limit: int | None = None

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_range("val_fraction", self.val_fraction or 0, 0, 0.99)
        if (self.folds is None) != (self.fold is None):
            raise InputError("data.folds and data.fold go together, as in -m data.folds=3 data.fold=0,1,2.")
        if self.folds is not None and self.fold is not None:
            check_range("folds", self.folds, 2, 10_000)
            check_range("fold", self.fold, 0, self.folds - 1)
        for name in ("train_limit", "test_limit"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        super().__post_init__()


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


class Seen:
    """Which of a pool's samples earlier runs have learnt from. ``checksum`` is the pool's, as in ``Learnt.data``."""

    def __init__(self, pool: Pool, checksum: int, sources: Mapping[str, Learnt]) -> None:
        self.by = " or ".join(sources)
        self.trained, self.validated = pool.none(), pool.none()
        self.tested = [int((source.roles == Role.TEST).sum()) for source in sources.values()]
        """How many samples were enough to score each of them."""
        same = [source.roles.numpy() for source in sources.values() if source.data == checksum]
        self.roles = same[0] if same else np.zeros(len(pool), np.uint8)
        """Those that the first of them on the very same data gave, if any."""
        for source in sources.values():
            trained, validated = (marks.among(pool.marks, each.numpy()) for each in (source.trained, source.validated))
            if source.data == checksum:  # Roles are exact, also for common values and for copies that the user parted.
                roles = source.roles.numpy()
                self.trained |= (trained & (roles == Role.UNUSED)) | (roles == Role.TRAIN)
                self.validated |= roles == Role.VAL
            else:
                self.trained |= pool.near(trained)
                self.validated |= pool.near(validated)

    @property
    def at_all(self) -> Mask:
        return self.trained | self.validated


class Plan:
    """The role of each sample, in a run that ``trains`` or in one that is only scored."""

    def __init__(
        self, dataset: Dataset, settings: DataSettings, sources: Mapping[str, Learnt], published: bool, trains: bool
    ) -> None:
        self._dataset, self._settings, self._sources = dataset, settings, sources
        self._published, self._trains = published, trains
        self.pool = pool = Pool.of(dataset.splits, series=dataset.series, independent=published)
        self.in_test = pool.mask(Origin.of(dataset.test).places)
        self.notes: list[str] = []
        # That of a test split which is ours to draw.
        self._fraction = dataset.test_fraction
        if published and self._fraction is None and (settings.folds or self._shared_group(self.in_test)):
            self._fraction = float(self.in_test.mean())
        # The data's own test and validation splits, where they stand.
        self._given = self.in_test & (self._fraction is None)
        self._set_aside = pool.origin.validates & (not published or self._fraction == dataset.test_fraction)
        deciding = repr((self._fraction, settings.folds, settings.fold)).encode()
        self.checksum = marks.mark(pool.origin.marks[:, 0], pool.units, self._given, self._set_aside, deciding)
        self.seen = seen = Seen(pool, self.checksum, sources)
        if trains and not settings.split_at_random:  # A source that split at random has parted copies and neighbours.
            seen.trained |= pool.near(seen.roles == Role.TRAIN) & ~self._given & ~self._set_aside
        self._unordered = settings.split_at_random and not (settings.folds or pool.origin.grouped or seen.trained.any())

    def roles(self) -> np.ndarray:
        """A run that is only scored needs no validation split, and gets none that was not its own."""
        pool, settings = self.pool, self._settings
        for part in (self._given, self._set_aside):
            if group := self._shared_group(part):
                raise InputError(
                    f"The group {group!r} lies in two of the data's own splits. Move it to one, give the data as one "
                    "split, or leave the groups out."
                )
        if self._fraction == 1 and not settings.folds:
            return self._all_tested()
        test, val = self._fold() if settings.folds else (self._test(), self._set_aside)
        # The user's own splits stand as they are. Ours get a gap around them.
        rest = ~(test if self._given.any() or self._unordered else pool.near(test))
        test = self._unseen(test, self.seen.at_all, "test")
        if not val.any() or self._unordered:
            rest, val = self._limited_and_validated(rest & ~val)
        else:
            rest &= ~(pool.near(val) if settings.folds else val)
            rest = pool.mask(self._subset(rest)[: settings.train_limit])
            validates = self._trains and settings.val_fraction != 0
            val = self._unseen(val, self.seen.trained, "validation") if validates else pool.none()
        if rest.sum() < (2 if self._trains else 1):
            limited = f" with data.train_limit={settings.train_limit}" if settings.train_limit else ""
            raise InputError(
                f"The validation and test splits{limited} leave {rest.sum()} of {len(pool):,} samples to train on, and "
                "training needs at least 2. Lower data.val_fraction, or use more samples or shorter windows."
            )
        roles = np.select([test, val, rest], [Role.TEST, Role.VAL, Role.TRAIN]).astype(np.uint8)
        if not (self._trains or self._fraction is None or self.seen.roles.any()):
            hint = "" if settings.folds else " To score every unseen sample, give data.test_fraction=1."
            self.notes.append(f"{self.described(roles)} Only those are scored.{hint}")
        return roles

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
        note += gaps * bool(pool.reach and self._trains and not self._unordered)
        # One seam is ordinary, where a signal was cut in two.
        if not self._published and (count := (self._given & pool.near(roles == Role.TRAIN)).sum()) > pool.reach:
            note += (
                f" Your test split stands as you gave it, though {count:,} of its {self._given.sum():,} samples repeat "
                "or overlap training samples. Give the data as one split to have them kept apart."
            )
        return note.strip()

    def _all_tested(self) -> np.ndarray:
        if self._trains:
            raise InputError("data.test_fraction=1 leaves nothing to train on, and is for snn eval. Give less.")
        return (Role.TEST * self._unseen(~self.pool.none(), self.seen.at_all, "test")).astype(np.uint8)

    def _test(self) -> Mask:
        pool, seen = self.pool, self.seen.at_all
        if self._fraction is None:
            return self._given
        if (self.seen.roles == Role.TEST).any():
            return self.seen.roles == Role.TEST
        if self._dataset.series and not (pool.origin.grouped or (self.in_test & seen).any()):
            return self.in_test  # Its reader has cut it at a row.
        if self._unordered:
            each_class = self._dataset.train.y is None
            return draw_unordered(self._dataset.splits, ~self._set_aside, self._fraction, each_class=each_class)
        if seen.any():
            self.notes.append(
                f"{self.seen.by} has seen {seen.sum():,} of these {len(pool):,} samples, so the test split is drawn "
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

    def _limited_and_validated(self, rest: Mask) -> tuple[Mask, Mask]:
        """The training and the validation split. ``train_limit`` caps both together."""
        pool, limit, queue = self.pool, self._settings.train_limit, self._subset(rest)
        chosen = pool.mask(queue[:limit])
        wanted = self._val_count(total := int(chosen.sum()))
        inherited = (self.seen.roles == Role.VAL) & ~self.seen.trained
        if not self._trains and not (wanted and inherited.any()):
            return chosen & ~self.seen.validated, pool.none()
        if not wanted:
            return chosen, pool.none()
        if self._unordered:
            val = pool.mask(queue[:wanted])
            return chosen & ~val, val
        if inherited.any() and (limit is None or inherited.sum() <= wanted):
            val = inherited
            if self._trains:
                val = self._unseen(self.seen.roles == Role.VAL, self.seen.trained, "validation")
                self.notes.append(f"The validation split is that of {self.seen.by}.")
        else:
            val = self._drawn_val(rest, chosen, wanted)
        return pool.mask(queue[~pool.near(val)[queue]][: max(0, total - val.sum())]), val

    def _drawn_val(self, rest: Mask, chosen: Mask, wanted: int) -> Mask:
        """From the ``chosen``, or from all of the ``rest`` where earlier runs leave less to choose from."""
        pool, settings, seen = self.pool, self._settings, self.seen.trained & rest
        # Blocks keep neighbours together. That of a series ends where the test split begins.
        order = pool.shuffled(settings.split_seed, "val") if self._published else pool.backwards()
        start = 0.0 if self._dataset.series else derive_seed(settings.split_seed, "val") / 2**63
        val = pool.draw(rest & ~seen if seen.any() else chosen, wanted, order, rest=rest, start=start)
        if seen.any() and self._trains:
            self.notes.append(f"The validation split has only samples that {self.seen.by} did not learn from.")
            self._check_enough(val, wanted, "validation")
        elif not (seen.any() or val.any()) and settings.val_fraction and chosen.sum() > 2:
            few = "group" if pool.origin.grouped else "sample"
            raise InputError(f"No class has a {few} to spare for validation: add some, or give data.val_fraction=0.")
        return val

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
                f"{self.seen.by} has seen {count:,} of the {held.sum():,} {name} samples: they are left out."
            )
        return held & ~seen

    def _check_enough(self, held: Mask, wanted: int, name: str) -> None:
        if held.sum() < min(wanted // 2 or wanted, _FEWEST_UNSEEN, *self.seen.tested):
            cure = "data.val_fraction=0" if name == "validation" else "the data and the splits of that run"
            raise InputError(
                f"{self.seen.by} has learnt from the samples that would be the {name} split, which leaves {held.sum()} "
                f"that it has not seen. A score on the others would be too high. Give new samples, or {cure}."
            )

    def _shared_group(self, part: Mask) -> str:
        """One that lies both in ``part`` and outside it."""
        if not self.pool.origin.grouped:
            return ""
        groups = self.pool.origin.groups
        return min({*groups[part].tolist()} & {*groups[~part].tolist()} - {""}, default="")
