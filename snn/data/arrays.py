"""A dataset from what a user holds: images, feature vectors or sequences of either, and their labels.

What NumPy would drop, or fail on, is refused for what it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from snn.data.dataset import FAR, Dataset, Split, are_tags, task_for
from snn.data.ragged import as_objects, in_rows, is_wasteful, padded, unpadded
from snn.data.splits.making import SPLITS, assembled
from snn.errors import InputError, check_choice

Parts = Mapping[str, Any]
"""Something for each of those ``SPLITS`` that the data has."""
Layout = Literal["auto", "NF", "NHW", "NCHW", "NHWC", "NTF", "NCT", "NTCHW", "NTHWC"]
LAYOUT_NAMES = {
    "NF": "feature vectors",
    "NHW": "grey images",
    "NCHW": "images with channels first",
    "NHWC": "images with channels last",
    "NTF": "sequences of feature vectors",
    "NCT": "sequences with their steps last",
    "NTCHW": "sequences of frames with channels first",
    "NTHWC": "sequences of frames with channels last",
}
_SPELT = {"train": "training", "val": "validation", "test": "test"}


def from_arrays(
    x_train: Any,
    y_train: Any,
    x_test: Any = None,
    y_test: Any = None,
    *,
    x_val: Any = None,
    y_val: Any = None,
    groups: Any = None,
    test_fraction: float = 0.2,
    layout: Layout = "auto",
    classes: Sequence[str] | None = None,
    timesteps: int | None = None,
) -> Dataset:
    """Build a dataset for ``snn.fit`` from NumPy arrays, tensors or pandas tables, or from lists of sequences.

    The task decides what ``y`` means: classes (integers, names or one-hot rows), rows of 0 and 1, masks ``[N, H, W]``,
    or real numbers of any shape. For a target at each time step, give ``[N, T, ...]``, or a list of ``[T_i, ...]``.

    Args:
        x_train: The training inputs ``[N, ...]``, or a list of sequences ``[T_i, ...]`` of unequal length.
        y_train: Their targets.
        x_test: The test inputs, in the same layout. Without them, ``test_fraction`` of the training set is held out.
        y_test: Their targets.
        x_val: The validation inputs. Without them, ``data.val_fraction`` of the training set is held out.
        y_val: Their targets.
        groups: For each sample its subject, speaker or the like, of which none will lie in two splits. Those of the
            training samples come first, then those of any validation and test samples.
        test_fraction: The fraction that is held out when there is no ``x_test``.
        layout: The inputs' axes, such as ``"NTF"``: N samples, T time steps, C channels, H height, W width and F
            features. ``"auto"`` infers them, and refuses a shape that can be read in several ways.
        classes: The names of the labels 0, 1, 2 and so on, or of a regression's targets.
        timesteps: If given, sequences of equal length must have this many steps, and others at most this many.

    Example:
        ```python
        x, y = torch.randn(100, 20, 12), torch.arange(100) % 3  # 100 sequences of 20 steps and 12 features
        data = snn.data.from_arrays(x[:80], y[:80], x[80:], y[80:], layout="NTF", classes=["rest", "walk", "run"])
        ```
    """
    check_choice("layout", layout, get_args(Layout))
    x, y = (
        {name: part for name, part in zip(SPLITS, parts, strict=True) if part is not None}
        for parts in ((x_train, x_val, x_test), (y_train, y_val, y_test))
    )
    if lone := sorted(x.keys() ^ y.keys()) or ["train"] * ("train" not in x):
        raise InputError(f"x_{lone[0]} and y_{lone[0]} go together: give both.")
    (x, features), (y, targets) = _by_name("x", x), _by_name("y", y)
    # What is computed from a column keeps its name, so the values decide.
    shared = [name for name in targets if name in getattr(x["train"], "columns", ())]
    given = {name: y["train"][name] if hasattr(y["train"], "columns") else y["train"] for name in shared}
    if both := [name for name in shared if np.array_equal(x["train"][name], given[name])]:
        raise InputError(
            f"{both[0]} is a column of both x and y, so each sample would hold its own answer: drop it from x."
        )
    if layout == "NCT":
        x, layout = {name: steps_first(f"x_{name}", inputs) for name, inputs in x.items()}, "NTF"
    lengths = {length for inputs in x.values() for length in item_lengths(inputs) or ()}
    # As arrays, the sequences of each split may have one length, and not the same.
    lengths |= {inputs.shape[1] for inputs in x.values() if "T" in layout and getattr(inputs, "ndim", 0) == len(layout)}
    if len(lengths) > 1 and (layout == "auto" or "T" in layout):
        dataset = from_sequences(x, y, timesteps, layout, classes, groups=groups, test_fraction=test_fraction)
    else:
        x = {name: _numbers(f"x_{name}", inputs) for name, inputs in x.items()}
        axes = _choose_axes(x["train"], layout, timesteps)
        note = f"x_train {list(x['train'].shape)} is read as {LAYOUT_NAMES[axes]} ({axes})." * (layout == "auto")
        dataset = _dataset(x, y, {}, axes, classes, timesteps, groups=groups, test_fraction=test_fraction).noted(note)
    return replace(dataset, preprocess=replace(dataset.preprocess, features=features))


def _by_name(key: str, parts: Parts) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Tables, or lists of them, with the columns in the first one's order; and their names, if they have any."""
    first = parts["train"][0] if item_lengths(parts["train"]) else parts["train"]
    is_series = key == "y" and isinstance(getattr(first, "name", None), str)
    columns = list(getattr(first, "columns", [first.name] if is_series else ()))

    def ordered(table: Any, split: str) -> Any:
        own = list(getattr(table, "columns", columns))
        if not hasattr(first, "columns") or own == columns or (key == "y" and len(own) == len(columns) == 1):
            return table
        if odd := [name for name in (*columns, *own) if (columns.count(name), own.count(name)) != (1, 1)]:
            raise InputError(
                f"The column {odd[0]!r} must be once in both {key}_train and {key}_{split}: give them alike."
            )
        return table[columns]

    parts = {
        split: [ordered(each, split) for each in part]
        if isinstance(part, list | tuple) and hasattr(first, "columns")
        else ordered(part, split)
        for split, part in parts.items()
    }
    return parts, tuple(columns) if all(isinstance(name, str) for name in columns) else ()


