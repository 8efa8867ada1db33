import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import snn
from snn.errors import InputError


def network(backend):
    layers = nn.Sequential(
        snn.OverTime(nn.Linear(4, 6)),
        snn.LIF(0.3, norm=snn.BNTT(6, 5), backend=backend),
        nn.Sequential(snn.BNTT(6, 5), snn.LIF(0.5, reset="hard", norm=snn.TdBN(6), backend=backend)),
        snn.Activation(nn.Tanh(), snn.BNTT(6, 5)),
        snn.Activation(nn.ReLU()),
        snn.LIF(0.5, norm=snn.OverTime(nn.LayerNorm(6)), backend=backend),
    )
    for module in layers.modules():
        if isinstance(module, snn.BNTT):
            module.weight.data.uniform_(0.5, 2)
    return layers.double().eval()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("sizes", [[5], [1, 1, 1, 1, 1], [2, 3]], ids=str)
def test_pieces_give_the_spikes_and_gradients_of_one_go(backend, sizes, hooked):
    layers, x = network(backend), torch.randn(5, 8, 4, dtype=torch.float64, requires_grad=True)
    whole = layers(x)
    if hooked:  # The norm then runs as a module of its own.
        layers[1].norm.register_forward_hook(lambda *_: None)
    state, pieces = None, []
    for piece in x.split(sizes):
        spikes, state = snn.scan(layers, piece, state)
        pieces.append(spikes)
    assert 0 < whole.mean() < 1
    assert torch.equal(torch.cat(pieces), whole)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (torch.cat(pieces), whole)))
    assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(state))


def test_a_state_can_be_used_twice(backend):
    layers, x = network(backend), torch.randn(4, 8, 4, dtype=torch.float64)
    _, state = snn.scan(layers, x[:2])
    assert torch.equal(snn.scan(layers, x[2:], state)[0], snn.scan(layers, x[2:], state)[0])


def test_a_stream_cannot_outrun_its_norm():
    lif = snn.LIF(norm=snn.BNTT(3, 4))
    _, state = lif.scan(torch.ones(3, 2, 3))
    with pytest.raises(InputError, match=r"values for 4 steps.* after 3 earlier steps"):
        lif.scan(torch.ones(2, 2, 3), state)


def test_the_state_of_another_batch_is_refused():
    _, state = snn.LIF().scan(torch.ones(3, 1, 3))
    with pytest.raises(InputError, match=r"\[1, 3\].*\[2, 3\].*state=None"):
        snn.LIF().scan(torch.ones(3, 2, 3), state)


def test_an_unknown_container_needs_its_own_scan():
    with pytest.raises(InputError, match="ModuleList holds layers with state"):
        snn.scan(nn.ModuleList([snn.LIF()]), torch.ones(1, 1))
