"""The binary form of a network that was trained with integer spikes."""

from contextlib import nullcontext
from functools import partial
from typing import Any, SupportsIndex, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from snn.conversion.trains import WAITS, Tracker, current_tracker
from snn.errors import InputError
from snn.graph.calls import follow
from snn.layers.introspection import Model, copy_of, unwrapped
from snn.layers.synapses import PlainSynapse
from snn.models.network import Network
from snn.neurons.base import Activation, Neuron, neuron_layers
from snn.neurons.recording import declared_range
from snn.neurons.recurrent import Recurrent
from snn.private import never_compiled
from snn.seeds import fork_rng


class BinaryForm(nn.Module):
    """What ``to_binary`` adds to a model's own class.

    Attributes:
        binary_steps: The most binary steps that a layer takes for one step of the integer model.
        latency: The binary steps from the input to the whole output, along the longest path.
        input_steps: By the name of each synapse and matrix product, the binary steps in which its input comes for one
            step of the integer model. It is 0 where that input is real values.
    """

    binary_steps: int
    latency: int
    input_steps: dict[str, int]
    _most_spikes: dict[str, int]

    @never_compiled  # The compiler would take the tracker piece by piece.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("carry") is not None:
            self.scan()
        if self.training:
            raise InputError("A binary form is for inference: call .eval(), and train the model with integer spikes.")
        # An export would record the change of mode as a graph within its graph.
        mode = nullcontext() if torch.compiler.is_exporting() else torch.no_grad()
        with Tracker(self, self._most_spikes).at_depth(0), mode:  # Beneath an analysis, which sees the model's calls.
            return super().__call__(*args, **kwargs)

    def scan(self, x: Any = None, state: Any = None) -> Any:
        raise InputError(f"A binary form does not stream: {WAITS}. Stream the model with integer spikes.")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle cannot find a class that was made at run time."""
        return _empty_form, (type(self).__bases__[1],), self.__getstate__()


def to_binary(model: Model, example: Tensor | None = None) -> Model:
    """Return a copy of a model with integer spikes that runs inference on binary spikes, with the same outputs.

    A spike count ``s`` of up to ``D`` becomes ``s`` ones and then ``D - s`` zeros (Luo et al., 2024), so ``T`` time
    steps become ``T · D``. A synapse's outputs are summed, and its bias and the norm after it count once:

    ```
    z[d] = 1 if d < s else 0          for d = 0, ..., D - 1
    W s + b = W z[0] + b + W z[1] + ... + W z[D - 1]
    ```

    That is exact up to rounding, because each layer waits for all ``D`` steps of the one before. So the copy does not
    stream. It takes and returns the same shapes as ``model``, and has its ``state_dict``. A hook on one of its linear
    layers or convolutions sees ``[D, T · B, ...]``, and a hook on a neuron sees the counts.

    The copy has three more attributes. ``binary_steps`` is ``D``, and ``latency`` is the number of binary steps from
    input to output. ``input_steps`` maps each synapse's name to the binary steps of its input, or to 0 if it takes
    real values, as the first does.

    Args:
        model: Any module whose neurons declare a ``spike_range`` without negative spikes, as ``snn.ILIF`` does.
        example: An input, on which the copy is tried and its latency counted. A ``Network`` needs none.

    Raises:
        InputError: If a layer cannot run on binary spikes. The message names the layer and the reason.

    Example:
        ```python
        model = snn.models.mlp(20, (), timesteps=1, hidden=[16, 16], neuron=snn.ILIF).eval()
        binary = snn.to_binary(model)
        logits = binary(torch.randn(8, 20))  # [8, 10]
        assert binary.latency == 8  # 2 layers of neurons, of 4 steps each
        ```
    """
    model = unwrapped(model)
    mosts = _checked_spikes(model)
    if example is None and isinstance(model, Network):
        example = next(model.parameters(), torch.empty(0)).new_zeros(model.timesteps, 2, *model.input_shape)
    if not isinstance(example, Tensor):
        kind = type(example).__name__
        raise InputError(f"example is of the type {kind}: call to_binary(model, example_input) with one input tensor.")
    binary = copy_of(model).eval().requires_grad_(False)
    _attach(binary)
    tracker = Tracker(binary, mosts)
    with fork_rng(example.device), tracker.at_depth(0), torch.no_grad():
        binary(example)
    if tracker.longest < 2:
        raise InputError("The model called no layer of integer spikes. Write neuron(x), and not neuron.forward(x).")
    binary.__class__ = _form_of(type(model))
    form = cast(BinaryForm, binary)
    form.binary_steps, form.input_steps, form._most_spikes = tracker.longest, tracker.input_steps, mosts
    form.latency = tracker.ready + (tracker.timesteps - 1) * tracker.longest  # The layers work as a pipeline.
    return binary


def described(form: BinaryForm) -> str:
    """What the commands say of it."""
    text = (
        f"Binary spikes, over up to {form.binary_steps} steps for each step of the integer model: {WAITS}, "
        f"so the latency is {form.latency:,} steps."
    )
    real = [name.removesuffix(".0") for name, steps in form.input_steps.items() if not steps]
    return text + (f" These synapses take real values: {', '.join(real)}." if real else "")


def _form_of(kind: type) -> type:
    return type(f"Binary{kind.__name__}", (BinaryForm, kind), {})


def _empty_form(kind: type) -> object:
    return object.__new__(_form_of(kind))


def _checked_spikes(model: object) -> dict[str, int]:
    """The most spikes in a step, by layer, if the model can have a binary form."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is of the type {type(model).__name__}: give a module, such as snn.load(run).")
    for name, module in model.named_modules():
        if isinstance(module, BinaryForm):
            raise InputError("The model is a binary form already: give the one with integer spikes.")
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"{name or 'The model'} is scripted, which hides its spikes. Give it unscripted.")
    mosts = {name: most_spikes(name, layer) for name, layer in neuron_layers(model).items()}
    if max(mosts.values(), default=1) == 1:
        raise InputError(
            "The model has no layer of integer spikes, so there is nothing to make binary. Run it as it is, or train "
            "with neuron=ilif timesteps=1."
        )
    return mosts


