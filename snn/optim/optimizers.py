"""The optimisers, which parameters train at which rate and decay, and the average of the weights."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from snn.errors import InputError, check_positive, check_range
from snn.layers.introspection import pruned_names, without_weight_decay
from snn.layers.norms import Norm
from snn.layers.synapses import DelayedLinear
from snn.neurons.base import declared_values, neuron_layers
from snn.optim.muon import Muon
from snn.private import foreach_lerp_, members
from snn.registry import register

_DELAY_LR_FACTOR = 50  # A delay has to move by whole steps, and a weight by hundredths.

Rates = tuple[float, float | None, float | None, float | None]


def _adam(kind: type[torch.optim.Adam], rate: float, decay: float) -> Callable[..., torch.optim.Optimizer]:
    def build(
        model: nn.Module,
        lr: float = rate,
        threshold_lr: float | None = None,
        weight_decay: float = decay,
        decay_norm_scales: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        neuron_lr: float | None = None,
        delay_lr: float | None = None,
    ) -> torch.optim.Optimizer:
        _check_adam(betas, eps)
        groups = _groups(model, (lr, threshold_lr, neuron_lr, delay_lr), weight_decay, decay_norm_scales)
        return kind(groups, betas=betas, eps=eps, fused=True)

    return build


adamw = register("optimizer", "adamw")(_adam(torch.optim.AdamW, 2e-3, 0.05))
adam = register("optimizer", "adam")(_adam(torch.optim.Adam, 1e-3, 0.0))


@register("optimizer", "muon")
def muon(
    model: nn.Module,
    lr: float = 2e-3,
    threshold_lr: float | None = None,
    weight_decay: float = 0.05,
    decay_norm_scales: bool = False,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    conv_lr_factor: float = 5.0,
    precision: str = "fp32",
    neuron_lr: float | None = None,
    delay_lr: float | None = None,
) -> torch.optim.Optimizer:
    """Muon for the convolutions, at ``conv_lr_factor`` times the rate, and AdamW for all else."""
    _check_adam(betas, eps)
    check_positive("conv_lr_factor", conv_lr_factor)
    convolutions = nn.ModuleList(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    filters = [p for p in convolutions.parameters() if p.dim() > 1 and p.requires_grad]
    groups = _groups(model, (lr, threshold_lr, neuron_lr, delay_lr), weight_decay, decay_norm_scales)
    taken, skipped = set(filters), without_weight_decay(model)
    for group in groups:
        group["params"] = [p for p in group["params"] if p not in taken]
    for skips, decay in ((False, weight_decay), (True, 0.0)):
        chosen = [p for p in filters if (p in skipped) == skips]
        groups.append({"params": chosen, "lr": lr * conv_lr_factor, "weight_decay": decay, "momentum": betas[0]})
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
    return Muon([group for group in groups if group["params"]], dtype, betas=betas, eps=eps, fused=True)


@register("optimizer", "sgd")
def sgd(
    model: nn.Module,
    lr: float = 0.1,
    threshold_lr: float | None = None,
    weight_decay: float = 1e-4,
    decay_norm_scales: bool = False,
    momentum: float = 0.9,
    nesterov: bool = False,
    neuron_lr: float | None = None,
    delay_lr: float | None = None,
) -> torch.optim.Optimizer:
    check_range("momentum", momentum, 0, 1, exclude_low=nesterov)
    groups = _groups(model, (lr, threshold_lr, neuron_lr, delay_lr), weight_decay, decay_norm_scales)
    optimizer = torch.optim.SGD(groups, momentum=momentum, nesterov=nesterov, fused=True)
    for group in groups if momentum else ():  # The fused form leaves these unset if fp16's scaler skips its first step.
        for parameter in group["params"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def with_groups(
    kind: Callable[..., torch.optim.Optimizer],
    model: nn.Module,
    threshold_lr: float | None = None,
    neuron_lr: float | None = None,
    delay_lr: float | None = None,
    decay_norm_scales: bool = False,
    **keys: Any,
) -> torch.optim.Optimizer:
    """``kind(params, **keys)``, on the groups that the built-in optimisers have."""
    try:
        trial = kind([nn.Parameter(torch.zeros(1, 1))], **keys)  # It tells the rate and the decay, whoever set them.
        rates = (float(trial.defaults["lr"]), threshold_lr, neuron_lr, delay_lr)
        closure = inspect.signature(trial.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ValueError(f"{type(trial).__name__}.step needs a closure, and the trainer computes each loss once")
        if isinstance(trial, torch.optim.SparseAdam):
            raise ValueError("SparseAdam needs sparse gradients, and those of synapses are dense")
        return kind(_groups(model, rates, trial.defaults.get("weight_decay", 0), decay_norm_scales), **keys)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The optimizer cannot be used: {error}. Change its keys, or give another.") from None


def _check_adam(betas: tuple[float, float], eps: float) -> None:
    check_positive("eps", eps)
    for beta in betas:
        check_range("betas", beta, 0, 0.999999)


def _groups(model: nn.Module, rates: Rates, weight_decay: float, decay_norm_scales: bool) -> list[dict[str, Any]]:
    """Matrices and filters decay, unless their module declares otherwise. Norms' scales decay on request."""
    lr, threshold_lr, neuron_lr, delay_lr = rates
    threshold_lr = lr if threshold_lr is None else threshold_lr
    delay_lr = _DELAY_LR_FACTOR * lr if delay_lr is None else delay_lr
    named = {"lr": lr, "threshold_lr": threshold_lr, "neuron_lr": neuron_lr or 0, "delay_lr": delay_lr}
    for name, value in (named | {"weight_decay": weight_decay}).items():
        check_range(name, value, 0)
    # A saved state fits only groups in this order, of which the empty ones are left out.
    settings = [(lr, weight_decay), (lr, 0.0), (threshold_lr, 0.0), (neuron_lr, weight_decay), (neuron_lr, 0.0)]
    settings.append((delay_lr, 0.0))
    groups: list[dict[str, Any]] = [{"params": [], "lr": rate, "weight_decay": decay} for rate, decay in settings]
    decayed, spared, thresholds, neurons_decayed, neurons_spared, delays = (group["params"] for group in groups)
    of_delays = {layer.delay for layer in model.modules() if isinstance(layer, DelayedLinear)}
    logged = [layer._logged_parameters() for layer in neuron_layers(model).values() if neuron_lr is not None]
    of_neurons = {parameter for own in logged for name, (parameter, _) in own.items() if name != "threshold"}
    skipped = {*without_weight_decay(model), *declared_values(model).values()}
    norms = [norm for norm in model.modules() if isinstance(norm, Norm)]
    skipped |= {parameter for norm in norms for parameter in norm.parameters(recurse=False)}  # BNTT's are matrices.
    scales = {members(norm).get("weight") for norm in norms if decay_norm_scales}
    for name, parameter in model.named_parameters():
        decays = parameter in scales or (parameter.dim() > 1 and parameter not in skipped)
        if not parameter.requires_grad:
            continue
        if parameter in of_delays:
            delays.append(parameter)
        elif parameter in of_neurons:
            (neurons_decayed if decays else neurons_spared).append(parameter)
        else:
            (thresholds if name.endswith("threshold") else decayed if decays else spared).append(parameter)
    return [group for group in groups if group["params"]]


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Follow ``model`` after its update number ``step``. Early on the decay is lower, to forget the initial weights."""
    old, new = average.state_dict(), model.state_dict()
    floating = [key for key, tensor in old.items() if tensor.is_floating_point()]
    foreach_lerp_([old[key] for key in floating], [new[key] for key in floating], 1 - min(decay, step / (step + 9)))
    for name in pruned_names(old):  # A weight is pruned or not.
        old[f"{name}_mask"].copy_(new[f"{name}_mask"])
