"""The weights that papers' own code writes: of BNTT, Spikformer and QKFormer."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snn.errors import InputError, check_count, check_positive, check_range
from snn.interop.foreign import read_any_dict
from snn.layers.encoders import PoissonEncoder
from snn.models import Network, qkformer, spikformer, vgg9_bntt, vgg11_bntt
from snn.models.transformers import PAPER_NEURON, SPIKFORMER_CHANNELS
from snn.neurons.base import MIN_THRESHOLD
from snn.neurons.lif import LIF
from snn.ops.backend import Backend


def from_bntt(
    source: Mapping[str, Any] | str | os.PathLike[str],
    leak: float = 0.95,
    *,
    image_size: int | Sequence[int] | None = None,
    backend: Backend = "auto",
) -> Network:
    """Load a checkpoint of the authors of batch normalisation through time (BNTT; Kim and Panda, 2021).

    Args:
        source: The authors' checkpoint file, or its contents.
        leak: The membrane potential's decay per step, which the checkpoint does not hold. The paper used 0.95 for
            CIFAR-10 and 0.99 for CIFAR-100.
        image_size: The side of the images, or ``(H, W)``, which the checkpoint does not hold either. The default is
            the smallest square that fits VGG9's weights, and 32 for VGG11.
        backend: The neurons' back end, as for ``snn.LIF``.

    Returns:
        A VGG9 or VGG11 in eval mode with a Poisson encoder, from images ``[B, C, H, W]`` to logits ``[B, classes]``.

    Example:
        ```python
        model = snn.from_bntt("bntt_cifar10.pth.tar", leak=0.95)
        logits = model(torch.randn(2, 3, 32, 32))  # [2, 10]
        ```
    """
    check_range("leak", leak, 0, 1)
    label = "The state dict" if isinstance(source, Mapping) else str(source)
    saved = source if isinstance(source, Mapping) else read_any_dict(Path(source).expanduser())
    try:
        return _convert(_weights_in(saved), leak, image_size, backend)
    except KeyError as error:
        raise InputError(f"{label} is not in the layout of the BNTT authors' script: it lacks {error}.") from None
    except (RuntimeError, IndexError, TypeError, AttributeError) as error:  # a wrong shape, rank or kind of value
        raise InputError(f"{label} fits neither the BNTT authors' VGG9 nor their VGG11: {error}") from None


def _weights_in(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Of a whole checkpoint or of a ``state_dict``, and from one process or from many."""
    inner = next((saved[key] for key in ("state_dict", "model") if isinstance(saved.get(key), Mapping)), saved)
    return {str(key).removeprefix("module."): value for key, value in inner.items()}