def steps_first(name: str, inputs: Any) -> Any:
    """``[N, C, T]``, or a list of ``[C, T_i]``, with the two axes of each sample swapped."""
    samples = [as_array(name, each) for each in inputs] if item_lengths(inputs) else as_array(name, inputs)
    if not len(samples) or np.ndim(samples[0]) != 2:
        raise InputError(f"{name} does not fit the layout NCT: give each sample as [channels, steps].")
    return [each.T for each in samples] if isinstance(samples, list) else samples.swapaxes(1, 2)


def from_sequences(
    x: Parts,
    y: Parts,
    timesteps: int | None,
    layout: Layout = "auto",
    classes: Sequence[str] | None = None,
    **splitting: Any,
) -> Dataset:
    """``from_arrays`` for lists of sequences, whether their lengths differ or not. ``assembled`` gets ``splitting``."""
    try:  # No generator is used up.
        lengths = {name: [len(item) for item in inputs] if len(inputs) else [] for name, inputs in x.items()}
    except TypeError:
        raise InputError("x_train or x_test is no list of sequences: give each sample as [steps, features].") from None
    if empty := [name for name, own in lengths.items() if not own]:
        raise InputError(f"The {_SPELT[empty[0]]} split has no sequence: add some.")
    longest = [max(own) for own in lengths.values()]
    widths = [n for labels in y.values() for n in getattr(labels, "shape", ())[1:2]]
    if len(set(longest)) > 1 and widths == longest:  # Each split's labels are padded to its own longest sequence.
        y = {name: unpadded(as_labels("y", labels), lengths[name]) for name, labels in y.items()}
    steps, shortest = max(longest), min(map(min, lengths.values()))
    sizes = {name: item_lengths(labels) for name, labels in y.items()}
    x = {name: _numbers(f"x_{name}", np.concatenate(_alike(f"x_{name}", each))[None]) for name, each in x.items()}
    if sizes == lengths or any(len(set(each or ())) > 1 for each in sizes.values()):
        y = {name: _steps_of(f"y_{name}", labels, lengths[name]) for name, labels in y.items()}
        y = {name: as_objects(own) if is_wasteful(lengths) else padded(own, steps) for name, own in y.items()}
    axes = "NTF" if layout == "auto" and x["train"].ndim == 3 else _choose_axes(x["train"], layout, timesteps)
    if "T" not in axes:
        raise InputError("The samples differ in their first axis, so they are no images of one size: resize them.")
    dataset = _dataset(x, y, lengths, axes, classes, timesteps, **splitting)
    note = f"The sequences have {shortest:,} to {steps:,} steps of {list(dataset.input_shape)}."
    return dataset.noted(note if shortest < steps else "")


