"""Other programs' files. Those of the authors of BNTT, Spikformer and QKFormer are loaded.

Any other is refused by its name, so that a sound one is never called damaged.
"""

import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.errors import InputError, check_count, check_positive, check_range
from snn.files import read_tensors
from snn.layers.encoders import PoissonEncoder
from snn.models import Network, qkformer, spikformer, vgg9_bntt, vgg11_bntt
from snn.models.transformers import PAPER_NEURON, SPIKFORMER_CHANNELS
from snn.neurons.base import MIN_THRESHOLD
from snn.neurons.lif import LIF
from snn.ops.backend import Backend

_EXPORT = "snn exports such files, but reads none. Give the run folder that it came from, or run it"
_WEIGHTS = "Build its model in Python, and load the weights with model.load_state_dict."
_RUN = "Give a run folder, or its best.pt."
_PAPER_LEAKS = {10: 0.95, 100: 0.99}  # BNTT's, by the number of classes.

# By a pattern for the first bytes, or for an entry of a zip archive.
_HEADS = {
    rb"\x89HDF\r\n\x1a\n.*\0node\0": "a NIR graph. Name it *.nir for a command, or give it to snn.from_nir.",
    rb"\x89HDF\r\n\x1a\n": f"an HDF5 file. {_RUN}",
    rb'.{4}\0{4}\{"': f"a safetensors file: weights without a config. {_WEIGHTS}",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": f"an ONNX model. {_EXPORT} in ONNX Runtime.",
    rb"\x93NUMPY": f"a NumPy array. {_RUN}",
}
_ENTRIES = {
    r"[^/]*/archive_format": f"a torch.export program (pt2). {_EXPORT} with torch.export.load.",
    r"[^/]*/constants\.pkl": f"a TorchScript model, which torch.jit.load runs. {_RUN}",
    r".*\.npy": f"an archive of NumPy arrays. {_RUN}",
}


def read_any_dict(path: Path) -> dict[str, Any]:
    """The dict that any program gave ``torch.save``. A file in another known format is refused by that name."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(4096)
        kinds = [kind for pattern, kind in _HEADS.items() if re.match(pattern, head, re.DOTALL)]
        with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            kinds += [kind for pattern, kind in _ENTRIES.items() if any(re.fullmatch(pattern, name) for name in names)]
        if kinds:
            raise InputError(f"{path} is no checkpoint, but {kinds[0]}")
    # Scripts often save a score as a NumPy scalar, whose module differs between NumPy 1 and 2.
    scalars = [(np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    dtypes = [type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8")]
    return read_tensors(path, [*scalars, np.dtype, *dtypes])


def refusal_of(path: Path, contents: Mapping[str, Any]) -> InputError:
    """For a dict that another program gave ``torch.save``."""
    nested = [value for value in contents.values() if _is_state_dict(value)]
    keys = [str(key).removeprefix("module.") for weights in (contents, *nested) for key in weights]
    if contents.keys() == {"global_step", "state_dict", "accuracy"} or "bntt1.0.running_mean" in keys:
        kind = (
            "one of the BNTT authors' script. Load it in Python with snn.from_bntt(path), and score it "
            "with snn.analysis.measure_errors."
        )
    elif _is_state_dict(contents):
        kind = f"a plain state_dict: weights without a config. {_WEIGHTS}"
    elif nested:
        kind = f"another program's, with a state_dict inside. {_WEIGHTS}"
    else:
        kind = f"some other dict from torch.save. {_RUN}"
    return InputError(f"{path} is no snn checkpoint, but {kind}")


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(entry, Tensor) for entry in value.values())


def from_bntt(
    source: Mapping[str, Any] | str | os.PathLike[str],
    leak: float | None = None,
    *,
    image_size: int | Sequence[int] | None = None,
    backend: Backend = "auto",
) -> Network:
    """Load a checkpoint of the authors of batch normalisation through time (BNTT; Kim and Panda, 2021).

    Args:
        source: The authors' checkpoint file, or its contents.
        leak: The membrane potential's decay per step, which the checkpoint does not hold. The default is the
            paper's: 0.95 for 10 classes, and 0.99 for 100. For any other number, give it.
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


