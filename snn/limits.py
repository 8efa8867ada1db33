"""The limits of size and nesting. They lie far above real use, so that a slip is refused before it fills the memory."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import yaml

from snn.errors import InputError

SIZES = {
    key: limit
    for limit, keys in {
        1_000: "model.width model.depth model.stages model.mlp_ratio model.heads data.randaugment",
        10_000: "data.mels data.crop_padding data.image_size image_shape",
        100_000: "model.max_delay neuron.max_spikes neuron.levels data.window_ms",
        1_000_000: "timesteps model.hidden model.channels model.stem_channels data.time_shift",
        10_000_000: "trainer.epochs data.batch_size data.sample_rate",
    }.items()
    for key in keys.split()
}
"""The largest value of a built-in key, or of each item of its list."""
LAYERS = 1_000
"""The items of such a list."""
PARAMETERS = 10_000_000_000
"""Of a built-in model."""
CELLS = 100_000
"""Of a sweep."""
VALUES, NESTING = 100_000, 32
"""Of a config, with its aliases and interpolations written out."""

LAYER_NESTING = 200
"""Of the layers that a checkpoint describes, where a module inside another takes several levels."""

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]]+)\s*\}")


def check_size(key: str, value: object) -> None:
    """What is no number is left to the key's own check."""
    if key not in SIZES:
        return
    items = value if isinstance(value, (list, tuple)) else [value]
    check_total(f"{key} has", len(items), "items", LAYERS)
    if any(isinstance(item, (int, float)) and item > SIZES[key] for item in items):
        raise InputError(f"{key}={reprlib.repr(value)} is over the limit of {SIZES[key]:,}. Give less.", key=key)


def check_total(subject: str, count: float, noun: str, limit: int) -> None:
    if count > limit:
        raise InputError(f"{subject} {count:,.0f} {noun}, over the limit of {limit:,}. Give fewer.")


def refuse_nesting(where: object, limit: int = NESTING) -> NoReturn:
    raise InputError(f"{where} is nested deeper than the limit of {limit} levels, or contains itself.")


def _check(where: object, depth: int, values: int, nesting: int = NESTING) -> None:
    if depth > nesting:
        refuse_nesting(where, nesting)
    if values > VALUES:
        raise InputError(f"{where} holds more than the limit of {VALUES:,} values, with all repetitions written out.")


def check_text(where: object, text: str) -> None:
    """The brackets of an override or an interpolation, whose parser calls itself for each."""
    depth = 0
    for bracket in re.findall(r"[\[{()}\]]", text):
        depth = max(0, depth + (1 if bracket in "[{(" else -1))
        _check(where, depth, 0)


def check_yaml(where: object, text: str) -> None:
    """From the parser's events, before anything is built."""
    opened: list[tuple[str | None, int]] = []
    deepest, values = [0], 0  # the first by collection that is open
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in _events(where, text):
        depth, size = 0, 1
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = NESTING + 1, 0  # Until its end, an alias of it would contain itself.
            opened.append((event.anchor, values))
            deepest.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), depth, size = opened.pop(), deepest.pop() + 1, 0
            anchors[anchor] = depth, values - start
        elif isinstance(event, yaml.AliasEvent):
            depth, size = anchors.get(event.anchor, (0, 1))
        deepest[-1], values = max(deepest[-1], depth), values + size
        _check(where, len(opened) + depth, values)


def _events(where: object, text: str) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:  # The parser reads ahead, and may have met a limit of its own.
        check_text(where, text)
        raise


def check_nesting(where: object, root: Any, nesting: int = NESTING, *, resolved: bool = False) -> None:
    """Of plain data. If it is to be ``resolved``, an interpolation counts as all that it refers to."""
    waiting: list[tuple[Any, tuple[Any, ...], int]] = [(root, (), 0)]
    values = 0
    while waiting:
        value, path, depth = waiting.pop()
        inner: Iterable[tuple[Any, tuple[Any, ...], int]] = ()
        if isinstance(value, Mapping):  # A dotted key stands for as many levels.
            inner = ((item, (*path, key), depth + 1 + str(key).count(".")) for key, item in value.items())
        elif isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
            inner = ((item, (*path, index), depth + 1) for index, item in enumerate(value))
        elif resolved and isinstance(value, str) and "${" in value:
            check_text(where, value)
            targets = (_target(path, dots, key) for dots, key in _REFERENCE.findall(value))
            inner = ((_at(root, target), target, depth + 1) for target in targets)
        for entry in inner:
            values += 1
            _check(where, entry[2], values, nesting)
            waiting.append(entry)


def _target(path: tuple[Any, ...], dots: str, key: str) -> tuple[Any, ...]:
    return *(path[: -len(dots)] if dots else ()), *re.findall(r"\w+", key)


def _at(node: Any, path: Sequence[Any]) -> Any:
    for key in path:
        items = dict(enumerate(node)) if isinstance(node, list) else node if isinstance(node, Mapping) else {}
        node = items.get(key, items.get(int(key)) if str(key).isdecimal() else None)
    return node
