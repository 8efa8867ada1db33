"""One update of the weights."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from snn.config.schema import Config
from snn.hardware import autocast
from snn.models import Network
from snn.optim.average import update_average
from snn.train.distributed import Processes
from snn.train.monitor import Readings, first_not_finite, gradient_norms, thresholds


class Stepper:
    """Forward, backward and the optimiser. What it measures stays on the device until ``read`` is called."""

    def __init__(
        self, model: Network, config: Config, device: torch.device, precision: str, processes: Processes
    ) -> None:
        self.model, self._device, self._precision = model, device, precision
        self._loss, self._clip = config.loss.build(), config.trainer.clip_grad_norm
        self._penalty, self._decay = config.loss.shared["rate_penalty"], config.trainer.ema_decay
        self.scored = model if self._decay is None else copy.deepcopy(model)
        """The model that is validated and saved: the one that trains, or the average of its weights."""
        self.optimizer: torch.optim.Optimizer = config.optimizer.build(model=model, precision=precision)
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        reproducible = config.deterministic or device.type == "cpu"
        self._parallel = processes.parallelize(model, sync_norm=config.trainer.sync_norm, reproducible=reproducible)
        self._forward: Callable[..., Tensor] = self._parallel
        self._graphs = config.cuda_graphs
        if config.compile:
            torch.compiler.reset()  # Earlier cells of a sweep would use up its allowance of recompilations.
            options: dict[str, Any] = {"triton.cudagraphs": self._graphs}
            if config.deterministic and "deterministic" in torch._inductor.list_options():
                options["deterministic"] = True  # Otherwise timings choose among kernels that sum in different orders.
            self._forward = torch.compile(self._parallel, dynamic=False, options=options)
        for parameter in model.parameters() if self._graphs else ():
            # A graph's next replay overwrites its outputs, so gradients are added to tensors that lie outside it.
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self._checks: list[tuple[str, Tensor]] = []
        self._sums: list[tuple[Tensor, Tensor, int]] = []
        self._norms: dict[str, Tensor] = {}

    def step(
        self, batches: Iterable[tuple[Tensor, Tensor]], count: int, step: int, factor: float, readings: Readings
    ) -> None:
        """Make update number ``step`` on the mean gradient of ``count`` batches, at ``factor`` times the rates."""
        readings.listening, readings.keeping = True, self._penalty > 0
        self.optimizer.zero_grad(set_to_none=not self._graphs)
        for number, (inputs, labels) in enumerate(batches, 1):
            readings.clear()
            if self._graphs:
                torch.compiler.cudagraph_mark_step_begin()
            waits = number < count and isinstance(self._parallel, nn.parallel.DistributedDataParallel)
            with self._parallel.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with autocast(self._device, self._precision):
                    steps = self._forward(inputs, per_step=True)
                loss = self._loss(steps, labels)
                if self._penalty:
                    loss = loss + self._penalty * readings.firing_rate()
                self._scaler.scale(loss / count).backward()
            steps, loss = steps.detach(), loss.detach()
            peaks = [(name, peak.clone()) for name, peak in readings.peaks] if self._graphs else readings.peaks
            self._checks += [*peaks, ("the logits", steps.abs().amax().float()), ("the loss", loss.float())]
            truth = labels if labels.dim() == 1 else labels.argmax(1)  # A mixed image counts as its larger share.
            self._sums.append((loss, (steps.mean(0).argmax(1) == truth).sum(), len(labels)))
        readings.listening = False

        self._scaler.unscale_(self.optimizer)
        self._norms = gradient_norms(self.model)
        if not self._scaler.is_enabled():  # Under fp16 an overflow only makes the scaler skip the step.
            self._checks += [(f"the gradient of {key}", norm) for key, norm in reversed(self._norms.items())]
        if self._clip is not None:
            total = torch.stack(list(self._norms.values())).norm()
            nn.utils.clip_grads_with_norm_(self.model.parameters(), self._clip, total)
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self._decay is not None:
            update_average(self.scored, self.model, self._decay, step)

    def read(self) -> tuple[str | None, float, int, int]:
        """Since the last call: where a value was first not finite, the summed loss, the hits and the samples."""
        if self._scaler.get_scale() < 1:  # No scale is small enough, so the gradient itself is at fault.
            self._checks += [(f"the gradient of {key}", norm) for key, norm in reversed(self._norms.items())]
        fault, sums = first_not_finite(self._checks), self._sums
        self._checks, self._sums = [], []
        loss = sum(float(loss) * size for loss, _, size in sums)
        return fault, loss, sum(int(hits) for _, hits, _ in sums), sum(size for _, _, size in sums)

    def by_layer(self) -> dict[str, float]:
        """The last step's gradient norms and the thresholds, under TensorBoard's tags."""
        squares: dict[str, float] = defaultdict(float)
        for key, norm in self._norms.items():
            squares[_layer(key)] += float(norm) ** 2
        values = {f"gradient_norm/{name}": math.sqrt(square) for name, square in squares.items()}
        values |= {f"threshold/{name}": float(value.mean()) for name, value in thresholds(self.model).items()}
        return {tag: value for tag, value in values.items() if math.isfinite(value)}

    def state_dict(self) -> dict[str, Any]:
        """All but the weights of ``scored``, which every checkpoint holds."""
        weights = None if self.scored is self.model else self.model.state_dict()
        state = {"optimizer": self.optimizer.state_dict(), "scaler": self._scaler.state_dict(), "weights": weights}
        return tree_map_only(Tensor, Tensor.cpu, state)  # A plain torch.load then needs no GPU.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["weights"]:
            self.model.load_state_dict(state["weights"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _layer(key: str) -> str:
    """``conv1`` for ``conv1.0.weight``, and ``neuron1`` for both its threshold and its norm's scale."""
    owner = key.rpartition(".")[0] or key
    return owner.removesuffix(".0").removesuffix(".norm").removesuffix(".function")
