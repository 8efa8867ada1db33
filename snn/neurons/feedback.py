"""A recurrent layer's feedback beside a neuron's kernel: inside it if it is linear, and else between its steps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod

from snn.layers.folding import may_replace
from snn.layers.introspection import Observer, has_hooks
from snn.layers.passes import this_pass
from snn.neurons.compiled import contents_of, with_tensors
from snn.ops import reference
from snn.ops.codegen.program import with_gain
from snn.ops.codegen.reads import Reads
from snn.ops.codegen.recorder import Obstacle
from snn.ops.codegen.tracing import TraceCache, Traced
from snn.ops.reference import Affine, Step, Table, Variables
from snn.ops.rows import Plan
from snn.ops.scan import scan, scan_stacked
from snn.private import (
    DispatchMode,
    constant_result,
    has_gradient_hooks,
    hook_tables,
    never_compiled,
    schema,
    tree_leaves,
)
from snn.surrogate import working_dtype

_WIDEST_IN_TRITON = 1024  # channels: one program holds all of a sample's neurons in registers
_MOST_TAPS = 48 * 9  # channels times pixels of a filter, beyond which a call at each step is faster
_PRODUCTS = {"aten::mul": "MulBackward0", "aten::mm": "MmBackward0", "aten::addmm": "AddmmBackward0"}
_GAIN = "=gain"  # No value of a neuron's can have this name.


class Linear(NamedTuple):
    weight: Tensor
    """``[C, C]``, a convolution's ``[C, C, H, W]``, or ``[C]`` where each neuron gets only its own spikes."""
    bias: Tensor | None = None


