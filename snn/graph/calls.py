"""Following the calls of PyTorch's functions that a model makes: what each one does, and which module made it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snn.layers.introspection import Observer
from snn.private import function_modes


class Role(Flag):
    """What an operator does with the tensors that it is given."""

    SYNAPSE = auto()
    CONTRACTION = auto()
    """A sum of products, as in attention. Each spike of one factor adds the other's values."""
    OTHER_PRODUCTS = auto()
    ADD, SUBTRACT, MULTIPLY, DIVIDE, AND = auto(), auto(), auto(), auto(), auto()
    RESHAPE, COPY, MOVE = auto(), auto(), auto()
    CONFORM = auto()
    """It takes only the type or the shape of a second tensor."""
    JOIN, LINEAR, MAXIMUM = auto(), auto(), auto()
    READ = auto()
    """It hands values to Python."""
    UNKNOWN = auto()

    SUM_OF_PRODUCTS = SYNAPSE | CONTRACTION | OTHER_PRODUCTS
    REARRANGE = RESHAPE | COPY | MOVE | CONFORM


def _on_any_axes(*names: str) -> list[str]:
    return [f"{name}{axes}d" for name in names for axes in (1, 2, 3)]


OPERATORS: dict[Role, Sequence[str]] = {
    Role.SYNAPSE: ("linear", *_on_any_axes("conv", "conv_transpose")),
    Role.CONTRACTION: ("matmul", "rmatmul", "mm", "bmm", "einsum"),
    Role.OTHER_PRODUCTS: (
        *("bilinear", "convolution", "conv_tbc", "deform_conv2d", "mv", "dot", "vdot", "vecdot", "multi_dot", "inner"),
        *("outer", "kron", "addmm", "addbmm", "baddbmm", "addmv", "addr", "sparse_mm", "tensordot", "cdist"),
        *("cosine_similarity", "scaled_dot_product_attention", "multi_head_attention_forward", "flex_attention"),
        *(f"{kind}{cell}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")),
    ),
    Role.ADD: ("add", "iadd", "radd"),
    Role.SUBTRACT: ("sub", "isub"),
    Role.MULTIPLY: ("mul", "imul", "rmul", "multiply"),
    Role.DIVIDE: ("div", "truediv", "itruediv"),
    Role.AND: ("and", "iand", "logical_and", "bitwise_and"),
    Role.RESHAPE: ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    Role.COPY: ("contiguous", "clone", "detach", "data", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    Role.MOVE: (
        *("expand", "repeat", "repeat_interleave", "tile", "permute", "transpose", "swapaxes", "movedim", "t", "T"),
        *("mT", "flip", "roll", "pad", "unfold", "getitem", "select", "index_select", "gather", "narrow", "chunk"),
        *("split", "unbind", "pixel_shuffle", "pixel_unshuffle", "zeros_like", "new_zeros"),
    ),
    Role.CONFORM: ("to", "type_as", "view_as", "reshape_as", "expand_as"),
    Role.JOIN: ("cat", "concat", "concatenate", "stack"),
    Role.LINEAR: ("sum", "mean", "neg", "interpolate", *_on_any_axes("avg_pool", "adaptive_avg_pool")),
    Role.MAXIMUM: ("amax", *_on_any_axes("max_pool", "adaptive_max_pool")),
    Role.READ: ("item", "bool", "int", "tolist", "numpy", "array", "equal", "allclose"),
}
_ROLES = {name: role for role, names in OPERATORS.items() for name in names}


def name_of(function: object) -> str:
    """The same for a function, a method, a property, an operator and their forms in place."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return name_of(getattr(function, "__self__", None))
    return name.partition(".")[0].strip("_").removeprefix("linalg_")


def role_of(function: object) -> Role:
    if getattr(function, "__name__", "") == "__float__":  # Its name is that of the cast.
        return Role.READ
    return _ROLES.get(name_of(function), Role.UNKNOWN)


def tensors_in(value: Any) -> list[Tensor]:
    """Those of a call's arguments or of its result."""
    if isinstance(value, Tensor):
        return [value]
    values = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return [tensor for each in values for tensor in tensors_in(each)]


class Place(NamedTuple):
    """A call of a module that has not returned yet."""

    path: str
    module: nn.Module
    inputs: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return self.path or type(self.module).__name__


class Follower(TorchFunctionMode):
    """A mode that knows which module it is in, among those that it was told to ``follow``. The innermost is last."""

    def __init__(self, *places: Place) -> None:
        super().__init__()
        self.places = list(places)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def enter(self, place: Place) -> None:
        self.places.append(place)

    def leave(self, output: Any) -> None:
        self.places.pop()

    @contextmanager
    def at_depth(self, depth: int | None) -> Iterator[None]:
        """Be in force with so many modes beneath, which see a call later. With ``None``, not be in force."""
        before = next((number for number, mode in enumerate(function_modes()) if mode is self), None)
        self._move_to(depth)
        try:
            yield
        finally:
            self._move_to(before)

    def _move_to(self, depth: int | None) -> None:
        wanted = [mode for mode in function_modes() if mode is not self]
        if depth is not None:
            wanted.insert(depth, self)
        for mode in function_modes():  # The base's methods only pop and push, whatever a subclass adds.
            TorchFunctionMode.__exit__(mode, None, None, None)
        for mode in wanted:
            TorchFunctionMode.__enter__(mode)


def follow(
    path: str, module: nn.Module, find: Callable[[nn.Module], Follower], fuses: bool = False, **options: bool
) -> ExitStack:
    """Tell ``find(module)`` of each call of ``module``, until the result is closed.

    Args:
        fuses: Whether a container may still fuse the module, and so hide its calls.
        options: For ``register_forward_hook``.
    """
    hooks, enter = ExitStack(), (Observer if fuses else partial)(_enter, find, path)
    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
    hooks.enter_context(module.register_forward_hook(Observer(_leave, find), **options))
    return hooks


def _enter(find: Callable[[nn.Module], Follower], path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    find(module).enter(Place(path, module, (*args, *kwargs.values())))


def _leave(find: Callable[[nn.Module], Follower], module: nn.Module, args: object, output: Any) -> None:
    # A fused synapse calls only its forward hooks, and so does a module whose earlier hook raised.
    if (follower := find(module)).places and follower.places[-1].module is module:
        follower.leave(output)