def most_spikes(name: str, layer: Neuron) -> int:
    if isinstance(layer, Activation):
        raise InputError(
            f"{name} is a {type(layer.function).__name__}, whose outputs are no counts of spikes, so it has no binary "
            "form. Train with neuron=ilif, which at timesteps=1 is a quantised ReLU that counts its levels."
        )
    if (bounds := declared_range(layer)) is None:
        raise InputError(
            f"{name}, a {type(layer).__name__}, has no binary form: it declares no spike_range, or has a hook or a "
            "forward of its own that may change its spikes. Declare one such as (0, 4), and remove any hook."
        )
    if bounds[0] < 0:
        raise InputError(f"{name} has spike_range={bounds}, and ones and zeros add up to no negative count.")
    return bounds[1]


def _attach(model: nn.Module) -> None:
    """The hooks that tell the tracker where it is. They also keep the containers from fusing layers."""
    neurons = set(neuron_layers(model).values())
    feedbacks = {layer.feedback for layer in neurons if isinstance(layer, Recurrent)}
    inner = {part for layer in neurons for part in layer.modules() if part is not layer} - feedbacks
    for name, module in model.named_modules():
        if module in inner or (isinstance(model, Network) and module is model.encoder):
            continue
        follow(name, module, current_tracker, prepend=module in neurons)
        if _is_plain_synapse(module):
            module.register_forward_pre_hook(partial(_show, module in feedbacks))
        if isinstance(module, Recurrent):
            module.backend = "reference"  # Its kernel would feed back the counts.


def _is_plain_synapse(module: nn.Module) -> bool:
    """Whether it hands its input straight to PyTorch's function. Any other gets counts, until it calls that."""
    plain = type_before_parametrizations(module) in get_args(PlainSynapse)
    return plain and getattr(module, "padding_mode", "zeros") == "zeros" and "forward" not in vars(module)


def _show(feedback: bool, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(current_tracker(module).show(x, feedback) for x in args)
