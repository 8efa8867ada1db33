"""A CUDA kernel for each of PyTorch's operations: it checks and counts as a card would, then runs the CPU's."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false

from tests.standin.card import Card
from tests.standin.generators import for_kernel
from tests.standin.library import become, current_device, on_card, on_host

_COMPOSITE = ("copy_", "convolution", "convolution_backward")  # These too go straight to CUDA's code.
_NO_KERNEL = ("set_", "is_set_to", "record_stream")
_PRODUCTS = ("bmm", "baddbmm", "convolution", "convolution_backward")
_INDEXING = ("index", "index_put_", "_index_put_impl_")
_WAITING = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2", "repeat_interleave")


def register(card: Card) -> torch.library.Library:
    """The kernels last as long as the library that is returned."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each kernel that is replaced would warn.
        for full in torch._C._dispatch_get_all_op_names():
            space, _, short = full.partition("::")
            if space == "aten" and (
                short in _COMPOSITE or torch._C._dispatch_has_kernel_for_dispatch_key(full, "CUDA")
            ):
                name, _, overload = short.partition(".")
                operation = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not operation.is_view and name not in _NO_KERNEL:
                    library.impl(operation, _Kernel(card, operation), "CUDA")
        library.impl("record_stream", lambda tensor, stream: None, "CUDA")
    return library


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """As PyTorch's ``tree_map_only``, which would take most of a small step's time."""
    if isinstance(value, list | tuple):
        mapped = [map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value) if isinstance(value, Tensor) else value


class _Kernel:
    def __init__(self, card: Card, operation: OpOverload) -> None:
        self._card, self._operation, self._schema = card, operation, operation._schema
        self._name = self._schema.name.removeprefix("aten::")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        device = kwargs.get("device") or next(tensor.device for tensor in tensors if tensor.is_cuda)
        index = current_device() if device.index is None else device.index
        self._card.touched.add(index)
        if self._name == "copy_":
            self._check_copy(*args, **kwargs)
        else:
            self._check(args, tensors, torch.device("cuda", index))
        allocates = self._name.startswith("empty") or self._name == "resize_"
        if not allocates and self._name != "_local_scalar_dense" and (not tensors or any(map(Tensor.numel, tensors))):
            self._card.launch(self._name, _launches(self._name, args))
        if any(argument.name == "generator" for argument in self._schema.arguments):
            kwargs["generator"] = for_kernel(kwargs.get("generator"), index)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        originals: dict[int, Tensor] = {}

        def to_host(tensor: Tensor) -> Tensor:
            if tensor.is_cpu:  # A launch takes a number from the host by value.
                host = tensor if self._name == "copy_" else tensor.clone()
            elif tensor.untyped_storage().nbytes():
                host = on_host(tensor)
            else:  # It may be an out=, which is then resized.
                host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            originals[id(host)] = tensor
            return host

        def to_card(host: Tensor) -> Tensor:
            original = originals.get(id(host))
            if original is not None and original.shape == host.shape:
                return original
            tensor = on_card(host, index)
            if self._card.capture is not None:
                self._card.capture.allocated(tensor)
            if original is not None:
                become(original, tensor)
            return tensor if original is None else original

        args, kwargs = map_tensors(to_host, args), {key: map_tensors(to_host, value) for key, value in kwargs.items()}
        if allocates:
            result = self._compute(args, kwargs)
            return map_tensors(
                to_card, result.zero_() if self._card.skips_triton and self._name != "resize_" else result
            )
        return map_tensors(to_card, self._card.run(lambda: self._compute(args, kwargs), tensors))

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            if self._name.startswith("convolution") and args[0].dtype == torch.float64:  # cuDNN has no NHWC in double.
                return map_tensors(Tensor.contiguous, self._operation(*args, **kwargs))
            if self._card.skips_triton and self._name in _PRODUCTS and _is_slow(tensors_in(args)):
                wide = self._operation(*map_tensors(Tensor.float, args), **kwargs)
                return map_tensors(lambda tensor: tensor.to(args[0].dtype), wide)
            if self._name == "_efficientzerotensor":  # It would have no memory to relabel.
                return torch.zeros(*args, **kwargs)
            # A number that C++ had wrapped in a tensor arrives here as a number again.
            pairs = zip(args, self._schema.arguments, strict=False)
            unwrapped = any(isinstance(value, int | float) and str(formal.type) == "Tensor" for value, formal in pairs)
            return (self._operation.overloadpacket if unwrapped else self._operation)(*args, **kwargs)

    def _check_copy(self, target: Tensor, source: Tensor | float, non_blocking: bool = False) -> None:
        if isinstance(source, Tensor) and target.is_cuda != source.is_cuda and target.numel():
            host, direction = (target, "to") if source.is_cuda else (source, "from")
            if not (non_blocking and host.is_pinned()):
                self._card.sync(f"copy {direction} {'pinned' if host.is_pinned() else 'pageable'} host")

    def _check(self, args: tuple[Any, ...], tensors: list[Tensor], device: torch.device) -> None:
        indices = tensors_in(args[1]) if self._name in _INDEXING else []
        for tensor in (tensor for tensor in tensors if tensor.device != device):
            written = self._schema.is_mutable and tensor is args[0]
            if tensor.is_cpu and any(tensor is index for index in indices):
                self._card.sync("index from host")
            elif not tensor.is_cpu or tensor.dim() or written:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self._name} got {tensor.device} and {device}"
                )
        if self._name in ("_fused_adamw_", "_fused_sgd_") and not _alike([tensors for tensors in args[:3] if tensors]):
            raise RuntimeError("params, grads and their state must have same dtype, device, and layout")
        if self._name in _WAITING or any(index.dtype == torch.bool for index in indices):
            self._card.sync(self._name)


def _is_slow(factors: list[Tensor]) -> bool:
    """Most CPUs take minutes over a step's products in 16 bits. In float32, a 1 x 1 convolution could crash oneDNN."""
    return factors[0].element_size() == 2 and all(factor.shape[2:] != (1, 1) for factor in factors)


def _launches(name: str, args: tuple[Any, ...]) -> int:
    """A ``_foreach`` is one launch only for dense tensors of one type, laid out alike in all its lists."""
    if not name.startswith("_foreach"):
        return 1
    lists = [value for value in args if isinstance(value, list) and isinstance(value[0], Tensor)]
    types = [{tensor.dtype for tensor in tensors} for tensors in lists]
    scalars = {value.dtype for value in args if isinstance(value, Tensor)}
    one_type = max(map(len, types)) == 1 if name == "_foreach_copy_" else len(scalars.union(*types)) == 1
    return 1 if one_type and _alike(lists) else len(lists[0])


def _alike(lists: list[list[Tensor]]) -> bool:
    same = all(len(set(map(_layout, tensors))) == 1 for tensors in zip(*lists, strict=True))
    return same and all(map(is_non_overlapping_and_dense_or_false, lists[0]))


def _layout(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    return tuple((size, stride if size > 1 else 0) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
