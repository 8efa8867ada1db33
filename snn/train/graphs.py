"""The training step as two CUDA graphs: one for a batch's forward and backward pass, and one for the update.

Each batch is seeded before its replay, so batches that accumulate cannot share a graph. The gradients lie outside
both graphs, and all that changes from step to step reaches them as a tensor. A graph is used only once its first
replay has matched a plain call.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from snn.config.schema import Config
from snn.errors import InputError
from snn.models import Network
from snn.optim.muon import Muon
from snn.private import TreeSpec, tree_flatten, tree_unflatten
from snn.train.distributed import Processes
from snn.train.step import Measured, TrainingStep, Update
from snn.train.teacher import Teacher

_log = logging.getLogger(__name__)

T = TypeVar("T")
Tensors = Mapping[str, Sequence[Tensor]]
"""Each group is compared as one vector, and named in a refusal."""


_CURE = "Leave it out, and give another run_dir."
_ROUNDING = 1e-6  # for the scalars: a forward pass that rounded otherwise would flip spikes, and differ by far more


@dataclass(frozen=True)
class _Result:
    """A nest of scalars, with its tensors in one vector, so that a single copy saves them from the next replay."""

    numbers: Tensor
    others: list[Any]
    """The nest's leaves, with the type ``Tensor`` in each tensor's place."""
    nest: TreeSpec

    @classmethod
    def of(cls, value: Any) -> "_Result":
        leaves, nest = tree_flatten(value)
        numbers = torch.stack([leaf.double().reshape(()) for leaf in leaves if isinstance(leaf, Tensor)])
        return cls(numbers, [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], nest)

    def copy(self) -> Any:
        numbers = iter(self.numbers.clone().unbind())
        return tree_unflatten([next(numbers) if leaf is Tensor else leaf for leaf in self.others], self.nest)


class Replay(Generic[T]):
    """Calls ``function``, which changes the tensors of ``state`` in place and returns a nest of scalars.

    The scalars come back in float64. ``tolerance`` is the share by which a replay's change of the state may differ
    from a plain call's. That is refused at first, but once a graph has matched, a run goes on with plain calls.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., T],
        state: Callable[[], Tensors],
        device: torch.device,
        tolerance: float,
    ) -> None:
        self._name, self._function, self._state = name, function, state
        self._device, self._tolerance, self._stream = device, tolerance, torch.cuda.Stream(device)
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor | None], _Result] | None = None
        self._has_matched = self._suspended = False

    def warm_up(self, *inputs: Tensor | None) -> T:
        """A plain call, in which the function and CUDA's libraries may set themselves up."""
        with self._aside():
            return _Result.of(self._function(*inputs)).copy()

    def __call__(self, *inputs: Tensor | None) -> T:
        """An input that is ``None`` is so in every call."""
        if self._suspended:
            return self.warm_up(*inputs)
        if self._captured is None:
            with self._aside():
                return self._capture_and_check(inputs).copy()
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
        """Give up the graph and its memory. The next call captures anew."""
        self._captured, self._suspended = None, False

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The default stream cannot capture, and autograd and cuBLAS set themselves up for each stream."""
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)

    def _capture_and_check(self, inputs: Sequence[Tensor | None]) -> _Result:
        """The plain call comes first. What it advances in Python is then another value in the graph, and so shows."""
        state = self._state()
        before, draws = _copies(state), torch.cuda.get_rng_state(self._device)
        # A wait inside a capture would leave CUDA's generator and allocator in disorder, so it is found out here.
        with self._refusing(), _without_waiting():
            plain = _Result.of(self._function(*inputs))
        for name, tensors in self._state().items():
            if list(map(Tensor.data_ptr, tensors)) != list(map(Tensor.data_ptr, state.get(name, ()))):
                raise self._refusal(f"new tensors take the place of {name}, where a graph needs a change in place")
        if not _finite([plain.numbers, *state.get("the gradients", ())]):
            return plain  # An overflow, as in fp16's first steps, would prove nothing.
        expected, places = _copies(state), [None if tensor is None else tensor.clone() for tensor in inputs]
        graph, result = self._capture(places)
        _put_back(state, before)
        torch.cuda.set_rng_state(draws, self._device)
        graph.replay()
        differing = [name for name in state if self._differ(state[name], expected[name], before[name])]
        same = (result.others, result.nest) == (plain.others, plain.nest)
        if not (same and torch.allclose(result.numbers, plain.numbers, rtol=_ROUNDING, atol=0)):
            differing.append("what is logged")
        if not differing:
            self._captured, self._has_matched = (graph, places, result), True
            return result
        cause = f"its first replay differs from a plain step in {', '.join(differing)}"
        if not self._has_matched:
            raise self._refusal(
                f"{cause}. A graph repeats what Python counted or drew at its capture, so keep what changes in a "
                "buffer, and draw on the device"
            )
        _log.warning("In this epoch %s runs without a CUDA graph: %s.", self._name, cause)
        _put_back(state, expected)
        self._suspended = True
        return plain

    def _capture(self, inputs: Sequence[Tensor | None]) -> tuple[torch.cuda.CUDAGraph, _Result]:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, any other thread's call of CUDA would end the capture.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        with self._refusing(), _without_collecting(), capturing:
            result = _Result.of(self._function(*inputs))
        return graph, result

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            first = error.__context__ or error  # Ending a capture that has failed raises again.
            if isinstance(first, torch.OutOfMemoryError):
                raise first from None
            cause = str(first).partition("\n")[0].rstrip(".")
            raise self._refusal(f"{cause}. A step must not read from the device, or copy from the host") from error

    def _differ(self, found: Sequence[Tensor], expected: Sequence[Tensor], before: Sequence[Tensor]) -> bool:
        """Measured against the call's change, which is small beside a weight."""
        error = change = 0.0
        for ours, theirs, old in zip(found, expected, before, strict=True):
            ours, theirs, old = (tensor.detach().double() for tensor in (ours, theirs, old))
            error += float((ours - theirs).where(ours != theirs, 0).square().sum())  # An infinity equals itself.
            change += float((theirs - old).where(theirs != old, 0).square().sum())
        return not error <= self._tolerance**2 * change

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"cuda_graphs=true cannot capture {self._name}: {cause}. {_CURE}")


