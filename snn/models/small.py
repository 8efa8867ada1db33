"""Dense layers on a small input, where no fusion would save as much time as it takes to look for one.

In training, linear layers with planned neurons between them run as one chain, which is one node in autograd's graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from snn.layers.over_time import OverTime
from snn.layers.state import State, Streaming
from snn.models.fusions import Flow
from snn.neurons.direct import Direct, Modes, needs_replay, plan_of, run_planned
from snn.neurons.step import StepNeuron
from snn.ops.reference import replayed
from snn.private import is_bare, own_parameters

_MOST = 1 << 14  # elements

WeightAndBias = tuple[Tensor, Tensor | None]
Link = tuple[Direct, list[Tensor], list[Tensor], WeightAndBias]
"""A neuron's plan, its values and their copies within the bounds, and the linear layer after it."""


def run_small(layers: Sequence[Any], index: int, flow: Flow, states: list[State] | None, modes: Modes) -> int:
    """Take ``flow`` through linear layers and planned neurons, from ``index`` on. Returns the first that it leaves."""
    if flow.steps or flow.compact or flow.rearranged or flow.pooled or flow.folded or not modes[2]:
        return index
    if type(x := flow.x) is not Tensor or x.dim() != 3:
        return index
    # A stream's step of one sample goes as a vector, since reshaping would take as long as a product.
    row = states is not None and not modes[0] and x.shape[:2] == (1, 1) and _is_plain(x)
    x = x.view(-1) if row else x
    while index < len(layers) and type(x) is Tensor and (size := x.numel()) <= _MOST:
        layer, state = layers[index], states and states[index]
        if (synapse := _synapse(layer, x)) is None:
            if not (result := _is_neuron(layer) and run_planned(layer, x, bool(states), state, modes, row * size)):
                break
            x, state = result
        elif row and type(synapse[0]) is type(synapse[1]) is nn.Parameter and not synapse[0].is_sparse:
            x, state = torch.addmv(synapse[1], synapse[0], x), ()
        elif modes[0] and states is None and (links := _links(layers, index, x, synapse, modes)):
            x = _Chain.apply(links, *_inputs(links, synapse, x.flatten(0, 1))).view(*x.shape[:2], -1)
            index += 2 * len(links)
        else:
            x, state = functional.linear(x, *synapse), ()
        if states is not None:
            states[index] = state
        index += 1
    flow.x = x.view(1, 1, x.numel()) if row else x
    return index


def _is_plain(x: Tensor) -> bool:
    return x.is_cpu and x.is_contiguous() and not (torch.is_autocast_enabled("cpu") or has_torch_function_unary(x))


def _is_neuron(layer: Any) -> bool:
    kind = type(layer)
    return getattr(kind, "forward", None) is StepNeuron.forward and kind.scan is Streaming.scan and is_bare(layer)


def _synapse(layer: Any, x: Tensor) -> WeightAndBias | None:
    """The weight and the bias, if a call of the layer is ``linear`` of them and no more."""
    if type(layer) is OverTime and len(layer) == 1 and x.is_contiguous() and not layer.recompute and is_bare(layer):
        (layer,) = layer
    if type(layer) is not nn.Linear or not is_bare(layer):
        return None
    own = own_parameters(layer)  # Reading them as attributes would add a third to the time.
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else None


def _has_usual_gradient(synapse: WeightAndBias) -> bool:
    """Otherwise PyTorch would take other products than ``_Chain`` does."""
    weight, bias = synapse
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or weight.stride() != (weight.shape[-1], 1):
        return False
    return weight.shape[1] > 1 and (bias is None or (type(bias) is nn.Parameter and bias.shape == weight.shape[:1]))


def _links(layers: Sequence[Any], start: int, x: Tensor, last: WeightAndBias, modes: Modes) -> list[Link]:
    links: list[Link] = []
    if not (_is_plain(x) and _has_usual_gradient(last) and last[0].requires_grad):  # So all later layers pass one on.
        return links
    for neuron, layer in zip(layers[start + 1 :: 2], layers[start + 2 :: 2], strict=False):
        if (synapse := _synapse(layer, x)) is None or not (_is_neuron(neuron) and _has_usual_gradient(synapse)):
            break
        (steps, batch, _), width = x.shape, last[0].shape[0]
        direct = plan_of(neuron, (steps, batch, width), (batch * width, width, 1), x.dtype, modes)
        if direct is None or not direct.keeps_layout or steps * batch * width > _MOST:
            break
        links.append((direct, *direct.values(neuron), last := synapse))
    return links


def _inputs(links: list[Link], first: WeightAndBias, x: Tensor) -> list[Any]:
    """Last to first, the order in which the gradients of a shared tensor add up."""
    return [*(tensor for _, values, _, synapse in reversed(links) for tensor in (*synapse, *values)), *first, x]


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, links: list[Link], *inputs: Any) -> Tensor:
        weight, bias, x = inputs[-3:]
        y, saved = functional.linear(x, weight, bias), [x, weight if x.requires_grad else None]
        for direct, _, copies, synapse in links:
            saved += y, (spikes := direct.forward(y, None, copies, (), False)[0]), synapse[0]
            y = functional.linear(spikes, *synapse)
        ctx.save_for_backward(*saved)
        ctx.links, ctx.first = links, (weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = list(ctx.saved_tensors), ctx.needs_input_grad[1:]
        if needs_replay(grad):
            return None, *_replayed(ctx.links, ctx.first, saved, needs, grad)
        grads: list[Tensor | None] = []
        for link in (*reversed(ctx.links), None):
            weight, x, at = saved.pop(), saved.pop(), len(grads)
            grads += grad.t().mm(x) if needs[at] else None, grad.sum(0) if needs[at + 1] else None
            if link is not None:
                direct, _, copies, _ = link
                wanted = (True, False, *needs[at + 2 : at + 2 + len(copies)])
                upstream = grad.mm(weight).view(direct.output[0])
                grad, _, *sums = direct.backward((saved.pop(), None, *copies), upstream, None, wanted)
                grad, grads = grad.flatten(0, 1), grads + sums
        return None, *grads, grad.mm(weight) if needs[-1] else None


def _replayed(links: list[Link], first: WeightAndBias, saved: list[Tensor], needs: Sequence[bool], grad: Tensor) -> Any:
    """By plain operations, which can be differentiated twice. Each current is the one that forward saw."""

    def chain(*inputs: Any) -> tuple[Tensor]:
        *rest, weight, bias, x = inputs
        with torch.autocast("cpu", enabled=False):
            for (direct, _, copies, _), seen in zip(links, saved[2::3], strict=True):
                y = x.mm(weight.t()) + bias
                y = (seen + (y - y.detach())).view(direct.input[0])
                rest, (weight, bias, *values) = rest[: -2 - len(copies)], rest[-2 - len(copies) :]
                values = [copy + (value - value.detach()) for copy, value in zip(copies, values, strict=True)]
                x = direct.replay(y, None, *values)[0].flatten(0, 1)
            return (x.mm(weight.t()) + bias,)

    inputs = [saved[0].new_zeros(()) if t is None else t for t in _inputs(links, first, saved[0])]  # 0 for no bias
    return replayed(chain, inputs, needs, (grad,))
