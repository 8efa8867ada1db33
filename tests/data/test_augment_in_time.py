import math

import pytest
import torch
import torch.nn.functional as F

from snn.data import Augment, Batches
from snn.data.augment import drop_events, shift_in_time
from snn.data.dataset import Preprocess, Split
from snn.errors import InputError
from snn.layers.padding import IGNORED

LENGTHS = torch.arange(24) % 9 + 2
COUNTS = (torch.arange(1, 11) + 100 * torch.arange(24)[:, None]) * (torch.arange(10) < LENGTHS[:, None])
EVENTS = Preprocess.unchanged((3,))


def samples(augment, labels=None, padding=0, batch_size=6, start=0, **options):
    """An epoch's inputs and labels without their padding. Step ``t`` of sample ``n`` holds ``100 n + t + 1``."""
    inputs = F.pad(COUNTS, (0, padding))[..., None].expand(-1, -1, 3).float()
    split = Split(inputs, torch.arange(24) if labels is None else labels, True, LENGTHS, labels is not None)
    batches = Batches(split, EVENTS, batch_size=batch_size, device="cpu", **options).train(0, 0, augment, start)
    return [
        (x[:length, row].tolist(), y[row].item() if labels is None else y[:length, row].tolist())
        for x, y, lengths in batches
        for row, length in enumerate(lengths)
    ]


def test_a_shift_stays_within_the_sequence_and_within_half_of_it():
    values = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 4, 9], [1, 2, 3, 9, 9], [1, 9, 9, 9, 9]])
    shifted = shift_in_time(values, torch.tensor([2, -1, 2, -2]), torch.tensor([5, 4, 3, 1]), 0)
    assert shifted.tolist() == [[0, 0, 1, 2, 3], [2, 3, 4, 0, 0], [0, 1, 2, 0, 0], [1, 0, 0, 0, 0]]
    assert shift_in_time(values[:1], torch.tensor([-2]), None, 7).tolist() == [[3, 4, 5, 7, 7]]
    assert Augment(time_shift=2).draw(200, 0, 0)["time_shift"].unique().tolist() == [-2, -1, 0, 1, 2]


def test_draws_ignore_the_padding_the_batch_size_the_start_and_the_processes():
    augment = Augment(time_shift=3, event_drop=0.3)
    whole = samples(augment)
    assert whole == samples(augment, padding=5) == samples(augment, batch_size=8)
    assert whole[12:] == samples(augment, start=2)
    assert whole[3:6] == samples(augment, rank=1, world_size=2)[:3]
    assert samples(Augment(time_shift=3)) != whole != samples(Augment(event_drop=0.3))


@pytest.mark.parametrize("labels", [COUNTS, COUNTS.float()])
def test_labels_move_with_their_steps(labels):
    steps = [(x[0], y) for sample in samples(Augment(time_shift=3), labels) for x, y in zip(*sample, strict=True)]
    assert all(x == y for x, y in steps if x)
    empty = [y for x, y in steps if not x]
    assert empty
    assert all(math.isnan(y) if labels.is_floating_point() else y == IGNORED for y in empty)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_events_are_dropped_evenly_and_independently(probability):
    seeds = Augment(event_drop=probability).draw(40, 0, 0)["event_drop"]
    result = drop_events(torch.full((40, 50, 2, 5, 6), 1.0), seeds, probability).flatten(2)
    assert result.unique().tolist() == [0, 1]
    several = drop_events(torch.tensor([0.0, 3]).expand(40, 1000, 2), seeds, probability)
    assert not several[..., 0].any()
    assert several[..., 1].unique().tolist() == {0.1: [2, 3], 0.5: [1, 2]}[probability]
    assert several[..., 1].mean() == pytest.approx(3 * (1 - probability), abs=0.01)
    centred, variance = (result == 0).float() - probability, probability * (1 - probability)
    for axis in range(3):
        rows = centred.movedim(axis, 0).flatten(1)
        assert rows.mean(1).abs().max() < 4.5 * math.sqrt(variance / rows.shape[1])
        assert (rows[1:] * rows[:-1]).mean().abs() < 4.5 * variance / math.sqrt(rows.numel())


def test_no_value_is_read_on_the_host():
    augment = Augment(time_shift=2, event_drop=0.1)
    draws = {name: draw.to("meta") for name, draw in (augment.draw(24, 0, 0) | {"lengths": LENGTHS}).items()}
    inputs, labels = augment.apply(torch.empty(24, 10, 3, device="meta"), COUNTS.to("meta"), draws, lambda x: x, True)
    assert (inputs.shape, labels.shape) == ((24, 10, 3), (24, 10))


@pytest.mark.parametrize(
    ("keys", "sequence", "preprocess", "cause"),
    [
        ({"time_shift": 1}, False, EVENTS, "time_shift needs sequences"),
        ({"time_shift": 6}, True, EVENTS, "at most 5"),
        ({"time_shift": 0.5}, True, EVENTS, "whole number"),
        ({"event_drop": 1}, True, EVENTS, "out of range"),
        ({"event_drop": 0.1}, True, Preprocess((1.0,) * 3, (2.0,) * 3, False, 0), "needs events"),
    ],
)
def test_what_does_not_suit_the_data_is_refused(keys, sequence, preprocess, cause):
    with pytest.raises(InputError, match=cause):
        Augment(**keys).check(Split(torch.zeros(2, 10, 3), torch.arange(2), sequence), preprocess)
