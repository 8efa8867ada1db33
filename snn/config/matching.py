"""Data as a trained model knows it: its classes and columns in the model's order, and its input normalised alike."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from snn.data.dataset import Dataset, Origin, Preprocess, Split, Stream, evenly_spaced, materialize
from snn.data.splits.making import with_gaps_filled
from snn.data.splits.marks import of_inputs
from snn.errors import InputError
from snn.models import Network
from snn.models.spec import Spec
from snn.plot.style import printable

_log = logging.getLogger(__name__)

READING = ("sample_rate", "mels", "window_ms", "hop_ms", "normalize_peak", "bin_by", "bin_ms", "downsample", "horizon")
"""The keys under ``data`` that say what a step or its target stands for."""


def spec_of(module: nn.Module) -> Spec | None:
    """A module that is no ``Network`` has that of the last run or checkpoint that gave it its weights."""
    return module.spec if isinstance(module, Network) else vars(module).get("_snn_spec")


def set_spec(module: nn.Module, spec: Spec | None) -> None:
    setattr(module, "spec" if isinstance(module, Network) else "_snn_spec", spec)


def places(known: Sequence[str], given: Sequence[str]) -> list[int | None]:
    """For each ``given`` name, its place among the ``known`` ones, or ``None``.

    Bare numbers are no names where the other side has real ones: they count that side's.
    """
    if tuple(known) == tuple(given):
        return list(range(len(known)))
    counts = Counter(known)
    index = {name: place for place, name in enumerate(known) if counts[name] == 1}
    named, theirs, ours = [index.get(name) for name in given], numbers(known), numbers(given)
    if theirs is not None and (ours is not None or (len(known) == len(given) and is_order(theirs, len(known)))):
        by_number = {number: place for place, number in enumerate(theirs)}
        counted = [by_number.get(number) for number in ours or range(len(given))]
    elif ours is not None and max(ours) < len(known):
        counted = list(ours)
    else:
        return named
    return counted if all(place in (None, other) for place, other in zip(named, counted, strict=True)) else named


def numbers(names: Sequence[str]) -> list[int] | None:
    """If all are bare numbers. A regression's targets that have no names are ``y``, or ``y0``, ``y1`` and so on."""
    matches = [re.fullmatch(r"y?([0-9]{1,9})", "0" if tuple(names) == ("y",) else name) for name in names]
    found = [int(match[1]) for match in matches if match]
    return found if found and len(set(found)) == len(names) else None


def is_order(found: Sequence[int | None], count: int) -> bool:
    """Whether it has each of ``count`` places once."""
    return len(found) == count and set(found) == set(range(count))


