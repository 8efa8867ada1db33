"""All contenders of a case compute the same function, and the same gradients."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks import sequences, spike, vgg
from benchmarks.cases import ALIF, CASES, CONTAINERS, FLEXSN, JAX, JAX_CHECKPOINT, MEMOPT, PYTORCH, RECOMPUTE, SNN, Case
from snn.cli import main
from snn.config.build import build_model

ROUNDING = {"rtol": 1e-9, "atol": 1e-11}


def each(*contenders):
    return pytest.mark.parametrize("contender", contenders, ids=lambda contender: contender.name)


@pytest.fixture(autouse=True)
def _compile_without_code_generation(monkeypatch):
    """The graphs are captured whole, as in the benchmark. C++ for them would take minutes."""
    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: original(function, **options, backend="eager"))
    with torch._dynamo.config.patch(recompile_limit=64):  # The peer raises it for the whole process.
        yield


def vgg_results(name, kind, timesteps=2):
    torch.manual_seed(0)
    model = vgg.shipped(name, Case("", kind, timesteps, 4, 1 / 16, rounds=2)).double()
    net = vgg.network(name, model).train(kind == "train")
    with torch.set_grad_enabled(kind == "train"):
        logits = net(torch.randn(4, 3, 32, 32, dtype=torch.float64))
    assert logits.std() > 0
    weights = [layer.weight for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return logits, *(torch.autograd.grad(logits.square().sum(), weights) if kind == "train" else ())


@each(*PYTORCH, MEMOPT, RECOMPUTE, *CONTAINERS)
def test_vgg_trains_alike(contender):
    pytest.importorskip(contender.package)
    steps = 5  # so that torch.compile gets the step here, and the whole sequence at inference
    torch.testing.assert_close(
        vgg_results(contender.name, "train", steps), vgg_results("snn", "train", steps), **ROUNDING
    )


@each(*PYTORCH)
def test_vgg_infers_alike(contender):
    pytest.importorskip(contender.package)
    torch.testing.assert_close(vgg_results(contender.name, "infer"), vgg_results("snn", "infer"), **ROUNDING)


def test_another_surrogate_is_noticed(monkeypatch):
    monkeypatch.setattr(spike, "SCALE", 0.31)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(vgg_results("plain PyTorch", "train"), vgg_results("snn", "train"), **ROUNDING)


@pytest.mark.parametrize(("contender", "option"), [(SNN, "lif"), (ALIF, "alif")])
def test_our_vgg_is_that_of_the_command_line(contender, option, configs):
    main(["train", f"neuron={option}", "model.width=0.0625", "device=cpu"])
    torch.manual_seed(0)
    theirs = build_model(configs[0], (3, 32, 32), 10)
    torch.manual_seed(0)
    ours = vgg.shipped(contender.name, Case("", "alif", 4, 4, 1 / 16, rounds=2))
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert [key for key, _ in ours.named_parameters()] == [key for key, _ in theirs.named_parameters()]


def in_jax(given, checkpoint):
    import jax

    from benchmarks.jax_scan import in_jax

    with jax.enable_x64():
        results = in_jax(given.learnt, given.upstream, given.spikes, checkpoint)()
        return jax.tree.map(lambda array: torch.tensor(array.tolist(), dtype=torch.float64), results)


@pytest.mark.parametrize(
    ("name", "contender"),
    [
        ("adaptive", FLEXSN),
        *((name, peer) for name in ("adaptive", "recurrent32") for peer in (*PYTORCH, JAX, JAX_CHECKPOINT)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_adaptive_neurons_agree(name, contender):
    pytest.importorskip(contender.package)
    case = replace(next(case for case in CASES if case.name == name), timesteps=40, batch=3, width=8)
    given = sequences.problem(case, torch.float64)
    output, gradients = sequences.in_torch("snn", given)()
    assert gradients.keys() == given.learnt.keys()
    assert all(tensor.any() for tensor in (output, *gradients.values()))
    if contender.group == "JAX":
        theirs = in_jax(given, contender is JAX_CHECKPOINT)
    else:
        theirs = sequences.in_torch(contender.name, given)()
    torch.testing.assert_close(theirs, (output, gradients), **ROUNDING)
