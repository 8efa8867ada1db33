"""The model that ``snn.fit`` gets as a module."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from snn.api.composing import Request
from snn.config.given_model import GivenModel, model_node
from snn.config.network_nodes import network_nodes, rebuilding_nodes
from snn.config.parts import NETWORK
from snn.errors import InputError
from snn.models import Network

_SET_BY_THE_TRAINER = ("surrogate", "backend", "recompute")


def add_model(request: Request, module: nn.Module) -> None:
    """A shipped family's goes by its config, so that every command opens the run. Any other goes by a checksum."""
    built = [group for group in NETWORK if group != "encoder" or isinstance(module, Network)]
    idle = [key for group in built for key in request.mentions(group) if key != "surrogate.sharpness"]
    idle += ["backend"] if request.keys.get("backend", "auto") not in ("auto", "reference") else []
    if idle:
        raise InputError(
            f"{', '.join(idle)} would have no effect, since model is built already. Leave that out, or give a "
            'function that builds the model as "model".'
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(f"model, a {type(module).__name__}, has no parameter to train.")
    if others := {p.dtype for p in module.parameters() if p.is_floating_point()} - {torch.float32}:
        raise InputError(f"model has weights in {others.pop()}: give model.float(), and choose with precision.")
    if isinstance(module, Network):
        with suppress(InputError):
            nodes, objects, outputs = network_nodes(module)
            nodes = rebuilding_nodes(module, nodes, objects, outputs)
            for group in NETWORK:
                request.add(group, nodes[group], objects.get(group))
            return
    request.add("model", model_node(module), GivenModel(module))


@contextmanager
def lent(module: nn.Module) -> Iterator[None]:
    """The run changes the module's weights and its mode. Whatever else it sets there is put back."""
    device = next(module.parameters()).device
    trained = {parameter: parameter.requires_grad for parameter in module.parameters()}
    settings = [
        (layer, name, getattr(layer, name))
        for layer in module.modules()
        for name in _SET_BY_THE_TRAINER
        if hasattr(layer, name)
    ]
    try:
        yield
    finally:
        module.to(device).zero_grad()
        for parameter, requires_grad in trained.items():
            parameter.requires_grad_(requires_grad)
        for layer, name, value in settings:
            setattr(layer, name, value)
