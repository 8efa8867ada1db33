"""CIFAR's Python version: pickles, read without importing or calling anything that they name.

NumPy's own constructors trust a pickle's flags and can build object arrays. So the names that an array needs
map to the stand-ins below, which only keep its bytes for ``np.frombuffer``.
"""

import io
import pickle
from typing import Any

import numpy as np

from snn.data.io.cifar_binary import PIXELS
from snn.data.io.integrity import damaged


class _Dtype:
    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.code, self.byte_order = _text(code), "="

    def __setstate__(self, state: tuple) -> None:
        self.byte_order = _text(state[1])


class _Array:
    def __init__(self, *placeholder: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        _, self.shape, self.dtype, self.fortran, self.content = state

    def to_numpy(self) -> np.ndarray:
        flat = np.frombuffer(self.content, self.dtype.byte_order + self.dtype.code)
        return flat.reshape(self.shape, order="F" if self.fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, dtype, order == "F", content))
    return array


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.replace("numpy._core", "numpy.core"), name:
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return _Array
            case "numpy", "dtype":
                return _Dtype
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _from_buffer(*arguments)
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, content: _from_buffer(content, dtype, (), "C").to_numpy().item()
            case "_codecs", "encode":  # how Python 3 writes bytes under protocol 2
                return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no array needs")


def read_pickle(file: str, content: bytes, label_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Pixels ``[N, 3072]`` and labels."""
    try:
        batch = {_text(key): value for key, value in _Unpickler(io.BytesIO(content), encoding="bytes").load().items()}
        pixels, labels = (
            value.to_numpy() if isinstance(value, _Array) else np.array(value)
            for value in (batch["data"], batch[label_key])
        )
    except Exception as error:  # a broken pickle can raise nearly anything
        raise damaged(file, f"is cut short, or is not a CIFAR batch ({type(error).__name__}: {error})") from error
    if pixels.dtype != np.uint8 or pixels.shape[1:] != (PIXELS,):
        raise damaged(file, f"has {pixels.dtype} data of shape {list(pixels.shape)}, not uint8 [N, {PIXELS}]")
    if labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise damaged(file, f"has {label_key} that are not a list of whole numbers")
    return pixels, labels