def _alike(name: str, sequences: Any) -> list[np.ndarray]:
    """Each as ``[T_i, ...]``. A sequence of plain numbers has one feature."""
    arrays = [as_array(f"{name}[{index}]", item) for index, item in enumerate(sequences)]
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    for index, array in enumerate(arrays):
        if len(array) == 0:
            raise InputError(f"{name}[{index}] has no steps: drop it.")
        if array.shape[1:] != arrays[0].shape[1:]:
            shapes = f"{list(arrays[0].shape)} and {list(array.shape)}"
            raise InputError(f"{name} has samples of several shapes, such as {shapes}: give each as [steps, features].")
    return arrays


def _steps_of(name: str, labels: Any, lengths: Sequence[int]) -> list[np.ndarray]:
    """``[T_i, K]`` for each sequence, with NaN or an empty string for none."""
    arrays = [as_labels(f"{name}[{index}]", item, whole=False) for index, item in enumerate(labels)]
    if len(arrays) != len(lengths):
        raise InputError(f"There are {len(lengths):,} sequences, but {name} has {len(arrays):,}: give one for each.")
    for index, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
        if len(array) != length:
            raise InputError(f"{name}[{index}] has {len(array)} values, but its sequence has {length}: give as many.")
    named = {array.dtype.kind in "US" for array in arrays if not is_missing(array).all()}
    if len(named) > 1:
        raise InputError(f"{name} holds names in some sequences and numbers in others: give one kind.")
    kind, fill = (str, "") if True in named else (float, np.nan)
    return _alike(name, [np.full(each.shape, fill) if is_missing(each).all() else each.astype(kind) for each in arrays])


def check_steps(dataset: Dataset, timesteps: int | None) -> Dataset:
    """Sequences of one length have ``timesteps`` steps, and others at most as many."""
    steps, unequal = max(split.inputs.shape[1] for split in dataset.splits), dataset.train.lengths is not None
    if dataset.train.sequence and timesteps and (steps > timesteps if unequal else steps != timesteps):
        raise InputError(f"The longest sequence has {steps} steps, but timesteps={timesteps}: give timesteps={steps}.")
    return dataset


