"""What every reader returns: labelled samples, in memory or on disk, and how to normalise them."""

import math
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.errors import InputError
from snn.hardware import reading_threads

MEMORY_BYTES = 2 << 30
FAR = 1e4  # standard deviations from 0, at which float32 resolves a thousandth of one


@dataclass(frozen=True)
class Stream:
    """Stands for a tensor whose row ``i`` is ``read(ids[i])``. Indexing it reads nothing.

    ``identity`` is a checksum of what is known of the samples without reading them. ``threaded`` says that ``read``
    is slow and may run on several threads at once, and ``ahead`` that it may run on a thread beside the training.
    A user's dataset may do neither: it may draw random numbers, or hold a connection that belongs to one thread.
    """

    read: Callable[[int], Tensor]
    ids: Tensor
    sample_shape: tuple[int, ...]
    dtype: torch.dtype
    identity: int = 0
    threaded: bool = False
    ahead: bool = False
    in_memory: bool = False
    """Whether ``read`` only pads what is in memory already, so that keeping its results would waste that."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.ids), *self.sample_shape

    def __getitem__(self, index: Tensor | slice) -> "Stream":
        return replace(self, ids=self.ids[index])

    def followed_by(self, other: "Stream") -> "Stream":
        """Rows of ``other`` get negative ids, unless both read from one source."""
        if other.read is self.read:
            return replace(self, ids=torch.cat([self.ids, other.ids]))
        shift = int(self.ids.min().clamp_max(0)) - 1 - int(other.ids.max())
        first = shift + int(other.ids.max())

        def read(row: int) -> Tensor:
            return self.read(row) if row > first else other.read(row - shift)

        return replace(self, read=read, ids=torch.cat([self.ids, other.ids + shift]))

    def load(self) -> Tensor:
        samples, ids = torch.empty(self.shape, dtype=self.dtype, device="cpu"), self.ids.tolist()
        with ThreadPoolExecutor(reading_threads()) as pool:
            for row, sample in enumerate(pool.map(self.read, ids) if self.threaded else map(self.read, ids)):
                samples[row] = sample
        return samples

    @cached_property
    def cached(self) -> "Tensor | Stream":
        """The samples, read once, if they fit in memory; else this stream."""
        small = math.prod(self.shape) * self.dtype.itemsize <= MEMORY_BYTES
        return self.load() if small and not self.in_memory else self


def materialize(inputs: Tensor | Stream) -> Tensor:
    return inputs.load() if isinstance(inputs, Stream) else inputs


def cached(inputs: Tensor | Stream) -> Tensor | Stream:
    """As a tensor if it fits in memory. A stream is read for that only once."""
    return inputs.cached if isinstance(inputs, Stream) else inputs


def evenly_spaced(total: int, most: int) -> Tensor:
    """At most ``most`` indices, evenly spaced, since samples are often sorted by class."""
    count = min(total, most)
    return torch.arange(count, device="cpu") * total // count


def are_masks(y: np.ndarray) -> bool:
    """Whether ``y`` is ``[N, H, W]`` of so few whole numbers that they are classes, and no shades."""
    return y.ndim == 3 and y.dtype.kind in "biu" and len(np.unique(y[:: 1 + len(y) // 8])) <= 32


def are_tags(y: np.ndarray) -> bool:
    """Whether ``y`` is ``[N, K]``, with a 0 or a 1 for each of several labels."""
    return y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf" and bool(np.isin(y, (0, 1)).all())


def task_for(y: np.ndarray) -> str:
    """A sentence that names the task which has such a ``y``."""
    if y.ndim > 2:
        return "For masks, give task=segmentation. For images or other real numbers, give task=regression."
    if are_tags(y):
        return "For several labels at once, give task=multilabel."
    if y.size == len(y) and (y.dtype.kind != "f" or not (y % 1).any()):
        return "For one class each, give task=classification."
    return "For real numbers, give task=regression."


@dataclass(frozen=True)
class Origin:
    """For each sample of a split, what decides the side that it may lie on."""

    places: np.ndarray
    """Its number among all the dataset's samples, in the order of their source."""
    marks: np.ndarray
    """``[N, K]``: checksums by which it is known again. The last is the same for copies."""
    groups: np.ndarray
    """The name of its subject, speaker or the like, or an empty one."""
    validates: np.ndarray
    """Whether the data itself sets it aside for validation."""

    @staticmethod
    def of(split: "Split") -> "Origin":
        assert split.origin is not None
        return split.origin

    @classmethod
    def joined(cls, splits: "Sequence[Split]") -> "Origin":
        return cls(*(np.concatenate([getattr(split.origin, each.name) for split in splits]) for each in fields(cls)))

    @property
    def grouped(self) -> bool:
        return bool((self.groups != "").any())

    def __getitem__(self, index: np.ndarray | slice) -> "Origin":
        return Origin(*(getattr(self, each.name)[index] for each in fields(self)))


