"""The statistics of all norms in a model: taking them over all processes, and measuring them anew."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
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
from snn.layers.norms import StatisticsNorm
from snn.layers.over_time import OverTime
from snn.layers.state import has_state
from snn.private import TorchBatchNorm


def synchronize_norms(model: nn.Module, process_group: "dist.ProcessGroup | None" = None) -> nn.Module:
    """Synchronise batch normalisation across processes, for distributed data-parallel training.

    ``snn``'s norms then take their training statistics over the batches of all processes, as PyTorch's do after
    ``nn.SyncBatchNorm.convert_sync_batchnorm``. The model is changed in place, and returned.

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
    together = dist.get_world_size(process_group) > 1
    for norm in model.modules():
        if isinstance(norm, StatisticsNorm):
            norm.gather = partial(_Gather.apply, process_group) if together else None
        elif isinstance(norm, TorchBatchNorm) and not isinstance(norm, nn.SyncBatchNorm):
            warnings.warn(
                f"{type(norm).__name__} keeps each process's own statistics. Give the snn.OverTime that holds it to "
                "nn.SyncBatchNorm.convert_sync_batchnorm, or use snn.BatchNorm.",
                stacklevel=2,
            )
    return model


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


@contextmanager
def measuring(model: nn.Module, norms: Sequence[Any]) -> Iterator[None]:
    """Eval mode, but ``norms`` take the statistics of what they meet, and keep them: of several calls, the mean."""
    before = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    with evaluating(model), ExitStack() as undo:
        for norm in norms:
            undo.callback(setattr, norm.train(), "momentum", norm.momentum)
            if isinstance(norm, StatisticsNorm):
                norm.momentum, norm._averaged = None, [0] * len(norm._averaged)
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
