"""The training step as two CUDA graphs: one for a batch's forward and backward pass, and one for the update.

Each batch is seeded before its replay, so batches that accumulate cannot share a graph. The gradients lie outside
both graphs, and all that changes from step to step reaches them as a tensor. A graph is used only once its first
replay has matched a plain call.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from unittest.mock import patch

import torch
from torch import Size, Tensor

from snn.config.schema import Config
from snn.data import Batches
from snn.errors import InputError
from snn.models import Network
from snn.optim.muon import Muon
from snn.optim.schedules import TorchSchedule
from snn.private import TreeSpec, scaler_stages, tree_flatten, tree_leaves, tree_map, tree_unflatten
from snn.train.step import Measured, TrainingStep, Update

_log = logging.getLogger(__name__)

T = TypeVar("T")
Tensors = Mapping[str, Sequence[Tensor]]
"""Each group is compared as one vector, and named in a refusal."""

_ROUNDING = 1e-6  # for the scalars: a forward pass that rounded otherwise would flip spikes, and differ by far more
_FEWEST_BATCHES = 10  # in an epoch: capturing and checking take as long as several plain steps
_ROOM = 3  # times the memory in use must be free: the check copies all state twice, and a graph keeps its own


def captures(config: Config, train: Batches, on_step: bool) -> bool:
    """Whether to replay graphs of the step. Only ``true`` does so with the user's code, which may change in Python."""
    if config.compile or train.device.type != "cuda":
        return False
    if config.cuda_graphs != "auto":
        return config.cuda_graphs
    fixed = train.alike and train.world_size == 1 and not getattr(config.rule.function, "writes", False)
    if not fixed or config.trainer.measure_memory or train.steps < _FEWEST_BATCHES:
        return False
    if on_step or config.request.module is not None or any(part is not config.dataset for part in config.own_parts):
        _log.info("If your code does the same in every step, cuda_graphs=true may train several times as fast.")
        return False
    return True


@dataclass(frozen=True)
class _Result:
    """A nest, with its tensors in one vector, so that a single copy saves them from the next replay."""

    numbers: Tensor
    others: list[Any]
    """The nest's leaves, with its shape in each tensor's place."""
    nest: TreeSpec

    @classmethod
    def of(cls, value: Any) -> "_Result":
        leaves, nest = tree_flatten(value)
        numbers = torch.cat([leaf.double().flatten() for leaf in leaves if isinstance(leaf, Tensor)])
        return cls(numbers, [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves], nest)

    def copy(self) -> Any:
        parts = iter(self.numbers.clone().split([leaf.numel() for leaf in self.others if type(leaf) is Size]))
        return tree_unflatten([next(parts).view(x) if type(x) is Size else x for x in self.others], self.nest)