def _convert(
    theirs: dict[str, Tensor], leak: float | None, size: int | Sequence[int] | None, backend: Backend
) -> Network:
    family, convolutions = (vgg11_bntt, 8) if "conv8.weight" in theirs else (vgg9_bntt, 7)
    layers = [(f"conv{i}", f"bntt{i}") for i in range(1, convolutions + 1)] + [("fc1", "bntt_fc")]
    first, readout = theirs["conv1.weight"], theirs.pop("fc2.weight")
    if (leak := _PAPER_LEAKS.get(len(readout)) if leak is None else leak) is None:
        raise InputError(
            f"The checkpoint does not hold its leak, and the paper has none for {len(readout)} classes. Give the one "
            "that it was trained with, as leak=."
        )
    check_range("leak", leak, 0, 1)
    steps = 1
    while f"bntt1.{steps}.running_mean" in theirs:
        steps += 1
    if size is None:
        pixels = theirs["fc1.weight"].shape[1] // len(theirs["conv7.weight"])
        size = 32 if family is vgg11_bntt else 8 * math.isqrt(pixels)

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
    return _transformer(state_dict, "Spikformer", heads, backend, image_size=image_size, timesteps=timesteps)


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
    return _transformer(state_dict, "QKFormer", heads, backend, image_size=image_size, timesteps=timesteps)


def _transformer(state_dict: Mapping[str, Any], paper: str, heads: int, backend: Backend, **options: Any) -> Network:
    if not isinstance(state_dict, Mapping):
        raise InputError(
            f"state_dict is a {type(state_dict).__name__}: give the dict of tensors, as from model.state_dict() or "
            "torch.load(path, weights_only=True)."
        )
    check_count("heads", heads)
    tensors = _weights_in(state_dict)
    unfit = f"state_dict is not in the layout of the {paper} authors' CIFAR model"

    def tensor(key: str, least_axes: int) -> Tensor:
        if key not in tensors:
            raise InputError(f"{unfit}: it lacks {key}. Its first keys are {list(tensors)[:3]}.")
        value = tensors[key]
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.dim() >= least_axes):
            raise InputError(f"{unfit}: its {key} is no floating-point tensor of {least_axes} or more axes.")
        return value.detach()

    family, names, earlier_blocks, last_stage, stem, mlp = _PAPERS[paper]
    depth = earlier_blocks + len({key.split(".")[1] for key in tensors if key.startswith(f"{last_stage}.")})
    sizing = (f"{stem}.proj_conv", f"{last_stage}.0.mlp.{mlp}", "head")
    filters, hidden, readout = (tensor(f"{layer}.weight", 2) for layer in sizing)
    classes, channels = readout.shape[:2]
    options |= {"depth": depth, "width": channels / SPIKFORMER_CHANNELS, "mlp_ratio": len(hidden) / channels}
    neuron = partial(PAPER_NEURON, backend=backend)
    with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away, and so are their draws.
        model = family(filters.shape[1], num_classes=classes, heads=heads, neuron=neuron, **options)
    model.to(filters.device, filters.dtype)
    left = {key for key in tensors if not _UNUSED.fullmatch(key)}
    for ours, theirs in (*names(depth), ("fc.0", "head")):
        for key, target in model.get_submodule(ours).state_dict(prefix=f"{theirs}.").items():
            shape, wanted = list(tensor(key, 1).shape), list(target.shape)
            if shape + [1] * (len(wanted) - len(shape)) != wanted:  # Their linear layers are 1 x 1 convolutions here.
                raise InputError(f"{unfit}: its {key} is {shape}, but the others call for {wanted}.")
            target.copy_(tensor(key, 1).reshape(wanted))
            left.remove(key)
    if left:
        raise InputError(f"{unfit}: that has no {min(left)}, and leaving it out would change the result.")
    return model.eval()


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


# The blocks before the last stage, and their names of that stage, of the stem and of a block's hidden layer.
_PAPERS: dict[str, tuple[Callable[..., Network], Callable[[int], Names], int, str, str, str]] = {
    "Spikformer": (spikformer, _spikformer_names, 0, "block", "patch_embed", "fc1_linear"),
    "QKFormer": (qkformer, _qkformer_names, 2, "stage3", "patch_embed1", "mlp1_conv"),
}
