"""A threshold below 0, as in millivolts, or at 0."""

import pytest
import torch

import snn
from snn.errors import InputError

MILLIVOLTS = torch.tensor([-65.0, -78.0, -39.0, -52.0]).view(1, 1, 4)


@pytest.mark.parametrize("kind", [snn.LIF, snn.ALIF, snn.CubaLIF])
def test_the_built_in_neurons_fire_above_it(kind):
    assert kind(-52.0, backend="reference")(MILLIVOLTS).flatten().tolist() == [0, 0, 1, 0]


def test_a_parallel_neuron_fires_above_it():
    layer = snn.PSN(1, -52.0)
    layer.weight.data.fill_(1)
    assert layer(MILLIVOLTS).flatten().tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("options", "stored", "in_effect"),
    [
        ({"threshold": -52}, -60, -60),
        ({"threshold": -52}, 3, -0.01),
        ({"threshold": -52, "min_threshold": 40}, 3, -40),
        ({"threshold": -52, "min_threshold": -55}, -60, -55),
        ({"threshold": 0}, -3, -3),
    ],
    ids=str,
)
def test_a_learnt_one_keeps_to_its_bounds_and_can_return(options, stored, in_effect):
    lif = snn.LIF(**options)
    lif.threshold.data.fill_(stored)
    assert lif.effective_threshold().item() == pytest.approx(in_effect)
    for sign in (1, -1):
        (grad,) = torch.autograd.grad(sign * lif.effective_threshold(), lif.threshold)
        assert grad == (0 if sign * (in_effect - stored) > 1e-3 else sign)


def test_one_that_begins_at_0_is_not_the_scale_of_its_surrogate():
    lif, x = snn.LIF(0.0, backend="reference"), torch.full((1, 1, 1), 0.5, requires_grad=True)
    lif.threshold.data.fill_(1e-6)  # as after one update
    lif(x).backward()
    assert (x.grad.item(), lif.threshold.grad.item()) == pytest.approx((0.15, -0.15), abs=1e-6)


@pytest.mark.parametrize(("threshold", "gain"), [(-2.0, 2), (0.0, 1)])
def test_tdbn_takes_its_size(threshold, gain):
    assert snn.LIF(threshold, norm=snn.TdBN(3)).norm.gain == gain


@pytest.mark.parametrize("threshold", [-1.0, 0.0])
def test_a_neuron_that_counts_in_thresholds_refuses_it(threshold):
    with pytest.raises(InputError, match=r"^threshold="):
        snn.ILIF(threshold)


def test_a_run_takes_it_from_its_config_and_keeps_it(tmp_path):
    x, y = torch.randn(16, 4), torch.arange(16) % 2
    config = {"model": "mlp", "model.hidden": [4, 4], "neuron.threshold": [-0.5, 0], "backend": "reference"}
    data, run = snn.data.from_arrays(x, y, x + 1, y), tmp_path / "run"
    snn.fit(config | {"trainer.epochs": 1, "run_dir": run}, data=data)
    del config["neuron.threshold"]
    with pytest.raises(InputError, match="a threshold keeps its sign"):
        snn.fit(config | {"init_from": run, "run_dir": tmp_path / "next"}, data=data)
    with snn.record(model := snn.load(run), membrane=True) as trace:
        model(x)
    for name, start in (("neuron1", -0.5), ("neuron2", 0)):
        threshold = model.get_submodule(name).threshold
        assert 0 < abs(threshold - start) < 0.1
        assert torch.equal(trace.spikes[name], (trace.membranes[name] > threshold).float())


def test_nir_gets_its_sign_and_the_weights_its_size(tmp_path):
    nir = pytest.importorskip("nir")
    layers = {"fc": torch.nn.Linear(2, 3, bias=False), "neuron": snn.IF(0.0, reset="hard", channels=3)}
    layers["neuron"].threshold.data.copy_(torch.tensor([-2.0, 0.0, 4.0]))
    snn.export(snn.models.Network(layers, (2,), 3), tmp_path / "a.nir", input="static")
    nodes = nir.read(tmp_path / "a.nir").nodes
    assert nodes["neuron"].v_threshold.tolist() == [-1, 0, 1]
    assert nodes["fc"].weight == pytest.approx((layers["fc"].weight / torch.tensor([[2], [1], [4]])).detach().numpy())