@dataclass
class Replay(Generic[T]):
    """Calls ``function``, which changes the tensors of ``state`` in place and returns a nest of sums.

    Its tensors come back in float64. ``tolerance`` is the share by which a replay's change of the state may differ
    from a plain call's. Where a graph cannot serve, plain calls do, unless it ``insists`` and none has matched yet.
    """

    name: str
    function: Callable[..., T]
    state: Callable[[], Tensors]
    device: torch.device
    tolerance: float
    insists: bool

    def __post_init__(self) -> None:
        self._stream = torch.cuda.Stream(self.device)
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor | None], _Result] | None = None
        self._has_matched = self.suspended = False

    def __call__(self, *inputs: Tensor | None, plain: bool) -> T:
        """In a ``plain`` call CUDA's libraries may set themselves up. An input that is ``None`` is so in every call."""
        if plain or self._captured is None:
            if not (plain or self.suspended or self.insists or _has_room(self.device)):
                self._suspend("too little of the card's memory is free")
            # The default stream cannot capture, and autograd and cuBLAS set themselves up for each stream.
            main, plain = torch.cuda.current_stream(self.device), plain or self.suspended
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                value = (_Result.of(self.function(*inputs)) if plain else self._capture_and_check(inputs)).copy()
            main.wait_stream(self._stream)
            return value
        graph, places, result = self._captured
        for place, tensor in zip(places, inputs, strict=True):
            if place is None or tensor is None:
                continue
            if (place.shape, place.dtype) != (tensor.shape, tensor.dtype):
                raise self._refusal(f"its input was {list(place.shape)}, and is now {list(tensor.shape)}")
            place.copy_(tensor)
        graph.replay()
        return result.copy()

    def release(self) -> None:
        """Give up the graph and its memory. The next call captures anew, unless the very first has failed."""
        self._captured, self.suspended = None, self.suspended and not self._has_matched

    def _capture_and_check(self, inputs: Sequence[Tensor | None]) -> _Result:
        """The plain call comes first. What it advances in Python is then another value in the graph, and so shows."""
        state = tree_map(Tensor.detach, self.state())
        before, draws = tree_map(Tensor.clone, state), torch.cuda.get_rng_state(self.device)

        def rewind() -> None:
            _put_back(state, before)
            torch.cuda.set_rng_state(draws, self.device)

        try:  # A wait inside a capture would leave CUDA's generator and allocator in disorder, so it is found out here.
            with _no_waiting():
                plain = _Result.of(self.function(*inputs))
        except RuntimeError as error:
            self._suspend(error)
        if self.suspended:  # Only now is the failed call's memory free.
            rewind()
            return _Result.of(self.function(*inputs))
        for name, tensors in self.state().items():
            if list(map(Tensor.data_ptr, tensors)) != list(map(Tensor.data_ptr, state.get(name, ()))):
                self._suspend(f"new tensors take the place of {name}, where a graph needs a change in place")
                return plain
        if not all(tensor.isfinite().all() for tensor in (plain.numbers, *state["the gradients"])):
            return plain  # An overflow, as in fp16's first steps, would prove nothing.
        expected, graph = tree_map(Tensor.clone, state), torch.cuda.CUDAGraph()
        places = [None if tensor is None else tensor.clone() for tensor in inputs]
        try:
            # In the default mode, any other thread's call of CUDA would end the capture.
            with _no_collecting(), torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                result = _Result.of(self.function(*places))
        except RuntimeError as error:
            self._suspend(error)
            return plain
        rewind()
        graph.replay()
        # Measured against the call's change, which is small beside a weight.
        limits = {name: self.tolerance * _distance(expected[name], before[name]) for name in state}
        differing = [name for name in state if not _distance(state[name], expected[name]) <= limits[name]]
        same = (result.others, result.nest) == (plain.others, plain.nest)
        if not (same and torch.allclose(result.numbers, plain.numbers, rtol=_ROUNDING, atol=0)):
            differing.append("what is logged")
        if not differing:
            self._captured, self._has_matched = (graph, places, result), True
            return result
        self._suspend(
            f"its first replay differs from a plain step in {', '.join(differing)}. A graph repeats what Python "
            "counted or drew at its capture, so keep what changes in a buffer, and draw on the device"
        )
        _put_back(state, expected)
        return plain

    def _suspend(self, cause: str | RuntimeError) -> None:
        refuses = self.insists and not self._has_matched
        if isinstance(cause, RuntimeError):
            first = cause.__context__ or cause  # Ending a capture that has failed raises again.
            cause = str(first).partition("\n")[0].partition(". ")[0].rstrip(".")
            if not isinstance(first, torch.OutOfMemoryError):
                cause += ". A step must not read from the device, or copy from the host"
            elif refuses:
                raise first from None
        if refuses:
            raise self._refusal(cause)
        span = "In this epoch" if self._has_matched else "From now on"
        level = logging.WARNING if self.insists else logging.INFO
        _log.log(level, "%s %s runs without a CUDA graph: %s.", span, self.name, cause)
        self.suspended = True

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"cuda_graphs=true cannot capture {self.name}: {cause}. Leave it out, and give another run_dir."
        )


def _has_room(device: torch.device) -> bool:
    return torch.cuda.mem_get_info(device)[0] >= _ROOM * torch.cuda.memory_reserved(device)


@contextmanager
def _no_collecting() -> Iterator[None]:
    """The collector may free an old graph or a Triton kernel, and CUDA would then end the capture."""
    with ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield


@contextmanager
def _no_waiting() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_set_sync_mode, torch.cuda.get_sync_debug_mode())
        _set_sync_mode("error")
        yield


def _set_sync_mode(mode: int | str) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode(mode)


def _put_back(state: Tensors, copies: Tensors) -> None:
    for tensor, copy in zip(tree_leaves(state), tree_leaves(copies), strict=True):
        tensor.copy_(copy)