def _convert(theirs: dict[str, Tensor], leak: float, size: int | Sequence[int] | None, backend: Backend) -> Network:
    family, convolutions = (vgg11_bntt, 8) if "conv8.weight" in theirs else (vgg9_bntt, 7)
    layers = [(f"conv{i}", f"bntt{i}") for i in range(1, convolutions + 1)] + [("fc1", "bntt_fc")]
    first, readout = theirs["conv1.weight"], theirs.pop("fc2.weight")
    steps = 1
    while f"bntt1.{steps}.running_mean" in theirs:
        steps += 1
    if size is None:
        size = (
            32 if family is vgg11_bntt else 8 * math.isqrt(theirs["fc1.weight"].shape[1] // len(theirs["conv7.weight"]))
        )

    ours, factories = {"fc2.0.weight": readout}, []
    for index, (synapse, norm) in enumerate(layers, 1):
        ours[f"{synapse}.0.weight"] = theirs.pop(f"{synapse}.weight")
        for name in ("weight", "running_mean", "running_var"):
            ours[f"neuron{index}.norm.{name}"] = torch.stack([theirs.pop(f"{norm}.{t}.{name}") for t in range(steps)])
        learnt = f"{synapse}.threshold" in theirs
        threshold = ours[f"neuron{index}.threshold"] = theirs.pop(f"{synapse}.threshold", first.new_ones(())).squeeze()
        ours[f"neuron{index}.leak"] = first.new_tensor(leak)
        channels = len(threshold) if threshold.dim() else None
        lowest = threshold.min().item()
        check_positive(f"{synapse}.threshold", lowest)
        floor = min(MIN_THRESHOLD, lowest)  # Their thresholds have no floor, so ours must not raise one.
        factories.append(
            partial(LIF, leak=leak, learn_threshold=learnt, channels=channels, backend=backend, min_threshold=floor)
        )
    if unused := [key for key in theirs if key != "fc2.threshold" and not key.endswith(".num_batches_tracked")]:
        raise RuntimeError(f"they have no {unused[0]}, and leaving it out would change the result.")

    with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away, and so are their draws.
        model = family(
            first.shape[1], size, len(readout), steps, len(first) / 64, neuron=factories, encoder=PoissonEncoder()
        )
    model.to(first.device, first.dtype).load_state_dict(ours)
    return model.eval()


Names = Iterator[tuple[str, str]]
"""The name of one of our modules, and that of the authors' module with the same tensors."""

_UNUSED = re.compile(r".*\.num_batches_tracked|block\.\d+\.norm[12]\.(weight|bias)")


def from_spikformer(
    state_dict: Mapping[str, Any],
    heads: int = 12,
    timesteps: int = 4,
    *,
    image_size: int | Sequence[int] = 32,
    backend: Backend = "auto",
) -> Network:
    """Load the weights of the authors' CIFAR model of Spikformer (Zhou et al., 2023) into ``snn.models.spikformer``.

    The numbers of channels, blocks and classes follow from the weights. The two unused layer norms in each block are
    left out.

    Args:
        state_dict: The authors' ``state_dict``, or a checkpoint that holds it as ``state_dict`` or ``model``. Its keys
            may begin with ``module.``.
        heads: The number of attention heads that it was trained with, which the weights do not tell.
        timesteps: The number of time steps T.
        image_size: The size that ``snn.save`` records, and that exports and ``snn predict`` then take.
        backend: The neurons' back end, as for ``snn.LIF``.

    Returns:
        A model in eval mode, with the weights' dtype and device, from images ``[B, C, H, W]`` of any height and width
            to logits ``[B, classes]``.

    Example:
        ```python
        model = snn.from_spikformer(torch.load("spikformer.pth", weights_only=True), heads=12, timesteps=4)
        logits = model(torch.randn(2, 3, 32, 32))  # [2, 10]
        ```
    """
    theirs = _Theirs(state_dict, "Spikformer")
    depth = theirs.count("block")
    family = partial(spikformer, image_size=image_size, timesteps=timesteps, depth=depth)
    sizing = ("patch_embed.proj_conv.weight", "block.0.mlp.fc1_linear.weight")
    return theirs.loaded(family, _spikformer_names(depth), heads, backend, *sizing)


def from_qkformer(
    state_dict: Mapping[str, Any],
    heads: int = 8,
    timesteps: int = 4,
    *,
    image_size: int | Sequence[int] = 32,
    backend: Backend = "auto",
) -> Network:
    """Load the weights of the authors' CIFAR model of QKFormer (Zhou et al., 2024) into ``snn.models.qkformer``.

    In the authors' third stage, the attention neuron's membrane potential passes from one sample of a batch to the
    next. Here each sample has its own, so weights that were trained there give other logits, and may need fine-tuning.
    The result and the arguments are those of ``snn.from_spikformer``.

    Example:
        ```python
        model = snn.from_qkformer(torch.load("qkformer.pth", weights_only=True), heads=8, timesteps=4)
        logits = model(torch.randn(2, 3, 32, 32))  # [2, 10]
        ```
    """
    theirs = _Theirs(state_dict, "QKFormer")
    depth = 2 + theirs.count("stage3")
    family = partial(qkformer, image_size=image_size, timesteps=timesteps, depth=depth)
    sizing = ("patch_embed1.proj_conv.weight", "stage3.0.mlp.mlp1_conv.weight")
    return theirs.loaded(family, _qkformer_names(depth), heads, backend, *sizing)


class _Theirs:
    """The authors' tensors, by their keys."""

    def __init__(self, given: Mapping[str, Any], paper: str) -> None:
        if not isinstance(given, Mapping):
            raise InputError(
                f"state_dict is a {type(given).__name__}: give the dict of tensors, as from model.state_dict() or "
                "torch.load(path, weights_only=True)."
            )
        self.tensors, self.paper = _weights_in(given), paper

    def count(self, blocks: str) -> int:
        return len({key.split(".")[1] for key in self.tensors if key.startswith(f"{blocks}.")})

    def loaded(
        self, family: Callable[..., Network], names: Names, heads: int, backend: Backend, first: str, widest: str
    ) -> Network:
        """``first`` is the key of the first convolution, and ``widest`` that of the last stage's hidden layer."""
        check_count("heads", heads)
        filters, hidden, readout = (self._tensor(key, least_axes=2) for key in (first, widest, "head.weight"))
        classes, channels = readout.shape[:2]
        with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away, and so are their draws.
            model = family(
                filters.shape[1],
                num_classes=classes,
                width=channels / SPIKFORMER_CHANNELS,
                heads=heads,
                mlp_ratio=len(hidden) / channels,
                neuron=partial(PAPER_NEURON, backend=backend),
            )
        model.to(filters.device, filters.dtype)
        left = {key for key in self.tensors if not _UNUSED.fullmatch(key)}
        for ours, theirs in (*names, ("fc.0", "head")):
            for name, target in model.get_submodule(ours).state_dict().items():
                self._copy(key := f"{theirs}.{name}", target)
                left.remove(key)
        if left:
            raise self._refusal(f"that has no {min(left)}, and leaving it out would change the result")
        return model.eval()

    def _copy(self, key: str, target: Tensor) -> None:
        """Their linear layers and 1-d convolutions are 1 x 1 convolutions here."""
        tensor = self._tensor(key, least_axes=1)
        if (*tensor.shape, *(1,) * (target.dim() - tensor.dim())) != target.shape:
            raise self._refusal(f"its {key} is {list(tensor.shape)}, but the others call for {list(target.shape)}")
        target.copy_(tensor.detach().reshape(target.shape))

    def _tensor(self, key: str, least_axes: int) -> Tensor:
        if key not in self.tensors:
            raise self._refusal(f"it lacks {key}. Its first keys are {list(self.tensors)[:3]}")
        tensor = self.tensors[key]
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dim() >= least_axes):
            raise self._refusal(f"its {key} is no floating-point tensor of {least_axes} or more axes")
        return tensor

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"state_dict is not in the layout of the {self.paper} authors' CIFAR model: {reason}.")


