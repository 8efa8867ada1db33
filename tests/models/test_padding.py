"""Padding changes nothing. The oracles are each sequence by itself, and statistics worked from the valid steps."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.layers.padding import masked, valid_steps
from snn.train.monitor import Readings, watch

LENGTHS = torch.tensor([6, 2, 4, 1, 4])
NORMS = [snn.BNTT, snn.TdBN, snn.BatchNorm, snn.TEBN, snn.TAB]


def padded(x, steps, fill):
    """``x`` with other values in its padding, and more of it."""
    longer = torch.cat([x, x.new_zeros(steps - len(x), *x.shape[1:])])
    return masked(longer, valid_steps(LENGTHS, steps), fill)


def network(norm, backend="auto", hidden=(8, 8)):
    neuron = partial(snn.LIF, 0.5, backend=backend)
    return snn.models.rsnn(3, (), 4, 9, hidden=hidden, norm=norm, neuron=neuron).double()


@pytest.mark.parametrize("norm", NORMS)
def test_in_eval_mode_each_sample_gives_what_it_gives_alone(norm, backend):
    model, x = network(norm, backend), torch.randn(6, 5, 3, dtype=torch.float64) * 3
    model(x)  # for running statistics that are no identity
    model.eval()
    with snn.record(model) as trace:
        logits = model(padded(x, 8, torch.nan), lengths=LENGTHS)
    steps, spikes = model(x, per_step=True, lengths=LENGTHS.tolist()), 0
    for sample, length in enumerate(LENGTHS):
        with snn.record(model) as own:
            alone = model(x[:length, sample, None], per_step=True)[:, 0]
        torch.testing.assert_close(logits[sample], alone.mean(0))
        torch.testing.assert_close(steps[:, sample], torch.cat([alone, alone.new_zeros(6 - length, 4)]))
        spikes += own.spikes["neuron2"].sum()
    assert spikes > 0
    torch.testing.assert_close(trace.firing_rates()["neuron2"], spikes / (8 * LENGTHS.sum()))


@pytest.mark.parametrize("norm", NORMS)
def test_in_training_neither_its_length_nor_its_values_change_a_gradient_or_a_statistic(norm, backend):
    first, x, found = network(norm, backend), torch.randn(6, 5, 3, dtype=torch.float64), []
    for model, inputs in ((copy.deepcopy(first), padded(x, 6, 0)), (first, padded(x, 9, torch.inf))):
        logits = model(inputs, lengths=LENGTHS)
        logits.square().sum().backward()
        found.append([logits, model.state_dict(), {key: value.grad for key, value in model.named_parameters()}])
    torch.testing.assert_close(*found)
    assert found[0][2]["fc1.0.weight"].any()


@pytest.mark.parametrize("norm", NORMS)
def test_lengths_that_leave_no_padding_change_nothing(norm):
    plain, x = network(norm), torch.randn(6, 5, 3, dtype=torch.float64)
    told = copy.deepcopy(plain)
    torch.testing.assert_close(told(x, lengths=[6] * 5), plain(x))
    torch.testing.assert_close(told.state_dict(), plain.state_dict())


@pytest.mark.parametrize("pixels", [(), (2, 3)])
@pytest.mark.parametrize(
    ("norm", "covered"),
    [(snn.BatchNorm, lambda t: slice(None)), (snn.BNTT, lambda t: [t]), (snn.TAB, lambda t: slice(t + 1))],
)
def test_a_norms_statistics_are_those_of_the_valid_values(norm, covered, pixels):
    layer = norm(3, 7, momentum=1.0, eps=1e-9).double()
    x, valid = torch.randn(7, 5, 3, *pixels, dtype=torch.float64) + 5, valid_steps(LENGTHS, 7)
    found = snn.Sequential(layer)(x, lengths=LENGTHS)
    for step in range(7):
        values = x[covered(step)][valid[covered(step)]].transpose(0, 1).flatten(1)
        running = [stat if stat.dim() == 1 else stat[step] for stat in (layer.running_mean, layer.running_var)]
        if values.shape[1] < 2 or (step == 6 and norm is not snn.BatchNorm):  # The running statistics serve, and stay.
            assert [stat.unique().tolist() for stat in running] == [[0], [1]]
            mean, std = torch.tensor(0), torch.tensor(1)
        else:
            torch.testing.assert_close(running, [values.mean(1), values.var(1)])
            mean, std = (stat.view(3, *[1] * len(pixels)) for stat in (values.mean(1), values.std(1, correction=0)))
        torch.testing.assert_close(
            found[step][valid[step]], ((x[step] - mean) / std)[valid[step]], atol=1e-5, rtol=1e-5
        )


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.neuron = snn.LIF(norm=snn.BatchNorm(3, momentum=1.0))

    def forward(self, x):
        return self.neuron(x + 1)


def test_a_norm_inside_a_users_forward_leaves_it_out_for_that_call_alone():
    model, x = snn.models.Network({"body": Own()}, (3,), 6), torch.randn(6, 5, 3)
    model(x, lengths=LENGTHS)
    torch.testing.assert_close(model.body.neuron.norm.running_mean, x[valid_steps(LENGTHS, 6)].mean(0) + 1)
    model(x)
    torch.testing.assert_close(model.body.neuron.norm.running_mean, x.mean((0, 1)) + 1)


def test_recalibrating_joins_padded_batches_of_any_length():
    model, x = snn.Sequential(snn.BatchNorm(3)), torch.randn(6, 5, 3)
    snn.recalibrate_norms(model, [x[:, :2], x[:4, 2:]], lengths=LENGTHS.split([2, 3]))
    torch.testing.assert_close(model[0].running_var, x[valid_steps(LENGTHS, 6)].var(0))


def test_the_trainers_counts_and_its_penalty_leave_it_out():
    model, x = snn.Sequential(snn.IF(0.5), snn.OverTime(nn.Identity())), torch.ones(6, 5, 2)
    with watch(model, Readings(keeping=True)) as readings:
        readings.expect(x, LENGTHS)
        model(x * torch.tensor([1.0, 0]))  # One of the two fires at every step, in the padding too.
    assert readings.spike_counts() == [{"0": 17}, {"0": 34}, {"0": 17}]
    assert readings.firing_rate() == 0.5


def test_it_compiles_to_one_graph():
    model, x = network(snn.BatchNorm, hidden=[8]), torch.randn(6, 5, 3, dtype=torch.float64)
    plain = copy.deepcopy(model)
    torch.testing.assert_close(
        torch.compile(model, backend="eager", fullgraph=True)(x, lengths=LENGTHS), plain(x, lengths=LENGTHS)
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert model.neuron1.norm.valid_steps is None


@pytest.mark.parametrize(
    ("layer", "lengths", "message"),
    [
        (snn.LIF(), [6, 2], "one whole number for each of the B samples"),
        (snn.LIF(), LENGTHS.float(), "one whole number"),
        (snn.LIF(), LENGTHS - 1, "from 1 to 6"),
        (snn.LIF(), LENGTHS + 1, "from 1 to 6"),
        (snn.PSN(6), LENGTHS, "each step sees the later ones"),
        (snn.OverTime(nn.BatchNorm1d(3)), LENGTHS, "Use snn.BatchNorm"),
        (nn.Flatten(0, 1), LENGTHS, "must keep the steps"),
    ],
)
def test_what_cannot_be_padded_is_refused(layer, lengths, message):
    with pytest.raises(InputError, match=message):
        snn.models.Network({"body": layer}, (3,), 6)(torch.ones(6, 5, 3), lengths=lengths)
