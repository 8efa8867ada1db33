"""The built-in options of each config group. A part registers itself where it is defined."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Builder = TypeVar("Builder", bound=Callable[..., Any])

GROUPS = ("model", "neuron", "surrogate", "norm", "encoder", "loss", "optimizer", "scheduler", "task", "rule", "data")
PARTS: dict[str, dict[str, Callable[..., Any]]] = {group: {} for group in GROUPS}
"""By group and name. A checkpoint names its parts in this way, so a name never changes."""


def register(group: str, name: str) -> Callable[[Builder], Builder]:
    """Make a class or function the option ``group=name``. Its arguments are the option's keys and their defaults."""

    def add(builder: Builder) -> Builder:
        PARTS[group][name] = builder
        return builder

    return add


def discover(package: str) -> None:
    """Import every module of ``package``, so that a new file's parts need no entry in a list."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
