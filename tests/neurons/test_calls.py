"""One neuron module that a model calls twice is two layers, as if it had a copy for each call."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn
from snn.train.monitor import Readings, watch


class Shared(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.fc1, self.lif = nn.Linear(4, 5), snn.LIF(0.3, backend="reference")
        self.fc2, self.fc3 = nn.Linear(5, width), nn.Linear(width, 2)

    def layers(self, x):
        first = self.lif(self.fc1(x))
        return first, self.lif(3 * self.fc2(first))

    def forward(self, x):
        return self.fc3(self.layers(x)[1])


class Looping(Shared):
    def forward(self, x):
        one, two, steps = None, None, []
        for step in x.split(1):
            spikes, one = self.lif.scan(self.fc1(step), one)
            spikes, two = self.lif.scan(3 * self.fc2(spikes), two)
            steps.append(self.fc3(spikes))
        return torch.cat(steps)


class Checkpointed(Shared):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def chain():
    lif = snn.LIF(0.3, reset="hard", backend="reference")
    layers = {"fc1": nn.Linear(4, 5), "a": lif, "fc2": nn.Linear(5, 3), "b": lif, "fc3": nn.Linear(3, 2)}
    layers["fc2"].weight.data.abs_()
    return snn.models.Network(layers, (4,), 2).eval()


@pytest.fixture
def x():
    return 2 * torch.randn(4, 6, 4)


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("kind", [Shared, Looping, Checkpointed])
def test_a_record_and_the_logs_have_each_call(x, kind, width):
    net = kind(width)
    expected = dict(zip(("lif", "lif#2"), net.layers(x), strict=True))
    with snn.record(net, membrane=True) as trace, watch(net, Readings()) as readings:
        for batch in (x + 1, x):
            readings.counts.clear()
            readings.expect(batch, None)
            net(batch).sum().backward()
    torch.testing.assert_close(trace.spikes, expected)
    torch.testing.assert_close({name: (h > 0.3).float() for name, h in trace.membranes.items()}, expected)
    assert readings.spike_counts()[0] == {name: spikes.sum() for name, spikes in expected.items()}


@pytest.mark.parametrize("kind", [Shared, Looping])
def test_activity_has_each_call(x, kind):
    body = kind()
    model = snn.models.Network({"body": body}, (4,), 4)
    layers = snn.analysis.measure_activity(model, [(x, torch.zeros(6))] * 2).layers
    assert {name: layer.neurons for name, layer in layers.items()} == {"body.lif": 5, "body.lif#2": 3}
    for layer, spikes in zip(layers.values(), body.layers(x), strict=True):
        assert layer.firing_rate_by_step == pytest.approx(spikes.mean((1, 2)).tolist())


def test_each_call_has_its_own_state_in_a_stream(x):
    shared, state = chain(), None
    apart = copy.deepcopy(shared)
    apart.b = copy.deepcopy(apart.a)
    with snn.record(apart) as expected:
        apart(x)
    with snn.record(shared) as trace:
        for piece in x.split(2):
            _, state = shared.scan(piece, state)
    torch.testing.assert_close(trace.spikes, {"a": expected.spikes["a"][2:], "a#2": expected.spikes["b"][2:]})


@pytest.mark.parametrize(("rule", "steps"), [({"name": "bptt"}, 2), ({"name": "sltt"}, 1)], ids=["bptt", "sltt"])
def test_a_loss_and_a_run_have_each_call(x, rule, steps, tmp_path):
    seen = []

    def loss(outputs, labels, spikes):
        seen.append({name: (len(layer), layer.shape[2]) for name, layer in spikes.items()})
        return nn.functional.cross_entropy(outputs.mean(0), labels) + sum(map(torch.mean, spikes.values()))

    samples, labels = torch.randn(16, 4), torch.arange(16) % 2
    data = snn.data.from_arrays(samples, labels, samples + 1, labels)
    config = {"loss": loss, "rule": rule, "timesteps": 2, "trainer.epochs": 1, "run_dir": tmp_path / "run"}
    run = snn.fit(config | {"backend": "reference"}, model=chain(), data=data)
    assert seen[0] == seen[-1] == {"a": (steps, 5), "a#2": (steps, 3)}
    assert list(run.results["firing_rates"]) == ["a", "a#2"]


SLOW = (("a.pt2", False), ("a.onnx", False), ("a.onnx", True))


@pytest.mark.parametrize(
    ("file", "step"), [("a.nir", False), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_an_export_checks_each_call(file, step, tmp_path):
    pytest.importorskip({"a.nir": "nir", "a.pt2": "torch", "a.onnx": "onnxruntime"}[file])
    models = [chain()] if step or file == "a.nir" else [chain(), snn.models.Network({"body": Shared()}, (4,), 1)]
    for model in models:  # An export raises unless each layer of its file gives the model's spikes.
        assert snn.export(model, tmp_path / file, step=step, input="static").size > 0