def _distance(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """An infinity equals itself."""
    differences = ((a.double() - b.double()).where(a != b, 0) for a, b in zip(ours, theirs, strict=True))
    return sum(float(difference.square().sum()) for difference in differences) ** 0.5


# The gradients of two plain steps differ too, since cuDNN may sum in any order.
_TOLERANCES = {"fp32": 1e-3, "bf16": 2e-2, "fp16": 1e-2}


class CapturedUpdate(Update):
    """The average of the weights stays outside the graph: it is one launch, whose decay changes."""

    def __init__(self, model: Network, config: Config, device: torch.device, precision: str) -> None:
        super().__init__(model, config, device, precision)
        self._device_rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in self.rates]
        checks = _TOLERANCES["fp32"], config.demands_graphs
        self.replay = Replay("the update", self._descend_at_device_rates, self._state, device, *checks)
        # Any other may count its steps, or use its rate, in Python.
        known = type(self.optimizer) in (Muon, torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
        cycles = config.scheduler.is_own and isinstance(config.scheduler.build(), TorchSchedule)
        self._capturable = known and not cycles and all(group["fused"] for group in self.optimizer.param_groups)
        if not self._capturable:
            cause = "the scheduler may change its momentum" if cycles else "it is no fused optimiser"
            _log.info("%s steps outside the CUDA graph: %s.", type(self.optimizer).__name__, cause)

    def _descend(self) -> dict[str, Tensor]:
        if not self._capturable:
            return super()._descend()
        for rate, group in zip(self._device_rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        return self.replay(plain=not self.gradient_norms)

    def _descend_at_device_rates(self) -> dict[str, Tensor]:
        """Also in plain calls, so that it makes no difference where a run was resumed."""
        capturing = torch.cuda.is_current_stream_capturing()  # A fused optimiser only checks the flag.
        with ExitStack() as undo:  # The logs and the checkpoints get the groups as they are in any run.
            for group, rate in zip(self.optimizer.param_groups, self._device_rates, strict=True):
                undo.enter_context(patch.dict(group, lr=rate, capturable=capturing))
            if self.scaler.is_enabled():  # After a capture that fails half-way, it would refuse the next update.
                undo.callback(scaler_stages(self.scaler).clear)
            return super()._descend()

    def _state(self) -> Tensors:
        state: dict[str, list[Tensor]] = {"the weights": [*self._parameters.values()]}
        state["the gradients"] = _gradients(self._model)
        for values in self.optimizer.state.values():
            for key, tensor in values.items():
                state.setdefault(f"the optimiser's {key}", []).append(tensor)
        return state | {"the loss scale": [value for value in vars(self.scaler).values() if isinstance(value, Tensor)]}


class CapturedStep(TrainingStep):
    """A process's first update is plain. Each epoch then captures anew, since Python may change the model between."""

    update: CapturedUpdate
    _update_type = CapturedUpdate

    def __post_init__(self) -> None:
        if self.processes.count > 1:
            raise InputError(
                f"cuda_graphs=true cannot capture what {self.processes.count} processes exchange. "
                "Add compile=true, which captures only the model, or leave it out."
            )
        super().__post_init__()
        self._divisor = torch.ones((), device=self.device)
        checks = _TOLERANCES[self.precision], self.config.demands_graphs
        self._replay = Replay("the model's step", super()._learn, self._state, self.device, *checks)

    @property
    def repeats(self) -> bool:
        return not self._replay.suspended

    def end_epoch(self) -> None:
        self._replay.release()
        self.update.replay.release()

    def _begin(self, count: int) -> None:
        self._divisor.fill_(count)  # An epoch's last update may have fewer batches.
        self.update.optimizer.zero_grad(set_to_none=False)

    def _share(self, loss: Tensor) -> Tensor:
        return loss / self._divisor

    def _learn(self, inputs: Tensor, labels: Tensor, lengths: Tensor | None, taught: Tensor | None) -> Measured:
        measured = self._replay(inputs, labels, lengths, taught, plain=not self.update.gradient_norms)
        self.readings.counts = measured.counts
        return measured

    def _state(self) -> Tensors:
        buffers = {f"the buffer {name}": [buffer] for name, buffer in self.model.named_buffers()}
        return {"the weights": [*self.model.parameters()], "the gradients": _gradients(self.model), **buffers}


def _gradients(model: Network) -> list[Tensor]:
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
