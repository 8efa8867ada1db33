from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import snn
from snn.analysis import measure_cost
from snn.analysis.cost import cost_per_sample
from snn.analysis.counting import count_operations, count_spikes
from snn.errors import InputError
from snn.models import Network
from snn.neurons.base import Neuron

LIF = partial(snn.LIF, threshold=0.5, leak=0.0, reset="hard", backend="reference")  # It passes spikes on as they are.


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def cost_of(model, *sequences, **prices):
    return measure_cost(model, [(x, torch.zeros(x.shape[1], dtype=torch.long)) for x in sequences], **prices)


def vgg(**options):
    options = {"neuron": partial(snn.LIF, threshold=0.2, backend="reference")} | options
    return snn.models.vgg9_bntt(1, 8, 3, timesteps=3, width=0.06, init_gain=3.0, **options).eval()


def test_three_spikes_into_a_linear_layer():
    cost = cost_of(snn.OverTime(nn.Linear(4, 5)), torch.tensor([[[1.0, 0, 1, 1]]]))
    assert (cost.accumulates, cost.multiply_accumulates) == (15, 0)
    assert (cost.energy_pj, cost.energy_without_spikes_pj) == pytest.approx((15 * 0.9, 20 * 4.6))


@pytest.mark.parametrize(("row", "column", "targets"), [(0, 0, 4), (0, 2, 6), (2, 2, 9)])
def test_one_spike_into_a_padded_convolution(row, column, targets):
    x = torch.zeros(1, 1, 2, 5, 5)
    x[0, 0, 1, row, column] = 1
    assert cost_of(snn.OverTime(nn.Conv2d(2, 7, 3, padding=1)), x).accumulates == targets * 7


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1},
        {"dilation": 2, "padding": "same"},
        {"groups": 2},
        {"padding": 1, "padding_mode": "circular"},
    ],
)
def test_a_convolution_counts_what_weights_of_one_add_up_to(options):
    conv = nn.Conv2d(4, 6, 3, bias=False, **options)
    nn.init.ones_(conv.weight)
    x = (torch.rand(3, 2, 4, 7, 6) < 0.3).float()
    assert cost_of(snn.OverTime(conv), x).accumulates == conv(x.flatten(0, 1)).sum().item() / 2 > 0


def test_a_direct_coded_first_layer_multiplies_once_even_for_an_image_of_ones():
    model = Network({"fc": snn.OverTime(nn.Linear(4, 5))}, (4,), timesteps=3)
    cost = measure_cost(model, [(torch.ones(2, 4), torch.zeros(2))])
    assert (cost.accumulates, cost.multiply_accumulates) == (0, 20)


def test_real_values_multiply_at_every_step_and_each_batch_of_data_is_judged_anew():
    cost = cost_of(snn.OverTime(nn.Linear(4, 5)), torch.ones(3, 1, 4), torch.full((3, 1, 4), 0.3))
    assert (cost.accumulates, cost.multiply_accumulates) == (30, 30)


def test_signed_spikes_do_not_cancel_and_a_sum_of_two_spikes_counts_twice():
    assert cost_of(snn.OverTime(nn.Linear(2, 5)), torch.tensor([[[1.0, 2]], [[-1, 0]]])).accumulates == 4 * 5


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("pool", [nn.AvgPool2d(2), nn.AvgPool2d(7), nn.AdaptiveAvgPool2d(1)])
def test_every_spike_that_enters_an_average_pool_counts(pool, bfloat16):
    x = (torch.rand(4, 6, 3, 14, 14) < 0.6).to(torch.bfloat16 if bfloat16 else torch.float32)
    model = nn.Sequential(LIF(), snn.OverTime(pool, nn.Conv2d(3, 5, 1)))
    with torch.autocast("cpu", enabled=bfloat16):
        cost = cost_of(model, x)
    assert (cost.accumulates, cost.multiply_accumulates) == (x.count_nonzero().item() * 5 / 6, 0)


