"""A classifier: an encoder, then layers over time, then the mean over the steps."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count
from snn.layers.checks import check_tensor
from snn.layers.data_parallel import check_cut, cut_axis
from snn.layers.encoders import DirectEncoder
from snn.layers.hooks import has_hooks
from snn.layers.norms import Norm
from snn.layers.parameters import without_weight_decay
from snn.layers.state import Carry, State, Stateful
from snn.models.container import Container, run_chain
from snn.models.flow import Flow
from snn.neurons.base import neuron_layers, values_by_step


class Network(Container):
    """Runs ``layers`` as ``snn.Sequential`` does, behind an encoder. The last gives class scores at every step.

    Args:
        layers: By name. Each maps ``[T, B, ...]`` to another sequence.
        input_shape: The shape of one sample at one step.
        timesteps: The number of steps that a static input is encoded to.
        encoder: From ``[B, ...]`` to ``[T, B, ...]``; by default the input itself at every step.
        readout_name: The module whose size is the number of classes, which ``init_from`` starts anew when that
            changes. By default the last ``nn.Linear`` or ``nn.Conv2d``.
        skips_weight_decay: The names of parameters or modules that take no weight decay.

    Attributes:
        classes: The class names, on a model from ``snn.load``.
        preprocess: From uint8 images to this model's input, on a model from ``snn.load``.
    """

    _any_layout = False
    _cut_axis: int | None = None

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        input_shape: Sequence[int],
        timesteps: int,
        encoder: nn.Module | None = None,
        *,
        readout_name: str | None = None,
        skips_weight_decay: Sequence[str] = (),
    ) -> None:
        super().__init__()
        check_count("timesteps", timesteps)
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise InputError(f"encoder={encoder!r} is no module: give one such as snn.PoissonEncoder().")
        if isinstance(encoder, Stateful):  # It codes a sequence, as delta coding does, so it runs as the first layer.
            layers, encoder = {"coding": encoder, **layers}, None
        self.input_shape, self.timesteps = tuple(input_shape), timesteps
        self.readout_name, self.skips_weight_decay = readout_name, skips_weight_decay
        self.classes: tuple[str, ...] | None = None
        self.preprocess: Callable[[Tensor], Tensor] | None = None
        self.encoder = DirectEncoder() if encoder is None else encoder
        self._layer_names = tuple(layers)  # A module that someone attaches later is no layer.
        for name, layer in layers.items():
            if hasattr(self, name):
                raise InputError(f"A layer cannot be named {name!r}: the network has an attribute of that name.")
            self.add_module(name, layer)
        without_weight_decay(self)  # A wrong name is refused now.
        if readout_name is not None:
            find_readout(self)
        if {getattr(layer, "backend", None) for layer in neuron_layers(self).values()} == {"reference"}:
            self.use_reference()

    @property
    def max_steps(self) -> int | None:
        """The most steps that its norms and neurons have values for, or ``None`` when there is no limit."""
        limits = [norm.max_steps for norm in self.modules() if isinstance(norm, Norm) and norm.max_steps is not None]
        return min([*limits, *map(len, values_by_step(self).values())], default=None)

    def forward(self, x: Tensor, per_step: bool = False, *, carry: Carry | None = None) -> Tensor:
        """Logits ``[B, classes]``, or ``[T, B, classes]`` with ``per_step``, for a static batch or a sequence."""
        if self._cut_axis is not None:
            check_cut(self, self._cut_axis, int(not self._is_static(x)), int(per_step or carry is not None))
        steps = self._steps(x, carry)
        return steps if per_step or carry is not None else steps.mean(0)

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Run a piece of a sequence after the steps that gave ``state``: ``[T, B, classes]`` and the next state."""
        carry = Carry(state)
        return self._steps(x, carry), carry.state

    def _steps(self, x: Tensor, carry: Carry | None) -> Tensor:
        if not self._is_static(x):
            flow = Flow(x, self._any_layout)
        elif type(self.encoder) is DirectEncoder and not has_hooks(self.encoder):
            flow = Flow(x[None], self._any_layout, steps=self.timesteps)
        else:
            flow = Flow(self.encoder(x, self.timesteps), self._any_layout)
        run_chain([getattr(self, name) for name in self._layer_names], flow, carry, None)
        return self._widen(flow.release())

    def _replicate_for_data_parallel(self) -> nn.Module:
        """Only a call shows which axis holds the samples."""
        replica = nn.Module._replicate_for_data_parallel(self)
        replica._cut_axis = cut_axis(self, default=0)
        return replica

    def _widen(self, x: Tensor) -> Tensor:
        """To the weights' type, so that under autocast the steps are not averaged in the lower precision."""
        for parameter in self.parameters():
            return x.to(torch.promote_types(x.dtype, parameter.dtype))
        return x

    def _is_static(self, x: Tensor) -> bool:
        check_tensor(self, x)
        leading = x.dim() - len(self.input_shape)
        sample = ", ".join(str(size) for size in self.input_shape)
        if leading not in (1, 2) or tuple(x.shape[leading:]) != self.input_shape:
            raise InputError(f"The model expects [B, {sample}] or [T, B, {sample}], but got the shape {list(x.shape)}.")
        if not x.is_floating_point():
            raise InputError(f"The model expects floating-point input, but got {x.dtype}: normalise or convert it.")
        if leading == 2 and (limit := self.max_steps) is not None and len(x) > limit:
            owners, cure = "norms have", ", or train with tdBN, which serves any number"
            if limit in map(len, values_by_step(self).values()):
                owners, cure = "neurons have", ""
            raise InputError(
                f"The model's {owners} values for {limit} steps, [{limit}, B, {sample}], but got the shape "
                f"{list(x.shape)}. Use {limit} steps or fewer{cure}."
            )
        return leading == 1


def find_readout(model: nn.Module) -> str:
    """The readout that ``model`` declares, or the part of it that holds its last synapse; or else that synapse."""
    synapses = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        declared = getattr(module, "readout_name", None)
        if declared is not None and (not path or not synapses or synapses[-1].startswith(f"{path}.")):
            if (name := f"{path}.{declared}".removeprefix(".")) not in modules:
                raise InputError(
                    f"readout_name={declared!r}, but {type(module).__name__} has no module of that name. "
                    "Give one as named_modules() shows it."
                )
            return name
    if not synapses:
        raise InputError("The model has no nn.Linear or nn.Conv2d: give it the name of its readout as readout_name.")
    return synapses[-1]