class Feedback(NamedTuple):
    function: Callable[[Tensor], Tensor]
    """From one step's spikes ``[B, C, ...]`` to currents of that shape."""
    linear: Linear | None
    """The function's tensors, for a kernel that need not call it."""
    fired: Tensor
    """The spikes before the first step."""

    def scan(
        self, plan: Plan, step: Step, x: Tensor, state: Variables, tables: Mapping[str, Table], affine: Affine | None
    ) -> tuple[Tensor, Variables]:
        """As ``snn.ops.scan.scan``. The last variable of the state is the spikes."""
        if self.linear is None:
            return self._step_by_step(plan, step, x, state, tables, affine)
        (weight, bias), plan = self.linear, plan._replace(detached=bool(this_pass().eprop))
        if bias is not None:
            ones = x.new_ones(x.shape[0], x.shape[2], dtype=working_dtype(x))
            affine = (ones, ones * bias.to(ones)) if affine is None else (affine[0], affine[1] + bias.to(ones))
        if weight.dim() > 1:
            return scan(plan, step, x, state, tables, variables=len(state), final=True, affine=affine, matrix=weight)

        def with_own(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
            return reference.with_feedback(step, values[_GAIN].mul, plan.detached)(x, state, values)

        program = _with_gain(plan.traced.program, plan.detached)
        traced = plan.traced._replace(program=program, values=(*plan.traced.values, _GAIN))
        plan, tables = plan._replace(traced=traced), {**tables, _GAIN: Table(weight, "C")}
        return scan(plan, with_own, x, state, tables, variables=len(state), final=True, affine=affine)

    def _step_by_step(
        self, plan: Plan, step: Step, x: Tensor, state: Variables, tables: Mapping[str, Table], affine: Affine | None
    ) -> tuple[Tensor, Variables]:
        currents = x.to(working_dtype(x)) if affine is None else reference.normalize(x, *affine)
        timed = {name: table.tensor.split(1) for name, table in tables.items() if "T" in table.axes}
        count, fired, outputs = len(state) - 1, state[-1], []
        own = torch.stack(state[:-1]) if count else None
        for index, current in enumerate(currents.unbind()):
            now = {**tables, **{name: Table(rows[index], tables[name].axes) for name, rows in timed.items()}}
            current = (self.function(fired) + current).to(current.dtype)  # It has the layout of the feedback.
            spikes, own = scan_stacked(plan, step, current[None], own, now, count, count)
            outputs.append(fired := spikes.squeeze(0))
        if fired.is_contiguous():
            spikes = torch.stack(outputs)
        else:
            spikes = torch.stack([output.movedim(1, -1) for output in outputs]).movedim(-1, 2)
        return spikes, (*(() if own is None else own.unbind()), fired)


@constant_result
def _with_gain(program: str, detached: bool) -> str:
    return with_gain(program, detached)


def linear_form(module: Any, spikes: Tensor, plan: Plan, steps: int) -> Linear | None:
    """What ``module`` does to any such ``spikes``, if a kernel can do that and nobody would miss the calls."""
    kind, channels, found = type_before_parametrizations(module), spikes.shape[1], None
    known = kind is nn.Linear or (kind is nn.Conv2d and _suits_kernel(module, spikes, plan))
    if known and not has_hooks(module, (Observer, BasePruningMethod)):
        for prune in (hook for hook in hook_tables(module)[1].values() if isinstance(hook, BasePruningMethod)):
            prune(module, ())
        found = Linear(module.weight, module.bias)
    elif steps > 1 and kind is not nn.Conv2d and all(may_replace(part, spikes) for part in module.modules()):
        found = _probed(module, spikes.movedim(1, -1).flatten(0, -2) if hasattr(module, "in_features") else spikes)
    if found is None or any(size != channels for size in (*found.weight.shape[:2], *getattr(found.bias, "shape", ()))):
        return None
    return None if plan.backend == "triton" and found.weight.numel() > _WIDEST_IN_TRITON**2 else found


def fastest_on_a_card(linear: Linear | None, plan: Plan, spikes: Tensor) -> tuple[Linear | None, Plan]:
    """What ``auto`` keeps of them. A step outside the kernel takes the host about 0.4 ms, forward and backward.

    Inside it, each row of ``spikes`` reads the whole matrix up to four times. In that time, a card's L2 cache serves
    about 2²⁵ weights so, and its L1 caches, which hold 128², eight times as many. A kernel for a single step takes the
    host longer than the step's plain operations, and so pays only where those would keep the card busy.
    """
    if linear is not None and linear.weight.dim() == 2:
        channels = spikes.shape[1]
        linear = linear if spikes.numel() * channels <= (2**28 if channels <= 128 else 2**25) else None
    return linear, Plan() if linear is None and not plan.traced.draws and spikes.numel() < 2**20 else plan


def _suits_kernel(conv: nn.Conv2d, spikes: Tensor, plan: Plan) -> bool:
    """The CPU's skips the silent neurons, and gives each thread whole images."""
    if torch.compiler.is_compiling() or plan.backend != "cpu" or not plan.traced.binary or spikes.dim() != 4:
        return False
    tall, wide = conv.kernel_size
    usual = (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
    centred = tall % 2 == wide % 2 == 1 and conv.padding in ((tall // 2, wide // 2), "same")
    return usual and centred and conv.in_channels * tall * wide <= _MOST_TAPS and len(spikes) >= torch.get_num_threads()


@never_compiled
def _probed(module: nn.Module, like: Tensor) -> Linear | None:
    """By one call of a copy, under the rules for a fused step: it reads only plain values, and changes nothing."""

    def call() -> Traced:
        before = contents_of(twin := with_tensors(module, lambda _, tensor: tensor))
        try:
            with probe, torch.autocast(like.device.type, enabled=False):
                result = twin(probe.spikes)
        except Exception:  # If that is the module's own fault, it comes again at the first step.
            return Traced(obstacle="is not linear")
        after = contents_of(twin)
        same = after.keys() == before.keys() and all(after[path] is value for path, value in before.items())
        product = probe.operands and result is probe.result and result.shape == like.shape
        return Traced(obstacle="" if same and product and not probe.refused else "is not linear")

    learns = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(learns):
        probe = _Probe(torch.zeros(like.shape, dtype=like.dtype, device=like.device, requires_grad=learns))
        refused = TraceCache().traced((), "", lambda: Reads(module, {"forward": module.forward}), call).obstacle
    return None if refused else probe.linear()


class _Probe(DispatchMode):
    """Lets one operation take the ``spikes``. It stops a second, and whatever would differ at the next step."""

    def __init__(self, spikes: Tensor) -> None:
        super().__init__()
        self.spikes, self.refused = spikes, False
        self.operands: Any = ()
        self.result: Any = None
        self._product = ""
        self._varying = [spikes]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, leaves = schema(func).name, tree_leaves((args, kwargs))
        uses = [leaf for leaf in leaves if any(leaf is tensor for tensor in self._varying)]
        product = name in _PRODUCTS and len(uses) == 1 and uses[0] is self.spikes and not (self.operands or kwargs)
        allowed = not uses or product or name == "aten::detach"  # A checkpoint detaches what it saves.
        if not allowed or schema(func).is_mutable or torch.Tag.nondeterministic_seeded in func.tags:
            self.refused = True  # The module may catch the error.
            raise Obstacle
        result = func(*args, **kwargs or {})
        self._varying += [result] * bool(uses)
        if product:
            self._product, self.operands, self.result = name, args, result
        return result

    def linear(self) -> Linear | None:
        *bias, first, second = self.operands
        node = "" if self.result.grad_fn is None else self.result.grad_fn.name()  # A custom Function has its own.
        usual = not self.spikes.requires_grad or node == _PRODUCTS[self._product]
        if not usual or has_gradient_hooks(self.spikes) or has_gradient_hooks(self.result):
            return None
        if self._product != "aten::mul":
            return Linear(second.T, *bias) if first is self.spikes and all(each.dim() == 1 for each in bias) else None
        gain = second if first is self.spikes else first
        gain = gain if isinstance(gain, Tensor) else self.spikes.new_full((), gain)
        aligned = (1,) * (self.spikes.dim() - gain.dim()) + gain.shape
        if aligned[1] != gain.numel():
            return None
        return Linear(gain.flatten().to(self.spikes).expand(self.spikes.shape[1]))
