"""Autocast, torch.compile and torch.export."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import snn


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, graphs, fullgraph=True):
    def backend(graph, inputs):
        code = graph.print_readable(print_output=False)
        function = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # It may ask Dynamo to start over.
        graphs.append(code)
        return function

    return torch.compile(model, fullgraph=fullgraph, backend=backend)


def training_step(model, run, x):
    logits = run(x)
    return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters())), model.state_dict()


def test_autocast_runs_the_kernels_and_the_same_network(build, images):
    model, reference = build("mlp"), build("mlp", "reference")
    with torch.profiler.profile() as profile, torch.autocast("cpu"), snn.record(model) as trace:
        logits = model(images)
    with torch.autocast("cpu"):
        expected = reference(images)
    assert sum(event.name in ("snn::scan", "_Direct") for event in profile.events()) == 2
    assert (trace.spikes["neuron2"].dtype, logits.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(logits, expected)
    (logits + expected).sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0.02 * theirs.grad.abs().max().item())


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("shallow_vgg", {}, 3),
        ("mlp", {"norm": snn.TdBN, "hidden": [512]}, 1),
        pytest.param("vgg9_bntt", {}, 8, marks=pytest.mark.slow),
    ],
)
def test_compiled_training_is_one_graph_with_the_kernels(build, images, family, options, layers):
    model, eager, graphs = build(family, **options).double(), build(family, **options).double(), []
    run = compiled(model, graphs)
    for x in (images.double(), images.double() + 1):
        torch.testing.assert_close(training_step(model, run, x), training_step(eager, eager, x), rtol=1e-9, atol=1e-9)
    assert len(graphs) == 1
    assert graphs[0].count("torch.ops.snn.scan.default") == graphs[0].count("torch.ops.snn.moments") == layers


def test_a_compiled_stream_with_a_smaller_batch_and_a_record(build, images):
    model, graphs = build("mlp", hidden=[64]).eval(), []
    model.neuron1.norm.weight.data.uniform_(0.5, 2)
    sequence, step = torch.stack([images] * 3), compiled(model.scan, graphs)
    for batch in (sequence, sequence[:, :4]):
        state, expected = None, model(batch, per_step=True)
        for t in range(3):
            with torch.no_grad():
                logits, state = step(batch[t : t + 1].clone(), state)
            torch.testing.assert_close(logits[0], expected[t])
    with torch.no_grad(), snn.record(model) as trace:
        step(batch[:1].clone(), None)
    assert list(trace.spikes) == ["neuron1"]


def test_sequences_of_several_lengths_share_a_graph():
    net, graphs = snn.Sequential(snn.LIF(norm=snn.BNTT(4, 9)), snn.LIF(norm=snn.TdBN(4))), []
    run = compiled(net, graphs)
    for steps in (5, 6, 7):
        x = torch.randn(steps, 3, 4, requires_grad=True)
        torch._dynamo.maybe_mark_dynamic(x, 0)  # This only spares the first, static graph.
        ours, expected = (torch.autograd.grad((model(x) * x).sum(), x) for model in (run, net))
        torch.testing.assert_close(ours, expected)
    assert len(graphs) == 1


def test_record_inside_a_compiled_function():
    lif = snn.LIF()

    def rate(x):
        with snn.record(lif) as trace:
            lif(x)
        return trace.firing_rates()[""]

    run = compiled(rate, [], fullgraph=False)
    assert [run(torch.tensor([[2.0, value]])) for value in (0.0, 2.0, 0.0)] == [0.5, 1, 0.5]


@dataclass
class Flat(snn.surrogate.Surrogate):
    height: float

    def derivative(self, x):
        return self.height * (1 - x.abs() / 1.0).clamp_min(0)


def test_a_compiled_layer_follows_its_surrogate():
    lif, x = snn.LIF(surrogate=Flat(1.0)), torch.ones(1, 1, requires_grad=True)
    run = compiled(lif, [], fullgraph=False)
    for height in (1.0, 2.0, 3.0):
        lif.surrogate.height = height
        assert torch.autograd.grad(run(x), x)[0] == height


class Holds(snn.StepNeuron):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def step(self, x, state):
        held = self.held["height"] if isinstance(self.held, dict) else getattr(self.held, "height", self.held)
        return held(x) if callable(held) else held * x, x, state


GAIN = 1.0


def test_a_compiled_layer_follows_a_global_and_a_closure(monkeypatch):
    gains, graphs = [1.0], []
    run = compiled(Holds(lambda x: GAIN * gains[0] * x), graphs)
    x = torch.ones(1, 1, 1)
    assert [run(x), run(x), len(graphs)] == [1, 1, 1]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert run(x) == 2
    gains[0] = 3.0
    assert run(x) == 6


@pytest.mark.parametrize("hold", [np.float64, lambda gain: lambda x: gain * x], ids=["numpy", "function"])
def test_a_compiled_layer_never_runs_the_step_of_another(hold):
    x, (first, second) = torch.ones(1, 1), (Holds(hold(gain)) for gain in (1.0, 2.0))
    assert [torch.compile(layer, backend="eager", fullgraph=True)(x) for layer in (first, second)] == [1, 2]
    first.held = hold(3.0)
    assert torch.compile(first, backend="eager", fullgraph=True)(x) == 3


@pytest.mark.parametrize("held", [Flat(1.0), {"height": 1.0}], ids=type)
def test_a_compiled_layer_follows_the_settings_that_it_holds(held):
    run = torch.compile(Holds(held), backend="eager", fullgraph=True)
    for height in (1.0, 2.0, 3.0):
        getattr(held, "__dict__", held)["height"] = height
        assert run(torch.ones(1, 1)) == height


@pytest.mark.parametrize(
    ("family", "options", "strict"),
    [
        ("shallow_vgg", {}, False),
        ("mlp", {"hidden": [512]}, True),
        pytest.param("vgg9_bntt", {}, False, marks=pytest.mark.slow),
    ],
)
def test_export_gives_the_reference_for_any_batch(build, images, family, options, strict):
    build = partial(build, family, init_gain=4.0, timesteps=2, **options)
    model = build("cpu").eval()
    program = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict)
    expected = build("reference").eval()(images[:3])
    assert "ops.snn" not in program.graph_module.print_readable(print_output=False)
    assert expected.any()
    torch.testing.assert_close(program.module()(images[:3]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("compile_it", [False, True])
def test_a_training_step_on_a_card(build, images, compile_it):
    model, reference = build(backend="triton").double().cuda(), build(backend="reference").double()
    ours = training_step(model, compiled(model, []) if compile_it else model, images.double().cuda())
    torch.testing.assert_close(ours, training_step(reference, reference, images.double()), check_device=False)


@pytest.mark.gpu
def test_pytorchs_graphed_callables_train_a_network_as_plain_calls_do():
    plain = snn.Sequential(
        snn.OverTime(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)),
        snn.LIF(),
        snn.OverTime(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 4 * 4, 32)),
        snn.Recurrent(snn.LIF(0.2), 32),
        snn.OverTime(nn.Linear(32, 10)),
    ).to("cuda", torch.float64)
    batches = torch.randn(3, 4, 8, 3, 8, 8, device="cuda", dtype=torch.float64)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(plain), (batches[0].clone(),))
    for net in (plain, graphed):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
        for x in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x).mean(0), torch.arange(8, device="cuda")).backward()
            optimizer.step()
    assert plain[1].threshold != 1
    torch.testing.assert_close(dict(graphed.named_parameters()), dict(plain.named_parameters()))