@pytest.mark.parametrize(
    ("pool", "shape", "spikes"),
    [
        (nn.AvgPool1d(2), (6,), 6 + 1),
        (nn.AvgPool1d(3, 2, 1, count_include_pad=False), (6,), 2 + 3 + 3 + 1),
        (nn.AdaptiveAvgPool1d(1), (6,), 6 + 1),
        (nn.AdaptiveAvgPool1d(3), (5,), 2 + 3 + 2 + 1),
        (nn.AvgPool2d(2, ceil_mode=True), (3, 3), 9 + 1),
        (nn.AvgPool3d(2), (2, 2, 4), 16 + 1),
        (nn.AdaptiveAvgPool3d(1), (2, 3, 2), 12 + 1),
        (lambda x: F.avg_pool1d(F.avg_pool1d(x, 3), kernel_size=2), (6,), 6 + 1),
        (lambda x: x.mean((2, 3)), (3, 3), 9 + 1),
        (lambda x: torch.cat([x, F.avg_pool1d(x, 3)], 2) * 0.3, (6,), 2 * (6 + 1)),
    ],
)
def test_spikes_behind_any_average_count(pool, shape, spikes):
    """One channel fires everywhere, and the other only in a corner."""

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(pool(x[0]).numel(), 5)

        def forward(self, x):
            return self.fc(pool(x[0]).flatten(1))

    x = torch.zeros(1, 1, 2, *shape)
    x[0, 0, 0] = x[0, 0, 1][(0,) * len(shape)] = 1
    cost = cost_of(nn.Sequential(LIF(), Pooled()), x)
    assert (cost.accumulates, cost.multiply_accumulates) == (5 * spikes, 0)


def test_counts_of_events_are_spikes_also_behind_a_pool():
    layers = {"fc": snn.OverTime(nn.AvgPool1d(2), nn.Flatten(), nn.Linear(2, 5)), "neuron": LIF()}
    cost = cost_of(Network(layers, (1, 4), 2), torch.tensor([[0.0, 3, 1, 0], [41, 0, 0, 0]]).view(2, 1, 1, 4))
    assert (cost.accumulates, cost.multiply_accumulates) == (45 * 5, 0)


@pytest.mark.parametrize(("pool", "spikes"), [(nn.AvgPool2d(2), 4), (nn.MaxPool2d(2), 1)])
def test_a_full_window(pool, spikes):
    model = nn.Sequential(LIF(), snn.OverTime(pool, nn.Flatten(), nn.Linear(1, 5)))
    assert cost_of(model, torch.ones(1, 1, 1, 2, 2)).accumulates == spikes * 5


def test_a_pool_that_enlarges_repeats_the_spikes():
    model = nn.Sequential(LIF(), snn.OverTime(nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Linear(49, 5)))
    assert cost_of(model, torch.ones(1, 1, 1, 1, 1)).accumulates == 49 * 5


def test_a_silent_first_batch_settles_nothing():
    model = nn.Sequential(LIF(), snn.OverTime(nn.Linear(4, 3, bias=False), nn.Linear(3, 2)))
    cost = cost_of(model, torch.zeros(1, 1, 4), torch.ones(1, 1, 4))
    assert (cost.accumulates, cost.multiply_accumulates) == (12 / 2, 6 / 2)


def test_a_recurrent_synapse_that_is_called_once_a_step():
    class Recurrent(Neuron):
        def __init__(self):
            super().__init__(None)
            self.feedback = nn.Linear(3, 3)

        def forward(self, x):
            for before in (torch.zeros_like(x[0]), *x[:-1]):
                self.feedback(before)
            return x

    cost = cost_of(Recurrent(), torch.tensor([[[1.0, 1, 0]], [[0, 1, 0]], [[1, 1, 1]]]), multiply_accumulate_pj=1)
    assert (cost.accumulates, cost.multiply_accumulates, cost.energy_without_spikes_pj) == (9, 0, 3 * 9)


def test_a_pruned_weight_costs_nothing():
    layer = prune.custom_from_mask(nn.Linear(2, 3), "weight", torch.tensor([[1, 0], [1, 1], [0, 0]]))
    cost = cost_of(snn.OverTime(layer), torch.tensor([[[1.0, 0]]]), accumulate_pj=10, multiply_accumulate_pj=100)
    assert (cost.energy_pj, cost.energy_without_spikes_pj) == (20, 300)


def test_a_baseline_without_spikes_costs_what_the_comparison_says():
    model = snn.models.mlp(1, 2, 3, timesteps=1, hidden=[5], neuron=partial(snn.Activation, nn.ReLU()))
    cost = measure_cost(model, [(torch.randn(4, 1, 2, 2), torch.zeros(4))])
    assert (cost.accumulates, cost.multiply_accumulates) == (0, 4 * 5 + 5 * 3)
    assert cost.energy_pj == cost.energy_without_spikes_pj


