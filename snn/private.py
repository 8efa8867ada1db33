"""Every private name of another library that the package uses. ``tests/test_private.py`` has a test for each.

Importing this loads nothing that ``import torch`` has not, and above all not Dynamo, which takes as long again.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

TorchBatchNorm = _BatchNorm
TorchNorm = _NormBase
"""The bases of PyTorch's batch norms, and of those and its instance norms."""

TorchDropout = nn.modules.dropout._DropoutNd

TreeSpec = _pytree.TreeSpec
tree_flatten, tree_unflatten, tree_leaves = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_leaves
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only

in_func_transform = torch._C._are_functorch_transforms_active
in_jit_trace = torch._C._is_tracing
count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes

foreach_norm, foreach_lerp, foreach_lerp_ = torch._foreach_norm, torch._foreach_lerp, torch._foreach_lerp_
"""On a card each takes one launch for a whole list of tensors."""

scaler_stages = attrgetter("_per_optimizer_states")
"""An enabled ``GradScaler``'s record, by optimiser, of how far the update under way has come."""

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module keeps its tensors and its children."""
member_tables, own_parameters = attrgetter(*MODULE_TABLES), attrgetter("_parameters")
MODULE_MACHINERY = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
"""Those and all others that PyTorch keeps in a module for itself."""
CONVOLVE = "_conv_forward"
"""A convolution's method that takes the input, the weight and the bias, and runs no hook."""


def constant_result(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compile_again_unless(holds: Callable[[], bool], what: str) -> None:
    """Inside a function of ``constant_result``: the graph that is being made serves only while ``holds()``."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def holding(builder: Any, guard: object) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["___holds()"], [what], closure_vars={"___holds": holds})

    if torch._guards.TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(holding))


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def never_compiled(function: _Function) -> _Function:
    """``torch.compiler.disable``, from the time when something else has imported Dynamo."""
    disabled: list[_Function] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not disabled:
            if not dynamo_is_loaded():
                return function(*args, **kwargs)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return cast(_Function, call)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """One that does not import Dynamo at its first operation. Enter it inside a function that is ``never_compiled``."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def eagerly() -> AbstractContextManager[Any]:
    """Compiled code runs as plain Python meanwhile. Without Dynamo there is none, and asking would import it."""
    return torch.compiler.set_stance("force_eager") if dynamo_is_loaded() else nullcontext()


def graph_loop(body: Callable[[Any, Any], Any], state: Any, sequences: Any) -> tuple[Any, Any]:
    """The last state and the stacked outputs of ``body(state, rows)``. An export keeps it as one operator."""
    from torch._higher_order_ops.scan import scan

    return scan(body, state, sequences)


def function_modes() -> list[Any]:
    """The ``TorchFunctionMode``s in force. The last sees a call first."""
    return torch.overrides._get_current_function_mode_stack()


def is_foreign_operator(function: object) -> bool:
    """Whether it is an operator that another library has registered, which shows none of its calls."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch._ops.") and not module.startswith(("torch._ops.aten", "torch._ops.snn"))


def viewed(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


schema = attrgetter("_schema")
"""Of an operator that a dispatch mode was given."""


def without_data(kind: type[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A tensor of the subclass ``kind`` that claims to be on the CPU."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("cpu"))


def pass_for_parameter(tensor: Tensor) -> None:
    """Make ``isinstance(tensor, nn.Parameter)`` true, and leave it in autograd's graph."""
    tensor._is_param = True


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_batched(tensor: Tensor) -> bool:
    """``is_grads_batched`` and ``torch.func.vmap`` each have a kind of tensor of their own."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


version: Callable[[Tensor], int] = attrgetter("_version")
"""It rises at each write in place."""


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under ``torch.func.jvp``. A custom operator would drop them."""
    return torch.autograd.forward_ad._current_level >= 0


def unpack_hook() -> Callable[[Any], Tensor] | None:
    """That of the innermost ``saved_tensors_hooks``."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[1]


running_node: Callable[[], Any] = torch._C._current_autograd_node
"""The node whose backward is running, or ``None``."""
next_node_number = torch.autograd._get_sequence_nr
node_number = methodcaller("_sequence_nr")


def forward_hooks(module: nn.Module) -> Any:
    return module._forward_hooks.values()


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


_ALL = nn.modules.module
has_global_hooks: Callable[[], Any] = _ALL._has_any_global_hook
"""Whether a hook is on all modules."""


def has_hooks(module: nn.Module, harmless: tuple[type, ...] = ()) -> bool:
    """Whether someone watches or changes this module's calls, other than by a hook of a ``harmless`` type."""
    for table in (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks):
        for hook in table.values():
            if not isinstance(hook, harmless):
                return True
    if _ALL._global_forward_hooks or _ALL._global_forward_pre_hooks:
        return True
    backward = _ALL._global_backward_hooks or _ALL._global_backward_pre_hooks
    return bool(backward) or "forward" in module.__dict__ or module._compiled_call_impl is not None


def is_bare(module: nn.Module) -> bool:
    """Whether it has no hook, ``forward`` or ``compile()`` of its own. Attributes would take thrice as long."""
    own = module.__dict__
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return not hooked and "forward" not in own and own.get("_compiled_call_impl") is None


def uncompiled(model: Any) -> Any:
    """What was given to ``torch.compile``, if ``model`` came from there."""
    return getattr(model, "_orig_mod", model)


def convolution_of(layer: Any) -> Callable[..., Tensor]:
    """A convolution layer as a function of its input, a weight and a bias."""
    return getattr(layer, CONVOLVE)


def members(module: nn.Module) -> dict[str, Any]:
    """Its own parameters, buffers and children, also those that are ``None`` or stand under two names."""
    return module._parameters | module._buffers | module._modules


def on_card(index: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call ``function`` as inside ``torch.cuda.device(index)``, which would take five more calls."""
    previous = torch.cuda._exchange_device(index)
    try:
        function(*args, **kwargs)
    finally:
        torch.cuda._maybe_exchange_device(previous)


def inductor_options() -> list[str]:
    """The keys that ``torch.compile`` takes as its ``options``."""
    from torch import _inductor

    return _inductor.list_options()


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def own_hydra(main: str, added: str | None) -> Iterator[Any]:
    """What ``hydra.main`` drives, with these sources of configs. A process has only one, and the caller may use it."""
    from hydra._internal.hydra import Hydra
    from hydra._internal.utils import create_config_search_path
    from hydra.core.config_search_path import SearchPathQuery
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobRuntime
    from hydra.version import VersionBase, setbase
    from omegaconf.basecontainer import BaseContainer

    kinds, resolvers = (GlobalHydra, HydraConfig, JobRuntime, VersionBase), dict(BaseContainer._resolvers)
    before = {kind: Singleton._instances.pop(kind) for kind in kinds if kind in Singleton._instances}
    try:
        setbase("1.3")
        search_path = create_config_search_path(main)
        if added:
            search_path.prepend("command-line", added, SearchPathQuery(provider="schema"))
        yield Hydra.create_main_hydra2("train", search_path)
    finally:
        BaseContainer._resolvers = resolvers  # Hydra replaces any of the names that it uses, such as now.
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(before)  # type: ignore[arg-type]
