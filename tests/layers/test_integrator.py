"""The leaky integrator with a learnt time constant, and at unit gain."""

import math

import pytest
import torch

import snn
from snn.errors import InputError
from snn.optim.optimizers import adamw


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("unit_gain", "channels"), [(False, None), (True, 3)])
def test_outputs_and_gradients_are_those_of_the_equation(backend, unit_gain, channels):
    torch.manual_seed(0)
    layer = snn.LeakyIntegrator(channels=channels, learn_leak=True, unit_gain=unit_gain).double()
    layer.backend = backend
    layer.log_tau.data.uniform_(0, 3)
    x, upstream = torch.randn(9, 2, 3, dtype=torch.float64, requires_grad=True), torch.randn(9, 2, 3)
    alpha, u, steps = torch.exp(-1 / layer.log_tau.exp()), 0, []
    for current in x:
        steps.append(u := alpha * u + (1 - alpha if unit_gain else 1) * current)
    first, state = layer.scan(x[:4])
    whole, streamed, plain = (
        (y, *torch.autograd.grad((y * upstream).sum(), [x, layer.log_tau]))
        for y in (layer(x), torch.cat([first, layer.scan(x[4:], state)[0]]), torch.stack(steps))
    )
    torch.testing.assert_close(whole, plain)
    torch.testing.assert_close(streamed, plain)


def test_at_unit_gain_it_approaches_a_constant_input():
    assert snn.LeakyIntegrator(0.5, unit_gain=True)(torch.full((3, 1), 8.0)).flatten().tolist() == [4, 6, 7]


def test_it_starts_at_its_leak_and_only_a_learnt_one_is_saved():
    assert snn.LeakyIntegrator(0.8, channels=2, learn_leak=True).effective_leak().tolist() == pytest.approx([0.8, 0.8])
    assert not snn.LeakyIntegrator(unit_gain=True).state_dict()


def test_the_time_constant_stays_in_range_and_can_come_back():
    layer = snn.LeakyIntegrator(channels=2, learn_leak=True)
    layer.log_tau.data = torch.tensor([-50.0, 50.0])
    leak = layer.effective_leak()
    assert leak.tolist() == pytest.approx([math.exp(-1 / 0.2), math.exp(-1 / 2000)])
    (leak - 0.5).square().sum().backward()
    assert layer.log_tau.grad.sign().tolist() == [-1, 1]


@pytest.mark.parametrize("family", ["mlp", "rsnn", "delay_mlp"])
def test_a_models_learnt_leak_is_part_of_its_readout_and_takes_no_decay(family):
    def build(**options):
        torch.manual_seed(0)
        options |= {"hidden": (6,), "norm": None, "bias": True, "readout_leak": 0.8, "readout_unit_gain": True}
        return getattr(snn.models, family)(7, (), 3, 9, **options)

    model, x = build(learn_readout_leak=True), 3 * torch.randn(9, 4, 7)
    torch.testing.assert_close(model(x), build()(x))
    log_tau = model.get_parameter(f"{model.readout_name}.integrator.log_tau")
    assert log_tau.shape == (3,)
    assert [g["weight_decay"] for g in adamw(model).param_groups if log_tau in set(g["params"])] == [0]
    assert sum(key.endswith(".bias") for key in model.state_dict()) == 2


@pytest.mark.parametrize(("leak", "key"), [(0.0, "learn_readout_leak"), (1.0, "readout_unit_gain")])
def test_a_leak_that_cannot_serve_is_refused(leak, key):
    with pytest.raises(InputError, match=f"^readout_leak={leak} "):
        snn.models.mlp(7, (), hidden=(4,), readout_leak=leak, **{key: True})