@pytest.mark.parametrize("own", [False, True])
def test_a_network_without_spikes_has_one_figure_on_repeated_images_and_on_events(own):
    model = snn.models.mlp(1, 2, 3, timesteps=4, hidden=[5], neuron=partial(snn.Activation, nn.ReLU()))
    nn.init.normal_(model.neuron1.norm.weight)  # Each step has its own.
    if own:
        body = snn.OverTime(nn.Flatten(), nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
        model = Network({"body": body}, (1, 2, 2), 4)
    for x, steps in ((torch.randn(6, 1, 2, 2), 1), (torch.randint(3, (4, 6, 1, 2, 2)).float(), 4)):
        cost = measure_cost(model, [(x, torch.zeros(6))], multiply_accumulate_pj=1)
        assert (cost.accumulates, cost.energy_pj, cost.energy_without_spikes_pj) == (0, 35 * steps, 35 * steps)


def test_on_sequences_the_network_without_spikes_runs_every_step():
    model = snn.models.mlp(1, 2, 3, timesteps=20, hidden=[5], neuron=partial(snn.Activation, nn.ReLU()))
    cost = cost_of(model, torch.randn(20, 4, 1, 2, 2))
    assert cost.energy_pj == cost.energy_without_spikes_pj == pytest.approx(20 * (4 * 5 + 5 * 3) * 4.6)
    assert "100.0% of" in str(cost)
    image = torch.randn(4, 1, 2, 2)
    for static in (image, image.expand(20, *image.shape)):
        once = measure_cost(model, [(static, torch.zeros(4))]).energy_without_spikes_pj
        assert once == pytest.approx((4 * 5 + 5 * 3) * 4.6)


def test_a_vgg_layer_after_a_pool_agrees_with_its_recorded_spikes():
    model, images = vgg(), torch.randn(5, 1, 8, 8)
    with snn.record(model) as trace:
        model(images)
    windows = F.avg_pool2d(trace.spikes["neuron2"].flatten(0, 1), 2, divisor_override=1)
    expected = F.conv2d(windows, torch.ones_like(model.conv3[0].weight), padding=1).sum().item() / 5
    assert measure_cost(model, [(images, torch.zeros(5))]).layers["conv3"]["accumulates"] == expected > 0


def test_the_totals_of_several_processes_add_up_also_when_one_has_no_batch():
    model, images = vgg(), torch.randn(7, 1, 8, 8)
    totals = Counter()
    for batches in (images[:5].split(3), [images[5:]], []):
        with torch.no_grad(), count_operations(model) as operations:
            for batch in batches:
                model(batch)
        totals += operations.totals()
    whole = measure_cost(model, [(images, torch.zeros(7))])
    keys = ("accumulates", "multiply_accumulates", "energy_pj", "energy_without_spikes_pj")
    assert cost_per_sample(totals) == {key: getattr(whole, key) for key in keys}
    assert whole.accumulates > 0


def test_the_counts_agree_with_neurobench():
    workload = pytest.importorskip("neurobench.metrics.workload")
    from neurobench.models import TorchModel

    layers = {
        "conv1": snn.OverTime(nn.Conv2d(2, 4, 3, padding=1)),
        "neuron1": LIF(leak=0.9),
        "conv2": snn.OverTime(nn.Conv2d(4, 6, 3, stride=2, padding=1)),
        "neuron2": LIF(threshold=0.1, leak=0.9),
        "fc": snn.OverTime(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 3)),
    }
    model, x = Network(layers, (2, 8, 8), timesteps=3), torch.randn(3, 5, 2, 8, 8)
    cost = cost_of(model, x, multiply_accumulate_pj=1)

    peer = TorchModel(model)
    peer.register_hooks()
    with torch.no_grad():
        expected = workload.SynapticOperations()(peer, peer(x), (x.transpose(0, 1),))
    assert all(cost.layers[name]["accumulates"] > 0 for name in ("conv2", "fc.2"))
    assert cost.accumulates == pytest.approx(float(expected["Effective_ACs"]))
    assert cost.multiply_accumulates == pytest.approx(float(expected["Effective_MACs"]))
    assert cost.energy_without_spikes_pj == pytest.approx(float(expected["Dense"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(300, 7), (4, 600, 3), (3, 5, 6, 4, 2)])
def test_spikes_are_counted_exactly(shape, dtype):
    spikes = (torch.rand(shape) < 0.95).to(dtype)
    assert count_spikes(spikes) == count_spikes(spikes.movedim(-1, min(2, len(shape) - 1))) == spikes.count_nonzero()


def test_mistakes():
    with pytest.raises(InputError, match="accumulate_pj=-1"):
        cost_of(snn.OverTime(nn.Linear(1, 1)), torch.ones(1, 1, 1), accumulate_pj=-1)
    with pytest.raises(InputError, match="nothing to count"):
        cost_of(LIF(), torch.ones(1, 1, 1))