def _dataset(
    x: Parts, y: Parts, lengths: Parts, axes: str, names: Sequence[str] | None, timesteps: int | None, **splitting: Any
) -> Dataset:
    """Where there are ``lengths``, each of ``x`` is ``[1, all their steps, ...]``."""
    columns, first = [str(name) for name in getattr(y["train"], "columns", ())] or None, x["train"]
    ragged = bool(lengths) and is_wasteful(lengths)  # Labels for each step are then read already, as objects.
    y = {
        name: own if ragged and isinstance(own, np.ndarray) and item_lengths(own) else as_labels(f"y_{name}", own)
        for name, own in y.items()
    }
    for name, inputs in x.items():
        samples, count = len(lengths.get(name, inputs)), len(y[name]) if y[name].ndim else 0
        if count != samples:
            raise InputError(f"x_{name} has {samples:,} samples but y_{name} has {count:,}: put samples first.")
        shapes = [each.shape[2 if lengths else 1 :] for each in (first, inputs)]
        if shapes[0] != shapes[1] or (first.dtype.kind == "f") != (inputs.dtype.kind == "f"):
            raise InputError(
                f"x_train has {first.dtype} {list(shapes[0])} but x_{name} has {inputs.dtype} {list(shapes[1])}: "
                "give their samples one shape and one type."
            )
    (numbers, classes), sequence = _as_classes(y, names), "T" in axes
    as_bytes = all(inputs.dtype.kind in "iu" and inputs.min() >= 0 and inputs.max() <= 255 for inputs in x.values())
    if as_bytes or all(inputs.dtype == bool for inputs in x.values()):
        kind: type = np.uint8
    else:
        kind = np.float64 if _lies_far(_channels_first(first, axes), axes) else np.float32
    parts = {}
    for name, given in x.items():
        inputs = torch.from_numpy(np.require(_channels_first(given, axes), kind, ["C", "W"]))
        own = torch.tensor(lengths[name], device="cpu") if lengths else None
        parts[name] = Split(
            in_rows(inputs[0], name, lengths) if lengths else inputs, numbers[name], sequence, own, y=y[name]
        )
    dataset = replace(assembled(parts, classes, **splitting), names=names, columns=columns)
    if not (sequence and _counts_events(first)):
        dataset = dataset.measured(pixels=as_bytes and "H" in axes and not sequence)
    return check_steps(dataset, timesteps)


def _numbers(name: str, values: Any) -> np.ndarray:
    x = as_array(name, values)
    if x.dtype == object and (odd := [value for value in x.flat if not isinstance(value, Real | np.bool_)]):
        raise InputError(f"{name} holds {odd[0]!r:.60}, which is no number: encode it, fill it in, or drop it.")
    if x.dtype.kind not in "biuf" or x.size == 0 or not 2 <= x.ndim <= 5:
        raise InputError(f"{name} is {x.dtype} {list(x.shape)}: give real numbers in 2 to 5 axes, none of them empty.")
    if x.dtype.kind == "f" and not max(-float(x.min()), float(x.max())) <= float(np.finfo(np.float32).max):
        raise InputError(f"{name} holds NaN, or a value that is infinite in float32: fill in or drop those samples.")
    return x


def _choose_axes(x: np.ndarray, layout: str, timesteps: int | None) -> str:
    possible = [axes for axes in LAYOUT_NAMES if len(axes) == x.ndim]
    if layout in possible:
        return layout
    if layout == "auto" and len(likely := [axes for axes in possible if _is_likely(x, axes, timesteps)]) == 1:
        return likely[0]
    cause = "which can be read in more than one way" if layout == "auto" else f"which does not fit the layout {layout}"
    choices = ", or ".join(f"data.layout={axes} for {LAYOUT_NAMES[axes]}" for axes in possible)
    raise InputError(
        f"x_train has the shape {list(x.shape)}, {cause}. Give {choices}. In Python, that is from_arrays(layout=...)."
    )


def _is_likely(x: np.ndarray, axes: str, timesteps: int | None) -> bool:
    if "C" in axes and "H" in axes:
        return x.shape[axes.index("C")] <= 4
    # Three axes could be either. Only squares of bright bytes, as in Keras's mnist.npz, are plainly pictures.
    picture = axes == "NHW" and x.dtype == np.uint8 and x.shape[1] == x.shape[2] != timesteps and x.max() > 127
    return bool(picture) or axes == "NF"


def _channels_first(x: np.ndarray, axes: str) -> np.ndarray:
    return x[:, None] if axes == "NHW" else np.moveaxis(x, -1, -3) if axes.endswith("C") else x


