import importlib.util
import logging

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snn
from snn.errors import InputError
from snn.ops import backend, rows, scan
from snn.ops.comparison import disagreement
from snn.ops.cpu import launch as cpu
from tests.marks import with_slow

pytestmark = pytest.mark.usefixtures("undecided")

X = torch.linspace(0, 2, 24).view(2, 4, 3)


def test_auto_says_once_what_it_chose(caplog):
    with caplog.at_level(logging.INFO, "snn"):
        assert [snn.LIF().backend_for(X) for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.messages == ["The neurons on cpu run the cpu back end: it has fused kernels for this device."]


@pytest.mark.parametrize(("name", "device"), [("triton", "cpu"), ("cpu", "meta")])
def test_a_named_back_end_raises_on_another_device(name, device):
    with pytest.raises(InputError, match=f"backend={name} cannot serve: .* on a {device} device"):
        snn.LIF(backend=name).to(device)(X.to(device))


def test_a_back_end_that_is_set_later_is_checked():
    lif = snn.LIF()
    lif.backend = "cuda"
    with pytest.raises(InputError, match="backend=cuda is not an option"):
        lif(X)


def test_without_llvmlite(monkeypatch, caplog):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "llvmlite" else find(name, *rest)
    )
    assert snn.LIF().backend_for(X) == "reference"
    assert "llvmlite is not installed" in caplog.text
    with pytest.raises(InputError, match="pip install llvmlite"):
        snn.LIF(backend="cpu")(X)


def test_function_transforms_run_the_reference():
    lif, x = snn.LIF(), X.clone().requires_grad_()
    lif(x).sum().backward()
    by_sample = torch.func.vmap(torch.func.grad(lambda sample: lif(sample[:, None]).sum()), in_dims=1, out_dims=1)(X)
    torch.testing.assert_close(by_sample, x.grad)


@pytest.fixture
def stand_in(monkeypatch):
    """The CPU's kernels in the place of Triton's, so that the first-use check has something to check."""
    monkeypatch.setattr(backend, "_unavailable", lambda *_: "")
    for module in (rows, scan):
        monkeypatch.setattr(module, "kernels", lambda _: cpu)
    monkeypatch.setattr(backend, "disagreement", lambda _, *rest: disagreement("cpu", *rest))


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_first_use_check_passes_in_any_mode_and_draws_nothing(mode):
    state = torch.get_rng_state()
    with mode():
        assert snn.LIF(backend="triton").backend_for(X) == "triton"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("stand_in")
def test_the_first_use_may_be_inside_an_activation_checkpoint():
    ours, expected = X.clone().requires_grad_(), X.clone().requires_grad_()
    checkpoint(snn.LIF(backend="triton"), ours, use_reentrant=False).sum().backward()
    snn.LIF(backend="reference")(expected).sum().backward()
    torch.testing.assert_close(ours.grad, expected.grad)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("kernel", "broken", "message"),
    [
        ("scan", lambda program, numbers, width, inputs, spikes, final: spikes.zero_(), "differ from the reference"),
        ("moments_backward", lambda *_: None, "differ from the reference"),
        ("scan_backward", lambda *_: 1 / 0, "Triton failed on this device .ZeroDivisionError"),
    ],
)
def test_the_first_use_check_catches_a_broken_kernel(monkeypatch, caplog, kernel, broken, message):
    monkeypatch.setattr(cpu, kernel, broken)
    monkeypatch.setattr("snn.neurons.direct._suits", lambda *_: False)  # A planned call would go round it.
    with pytest.raises(InputError, match=message):
        snn.LIF(backend="triton")(X)

    check = backend.disagreement
    monkeypatch.setattr(backend, "disagreement", lambda name, *_: check(name, X.device))
    assert backend._decide("auto", torch.device("cuda", 0), True, "", (X.dtype, ""))[0] == "reference"
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def layers(backend):
    """By the variant of the kernel that each needs, with its input."""
    torch.manual_seed(0)
    images, lif = X.view(2, 1, 3, 2, 2), lambda: snn.LIF(backend=backend)
    return {
        "float32": (lif(), X),
        "bfloat16": (lif(), X.bfloat16()),
        "float32 with max_pool2d": (snn.Sequential(lif(), snn.OverTime(torch.nn.MaxPool2d(2))), images),
        "float32 with avg_pool2d": (snn.Sequential(lif(), snn.OverTime(torch.nn.AvgPool2d(2))), images),
        "float32 with recurrence": (snn.Recurrent(lif(), 3), X),
    }


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("variant", with_slow([*layers("auto")][1:], "bfloat16", "float32 with avg_pool2d"))
def test_a_variant_that_is_wrong_is_refused_or_falls_back_and_the_others_still_run(monkeypatch, caplog, variant):
    def scan_wrongly(program, numbers, pool, inputs, spikes, final, right=cpu.scan):
        right(program, numbers, pool, inputs, spikes, final)
        fused = f" with {('avg', 'max')[pool[0]]}_pool2d" if pool else " with recurrence" * bool(inputs[2].numel())
        if variant == str(spikes.dtype).removeprefix("torch.") + fused:
            spikes.zero_()

    monkeypatch.setattr(cpu, "scan", scan_wrongly)
    monkeypatch.setattr("snn.neurons.direct._suits", lambda *_: False)
    layer, x = layers("triton")[variant]
    with pytest.raises(InputError, match=f"backend=triton cannot serve: in {variant}, the Triton kernels differ"):
        layer(x)

    decide = backend._decide
    monkeypatch.setattr(backend, "_decide", lambda name, _, *rest: decide(name, torch.device("cuda", 0), *rest))
    monkeypatch.setattr(backend, "disagreement", lambda _, __, *rest: disagreement("cpu", X.device, *rest))
    for name in (variant, "float32", variant):
        (layer, x), (plain, _) = layers("auto")[name], layers("reference")[name]
        assert plain(x).any()
        assert torch.equal(layer(x), plain(x))
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert f"slower reference back end: in {variant}, the Triton kernels differ" in warning
    assert snn.LIF().backend_for(X) == "triton"
