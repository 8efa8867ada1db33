"""From what a user holds to a NumPy array. What NumPy would drop, or fail on, is refused for what it is."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from snn.errors import InputError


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
