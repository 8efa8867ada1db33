"""The statistics of all norms in a model: taking them over all processes, and measuring them anew."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from snn.errors import InputError
from snn.layers.checks import check_tensor, with_the_same_axes
from snn.layers.introspection import PARALLEL, evaluating, unwrapped
from snn.layers.norms import StatisticsNorm, pooled
from snn.layers.over_time import OverTime
from snn.layers.state import has_state
from snn.private import TorchBatchNorm
from snn.surrogate import working_dtype


def synchronize_norms(model: nn.Module, process_group: "dist.ProcessGroup | None" = None) -> nn.Module:
    """Synchronise batch normalisation across processes, for distributed data-parallel training.

    The batch norms, ``snn``'s and PyTorch's, then take their training statistics over the batches of all processes,
    as ``nn.SyncBatchNorm`` does. The model is changed in place, and returned.

    Args:
        model: Any module.
        process_group: The processes to synchronise. By default all of them.

    Example:
        ```python
        torch.distributed.init_process_group()  # in a script that torchrun starts
        model = snn.synchronize_norms(snn.models.vgg9_bntt())
        model = nn.parallel.DistributedDataParallel(model)
        ```
    """
    if not dist.is_initialized():
        raise InputError(
            "synchronize_norms has no processes to join: start the program with torchrun, and call "
            "torch.distributed.init_process_group first."
        )
    gather_with(model, partial(_Gather.apply, process_group) if dist.get_world_size(process_group) > 1 else None)
    return model


def gather_with(model: nn.Module, gather: Callable[[Tensor], Tensor] | None) -> None:
    """Have the batch norms join their statistics through ``gather``, or with ``None`` no longer."""
    for name, norm in model.named_modules(prefix="model"):
        if isinstance(norm, StatisticsNorm):
            norm.gather = gather
        elif isinstance(norm, TorchBatchNorm) and not isinstance(norm, nn.SyncBatchNorm):
            if getattr(norm.forward, "func", None) is _normalize_together:
                del norm.forward
            if gather is None:
                continue
            if getattr(norm.forward, "__func__", None) is not TorchBatchNorm.forward:
                raise InputError(
                    f"{name}, a {type(norm).__name__}, has a forward of its own, which cannot take its statistics over "
                    "all processes. Use snn.BatchNorm, or PyTorch's plain class."
                )
            norm.forward = partial(_normalize_together, norm, gather)  # type: ignore[method-assign]


def _normalize_together(norm: Any, gather: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """PyTorch's batch norm over all processes. Its ``SyncBatchNorm`` does not run on the CPU."""
    if not norm.training:
        return TorchBatchNorm.forward(norm, x)
    rows = x.to(working_dtype(x)).movedim(1, -1)
    var, mean = torch.var_mean(rows.flatten(0, -2), 0, correction=0)
    everyone = gather(torch.stack([mean, var, torch.full_like(mean, x.numel() // len(mean))]))
    counts = everyone[:, 2].detach()
    mean, var = pooled(everyone[:, 0], everyone[:, 1], counts)
    if norm.running_mean is not None:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            weight = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
            norm.running_mean += weight * (mean - norm.running_mean)
            norm.running_var += weight * (var * counts.sum(0) / (counts.sum(0) - 1) - norm.running_var)
    y = (rows - mean) * (var + norm.eps).rsqrt()
    y = y if norm.weight is None else y * norm.weight
    return (y if norm.bias is None else y + norm.bias).movedim(-1, 1).to(x.dtype)


class _Gather(torch.autograd.Function):
    """Stack one tensor from each process. A slice's gradient is the sum of what all processes send back to it."""

    @staticmethod
    def forward(ctx: Any, group: "dist.ProcessGroup | None", own: Tensor) -> Tensor:
        everyone = own.new_zeros(dist.get_world_size(group), *own.shape)
        everyone[dist.get_rank(group)] = own
        dist.all_reduce(everyone, group=group)
        ctx.group = group
        return everyone

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=ctx.group)
        return None, grad[dist.get_rank(ctx.group)]


@torch.no_grad()
def recalibrate_norms(
    model: nn.Module,
    batches: Iterable[Tensor | Sequence[Tensor]],
    *,
    batch_axis: int | None = None,
    lengths: Iterable[Tensor] | None = None,
) -> None:
    """Recompute the running statistics of all batch normalisation layers in ``model``, PyTorch's too, from data.

    Use it when the running statistics no longer fit the weights, as after weight averaging. The batches are joined
    into one, so each norm gets exactly the statistics that it meets on them in eval mode. Dropout is off during the
    pass, and afterwards every module is in the mode that it was in.

    Args:
        model: Any module, also inside ``AveragedModel``, ``DistributedDataParallel`` or ``torch.compile``.
        batches: Inputs, or pairs that begin with one, as a ``DataLoader`` gives them. They must fit in memory at once.
        batch_axis: The axis of the samples: 0 for ``[B, ...]``, or 1 for ``[T, B, ...]``. Only a module with a
            ``forward`` of your own needs it.
        lengths: For padded sequences, a tensor ``[B]`` of lengths for each batch.

    Example:
        ```python
        model = snn.models.mlp(20, (), hidden=[16]).eval()
        snn.recalibrate_norms(model, torch.randn(64, 20).split(16))
        ```
    """
    model = unwrapped(model, AveragedModel, *PARALLEL)
    inputs, padding = join_batches(model, batches, batch_axis, lengths)
    norms = tracking_norms(model)
    with measuring(model, norms):
        model(inputs.to(norms[0].running_mean.device) if norms else inputs, **padding)


def tracking_norms(model: nn.Module) -> list[Any]:
    """The batch norms that have running statistics, PyTorch's too."""
    return [norm for norm in model.modules() if isinstance(norm, TorchBatchNorm) and norm.running_mean is not None]


def tensor_shapes(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, list[int]]:
    """The shapes that must agree for ``model`` to load ``state_dict``. A norm that pools takes any number of rows."""
    modules = model.named_modules(remove_duplicate=False)
    pooling = [name for name, norm in modules if isinstance(norm, StatisticsNorm) and norm.pools]
    free = {f"{name}.running_{kind}".removeprefix(".") for name in pooling for kind in ("mean", "var")}
    return {key: list(getattr(value, "shape", ()))[-(key in free) :] for key, value in state_dict.items()}


@contextmanager
def measuring(model: nn.Module, norms: Sequence[Any]) -> Iterator[None]:
    """Eval mode, but ``norms`` take the statistics of what they meet, and keep them: of several calls, the mean."""
    before = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    with evaluating(model), ExitStack() as undo:
        for norm in norms:
            undo.callback(setattr, norm.train(), "momentum", norm.momentum)
            if isinstance(norm, StatisticsNorm):
                undo.callback(setattr, norm, "_averaged", norm._averaged)
                norm.momentum, norm._averaged = None, Counter()
            else:
                undo.enter_context(norm.register_forward_pre_hook(partial(_weigh_call, itertools.count(1))))
        try:
            yield
        except BaseException:  # Half of the norms with new statistics would fit neither.
            for buffer, old in before:
                buffer.copy_(old)
            raise


def _weigh_call(numbers: Iterator[int], norm: Any, args: object) -> None:
    """A user's loop over time calls one norm at every step."""
    norm.momentum = 1 / next(numbers)


def join_batches(
    model: nn.Module, batches: Iterable[Any], axis: int | None, lengths: Iterable[Any] | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """One batch of all their samples, and the keywords that tell ``model`` of its padding."""
    if isinstance(batches, Tensor):
        raise InputError("batches is one tensor: give a list of batches, such as [x], or a DataLoader.")
    inputs = [batch[0] if type(batch) in (tuple, list) else batch for batch in batches]
    if not inputs:
        raise InputError("batches is empty: give one batch or more. An iterator serves only once.")
    for batch in inputs:
        check_tensor(model, batch)
    padding = {} if lengths is None else {"lengths": torch.cat([torch.as_tensor(each) for each in lengths])}
    if len(inputs) == 1:
        return inputs[0], padding
    if padding:
        steps = max(map(len, inputs))
        inputs = [torch.cat([batch, batch.new_zeros(steps - len(batch), *batch.shape[1:])]) for batch in inputs]
    try:
        return torch.cat(inputs, _batch_axis(model) if axis is None else axis), padding
    except (RuntimeError, IndexError) as error:
        raise InputError(f"batches cannot be joined into one: {error}") from None


def _batch_axis(model: nn.Module) -> int:
    if (shape := getattr(model, "input_shape", None)) is not None and has_state(model):  # a Network
        return -len(shape) - 1
    if any(has_state(layer) or isinstance(layer, OverTime) for layer in with_the_same_axes(model)):
        return 1
    raise InputError(
        f"batch_axis is needed, since snn cannot tell where {type(model).__name__} takes its samples: give 0 for "
        "[B, ...], or 1 for [T, B, ...]."
    )