def _probes(x: np.ndarray) -> np.ndarray:
    """About a million values, from all over the samples, or the steps of ``[1, steps, ...]``."""
    stride = 1 + x.size // 2**20
    return x[::stride] if len(x) > 1 else x[:, ::stride]


def _lies_far(x: np.ndarray, axes: str) -> bool:
    """Whether float32 would blur a channel, which varies little beside its mean."""
    if np.can_cast(x.dtype, np.float32):
        return False
    values = np.moveaxis(_probes(x), 1 + ("T" in axes), -1).astype(np.float64)
    values = values.reshape(-1, values.shape[-1])
    return bool(((np.ptp(values, axis=0) > 0) & (np.abs(values.mean(0)) > FAR / 2 * values.std(0))).any())


def _counts_events(x: np.ndarray) -> bool:
    """Spikes, or counts of them: whole numbers, of which many are 0 and no other is commoner than 1."""
    if x.min() < 0 or (x.dtype.kind == "f" and any((sample % 1).any() for sample in x)):
        return False
    values, counts = np.unique(_probes(x), return_counts=True)
    sparse = values[0] == 0 and 4 * counts[0] >= counts.sum()
    return bool(x.max() <= 1 or (sparse and values[1:].size and values[1 + counts[1:].argmax()] == 1))


def as_floats(x: np.ndarray) -> np.ndarray:
    """A copy for ``Preprocess``, which rounds to float32 only once it has centred what needs that."""
    return np.array(x, np.float32 if np.can_cast(x.dtype, np.float32) else np.float64, order="C")


def as_array(name: str, values: Any) -> np.ndarray:
    """Arrays, tensors, lists, and whatever has ``__array__``, as pandas's tables do."""
    refuse_packed(name, values)
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked values: fill them in with its filled(), or drop those samples.")
    if hasattr(values, "toarray") or (isinstance(values, torch.Tensor) and values.layout != torch.strided):
        raise InputError(f"{name} is sparse or nested: give it as a dense array of one shape.")
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has samples of several shapes: pad or cut them to one.") from None
    if array.dtype.kind == "c":
        raise InputError(f"{name} is complex: give its magnitude, or its real and imaginary parts as two channels.")
    # A table whose columns differ in type gives objects, and so do h5py's strings.
    if array.dtype == object and any(all(isinstance(v, kind) for v in array.flat) for kind in (Real | np.bool_, bytes)):
        return np.array(array.tolist())
    return array


def refuse_packed(name: str, values: Any) -> None:
    if isinstance(values, PackedSequence):
        raise InputError(f"{name} is a PackedSequence: give pad_packed_sequence(..., batch_first=True)[0].")


def item_lengths(values: Any) -> list[int] | None:
    """The items' lengths, if ``values`` is a list of sequences and no array of one shape."""
    objects = getattr(getattr(values, "dtype", None), "kind", None) == "O" and values.ndim == 1
    listed = objects or isinstance(values, list | tuple)
    if not listed or hasattr(values, "batch_sizes") or len(values) == 0:  # A PackedSequence is a tuple.
        return None
    nested = all(isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0 for item in values)
    return [len(item) for item in values] if nested else None


def as_labels(name: str, values: Any, *, whole: bool = True) -> np.ndarray:
    """Numbers or strings. ``None``, pandas's NA, and a NaN among strings become that kind's mark for none.

    Only a step may have none: ``values`` are those of a ``whole`` split, or else of one sequence.
    """
    labels = as_array(name, values)
    if labels.dtype.kind == "U" and isinstance(values, list | tuple):  # NumPy has spelt each NaN out.
        given = np.array(values, object)
    elif (given := labels).dtype != object:
        return labels
    gaps = np.array([each is None or type(each).__name__ == "NAType" or each != each for each in given.flat], bool)
    if whole and labels.ndim == 1 and gaps.any():
        raise InputError(f"{name}[{gaps.argmax()}] has no label: give it one, or drop that sample.")
    if len(named := {isinstance(label, str) for label in labels.flat[~gaps]}) > 1:
        raise InputError(f"{name} holds both names and numbers: give one kind.")
    fill = "" if True in named or labels.dtype != object else np.nan
    return np.array(np.where(gaps.reshape(labels.shape), fill, labels).tolist())