@contextmanager
def _without_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The collector may free an old graph or a Triton kernel, and CUDA ends a capture in which that happens."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@torch.no_grad()
def _put_back(state: Tensors, copies: Tensors) -> None:
    for name, tensors in state.items():
        for tensor, copy in zip(tensors, copies[name], strict=True):
            tensor.copy_(copy)


def _copies(state: Tensors) -> Tensors:
    return {name: [tensor.detach().clone() for tensor in tensors] for name, tensors in state.items()}


def _finite(tensors: Sequence[Tensor]) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


# The gradients of two plain steps differ too, since cuDNN may sum in any order.
_TOLERANCES = {"fp32": 1e-3, "bf16": 2e-2, "fp16": 1e-2}


class CapturedUpdate(Update):
    """The average of the weights stays outside the graph: it is one launch, whose decay changes."""

    def __init__(self, model: Network, config: Config, device: torch.device, precision: str) -> None:
        super().__init__(model, config, device, precision)
        self._device_rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in self._rates]
        self.replay = Replay("the update", self._descend_at_device_rates, self._state, device, _TOLERANCES["fp32"])
        # Any other may count its steps, or use its rate, in Python.
        known = type(self.optimizer) in (Muon, torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
        self._capturable = known and all(group["fused"] for group in self.optimizer.param_groups)
        if not self._capturable:
            _log.info("%s steps outside the CUDA graph: it is no fused optimiser.", type(self.optimizer).__name__)

    def _descend(self) -> dict[str, Tensor]:
        if not self._capturable:
            return super()._descend()
        for rate, group in zip(self._device_rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        return self.replay() if self.gradient_norms else self.replay.warm_up()

    def _descend_at_device_rates(self) -> dict[str, Tensor]:
        """Also in plain calls, so that it makes no difference where a run was resumed."""
        groups, capturing = self.optimizer.param_groups, torch.cuda.is_current_stream_capturing()
        plain = [dict(group) for group in groups]
        for group, rate in zip(groups, self._device_rates, strict=True):
            group.update(lr=rate, capturable=capturing)  # A fused optimiser only checks the flag.
        try:
            return super()._descend()
        finally:  # The logs and the checkpoints get the groups as they are in any run.
            for group, settings in zip(groups, plain, strict=True):
                group.clear()
                group.update(settings)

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

    def __init__(
        self,
        model: Network,
        config: Config,
        device: torch.device,
        precision: str,
        processes: Processes,
        teacher: Teacher | None = None,
    ) -> None:
        if processes.count > 1:
            raise InputError(
                f"cuda_graphs=true cannot capture what {processes.count} processes exchange. "
                "Add compile=true, which captures only the model, or leave it out."
            )
        super().__init__(model, config, device, precision, processes, teacher)
        self._divisor = torch.ones((), device=device)
        self._replay = Replay("the model's step", super()._learn, self._state, device, _TOLERANCES[precision])

    @contextmanager
    def epoch(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._replay.release()
            self.update.replay.release()

    def _begin(self, count: int) -> None:
        self._divisor.fill_(count)  # An epoch's last update may have fewer batches.
        self.update.optimizer.zero_grad(set_to_none=False)

    def _share(self, loss: Tensor) -> Tensor:
        return loss / self._divisor

    def _learn(self, inputs: Tensor, labels: Tensor, lengths: Tensor | None, taught: Tensor | None) -> Measured:
        measured = (self._replay if self.update.gradient_norms else self._replay.warm_up)(
            inputs, labels, lengths, taught
        )
        self.readings.counts, self.readings.fired = measured.counts, measured.fired
        return measured

    def _state(self) -> Tensors:
        buffers = {f"the buffer {name}": [buffer] for name, buffer in self.model.named_buffers()}
        return {"the weights": [*self.model.parameters()], "the gradients": _gradients(self.model), **buffers}


def _gradients(model: Network) -> list[Tensor]:
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
