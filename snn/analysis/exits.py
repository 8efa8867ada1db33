"""Two ways to stop a model before its last step."""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from snn.analysis.running import evaluating, is_static
from snn.errors import check_range
from snn.layers.norms import BNTT
from snn.layers.state import State
from snn.models import Network


def early_exit(model: Network, inputs: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """Logits ``[B, classes]`` and the steps ``[B]`` that they took, in eval mode.

    A sample leaves the batch once the mean of its scores so far gives one class a probability of ``confidence``.
    """
    check_range("confidence", confidence, 0, 1)
    with evaluating(model):
        sequence = encoded(model, inputs)
        running = torch.arange(sequence.shape[1], device=sequence.device)
        steps = torch.ones_like(running)
        scores, state = model.scan(sequence[:1])
        sums = scores[0].clone()
        for step in range(1, len(sequence)):
            unsure = ((sums[running] / step).softmax(1).amax(1) < confidence).nonzero().flatten()
            if len(unsure) == 0:
                break
            if len(unsure) < len(running):
                running, state = running[unsure], _select(state, unsure)
            scores, state = model.scan(sequence[step, running][None], state)
            sums[running] += scores[0]
            steps[running] += 1
    return sums / steps[:, None], steps


def _select(state: State, samples: Tensor) -> State:
    return tree_map_only(Tensor, lambda tensor: tensor[samples] if tensor.dim() else tensor, state)


def encoded(model: Network, inputs: Tensor) -> Tensor:
    return model.encoder(inputs, model.timesteps) if is_static(model, inputs) else inputs


def bntt_scales(model: nn.Module) -> dict[str, list[float]]:
    """Each BNTT layer's mean absolute scale at each step, under the name of the neuron that owns it."""
    norms = {name.removesuffix(".norm"): norm for name, norm in model.named_modules() if isinstance(norm, BNTT)}
    return {name: norm.weight.detach().float().abs().mean(1).tolist() for name, norm in norms.items()}


def steps_by_scales(model: nn.Module, threshold: float) -> int | None:
    """The steps before the first at which every BNTT layer's scale is under ``threshold`` (Kim and Panda, 2021).

    The first step always runs. ``None`` when there is no such step.
    """
    peaks = [max(scales) for scales in zip(*bntt_scales(model).values(), strict=False)]
    return next((step for step in range(1, len(peaks)) if peaks[step] < threshold), None)
