"""From a reader's samples to the training, validation and test splits of a run. Every split is made here."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np
import torch

from snn.data.dataset import Dataset, Origin, Preprocess, Split, Stream
from snn.data.ragged import in_rows
from snn.data.splits import marks
from snn.data.splits.drawing import Mask, Pool
from snn.data.splits.marks import Learnt
from snn.data.splits.roles import DataSettings, Plan, Role, drawn_test
from snn.errors import InputError, check_range

SPLITS = ("train", "val", "test")
_WINDOWS = 512  # that a series gives for training, where it has the rows

_log = logging.getLogger(__name__)


def assembled(
    parts: Mapping[str, Split],
    classes: Sequence[str],
    test_fraction: float = 0.2,
    groups: Any = None,
    known_by: np.ndarray | None = None,
) -> Dataset:
    """A reader's dataset, with its inputs unchanged, from a split for each of those ``SPLITS`` that its data has.

    ``groups``, and the marks that samples are ``known_by``, have a row for each sample, in the order of ``SPLITS``.
    """
    check_test_fraction(test_fraction)
    placed, first = {}, 0
    for name in filter(parts.__contains__, SPLITS):
        split, places = parts[name], first + np.arange(len(parts[name]))
        own = [] if known_by is None else [known_by[places]]
        if known_by is None or not isinstance(split.inputs, Stream) or split.inputs.in_memory:
            own.append(marks.of_inputs(split))
        origin = Origin(places, np.hstack(own), np.full(len(split), ""), np.full(len(split), name == "val"))
        placed[name], first = replace(split, origin=origin), first + len(split)
    train = placed["train"].followed_by(placed["val"]) if "val" in placed else placed["train"]
    test = placed.get("test") or train.select(slice(0))
    dataset = Dataset(train, test, tuple(classes), Preprocess.unchanged(train.input_shape))
    dataset = dataset if groups is None else with_groups(dataset, groups)
    if "test" in parts:
        return dataset
    if test_fraction == 1:
        return replace(dataset, test_fraction=1)
    pool = Pool.of([dataset.train])
    tested = drawn_test(pool, ~pool.origin.validates, test_fraction)
    train, test = (dataset.train.where(chosen) for chosen in (~tested, tested))
    return replace(dataset, train=train, test=test, test_fraction=test_fraction)


def check_test_fraction(test_fraction: float) -> None:
    check_range("data.test_fraction", test_fraction, 0, 1, exclude_low=True)


def with_groups(dataset: Dataset, groups: Any) -> Dataset:
    """``groups`` has a name or a number for each sample, or for each that is not of a test split of the data's own."""
    dataset = _with_origins(dataset)
    names, total = np.asarray(groups), len(dataset.train) + len(dataset.test)
    if names.ndim != 1 or len(names) not in (total, len(dataset.train) if dataset.test_fraction is None else total):
        raise InputError(
            f"The groups have the shape {list(names.shape)}, but there are {total:,} samples: give one name or number "
            "for each, those of the training split first and those of the test split last."
        )
    if (gaps := np.isin(names.astype(str), ("", "nan", "None", "<NA>"))).any():
        raise InputError(f"Sample {gaps.argmax()} has no group: give it one, or drop it.")
    names = np.concatenate([names.astype(str), np.full(total - len(names), "")])
    return dataset.map(lambda split: replace(split, origin=replace(own := Origin.of(split), groups=names[own.places])))


def _with_origins(dataset: Dataset) -> Dataset:
    if dataset.train.origin is not None:
        return dataset
    own = assembled({"train": dataset.train, "test": dataset.test}, ())
    return replace(dataset, train=own.train, test=own.test)


