"""What a user's loss gets, beyond the outputs and the targets, by having an argument of that name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

NAMES = ("lengths", "inputs", "spikes")


def named_by(loss: Callable[..., Any]) -> frozenset[str]:
    """The first two arguments are the outputs and the targets, though many a loss calls the first ``inputs``."""
    if not callable(loss):
        return frozenset()
    declared = list(inspect.signature(getattr(loss, "forward", loss)).parameters.values())
    leading = {p.name for p in declared[:2] if p.kind <= p.POSITIONAL_OR_KEYWORD}
    bound = loss.keywords.keys() if isinstance(loss, functools.partial) else ()
    return frozenset(p.name for p in declared if p.name in NAMES and p.name not in (*leading, *bound))


def of_samples(named: Mapping[str, Any], chosen: Tensor, length: int) -> dict[str, Any]:
    """The first ``length`` steps of the ``chosen`` sequences' inputs and spikes."""
    return {
        name: of_samples(value, chosen, length) if isinstance(value, Mapping) else value[:length, chosen]
        for name, value in named.items()
    }
