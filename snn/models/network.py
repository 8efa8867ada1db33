"""A whole model: an encoder, then layers over time, then the readout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count
from snn.layers.checks import check_cut, check_tensor, cut_axis
from snn.layers.encoders import DirectEncoder
from snn.layers.introspection import has_hooks, without_weight_decay
from snn.layers.norms import Norm
from snn.layers.padding import Lengths, checked_lengths, mean_over_steps
from snn.layers.passes import this_pass
from snn.layers.state import Carry, State, Stateful
from snn.layers.synapses import Synapse
from snn.models.container import Container, is_expanded, run_chain, run_padded
from snn.models.fusions import Flow
from snn.models.spec import Spec, Targets
from snn.neurons.base import neuron_layers, values_by_step

_FACTS = ("input_shape", "classes", "preprocess", "targets", "sequence", "padded")


def _of_spec(name: str) -> Any:
    return property(lambda model: getattr(model.spec, name))


class Network(Container):
    """A whole spiking network: an input encoder, layers over time, and a readout that is averaged over the steps.

    Every built-in model is one. The layers run as in ``snn.Sequential``, and the last gives the outputs at each step.

    Args:
        layers: The layers by name, in order. Each maps a sequence ``[T, B, ...]`` to another.
        input_shape: The shape of one sample at one time step, such as ``(C, H, W)``.
        timesteps: The number of time steps T to which a static input is encoded.
        encoder: A module from ``[B, ...]`` to ``[T, B, ...]``. The default is ``snn.DirectEncoder``.
        readout_name: The name of the module whose size is the number of classes, which ``init_from`` initialises anew
            when that number changes. The default is the last linear layer or convolution.
        skips_weight_decay: The names of parameters or modules that take no weight decay.
        any_image_size: Whether the layers take any height and width, so that only the channels of ``input_shape`` are
            checked. Checkpoints and exports still use all of it.

    Attributes:
        spec: What the model is, as a checkpoint records it. The attributes below are parts of it.
        classes: The names of the classes, or of a regression's targets, on a trained or loaded model.
        preprocess: The function from uint8 images, or numbers in the data's units, to the input of such a model.
        targets: Whether the model predicts at each step, and in regression the targets' mean and standard deviation.
        sequence: Whether the model was trained on sequences, or ``None`` where that is not known.
        padded: Whether those sequences were of unequal length.
        dt: The seconds in one time step, if known. ``snn.from_nir`` sets it, and an export to NIR writes it.

    Shape:
        The input is a static batch ``[B, *input_shape]`` or a sequence ``[T, B, *input_shape]``. The output is
        ``[B, outputs]``, or ``[T, B, outputs]`` with ``per_step=True``.

    Example:
        ```python
        layers = {"fc1": nn.Linear(20, 16), "neuron1": snn.LIF(), "fc2": nn.Linear(16, 10)}
        model = snn.models.Network(layers, input_shape=(20,), timesteps=4)
        logits = model(torch.randn(8, 20))  # [8, 10]
        steps = model(torch.randn(8, 20), per_step=True)  # [4, 8, 10]
        ```
    """

    spec: Spec
    input_shape: tuple[int, ...] = _of_spec("input_shape")
    classes: tuple[str, ...] | None = _of_spec("classes")
    preprocess: Callable[[Tensor], Tensor] | None = _of_spec("preprocess")
    targets: Targets = _of_spec("targets")
    sequence: bool | None = _of_spec("sequence")
    padded: bool = _of_spec("padded")
    dt: float | None = None
    _any_layout = False
    _cut_axis: int | None = None
    _target_mean: Tensor
    _target_std: Tensor

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        input_shape: Sequence[int],
        timesteps: int,
        encoder: nn.Module | None = None,
        *,
        readout_name: str | None = None,
        skips_weight_decay: Sequence[str] = (),
        any_image_size: bool = False,
    ) -> None:
        super().__init__()
        check_count("timesteps", timesteps)
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise InputError(f"encoder={encoder!r} is no module: give one such as snn.PoissonEncoder().")
        if any_image_size and len(input_shape) != 3:
            raise InputError(f"any_image_size is for images [C, H, W], but input_shape is {list(input_shape)}.")
        if isinstance(encoder, Stateful):  # It codes a sequence, as delta coding does, so it runs as the first layer.
            layers, encoder = {"coding": encoder, **layers}, None
        self.spec, self.timesteps = Spec(tuple(input_shape)), timesteps
        self.readout_name, self.skips_weight_decay = readout_name, skips_weight_decay
        self.any_image_size = any_image_size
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FACTS:
            name, value = "spec", self.spec.replace(**{name: value})
        if name == "timesteps":  # It is then no placeholder.
            self.spec = self.spec.replace(unknown=tuple(fact for fact in self.spec.unknown if fact != name))
        super().__setattr__(name, value)
        if name == "spec":
            like, targets = next(self.parameters(), torch.empty(0)), value.targets
            shape = targets.shape or (-1, *[1] * len(targets.size))
            for key, numbers in (("_target_mean", targets.mean), ("_target_std", targets.std)):
                # Like the preprocessing, they belong to the data, and so not in the state_dict.
                self.register_buffer(key, like.new_tensor(numbers).view(shape) if numbers else None, persistent=False)

    @property
    def max_steps(self) -> int | None:
        """The most steps that its norms and neurons have values for, or ``None`` when there is no limit."""
        limits = [norm.max_steps for norm in self.modules() if isinstance(norm, Norm) and norm.max_steps is not None]
        return min([*limits, *map(len, values_by_step(self).values())], default=None)

    def set_targets(self, targets: Targets) -> None:
        """Say what the outputs stand for. A regression's then come in the targets' own units."""
        self.targets = targets

    def forward(
        self, x: Tensor, per_step: bool = False, *, carry: Carry | None = None, lengths: Lengths | None = None
    ) -> Tensor:
        """Return the outputs' mean over the time steps, ``[B, outputs]``.

        Args:
            x: A static batch ``[B, ...]``, which the encoder turns into a sequence, or a sequence ``[T, B, ...]``.
            per_step: Whether to return ``[T, B, outputs]``, as a model with a target for each step always does.
            lengths: The lengths ``[B]`` of sequences that are padded at their ends. The padding enters no norm's
                statistics and no mean, and its own outputs are 0.
        """
        per_step = per_step or carry is not None
        if self._cut_axis is not None:
            check_cut(self, self._cut_axis, int(not self._is_static(x)), int(per_step or self.targets.each_step))
        if lengths is None:
            steps = self._steps(x, carry)
        elif self._is_static(x):
            raise InputError(f"lengths is for sequences [T, B, ...], but {list(x.shape)} is a static batch.")
        else:
            steps = run_padded(self, self._steps, x, lengths := checked_lengths(lengths, x), carry)
        return steps if per_step else self._read_out(steps, lengths)

    def _read_out(self, steps: Tensor, lengths: Tensor | None = None) -> Tensor:
        if not self.targets.own_read_out:
            return steps if self.targets.each_step else mean_over_steps(steps, lengths)
        if self.spec.read_out is None:
            raise InputError("The model predicts by its task's read_out: load it with snn.load(RUN, task=YourTask).")
        return self.spec.read_out(steps, lengths)

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Run a piece of a sequence after the steps that gave ``state``: ``[T, B, classes]`` and the next state."""
        carry = Carry(state)
        return self._steps(x, carry), carry.state

    def _steps(self, x: Tensor, carry: Carry | None = None) -> Tensor:
        if not self._is_static(x, streams=carry is not None):
            repeats = carry is not None and is_expanded(x)  # as a piece of an encoded image does
            flow = Flow(x[:1], self._any_layout, steps=len(x)) if repeats else Flow(x, self._any_layout)
        elif type(self.encoder) is DirectEncoder and not has_hooks(self.encoder):
            flow = Flow(x[None], self._any_layout, steps=self.timesteps)
        else:
            flow = Flow(self.encoder(x, self.timesteps), self._any_layout)
        layers = [getattr(self, name) for name in self._layer_names]
        stem = None if carry is None or torch.compiler.is_compiling() else this_pass().run_stem
        run_chain(stem(self, layers, flow) if stem else layers, flow, carry, None)
        steps = self._widen(output_of(flow.release()))
        if self.targets.shape and steps.dim() == 3:
            steps = steps.unflatten(2, self.targets.shape)
        return steps * self._target_std + self._target_mean if self.targets.mean else steps

    def _encoded(self, x: Tensor) -> Tensor:
        """The sequence that the layers get."""
        return self.encoder(x, self.timesteps) if self._is_static(x) else x

    def _standardized(self, values: Tensor) -> Tensor:
        """A regression's targets or predictions, as the layers know them."""
        return (values - self._target_mean) / self._target_std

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

    def _takes(self, shape: Sequence[int]) -> bool:
        """Whether one sample at one step may have this shape."""
        if self.any_image_size and len(shape) == len(self.input_shape):
            return shape[0] == self.input_shape[0] and all(side > 0 for side in shape[1:])
        return tuple(shape) == self.input_shape

    def _sample_text(self) -> str:
        return ", ".join(map(str, (self.input_shape[0], "H", "W") if self.any_image_size else self.input_shape))

    def _is_static(self, x: Tensor, streams: bool = False) -> bool:
        check_tensor(self, x)
        leading = x.dim() - len(self.input_shape)
        if leading not in (1, 2) or not self._takes(x.shape[leading:]):
            sample = self._sample_text()
            raise InputError(f"The model expects [B, {sample}] or [T, B, {sample}], but got the shape {list(x.shape)}.")
        if not x.is_floating_point():
            raise InputError(f"The model expects floating-point input, but got {x.dtype}: normalise or convert it.")
        # Finding the limit takes a walk through all layers. In a stream only they know the step, and check it.
        if leading == 2 and not streams and (limit := self.max_steps) is not None and len(x) > limit:
            sample = self._sample_text()
            raise InputError(
                f"The model has values for {limit} steps, [{limit}, B, {sample}], but got the shape {list(x.shape)}. "
                f"Use {limit} steps or fewer, or train with norms and neurons that serve any number, as tdBN does."
            )
        return leading == 1


def output_of(returned: Any) -> Any:
    """A user's module may return more, in a tuple, after its output."""
    return returned[0] if isinstance(returned, tuple) and returned else returned


def find_readout(model: nn.Module) -> str:
    """The readout that ``model`` declares, or the part of it that holds its last synapse; or else that synapse."""
    synapses = [name for name, layer in model.named_modules() if isinstance(layer, Synapse)]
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
        raise InputError("The model has no nn.Linear or convolution: give the name of its readout as readout_name.")
    return synapses[-1]