def make_splits(
    dataset: Dataset,
    settings: DataSettings,
    prepare: Callable[[Dataset], Dataset] = lambda dataset: dataset,
    *,
    sources: Mapping[str, Learnt] | None = None,
    own: Learnt | None = None,
    published: bool = False,
    trains: bool = True,
) -> tuple[Dataset, Split, Split | None, Split]:
    """The dataset with its record, and the splits of a run.

    ``prepare`` reads the labels, once it is known which samples are the test split.

    Nothing is held out that one of the ``sources`` has learnt from, and a run that has its ``own`` record keeps its
    splits. The samples of a ``published`` dataset are independent, and its test split gives way to groups and folds.
    """
    dataset = _with_origins(dataset)
    plan = Plan(dataset, settings, sources or {}, published, trains)
    roles = own.roles.numpy() if own and own.data == plan.checksum else plan.roles()
    for note in plan.notes:
        _log.info(note)
    pool, tested, trained = plan.pool, roles == Role.TEST, roles == Role.TRAIN
    others = ~tested & ((roles != Role.UNUSED) | ~(plan.in_test | pool.origin.validates))
    scores_all = not trained.any()
    if dataset.unfilled and not scores_all:  # A prediction fills with the model's mean, so that must be this one.
        mean = known_means([*compress(dataset.unfilled, trained)], dataset.preprocess.features)
        dataset = with_gaps_filled(dataset, mean)
        std = Preprocess.fitted(_gathered(dataset, trained), pixels=False).std
        dataset = replace(dataset, preprocess=replace(dataset.preprocess, mean=mean, std=std), least_std=None)
    if scores_all:  # The task reads its classes from the training split, and a conversion is calibrated on it.
        dataset = replace(dataset, train=_gathered(dataset, ~pool.none()), test=_gathered(dataset, tested))
    elif (tested != plan.in_test).any() or (others == plan.in_test).any():
        dataset = replace(dataset, train=_gathered(dataset, others), test=_gathered(dataset, tested))
        dataset = dataset if dataset.least_std is None else dataset.measured(dataset.least_std)
    if settings.split_at_random:  # Its windows are then samples like any others.
        dataset = replace(dataset, series=False)
    elif dataset.series and settings.train_limit is None and not scores_all:
        dataset = replace(dataset, train=_with_more_windows(dataset.train, roles))
    dataset = prepare(dataset.noted(plan.described(roles)))
    train, val = (
        dataset.train.where(roles[Origin.of(dataset.train).places] == role) for role in (Role.TRAIN, Role.VAL)
    )
    test = dataset.test
    if settings.test_limit is not None:
        at_random = settings.split_at_random
        queue = np.flatnonzero(tested) if at_random else pool.spread(tested, pool.shuffled(0, "test_limit"))
        test = test.where(np.isin(Origin.of(test).places, queue[: settings.test_limit]))
    return replace(dataset, learnt=own or plan.record(roles)), dataset.train if scores_all else train, val or None, test


def known_means(sequences: Sequence[np.ndarray], features: Sequence[str]) -> tuple[float, ...]:
    if (empty := np.isnan(steps := np.concatenate(sequences)).all(0)).any():
        raise InputError(f"{features[empty.argmax()]} has no value to train on: leave it out of data.features.")
    return tuple(np.nanmean(steps, 0).tolist())


def with_gaps_filled(dataset: Dataset, values: Any) -> Dataset:
    """With one of ``values`` for each feature, before a sequence's first known one."""
    steps = torch.from_numpy(np.nan_to_num(np.concatenate(dataset.unfilled), nan=values))
    x = in_rows(steps.to(dataset.train.inputs.dtype), "all", {"all": [*map(len, dataset.unfilled)]})
    return dataset.map(lambda split: replace(split, inputs=x[torch.from_numpy(Origin.of(split).places)]))


def _gathered(dataset: Dataset, chosen: Mask) -> Split:
    parts = [split.where(own) for split in dataset.splits if (own := chosen[Origin.of(split).places]).any()]
    split = reduce(Split.followed_by, parts)
    return split.select(torch.from_numpy(Origin.of(split).places.argsort())) if parts[1:] else split


def _with_more_windows(split: Split, roles: np.ndarray) -> Split:
    """A series' windows, with those for training cut again so that they overlap. Each keeps the origin of its start."""
    origin, steps, valid = Origin.of(split), split.inputs.shape[1], split.valid_steps().numpy()
    trained, y = roles[origin.places] == Role.TRAIN, split.y
    stride = -(-int(valid[trained].sum()) // _WINDOWS)
    if y is None or y.dtype == object or isinstance(split.inputs, Stream) or stride >= steps:
        return split
    # With one target for each window, the windows are the user's samples.
    if all(len({*own[own == own].tolist()} - {""}) == 1 for own in split.own_steps()):
        return split
    window, step = np.nonzero(valid & trained[:, None])
    breaks = (np.diff(origin.places[window]) > 1) | (origin.groups[window][1:] != origin.groups[window][:-1])
    runs = np.split(np.arange(len(window)), np.flatnonzero(breaks) + 1)
    starts = [run[first] for run in runs for first in range(len(run) - steps, -1, -stride)[::-1]]
    short = np.isin(np.arange(len(split)), [window[row] for run in runs if len(run) < steps for row in run])
    rows = np.array(starts, np.int64)[:, None] + np.arange(steps)
    firsts = split.select(torch.from_numpy(window[rows[:, 0]]))
    cut = replace(
        firsts,
        inputs=split.inputs[window[rows], step[rows]],
        lengths=torch.full((len(rows),), steps, device="cpu"),
        y=y[window[rows], step[rows]],
    )
    return cut.followed_by(split.where(~trained | short))
