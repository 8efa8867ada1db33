"""A loss that is a plain function, where every other part is a factory."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from snn.config.signatures import parameters
from snn.tasks.base import NAMES


def is_a_loss(function: Callable[..., Any], keys: Collection[str] = ()) -> bool:
    """A loss needs the steps, the labels and perhaps what it names. Its factory needs nothing but the ``keys``."""
    if inspect.isclass(getattr(function, "func", function)):
        return False
    positional = [p for p in parameters(function).values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    required = [p.name for p in positional if p.default is p.empty and p.name not in keys]
    return len(required) >= 2 and all(name in NAMES for name in required[2:])


@functools.cache  # A run's record of the user's code goes by this object.
def factory_of(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Its arguments, and so the config's keys, are those of ``loss`` that the trainer does not supply."""

    def factory(**keys: Any) -> Callable[..., Any]:
        return functools.partial(loss, **keys)

    rest = [p for p in list(parameters(loss).values())[2:] if p.name not in NAMES and p.kind is not p.VAR_POSITIONAL]
    factory.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in rest]
    )
    return factory
