"""Copying a model."""

import copy
from typing import TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def copy_of(model: Model) -> Model:
    """A deep copy, also of a pruned model: that leaves a weight with a graph behind, which ``deepcopy`` refuses."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    detached = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(model, detached)