@dataclass(frozen=True)
class Split:
    """``inputs`` is ``[N, ...]``, or ``[N, T, ...]`` for a ``sequence``.

    A reader gives ``labels`` as classes, int64 ``[N]``, or as -1 where they are none. The task has the last word.
    """

    inputs: Tensor | Stream
    labels: Tensor
    sequence: bool = False
    lengths: Tensor | None = None
    """Of sequences that are padded with zeros at their ends: int64 ``[N]``."""
    each_step: bool = False
    """Whether ``labels`` is ``[N, T, ...]``."""
    y: np.ndarray | None = field(default=None, repr=False, compare=False)
    """The labels as the user gave them, until a task has read them. NaN or an empty string stands for none.

    Where padding would dwarf the labels of each step, it has an array ``[T_i, K]`` for each sequence, as an object.
    """
    origin: Origin | None = field(default=None, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample at one step."""
        return tuple(self.inputs.shape[2 if self.sequence else 1 :])

    @property
    def maps(self) -> bool:
        """Whether the labels lie over the images' pixels: masks ``[H, W]``, or real numbers ``[C, H, W]``."""
        own, image = self.labels.shape[1 + self.each_step :], self.input_shape
        return len(image) == 3 and (own[-2:] == image[1:] or len(own) == 2 + self.labels.is_floating_point())

    def select(self, index: Tensor | slice) -> "Split":
        lengths = None if self.lengths is None else self.lengths[index]
        y, origin = (
            None if each is None else each[index.numpy() if isinstance(index, Tensor) else index]
            for each in (self.y, self.origin)
        )
        return Split(self.inputs[index], self.labels[index], self.sequence, lengths, self.each_step, y, origin)  # type: ignore[arg-type]

    def where(self, chosen: np.ndarray) -> "Split":
        """The samples that are true in ``chosen``. All of them are not copied."""
        return self if chosen.all() else self.select(torch.from_numpy(np.flatnonzero(chosen)))

    def followed_by(self, other: "Split") -> "Split":
        first, second = self.inputs, other.inputs
        inputs = first.followed_by(second) if isinstance(first, Stream) else torch.cat([first, second])  # type: ignore[arg-type,list-item]
        lengths = None if self.lengths is None or other.lengths is None else torch.cat([self.lengths, other.lengths])
        y = None
        if self.y is not None and other.y is not None:
            if self.y.shape[1:] != other.y.shape[1:] or (self.y.dtype.kind in "US") != (other.y.dtype.kind in "US"):
                raise InputError("y has another form in one split than in another: give them alike.")
            y = np.concatenate([self.y, other.y])
        labels, origin = torch.cat([self.labels, other.labels]), Origin.joined([self, other])
        return Split(inputs, labels, self.sequence, lengths, self.each_step, y, origin)

    def valid_steps(self) -> Tensor:
        """``[N, T]``, false at the padding."""
        steps = torch.arange(self.inputs.shape[1], device="cpu")
        return (steps >= 0).expand(len(self), -1) if self.lengths is None else steps < self.lengths[:, None]

    def own_steps(self) -> list[np.ndarray]:
        """A ``y`` that has a row for each step, as ``[T_i, K]`` for each sequence."""
        lengths = self.valid_steps().sum(1) if self.lengths is None else self.lengths
        rows: Any = self.y
        return [row[:length].reshape(length, -1) for row, length in zip(rows, lengths.tolist(), strict=True)]

    def fingerprint(self) -> int:
        """A checksum by which a resumed run knows its data, wherever the files now lie."""
        inputs, labels = cached(self.inputs), zlib.crc32(self.labels.contiguous().numpy().data)
        if self.lengths is not None:
            labels = zlib.crc32(self.lengths.contiguous().numpy().data, labels)
        if isinstance(inputs, Stream) and not inputs.in_memory:
            probes = inputs[evenly_spaced(len(self), 64)].load()  # Reading all would take an epoch.
            which = zlib.crc32(inputs.ids.contiguous().numpy().data, inputs.identity)
            return zlib.crc32(probes.numpy().data, which) ^ labels
        for block in map(inputs.read, inputs.ids.tolist()) if isinstance(inputs, Stream) else [inputs]:
            rounded = block.float() if block.dtype == torch.float64 else block
            labels = zlib.crc32(rounded.contiguous().numpy().data, labels)
        return labels

    def sketch(self) -> np.ndarray:
        """Numbers that rounding hardly moves: the labels, and for many samples a projection beside their norm."""
        wave, rows = np.cos(np.arange(math.prod(self.inputs.shape[1:]))), evenly_spaced(len(self), 1 << 13)[:, None]
        may_draw = isinstance(self.inputs, Stream) and not (self.inputs.ahead or self.inputs.in_memory)
        samples = (materialize(self.inputs[row]).double().numpy().ravel() for row in rows if not may_draw)
        return np.append(self.labels.numpy(), [complex(x @ wave, np.linalg.norm(x)) for x in samples])


@dataclass(frozen=True)
class Preprocess:
    """``(x - mean) / std`` for each channel, as float32. ``axes`` follow the channels: 2 in images, 0 in vectors.

    ``pixels`` are uint8, and are divided by 255 first. Anything else, such as counts of events, is given as floats.

    The rest says how files became such inputs, and is no part of this function. ``bits`` is the depth at which grey
    images of over 8 bits were read. ``transposed`` marks a run on EMNIST as it is stored, and not upright.
    ``features`` names the columns of a table that the channels come from.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    pixels: bool = True
    axes: int = 2
    bits: int | None = field(default=None, compare=False)
    transposed: bool = field(default=False, compare=False)
    features: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def fitted(cls, split: Split, *, pixels: bool) -> "Preprocess":
        """With the mean and the deviation of up to 1,024 samples. A constant channel is only centred."""
        count = min(1024, 1 + (1 << 24) // math.prod(split.inputs.shape[1:]))
        chosen = split.select(evenly_spaced(len(split), count))
        samples = materialize(chosen.inputs)[... if split.lengths is None else chosen.valid_steps()]
        values = samples.numpy().astype(np.float64) / (255 if pixels else 1)
        axes = len(split.input_shape) - 1
        values = np.moveaxis(values, -1 - axes, 0).reshape(split.input_shape[0], -1)
        std = np.where(np.ptp(values, axis=1) > 0, values.std(1), 1)
        return cls(tuple(values.mean(1).tolist()), tuple(std.tolist()), pixels, axes)

    @classmethod
    def unchanged(cls, input_shape: tuple[int, ...]) -> "Preprocess":
        """For spikes and events, whose zeros must stay zeros."""
        return cls((0.0,) * input_shape[0], (1.0,) * input_shape[0], pixels=False, axes=len(input_shape) - 1)

    @property
    def is_far(self) -> bool:
        """A channel that lies far from 0, as Unix time does, must be centred before it is rounded to float32."""
        return any(abs(centre) > FAR * spread for centre, spread in zip(self.mean, self.std, strict=True))

    def described(self) -> dict[str, object]:
        """For whoever feeds an exported model: the fields, with those about files only where they are set."""
        return {key: value for key, value in asdict(self).items() if value or key in ("pixels", "axes")}

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.on(inputs.device)(inputs)

    def constants(self, device: torch.device) -> Tensor:
        """The mean and the standard deviation, stacked, each shaped to broadcast against inputs."""
        return torch.tensor([self.mean, self.std], dtype=torch.float32, device=device).view(2, -1, *[1] * self.axes)

    def on(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """The same function with its constants already on ``device``, so that a call copies nothing there."""
        mean, std = self.constants(device)
        exact = torch.tensor(self.mean, dtype=torch.float64, device=device).view(mean.shape) if self.is_far else None

        def normalise(inputs: Tensor) -> Tensor:
            # Either mistake would pass in silence: the type by a wrong scale, one channel by broadcasting.
            typed = inputs.dtype == torch.uint8 if self.pixels else inputs.is_floating_point()
            if not typed or inputs.dim() <= self.axes or inputs.shape[-1 - self.axes] != len(self.mean):
                kind = "torch.uint8 pixels from 0 to 255" if self.pixels else "floats in the training data's units"
                raise InputError(
                    f"Cannot preprocess {inputs.dtype} input of shape {list(inputs.shape)}: "
                    f"give {kind}, of shape [..., {len(self.mean)}{', H, W' if self.axes else ''}]."
                )
            if exact is not None and inputs.dtype == torch.float64:
                return (inputs - exact).float().div_(std)
            return (inputs.float() / (255 if self.pixels else 1)).sub_(mean).div_(std)

        return normalise


@dataclass(frozen=True)
class Dataset:
    """A training and a test split, as ``from_arrays`` and ``from_samples`` make them.

    Samples that are set aside for validation lie in ``train``, and their origin says so.
    ``classes[label]`` is a label's name; they are empty until a task has read labels that are no plain classes.
    ``note`` is what the user should see before any score. ``reread`` gives the same files as a model with that
    preprocessing has seen them, where there is more than one way to read them.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    preprocess: Preprocess
    note: str = ""
    reread: "Callable[[Preprocess], Dataset] | None" = field(default=None, repr=False, compare=False)
    names: Sequence[str] | None = None
    """What the user calls the classes, or a regression's targets."""
    columns: Sequence[str] | None = None
    """The names of the table's columns that ``y`` came from."""
    test_fraction: float | None = None
    """Set if the data has no test split of its own, so that ``test`` was drawn, and may be drawn again."""
    series: bool = False
    """Whether each sample is a window that begins where the one before it ends."""
    least_std: float | None = None
    """Set if ``preprocess`` was measured on ``train``, with deviations of at least this."""
    unfilled: Sequence[np.ndarray] = field(default=(), repr=False, compare=False)
    """If some sequences begin with gaps, whose filling depends on the splits: each, by its place, with NaN there."""
    uncut_steps: int | None = None
    """Set if ``timesteps`` has cut events off: how many steps would keep all."""
    learnt: Any = field(default=None, repr=False, compare=False)
    """Once it has been split for a run, that run's ``Learnt``."""
    whole: tuple[int, ...] = ()
    """Once it has been split for a fold, its fingerprints from before, which all folds share."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample at one step."""
        return self.train.input_shape

    @property
    def splits(self) -> tuple[Split, Split]:
        return self.train, self.test

    def map(self, change: Callable[[Split], Split], **facts: Any) -> "Dataset":
        """With both splits changed, and with other ``facts``."""
        return replace(self, train=change(self.train), test=change(self.test), **facts)

    def measured(self, least_std: float = 0.0, **facts: Any) -> "Dataset":
        """With the mean and the deviation of its training samples, and with other ``facts`` of the preprocessing."""
        preprocess, train = replace(self.preprocess, **facts), self.train
        own = train if train.origin is None else train.where(~train.origin.validates)
        fitted = Preprocess.fitted(own, pixels=preprocess.pixels)
        std = tuple(max(std, least_std) for std in fitted.std)
        return replace(self, preprocess=replace(preprocess, mean=fitted.mean, std=std), least_std=least_std)

    def noted(self, note: str, **changes: Any) -> "Dataset":
        """With ``note`` after its own."""
        return replace(self, note=f"{self.note} {note}".strip(), **changes)
