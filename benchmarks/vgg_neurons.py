"""BNTT and LIF in each peer. All compute ``snn``'s function, but with a fixed threshold of 1."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.spike import SCALE, spike

UNROLLED = 4  # steps that torch.compile gets as one graph


def stack(steps: list[Tensor]) -> Tensor:
    """``torch.stack`` would lose channels-last."""
    return torch.cat(steps).unflatten(0, (len(steps), -1))


class Steps(nn.Module):
    """A batch norm for each step, without a shift, and then a library's neuron. It takes an ``snn.LIF``'s values."""

    def __init__(self, lif: Any, spatial: bool) -> None:
        super().__init__()
        self.leak = lif.leak.item()
        self.norms = nn.ModuleList()
        for t, weight in enumerate(lif.norm.weight):
            norm = (nn.BatchNorm2d if spatial else nn.BatchNorm1d)(len(weight), eps=lif.norm.eps).to(weight)
            norm.register_parameter("bias", None)
            for name in ("weight", "running_mean", "running_var"):
                getattr(norm, name).data.copy_(getattr(lif.norm, name)[t])
            self.norms.append(norm)

    def step(self, norm: nn.Module, current: Tensor, state: Any) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        state, spikes = None, []
        for norm, current in zip(self.norms, x.unbind(), strict=True):
            fired, state = self.step(norm, current, state)
            spikes.append(fired)
        return stack(spikes)


class Plain(Steps):
    def step(self, norm: nn.Module, current: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        charge = norm(current) if state is None else torch.add(norm(current), state, alpha=self.leak)
        fired = spike(charge - 1)
        return fired, charge - fired.detach()


class Compiled(Plain):
    """A short sequence is compiled whole. A longer one would take minutes, so there the step is compiled."""

    def __init__(self, lif: Any, spatial: bool) -> None:
        super().__init__(lif, spatial)
        torch._dynamo.config.recompile_limit = 64
        method = "forward" if len(self.norms) <= UNROLLED else "step"
        setattr(self, method, torch.compile(getattr(self, method), dynamic=False, fullgraph=True))


class SpikingJelly(Steps):
    """Its multi-step LIF. On CUDA its kernels know only its own surrogates, so there it gets its arctan.

    ``LIFNode`` is a thin module around this function. It would give the membrane the input's type, and any but float32
    takes the Python loop in place of the kernel.
    """

    def __init__(self, lif: Any, spatial: bool) -> None:
        # Read at its import. With a kernel named, it raises where it would have fallen back to its loop.
        os.environ.setdefault("SJ_LIF_CUDA_IMPLEMENTATION", "triton")
        from spikingjelly.activation_based import functional, surrogate

        super().__init__(lif, spatial)
        device = lif.threshold.device
        self.lif, self.fire = functional.lif_multi_step, spike if device.type == "cpu" else surrogate.ATan()
        path = functional.neuron_implementation("lif", device)["implementation"]
        if device.type == "cuda" and (path == "torch" or path != os.environ["SJ_LIF_CUDA_IMPLEMENTATION"]):
            raise RuntimeError(f"SpikingJelly must be held to a fused kernel, but it chose {path!r} on {device}.")

    def forward(self, x: Tensor) -> Tensor:
        x = stack([norm(current) for norm, current in zip(self.norms, x.unbind(), strict=True)])
        x = x.movedim(2, -1)  # Its outputs are contiguous, and so stay channels-last this way.
        membrane = torch.zeros_like(x[0], dtype=torch.float32 if x.is_cuda else x.dtype)
        options = {"decay_input": False, "v_reset": None, "surrogate_function": self.fire, "detach_reset": True}
        return self.lif(x, membrane, 1 / (1 - self.leak), **options)[0].movedim(-1, 2)


class SnnTorch(Steps):
    """Its own reset comes a step late and skips the leak. Ours, applied here, takes one operation fewer."""

    def __init__(self, lif: Any, spatial: bool) -> None:
        import snntorch

        super().__init__(lif, spatial)
        self.node = snntorch.Leaky(self.leak, spike_grad=spike, reset_mechanism="none")

    def step(self, norm: nn.Module, current: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        fired, charge = self.node(norm(current), torch.zeros_like(current) if state is None else state)
        return fired, charge - fired.detach()

    def forward(self, x: Tensor) -> Tensor:
        spikes = super().forward(x)
        self.node.mem = self.node.reset = torch.zeros(0)  # It would hold this step's graph during the next.
        return spikes


def _detached_reset(fired: Tensor, charge: Tensor, *_: Tensor) -> Tensor:
    return charge - fired.detach()


class Norse(Steps):
    """Its box neuron multiplies the input by ``1 - leak``, so the norms' scales are as much higher."""

    def __init__(self, lif: Any, spatial: bool) -> None:
        from norse.torch import LIFBoxCell, LIFBoxParameters

        super().__init__(lif, spatial)
        for scale in self.norms.parameters():
            scale.data /= 1 - self.leak
        rate, zero, one = lif.threshold.new_tensor([1 - self.leak, 0, 1])
        settings = LIFBoxParameters(rate, zero, one, method="triangle", alpha=SCALE, reset_method=_detached_reset)
        self.node = LIFBoxCell(settings, dt=1.0)

    def step(self, norm: nn.Module, current: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.node(norm(current), state)


NEURONS: dict[str, type[Steps]] = {
    "plain PyTorch": Plain,
    "torch.compile": Compiled,
    "SpikingJelly": SpikingJelly,
    "SpikingJelly, memopt": SpikingJelly,
    "snnTorch": SnnTorch,
    "Norse": Norse,
}
