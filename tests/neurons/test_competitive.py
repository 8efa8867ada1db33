"""The competitive layer against a trace by hand, and its kernel against its reference."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import snn
from snn.errors import InputError

BACKENDS = ["cpu", "reference"]


def pair(inputs, neurons, **options):
    layer = snn.Competitive(inputs, neurons, backend="cpu", **options).double()
    (twin := copy.deepcopy(layer)).backend = "reference"
    return layer, twin


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_trace_by_hand(backend):
    options = {"leak": 0.5, "inhibition": 0.5, "trace_leak": 0.5, "rate": 2, "adaptation": 0.4, "anneal": 1}
    layer = snn.Competitive(2, 2, threshold=1.0, backend=backend, **options)
    layer.synapse.weight.copy_(torch.tensor([[1.0, 0.0], [0.6, 0.8]]))
    x = torch.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 0.0]])[:, None]
    # h = (1, 0.6) reaches no further than the threshold. Of h = (1.5, 1.7) the second wins, with the trace (1.5, 1).
    spikes, (v, trace) = layer.scan(x[:2])
    assert spikes[:, 0].tolist() == [[0, 0], [0, 1]]
    assert_close((v[0], trace[0]), (torch.tensor([0.65, 0]), torch.tensor([1.5, 1])))
    second = [3.6 / math.hypot(3.6, 2.8), 2.8 / math.hypot(3.6, 2.8)]
    assert_close(layer.synapse.weight, torch.tensor([[1, 0], second]))
    assert_close(layer.thresholds, torch.tensor([0.8, 1.2]))
    # h = (1.325, 0.79), and the first has fired once by now, which halves its plasticity. The trace is (1.75, 0.5).
    layer.fired[0] = 1
    assert layer.scan(x[2:], (v, trace))[0].flatten().tolist() == [1, 0]
    assert_close(layer.synapse.weight[0], torch.tensor([2.75, 0.5]) / math.hypot(2.75, 0.5))
    assert_close(layer.thresholds, torch.tensor([0.9, 1.1]))
    assert layer.fired.tolist() == [2, 1]


@pytest.mark.parametrize(("inputs", "neurons"), [(1, 1), (7, 3), (75, 83), (130, 165)])
def test_the_kernel_is_the_reference(inputs, neurons):
    leak, inhibition, trace_leak = (0.7 + 0.3 * torch.rand(3)).tolist()
    layers = pair(inputs, neurons, threshold=0.4 * inputs**0.5, leak=leak, inhibition=inhibition, trace_leak=trace_leak)
    for training in (True, True, False):
        x = (torch.rand(9, 4, inputs) < 0.3) * torch.randint(-1, 4, (9, 4, inputs)).double()
        ours, theirs = (layer.train(training).scan(x) for layer in layers)
        assert ours[0].any()
        assert_close(ours, theirs, rtol=0, atol=1e-12)
        assert_close(*(layer.state_dict() for layer in layers), rtol=0, atol=1e-12)


def test_samples_take_turns_so_the_batch_size_changes_nothing():
    x, (whole, _) = torch.rand(12, 6, 40) < 0.3, pair(40, 9, threshold=4.0)
    single = copy.deepcopy(whole)
    assert torch.equal(whole(x), torch.cat([single(x[:, [n]]) for n in range(6)], 1))
    assert_close(whole.state_dict(), single.state_dict(), rtol=0, atol=0)


def test_eval_mode_changes_nothing_and_is_the_same_on_two_threads_and_in_pieces():
    layer, x = snn.Competitive(300, 200, threshold=6.0), torch.rand(20, 21, 300) < 0.1
    layer(x)
    (loaded := snn.Competitive(300, 200).eval()).load_state_dict(layer.state_dict())
    assert layer.thresholds.std() > 0
    threads, spikes = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            spikes.append(loaded(x))
    finally:
        torch.set_num_threads(threads)
    first, state = loaded.scan(x[:7])
    assert spikes[0].sum(2).max() == 1
    assert torch.equal(*spikes)
    assert torch.equal(spikes[0], torch.cat([first, loaded.scan(x[7:], state)[0]]))
    assert_close(loaded.state_dict(), layer.state_dict(), rtol=0, atol=0)


def test_homeostasis_keeps_every_neuron_in_use():
    x = torch.rand(30, 60, 64) < 0.5 * (torch.arange(64) < 16)
    used = [snn.Competitive(64, 8, 8.0, rate=0.1, adaptation=each)(x).sum((0, 1)).count_nonzero() for each in (0, 0.5)]
    assert used[0] <= 2
    assert used[1] == 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_shows_in_the_spikes_and_spares_the_weights(backend):
    layer, x = snn.Competitive(8, 3, 2.0, backend=backend), torch.ones(4, 2, 8)
    x[1, 0, 5] = math.nan
    assert layer(x).isnan().all(2).T.tolist() == [[False, True, True, True], [False] * 4]
    assert layer.synapse.weight.isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_teaches_nothing(backend):
    x, lengths = (torch.rand(9, 4, 13) < 0.6).float(), [9, 3, 5, 2]
    padded = snn.Sequential(snn.Competitive(13, 7, 1.0, inhibition=0.1, backend=backend))
    alone = copy.deepcopy(padded)
    padded(x, lengths=torch.tensor(lengths))
    for n, length in enumerate(lengths):
        alone(x[:length, [n]])
    assert_close(padded.state_dict(), alone.state_dict())


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_batch_and_a_neuron_that_fires_on_nothing(backend):
    layer = snn.Competitive(8, 3, backend=backend)
    assert layer(torch.ones(4, 0, 8)).shape == (4, 0, 3)
    layer.synapse.weight.zero_()
    layer.thresholds.fill_(-1)
    assert layer(torch.zeros(2, 1, 8)).sum() == 2
    assert not layer.synapse.weight.any()


@pytest.mark.parametrize(("name", "shape"), [("thresholds", ()), ("fired", (2,)), ("synapse.weight", (8, 3))])
def test_a_tensor_of_another_shape_never_reaches_the_kernel(name, shape):
    layer = snn.Competitive(8, 3)
    tensor = layer.state_dict(keep_vars=True)[name]
    tensor.data = tensor.new_ones(shape)
    with pytest.raises(InputError, match="needs a weight"):
        layer(torch.ones(4, 2, 8))


def test_it_learns_in_another_layout_and_under_a_readout_that_gradients_train():
    layer, x = snn.Competitive(20, 5, 3.0), (torch.rand(10, 3, 20) < 0.4).float()
    other = copy.deepcopy(layer)
    other.synapse.weight.data = other.synapse.weight.contiguous()
    net = snn.Sequential(layer, nn.Linear(5, 2))
    net(x).sum().backward()
    assert torch.equal(net[1].weight.grad[0], other(x).sum((0, 1)))
    assert torch.equal(layer.synapse.weight, other.synapse.weight)


def test_receptive_fields_lie_in_rows_of_tiles():
    layer = snn.Competitive(2, 3)
    layer.synapse.weight.copy_(torch.tensor([[2.0, 1.0], [0.0, 3.0], [4.0, 1.0]]))
    assert layer.receptive_fields(1, 2)[..., 0].tolist() == [[0, 0.5, 1, 0], [0, 0.75, 1, 1]]
    with pytest.raises(InputError, match="no image of 2 inputs"):
        layer.receptive_fields(28, 28)


def test_refusals(monkeypatch):
    layer = snn.Competitive(8, 3)
    for shape in ((4, 2, 7), (4, 2, 8, 8), (2, 8)):
        with pytest.raises(InputError, match="expects"):
            layer(torch.ones(shape))
    with pytest.raises(InputError, match="Start a new batch"):
        layer.scan(torch.ones(4, 2, 8), layer.scan(torch.ones(4, 1, 8))[1])
    with pytest.raises(InputError, match="anneal=0"):
        snn.Competitive(8, 3, anneal=0)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="torchrun"):  # noqa: PT012
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        layer(torch.ones(4, 2, 8))
    prune.identity(layer.synapse, "weight")
    with pytest.raises(InputError, match="pruned"):
        layer(torch.ones(4, 2, 8))


def test_the_encoder_fires_at_the_normalised_rates():
    x = torch.tensor([[0.0, 3.0, 4.0], [-1.0, -0.7, -0.6], [2.0, 2.0, 2.0]])
    spikes = snn.NormalizedPoissonEncoder(gain=0.5)(x, 9999)
    assert spikes.unique().tolist() == [0, 1]
    assert not spikes[:, :, 0].any()
    assert_close(spikes.mean(0), torch.tensor([[0, 0.3, 0.4], [0, 0.3, 0.4], [0, 0, 0]]), rtol=0, atol=0.02)
    assert snn.NormalizedPoissonEncoder()(torch.tensor([[0.0, math.nan]]), 2).isnan().all()
