import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError


@pytest.fixture
def lif():
    return snn.LIF(leak=0.5, backend="reference")


def test_a_neuron_runs_along_the_second_axis(lif):
    x = torch.tensor([[0.8, 0.8, 0.8], [1.5, 0.0, 0.0]])
    assert snn.BatchFirst(lif)(x[..., None]).view(2, 3).tolist() == [[0, 1, 0], [1, 0, 0]]


def test_a_batch_first_model_takes_time_first_and_streams(lif):
    first, last, x = nn.Linear(3, 4), nn.Linear(4, 2), 3 * torch.randn(6, 5, 3)
    model = snn.BatchFirst(nn.Sequential(first, snn.BatchFirst(lif), last))
    torch.testing.assert_close(model(x), last(lif(first(x))))
    start, state = snn.scan(model, x[:2])
    torch.testing.assert_close(torch.cat([start, snn.scan(model, x[2:], state)[0]]), model(x))


def test_only_an_output_with_an_axis_of_time_is_swapped():
    x, gru = torch.randn(4, 4, 3), nn.GRU(3, 2, batch_first=True)
    assert torch.equal(snn.BatchFirst(nn.Flatten())(x), x.transpose(0, 1).flatten(1))
    assert torch.equal(snn.BatchFirst(nn.Identity())(x[0]), x[0])
    steps, last = snn.BatchFirst(gru)(x)
    assert torch.equal(steps[-1:], last)


def test_refusals(lif):
    with pytest.raises(InputError, match="built module"):
        snn.BatchFirst(snn.LIF)
    with pytest.raises(InputError, match="two axes"):
        snn.BatchFirst(lif)(torch.ones(3))
    with pytest.raises(InputError, match="whole sequence"):
        snn.OverTime(snn.BatchFirst(lif))
