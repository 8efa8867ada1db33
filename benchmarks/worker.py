"""One contender in a process of its own, which takes a step whenever it is asked to."""

import gc
import itertools
import statistics
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import snn
from benchmarks import contenders
from snn.hardware import autocast


@dataclass(frozen=True)
class Case:
    kind: str
    """``train``, ``infer``, or ``neuron`` for the norm and neuron of the second layer alone."""
    timesteps: int
    batch: int

    def __str__(self):
        title = {"train": "Training step", "infer": "Inference", "neuron": "Norm and neuron alone"}[self.kind]
        return f"{title}, T={self.timesteps}, batch {self.batch}"


def vgg9(state, timesteps):
    """The network with the weights in ``state``. Steps past those that it was trained with repeat the last."""
    model = snn.models.vgg9_bntt(timesteps=timesteps)
    steps = torch.arange(timesteps)
    model.load_state_dict({k: v[steps.clamp_max(len(v) - 1)] if ".norm." in k else v for k, v in state.items()})
    return model


class Worker:
    def __init__(self, name, case, precision, device, inputs):
        self.case, self.precision, self.device = case, precision, torch.device(device)
        saved = torch.load(inputs, weights_only=True)
        self.images, self.labels = (saved[key][: case.batch].to(device) for key in ("images", "labels"))
        self.models = {kind: vgg9(state, case.timesteps).to(device) for kind, state in saved["weights"].items()}
        torch.backends.cudnn.benchmark = True
        if case.kind == "neuron":
            self._prepare_neuron(name)
        else:
            self.network, self.take = contenders.network(name, self.models["fresh"])
            self.network.train(case.kind == "train")
            self.optimizer = torch.optim.SGD(self.network.parameters(), lr=1e-3, momentum=0.9)

    def _prepare_neuron(self, name):
        model, seen = self.models["fresh"], []
        with torch.no_grad(), autocast(self.device, self.precision):
            model.conv2.register_forward_hook(lambda module, args, output: seen.append(output))
            model(self.images)
        self.currents, self.upstream = seen[0].requires_grad_(), torch.randn_like(seen[0])
        self.network = contenders.neuron_layer(name, seen[0].shape[2], self.case.timesteps, self.device)
        self.take = lambda model: None

    def step(self):
        with autocast(self.device, self.precision), torch.set_grad_enabled(self.case.kind != "infer"):
            output = self.network(self.currents if self.case.kind == "neuron" else self.images)
        if self.case.kind == "train":
            F.cross_entropy(output.float(), self.labels).backward()
            self.optimizer.step()
        elif self.case.kind == "neuron":
            output.backward(self.upstream)
            self.currents.grad = None
        self.network.zero_grad()

    def seconds(self, weights, at_least=1.0):
        """The mean time of a step, over as many as take ``at_least`` seconds."""
        self.take(self.models[weights])
        self.step()  # After a pause, the first is slow.
        start, steps = self._now(), 0
        while not steps or self._now() - start < at_least:
            self.step()
            steps += 1
        return (self._now() - start) / steps

    def traffic(self):
        """The bytes that the fused layer reads and writes in a step, and the bytes a second of a plain copy."""
        # Statistics read x (1). The neuron reads x and writes spikes (2). Its backward reads x and their gradient, and
        # writes x's (3). That of the statistics reads x and x's gradient, and writes the latter again (3).
        source, times = self.currents.detach(), []
        target = torch.zeros_like(source)
        for _ in range(9):
            start = self._now()
            target.copy_(source)
            times.append(self._now() - start)
        return {"moved": 9 * source.nbytes, "bandwidth": 2 * source.nbytes / statistics.median(times)}

    def peak_bytes(self):
        """The tensors that one step adds, at its peak, to the weights, the optimiser's state and the input."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step()
            return torch.cuda.max_memory_allocated() - before
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            self.step()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))

    def _now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()
