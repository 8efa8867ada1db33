import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError


class Charged(snn.LIF):
    def initial_state(self, x):
        return (torch.full_like(x, 0.7),)


class Hold(snn.Stateful):
    """A user's layer, whose state has the samples on its second axis, and does not start at 0."""

    def scan(self, x, state=None):
        before = x[:1] if state is None else state
        return x + torch.cat([before, x[:-1]]), x[-1:]


def network():
    torch.manual_seed(0)
    layers = [snn.DeltaEncoder(), snn.DelayedLinear(3, 3, max_delay=3), Hold(), Charged(norm=snn.TdBN(3))]
    layers += [snn.Recurrent(snn.ALIF(0.3), 3), snn.Dropout(), nn.Linear(3, 3), snn.LeakyIntegrator()]
    net = snn.Sequential(*layers).double().eval()
    net.use_reference()
    return net


@pytest.mark.parametrize("starts", [(0, 0, 0), (4, 0, 7), (5, 5, 0), (3, 3, 3)])
def test_each_sample_gives_what_its_own_sequences_would(starts):
    net, state, pieces = network(), None, []
    x = torch.randn(12, 3, 3, dtype=torch.float64, requires_grad=True)  # Every axis could be that of the samples.
    for step, piece in enumerate(x.split(1)):
        output, state = snn.scan(net, piece, state, reset=[step == start for start in starts])
        pieces.append(output)
    alone = [[net(part) for part in x[:, n : n + 1].tensor_split([at]) if len(part)] for n, at in enumerate(starts)]
    ours, expected = torch.cat(pieces), torch.cat(list(map(torch.cat, alone)), 1)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, expected)))
    assert torch.allclose(ours, net(x)) != any(starts)


class Clocked(snn.LIF):
    def step(self, x, state, threshold, leak, t):
        return super().step(x * t, state, threshold, leak)


class Growing(snn.Stateful):
    def scan(self, x, state=None):
        return x, x if state is None else torch.cat([state, x])


@pytest.mark.parametrize(
    ("layer", "reset", "message"),
    [
        (snn.BNTT(3, 4).eval(), [True, False], "a BNTT, depends on the step's number"),
        (snn.LIF(threshold_steps=4, backend="reference"), [True, False], "depends on the step's number"),
        (Clocked(backend="reference"), [True, False], "depends on the step's number"),
        (snn.BatchNorm(3), [True, False], "statistics over the batch"),
        (Growing(), [True, False], "cannot find the samples"),
        (Hold(), [1, 0], "one bool for each"),
        (Hold(), [True], "one bool for each"),
    ],
)
def test_what_is_refused(layer, reset, message):
    x = torch.randn(2, 2, 3)
    _, state = snn.scan(layer, x)
    with pytest.raises(InputError, match=message):
        snn.scan(layer, x[:1], state, reset=reset)
    snn.scan(layer, x[:1], state, reset=[True, True])