def some(names: Sequence[str], most: int = 8) -> str:
    return printable(", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most))


def read_for(dataset: Dataset, model: Spec | None, *, adapts: bool = False) -> Dataset:
    """With its files read, and its columns ordered, as for that ``model``. One that ``adapts`` may get all new ones."""
    dataset = _known_in_any_order(dataset)
    if model is None or (old := model.preprocess) is None:
        return dataset
    if dataset.reread is not None:
        with suppress(InputError) if adapts else nullcontext():
            dataset = dataset.reread(old)
    known, features = tuple(old.features), tuple(dataset.preprocess.features)
    if not (known and features) or (set(found := places(known, features)) == {None} and adapts):
        return dataset
    dataset = dataset if known == features else _with_columns(dataset, known, found)
    return with_gaps_filled(dataset, old.mean) if dataset.unfilled else dataset


def matched(dataset: Dataset, model: Spec | None, *, adapts: bool = False) -> Dataset:
    """With the outputs and the normalisation of that ``model``, if any. One that ``adapts`` may get other outputs."""
    if model is not None:
        if model.targets.task in ("regression", "segmentation") and not adapts:
            _check_shape(dataset.train, model)
        dataset = _with_outputs(dataset, model.classes, adapts) if model.classes else dataset
        dataset = replace(dataset, preprocess=normalisation(dataset, model) or dataset.preprocess)
    if len(dataset.classes) == 1 and not dataset.train.labels.is_floating_point():
        raise InputError(f"The data has only the class {dataset.classes[0]!r}: give samples of two classes or more.")
    return dataset


def _check_shape(split: Split, model: Spec) -> None:
    own, trained = split.labels.shape[1 + split.each_step :], model.targets.size or model.targets.shape
    found = own[-2:] if split.maps else own if own[1:] else ()
    if found != trained and not (split.maps and model.targets.size and split.input_shape != model.input_shape):
        raise InputError(
            f"Each target has the shape {list(own)}, but the model gives {list(trained) or 'a vector'}. Give such "
            "targets, or learn these with finetune=RUN."
        )


def _with_outputs(dataset: Dataset, known: Sequence[str], adapts: bool) -> Dataset:
    given, found = dataset.classes, places(known, dataset.classes)
    complete, columns = is_order(found, len(known)), dataset.train.labels.is_floating_point()
    if tuple(known) == given or (adapts and not complete):
        return dataset
    word = "targets" if columns else "classes"
    # A dataset may list a class that it has no sample of.
    used = range(len(given)) if columns else torch.cat([s.labels.flatten() for s in dataset.splits]).unique().tolist()
    if unknown := [given[label] for label in used if label >= 0 and found[label] is None]:
        raise InputError(
            f"The data has {word} that the model does not know: {some(unknown)}. The model's {len(known)} are "
            f"{some(known)}. Give them the model's names, or learn them with finetune=RUN."
        )
    if columns and not complete:
        lacking = [name for place, name in enumerate(known) if place not in found]
        raise InputError(f"The data lacks the model's targets {some(lacking)}. Add them, or drop them by finetune=RUN.")
    pairs = [(place, name) for place, name in zip(found, given, strict=True) if place is not None]
    if not adapts and (counted := [f"{name} as {known[place]}" for place, name in pairs if name != known[place]]):
        _log.info("Bare numbers are no names, so the %s go by their order: %s.", word, some(counted, 3))
    names = [name for _, name in sorted(pairs)] if complete and (adapts or numbers(known)) else known
    new = torch.tensor([-1 if place is None else place for place in found], device="cpu")

    def relabelled(split: Split) -> Split:
        old, leading = split.labels, split.labels.shape[: 1 + split.each_step]
        if columns:
            return replace(split, labels=old.reshape(*leading, len(new), -1)[..., new.argsort(), :].view(old.shape))
        return replace(split, labels=new.to(old.dtype)[old.clamp_min(0).int()].where(old >= 0, old))

    return dataset.map(relabelled, classes=tuple(names))


def _with_columns(dataset: Dataset, known: tuple[str, ...], found: list[int | None]) -> Dataset:
    if not is_order(found, len(known)):
        unknown = [name for name, place in zip(dataset.preprocess.features, found, strict=True) if place is None]
        lacking = [name for place, name in enumerate(known) if place not in found]
        faults = [f"has columns that the model does not know: {some(unknown)}"] * bool(unknown)
        faults += [f"lacks the model's columns {some(lacking)}"] * bool(lacking)
        raise InputError(
            f"The data {', and '.join(faults)}. Give the model's {len(known)} in any order, for a file as "
            f"data.features: {some(known, 20)}."
        )
    order = torch.tensor(found, device="cpu").argsort()
    preprocess, unfilled = replace(dataset.preprocess, features=known), [x[:, order.numpy()] for x in dataset.unfilled]
    return dataset.map(lambda split: _reordered(split, order), preprocess=preprocess, unfilled=unfilled)


def _reordered(split: Split, order: Tensor) -> Split:
    if isinstance(x := split.inputs, Stream):
        return replace(split, inputs=replace(x, read=lambda row: x.read(row)[..., order]))
    return replace(split, inputs=x[..., order])


def _known_in_any_order(dataset: Dataset) -> Dataset:
    """With a mark of each sample's columns in the order of their names, so that a run's record holds when they move."""
    features, origin = dataset.preprocess.features, dataset.train.origin
    if list(features) == sorted(features) or origin is None or origin.marks.shape[1] > 1:  # A file's have one.
        return dataset
    order = torch.from_numpy(np.argsort(features))

    def marked(split: Split) -> Split:
        own = Origin.of(split)
        return replace(split, origin=replace(own, marks=np.hstack([of_inputs(_reordered(split, order)), own.marks])))

    return dataset.map(marked)


def normalisation(dataset: Dataset, model: Spec) -> Preprocess | None:
    """The ``model``'s own, for samples as this dataset stores them. ``None`` where it has none for such samples."""
    old, new = model.preprocess, dataset.preprocess
    if old is None or "preprocess" in model.unknown or len(old.mean) != len(new.mean):
        return None
    if old.features and new.features and None in places(old.features, new.features):
        return None
    unit, untold = 1, "classes" in model.unknown and old == Preprocess.unchanged(model.input_shape)  # as a NIR graph is
    if old.pixels and not new.pixels:  # They must be as torchvision's ToTensor leaves them.
        x: Tensor = materialize(dataset.train.inputs[evenly_spaced(len(dataset.train), 256)])
        if not (x.is_floating_point() and x.min() >= 0 and x.max() <= 1):
            return None
    elif new.pixels and not (old.pixels or untold):  # The floats that it has had were pixels, if their moments fit.
        moments = list(zip(old.mean, old.std, strict=True))
        unit = next((top for top in (1, 255) if all(std**2 <= 1.001 * mean * (top - mean) for mean, std in moments)), 0)
        if not unit:
            return None
    mean, std = (tuple(value / unit for value in values) for values in (old.mean, old.std))
    return replace(new, mean=mean, std=std, features=tuple(new.features or old.features))
