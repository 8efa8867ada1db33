"""Choosing parameters by parts of their names."""

from collections.abc import Collection

from torch import nn

from snn.errors import InputError, suggest


def select(option: str, patterns: Collection[str], keys: Collection[str]) -> set[str]:
    """The ``keys`` that hold one of ``patterns`` as whole dotted parts: ``threshold``, ``fc2``, ``norm.weight``."""
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {key for key in keys if f".{pattern}." in f".{key}."}
        if not matches:
            names = {part for key in keys for part in key.split(".") if not part.isdigit()}
            raise InputError(f"{option} names {pattern}, but the model has none to choose. {suggest(pattern, names)}")
        chosen |= matches
    return chosen


def train_only(model: nn.Module, patterns: Collection[str]) -> None:
    """Freeze every parameter that ``patterns`` do not name. With none, all train."""
    parameters = dict(model.named_parameters())
    if patterns:
        for key in parameters.keys() - select("trainer.train_only", patterns, parameters):
            parameters[key].requires_grad_(False)
