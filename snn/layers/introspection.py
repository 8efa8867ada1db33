"""What any PyTorch module may bring with it: hooks, wrappers, its mode, and code of a user's."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from snn.errors import InputError
from snn.private import has_hooks as has_hooks
from snn.private import uncompiled


class Observer(partial[Any]):
    """A forward hook of ``snn``'s own that changes nothing, so that a neuron or a convolution keeps its fast paths."""


class Counting(Observer):
    """A neuron's hook that needs no gradient, and asks the call's plan for the spikes that a pool has dropped."""


def written_in(code: object, *packages: str) -> bool:
    """Whether a class or function comes from one of ``packages``. One that ``exec`` made may have no module."""
    return (getattr(code, "__module__", None) or "").startswith(packages)


PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(model: Any, *wrappers: type[nn.Module]) -> Any:
    """What is inside ``torch.compile`` and these ``wrappers``, which hold it as ``module``, in any order."""
    model = uncompiled(model)
    return unwrapped(model.module, *wrappers) if isinstance(model, wrappers) else model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module is back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


Model = TypeVar("Model", bound=nn.Module)


def copy_of(model: Model, memo: dict[int, Any] | None = None) -> Model:
    """A deep copy, also of a pruned model: that leaves a weight with a graph behind, which ``deepcopy`` refuses."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    detached = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    (memo := {} if memo is None else memo).update(detached)
    return copy.deepcopy(model, memo)


def pruned_names(keys: Collection[str]) -> list[str]:
    """The tensors that ``torch.nn.utils.prune`` has split in two, from the keys of a ``state_dict``."""
    return [key[:-5] for key in keys if key.endswith("_mask") and f"{key[:-5]}_orig" in keys]


@torch.no_grad()
def prune_like(model: nn.Module, keys: Collection[str]) -> None:
    """Give ``model`` the masks that a saved ``state_dict`` has, so that it loads into it."""
    parameters = dict(model.named_parameters())
    for key in filter(parameters.__contains__, pruned_names(keys)):
        path, _, name = key.rpartition(".")
        prune.identity(module := model.get_submodule(path), name)
        module.register_load_state_dict_post_hook(partial(_apply_mask, name))


@torch.no_grad()  # A graph from here would tie the gradient to this CUDA stream, which cannot be captured.
def _apply_mask(name: str, module: nn.Module, keys: object) -> None:
    """PyTorch would only do it at the next call, and an export reads the weight before that."""
    if hasattr(module, f"{name}_mask"):
        setattr(module, name, getattr(module, f"{name}_orig") * getattr(module, f"{name}_mask"))


def without_weight_decay(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that ``model`` and its modules name in their ``skips_weight_decay``, alone or by their module."""
    found = set()
    for module in model.modules():
        for name in getattr(module, "skips_weight_decay", ()):
            keys = module.named_parameters(remove_duplicate=False)
            named = {parameter for key, parameter in keys if f"{key}.".startswith(f"{name}.")}
            if not named and name not in dict(module.named_buffers()):  # A fixed value is a buffer.
                raise InputError(
                    f"skips_weight_decay names {name!r}, but {type(module).__name__} has no parameter or module with "
                    "parameters of that name. Give a list of names as named_parameters() shows them."
                )
            found |= named
    return found
