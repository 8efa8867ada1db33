import copy
import os
from dataclasses import dataclass

import pytest
import torch

import snn
from snn.ops import backend
from tests.triton_interpreter import quicken_interpreter

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETED:
    quicken_interpreter()


@dataclass
class Kernels:
    """A fused back end with the device that it runs on."""

    backend: str
    device: str

    def lif(self, *args, **kwargs):
        return snn.LIF(*args, **kwargs, backend=self.backend).to(self.device)

    @property
    def interpreted(self):
        return self.backend == "triton" and (self.device == "cpu" or torch.cuda.get_device_name() == "Stand-in")

    def derivative(self, surrogate, x):
        """What the backward kernel takes for the derivative at ``x``."""
        currents = (x + 1).view(1, 1, -1).to(self.device).requires_grad_()
        self.lif(surrogate=surrogate, relative=False)(currents).sum().backward()
        return currents.grad.flatten().cpu()

    def assert_equal(self, lif, x, *, streaming=False, view=lambda x: x):
        """The layer's results and gradients on ``view(x)`` equal the reference's, as docs/kernels.md defines it."""
        lif, x = lif.to(self.device), x.to(self.device)
        working = torch.promote_types(x.dtype, torch.float32)
        generator = torch.Generator().manual_seed(0)
        weights = torch.randn(1 + len(view(x)), *view(x).shape[1:], generator=generator).to(x)
        initial = torch.randn(weights.shape[1:], generator=generator).to(self.device, working)

        def run(name, clear):
            layer, leaf, membrane = copy.deepcopy(lif), x.clone().requires_grad_(), initial.clone().requires_grad_()
            layer.backend = name
            with snn.record(layer, membrane=clear is None) as trace:
                spikes, state = layer.scan(view(leaf), (membrane, None)) if streaming else (layer(view(leaf)), None)
            if clear is None:
                distances = trace.membranes[""].movedim(2, -1) if x.dim() > 2 else trace.membranes[""]
                distances = (distances - layer.effective_threshold()).abs()
                clear = (distances.movedim(-1, 2) if x.dim() > 2 else distances).amin(0) > 1e-4
                clear |= x.dtype == torch.float64
            results = {"spikes": spikes * clear, **dict(layer.named_buffers())}
            loss = (results["spikes"] * weights[1:]).sum()
            leaves = {"x": leaf, **dict(layer.named_parameters())}
            if streaming:
                results["membrane"], leaves["membrane"] = state[0] * clear, membrane
                loss = loss + (results["membrane"] * weights[0]).sum()
            grads = torch.autograd.grad(loss, list(leaves.values()))
            return clear, results | {f"gradient of {key}": grad for key, grad in zip(leaves, grads, strict=True)}

        clear, expected = run("reference", None)
        _, ours = run(self.backend, clear)
        assert clear.float().mean() > 0.9
        assert ours["spikes"].dtype == x.dtype
        assert torch.equal(ours["spikes"], expected["spikes"])
        for key, value in expected.items():
            tolerance = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
            atol = tolerance[value.dtype] * max(1.0, value.abs().max().item())
            torch.testing.assert_close(ours[key], value, rtol=0, atol=atol, msg=lambda text, key=key: f"{key}: {text}")

    def assert_exact(self, layer, x, *, cut=None):
        """Any layer in float64: the reference's spikes, and its gradients to 1e-10. ``cut`` streams it in two parts.

        The reference runs on the CPU, for the reason in ``test_formulas.py``.
        """

        def run(name, device):
            twin = copy.deepcopy(layer).to(device, torch.float64)
            leaf = x.to(device, torch.float64, copy=True).requires_grad_()
            twin.backend = name
            assert twin.backend_for(leaf) == name
            if cut is None:
                spikes = twin(leaf)
            else:
                first, state = twin.scan(leaf[:cut])
                spikes = torch.cat([first, twin.scan(leaf[cut:], state)[0]])
            upstream = torch.arange(spikes.numel()).sin().view(spikes.shape).to(spikes)
            leaves = {"x": leaf, **dict(twin.named_parameters())}
            grads = torch.autograd.grad(spikes, list(leaves.values()), upstream, materialize_grads=True)
            return spikes.detach().cpu(), {key: grad.cpu() for key, grad in zip(leaves, grads, strict=True)}

        (spikes, grads), (expected, expected_grads) = run(self.backend, self.device), run("reference", "cpu")
        assert expected.unique().numel() > 1
        assert expected_grads["x"].any()
        whole = torch.equal(expected, expected.round())
        torch.testing.assert_close(spikes, expected, rtol=0, atol=0 if whole else 1e-12)
        for key, value in expected_grads.items():
            atol = 1e-10 * max(1.0, value.abs().max().item())
            torch.testing.assert_close(grads[key], value, rtol=0, atol=atol, msg=lambda text, key=key: f"{key}: {text}")


@pytest.fixture(params=["interpreter"] if INTERPRETED else ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request):
    return Kernels("cpu" if request.param == "cpu" else "triton", "cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def cpu_kernels():
    return Kernels("cpu", "cpu")


@pytest.fixture
def undecided():
    """No back end has been chosen yet, and a test's choices do not outlive it."""
    backend._decide_once.cache_clear()
    yield
    backend._decide_once.cache_clear()