def _unit(ours: str, synapse: str, norm: str, number: int | str = "") -> Names:
    """A convolution, and the norm that the next neuron holds."""
    yield f"{ours}conv{number}.0", synapse
    yield f"{ours}neuron{number}.norm", norm


def _block(index: int, attention: str, inputs: str, mlp: str, kind: str) -> Names:
    for ours, theirs in (*zip(inputs, inputs, strict=True), ("out", "proj")):
        yield from _unit(f"attention{index}.branch.{ours}.", f"{attention}.{theirs}_{kind}", f"{attention}.{theirs}_bn")
    for number in (1, 2):
        yield from _unit(f"mlp{index}.branch.", f"{mlp}{number}_{kind}", f"{mlp}{number}_bn", number)


def _spikformer_names(depth: int) -> Names:
    for number, suffix in enumerate(("", "1", "2", "3"), 1):
        yield from _unit("", f"patch_embed.proj_conv{suffix}", f"patch_embed.proj_bn{suffix}", number)
    yield from _unit("position.branch.", "patch_embed.rpe_conv", "patch_embed.rpe_bn")
    for index in range(depth):
        yield from _block(index + 1, f"block.{index}.attn", "qkv", f"block.{index}.mlp.fc", "linear")


def _qkformer_names(depth: int) -> Names:
    yield from _unit("", "patch_embed1.proj_conv", "patch_embed1.proj_bn", 1)
    yield from _unit("embedding1.branch.", "patch_embed1.proj1_conv", "patch_embed1.proj1_bn")
    for stage in (1, 2, 3):
        ours, theirs = f"embedding{stage}", f"patch_embed{stage}.proj"
        yield from _unit(f"{ours}.shortcut.", f"{theirs}_res_conv", f"{theirs}_res_bn")
        if stage > 1:
            yield from _unit(f"{ours}.branch.", f"{theirs}3_conv", f"{theirs}3_bn", 1)
            yield from ((f"{ours}.branch.conv2.0", f"{theirs}4_conv"), (f"{ours}.branch.norm2", f"{theirs}4_bn"))
    for stage in (1, 2):
        yield from _block(stage, f"stage{stage}.0.tssa", "qk", f"stage{stage}.0.mlp.mlp", "conv")
    for index in range(depth - 2):
        yield from _block(index + 3, f"stage3.{index}.ssa", "qkv", f"stage3.{index}.mlp.mlp", "conv")
