"""The defaults of a user's part, spelt out so that a run's config holds every value that it ran with."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from snn.config.options import Part, convert, plain
from snn.config.signatures import declared, parameters
from snn.errors import InputError
from snn.layers.norms import Norm
from snn.surrogate import Triangle


def spell_out(part: Part, skipped: Collection[str]) -> Part:
    """``part`` with each missing key whose default, read back from a config, builds the same thing."""
    own, defaults = declared(part.function), {}
    for name, parameter in parameters(part.function).items():
        if name in (*part.options, *skipped) or parameter.default is parameter.empty:
            continue
        try:
            value = convert(
                name, plain(parameter.default), Any if parameter.annotation is parameter.empty else parameter.annotation
            )
        except InputError:
            continue
        survives = type(value) is type(parameter.default) and repr(value) == repr(parameter.default)
        if survives and (name in own or _is_handed_on(part, name, value)):
            defaults[name] = value
    return dataclasses.replace(part, options=part.options | defaults, defaults=plain(defaults))


def _is_handed_on(part: Part, name: str, value: Any) -> bool:
    """Whether a neuron leaves this argument of its parent alone. It may as well fix it, or have its own default."""

    def described(options: dict[str, Any]) -> list[Any]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            context = {"norm": Norm(2), "timesteps": 2, "surrogate": Triangle()}
            context |= {"features": 2} if part.lacks("features") else {}
            neuron = dataclasses.replace(part, options=options).build(**context)
        attributes = [{k: v for k, v in vars(m).items() if isinstance(v, int | float | str)} for m in neuron.modules()]
        return [
            attributes,
            {key: (t.tolist(), t.requires_grad) for key, t in neuron.state_dict(keep_vars=True).items()},
        ]

    try:
        return described(part.options) == described(part.options | {name: value})
    except Exception:  # If the neuron is at fault, building the model says so.
        return False