def is_missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "US":
        return np.char.str_len(labels) == 0
    return np.isnan(labels) if labels.dtype.kind == "f" else np.zeros(labels.shape, bool)


def encode_labels(train: Any, test: Any, names: Sequence[str] | None = None) -> tuple[Tensor, Tensor, tuple[str, ...]]:
    """Both splits' class numbers, and the classes."""
    numbers, classes = number_classes({"train": train, "test": test}, names)
    return numbers["train"], numbers["test"], classes


def _as_classes(y: Parts, names: Sequence[str] | None) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    try:
        return number_classes(y, names)
    except InputError:
        if y["train"].ndim == 1 and y["train"].dtype.kind in "US":
            raise
        # They may suit another task, and classification gives this message. No loss takes -1 for a class.
        return {name: torch.full((len(labels),), -1, device="cpu") for name, labels in y.items()}, ()


def label_fields(y: Parts, names: Sequence[str] | None) -> tuple[dict[str, dict[str, Any]], tuple[str, ...]]:
    """For a reader of samples: each split's ``labels``, with its ``y`` unless they are plain classes; and those."""
    y = {name: as_array(f"The {_SPELT[name]} split's column of labels", own) for name, own in y.items()}
    plain = y["train"].ndim == 1 and y["train"].dtype.kind != "f"
    numbers, classes = (number_classes if plain else _as_classes)(y, names)
    return {name: {"labels": numbers[name], "y": None if plain else y[name]} for name in y}, classes


def number_classes(y: Parts, names: Sequence[str] | None = None) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Each split's class numbers, and the classes: ``names``, or else the distinct training labels in order."""
    y = {split: _flat(labels, _SPELT[split]) for split, labels in y.items()}
    known = np.unique(y["train"]).tolist()
    if y["train"].dtype.kind == "S":  # Checkpoints rely on this order.
        known.sort(key=lambda label: label.decode("utf-8", "replace"))
    y, known = {split: _text(labels) for split, labels in y.items()}, _text(np.array(known)).tolist()
    if names is not None:
        known = list(names) if y["train"].dtype.kind == "U" else list(range(len(names)))
    numbers = {label: number for number, label in enumerate(known)}
    for split, labels in y.items():
        if unknown := [label for label in np.unique(labels).tolist() if label not in numbers]:
            lacking = "the training split lacks" if names is None else f"is not among the {len(names)} named classes"
            raise InputError(
                f"The {_SPELT[split]} split has the class {unknown[0]!r}, which {lacking}: add it, or remove it."
            )
    own = {split: torch.tensor([numbers[each] for each in y[split].tolist()], device="cpu").long() for split in y}
    return own, tuple(map(class_name, known if names is None else names))


def class_name(label: object) -> str:
    """Text that can be printed. A byte that is not UTF-8, in a label or a folder's name, becomes ``\\xe9``."""
    raw = label if isinstance(label, bytes) else str(label).encode("utf-8", "surrogateescape")
    return raw.decode("utf-8", "backslashreplace")


def _text(labels: np.ndarray) -> np.ndarray:
    return np.char.decode(labels, "utf-8", "surrogateescape") if labels.dtype.kind == "S" else labels


def _flat(values: Any, split: str) -> np.ndarray:
    labels = as_array(f"The {split} split's column of labels", values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif are_tags(labels) and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return labels
    if labels.ndim == 1 and labels.dtype.kind in "biuf" and np.isfinite(labels).all() and not (labels % 1).any():
        return labels.astype(np.int64)
    raise InputError(
        f"The {split} labels ({labels.dtype}, of shape {list(labels.shape)}) are not classes: "
        f"give each sample a whole number, a name or a one-hot row. {task_for(labels)}"
    )
