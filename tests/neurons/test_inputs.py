"""Arguments and inputs that are taken, or refused for what they are."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import snn
from snn.errors import InputError

LEAKS = torch.tensor([0.0, 0.5, 1.0])


@pytest.mark.parametrize("kind", [snn.LIF, partial(snn.LIF, backend="reference"), snn.ALIF, snn.CubaLIF])
@pytest.mark.parametrize("learn", [False, True])
def test_a_leak_for_each_channel_equals_a_layer_for_each(kind, learn):
    x, weights = torch.rand(5, 2, 3, 3, 3), torch.randn(5, 2, 3, 3, 3)  # The width could pass for the channels.
    layer, singles = kind(leak=LEAKS, learn_leak=learn), [kind(leak=leak, learn_leak=True) for leak in LEAKS.tolist()]
    spikes = layer(x.requires_grad_())
    expected = torch.stack([single(x[:, :, channel]) for channel, single in enumerate(singles)], 2)
    assert torch.equal(spikes, expected)
    by_x, *by_leak = torch.autograd.grad((expected * weights).sum(), [x, *(single.leak for single in singles)])
    (spikes * weights).sum().backward()
    torch.testing.assert_close(x.grad, by_x)
    torch.testing.assert_close(layer.leak.grad, torch.stack(by_leak) if learn else None)


def test_leaks_follow_their_channels_through_a_pool_and_a_static_input():
    x = torch.rand(2, 3, 4, 4).expand(4, 2, 3, 4, 4)
    net = snn.Sequential(snn.LIF(leak=LEAKS), snn.OverTime(nn.AvgPool2d(2)))
    assert torch.equal(net(x), net[1](snn.LIF(leak=LEAKS, backend="reference")(x)))


def test_leaks_that_do_not_fit_the_input():
    for layer in (snn.LIF(leak=LEAKS), snn.ALIF(leak=LEAKS)):
        with pytest.raises(InputError, match=r"^leak has 3 values.*\[2, 1, 4, 3\]"):
            layer(torch.ones(2, 1, 4, 3))
    lif = snn.LIF(backend="cpu")
    lif.leak = torch.rand(4, 3)
    with pytest.raises(InputError, match=r"takes a leak that is neither one value nor a vector.*backend=reference"):
        lif(torch.ones(2, 1, 4, 3))


def test_a_tensor_serves_as_a_number_and_is_copied():
    threshold, leak = torch.tensor(0.6), torch.tensor(0.7, dtype=torch.float64)
    ours, expected = snn.LIF(threshold, leak, norm=snn.TdBN(2)), snn.LIF(0.6, 0.7, norm=snn.TdBN(2))
    threshold.zero_()
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: snn.LIF(leak=torch.tensor([0.5, 1.5])), r"leak=1.5 is out of range"),
        (lambda: snn.LIF(leak=torch.rand(2, 2)), r"leak has the shape \[2, 2\]"),
        (lambda: snn.LIF(leak=nn.Parameter(torch.tensor(0.5))), "leak requires a gradient"),
        (lambda: snn.LIF(leak=[0.5, 0.9]), "leak=.* is of the type list"),
        (lambda: snn.LIF(threshold=torch.ones(3)), r"threshold has the shape \[3\].*channels="),
        (lambda: snn.LIF(channels=torch.tensor(3)), "channels=.* is of the type Tensor"),
        (lambda: snn.PLIF(tau=[2.0, 3.0]), "tau=.* is of the type list"),
        (lambda: snn.BNTT(3, 2, eps="1e-4"), "eps='1e-4' is of the type str"),
    ],
)
def test_an_argument_is_refused_for_what_it_is(build, reason):
    with pytest.raises(InputError, match=f"^{reason}"):
        build()


REAL = {
    "lif": snn.LIF,
    "alif": snn.ALIF,
    "psn": lambda: snn.PSN(2),
    "recurrent": lambda: snn.Recurrent(snn.LIF(), 3),
    "norm": lambda: snn.TdBN(3),
    "integrator": snn.LeakyIntegrator,
    "delta": snn.DeltaEncoder,
    "poisson": lambda: partial(snn.PoissonEncoder(), timesteps=2),
    "latency": lambda: partial(snn.LatencyEncoder(), timesteps=2),
    "container": lambda: snn.Sequential(snn.LIF()),
}
OTHERS = {
    "dropout": snn.Dropout,
    "activation": lambda: snn.Activation(nn.ReLU()),
    "over time": lambda: snn.OverTime(nn.Linear(3, 3)),
    "synapse first": lambda: snn.Sequential(snn.OverTime(nn.Linear(3, 3))),
    "model": lambda: snn.models.mlp(3, (), hidden=[4]),
}


@pytest.mark.parametrize("name", REAL)
def test_complex_currents_are_refused(name):
    with pytest.raises(InputError, match="real numbers, but got the complex type"):
        REAL[name]()(torch.full((2, 4, 3), 2j))


@pytest.mark.parametrize("name", REAL | OTHERS)
def test_a_packed_sequence_is_refused(name):
    with pytest.raises(InputError, match=r"PackedSequence.*pad_packed_sequence"):
        (REAL | OTHERS)[name]()(pack_sequence([torch.ones(2, 3), torch.ones(1, 3)]))


@pytest.mark.parametrize(
    "norm",
    [nn.SyncBatchNorm(3), nn.InstanceNorm2d(3), nn.LazyBatchNorm2d(), nn.LazyInstanceNorm1d(), nn.LocalResponseNorm(2)],
    ids=lambda norm: type(norm).__name__,
)
def test_a_norm_that_takes_axis_1_for_channels_is_refused(norm):
    cure = rf"snn.OverTime\({type(norm).__name__}"
    for given in (norm, nn.Sequential(nn.ReLU(), snn.Sequential(snn.TdBN(3), norm))):
        with pytest.raises(InputError, match=cure):
            snn.LIF(norm=given)
    with pytest.raises(InputError, match=cure):
        snn.ALIF().norm = norm


class OwnLoop(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return torch.stack([self.layer(2 * step) for step in x])


@pytest.mark.parametrize(
    "build",
    [snn.LIF, snn.LeakyIntegrator, snn.DeltaEncoder, REAL["psn"], REAL["recurrent"], REAL["norm"], REAL["container"]],
)
def test_one_step_of_a_loop_over_time_is_refused(build):
    layer, x = build(), torch.ones(5, 2, 3)
    for misuse in (
        torch.no_grad()(lambda: OwnLoop(layer)(x)),
        lambda: layer(x[0]),
        lambda: layer(nn.Linear(3, 3)(x[0])),
    ):
        with pytest.raises(InputError, match=r"got the shape \[2, 3\].*layer\.scan\(x\[None\], state\)"):
            misuse()


@pytest.mark.parametrize("after", [nn.Identity(), nn.MaxPool2d(2), nn.BatchNorm2d(2)], ids=lambda m: type(m).__name__)
def test_one_step_of_images_is_refused(after):
    layers, images = nn.Sequential(nn.Conv2d(1, 2, 1), after), torch.rand(3, 1, 4, 4)
    lif = snn.LIF(backend="reference")
    with pytest.raises(InputError, match="scan"):
        lif(layers(images))
    assert torch.equal(lif.scan(layers(images)[None])[0], lif(snn.OverTime(*layers)(images[None])))


def test_a_trace_of_two_axes_is_a_sequence():
    gain, trace = torch.ones(2, requires_grad=True), torch.tensor([[0.6, 0.0]] * 4)
    for currents in (trace, gain * trace, torch.stack([trace, trace], 1)[:, 0]):
        assert snn.IF(backend="reference")(currents).T.tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]


def test_such_a_norm_is_taken_behind_a_layer_that_joins_the_axes():
    x, norm = torch.randn(2, 5, 3, 4), nn.InstanceNorm1d(3)
    by_hand = snn.LIF(norm=nn.Sequential(nn.Flatten(0, 1), norm, nn.Unflatten(0, (2, 5))))
    assert torch.equal(by_hand(x), snn.LIF(norm=nn.Sequential(snn.OverTime(norm)))(x))
