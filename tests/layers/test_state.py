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


class Delay(snn.Stateful):
    def scan(self, x, state=None):
        before = torch.zeros_like(x[:1]) if state is None else state
        return torch.cat([before, x[:-1]]), x[-1:].clone()


class PlainDelay(nn.Module):
    """The protocol without the base class."""

    scan = Delay.scan

    def forward(self, x):
        return self.scan(x)[0]


def in_pieces(module, x):
    state, pieces = None, []
    for piece in x.split(2):
        y, state = snn.scan(module, piece, state)
        pieces.append(y)
    return torch.cat(pieces)


@pytest.mark.parametrize("delay", [Delay, PlainDelay])
@pytest.mark.parametrize(
    "hold",
    [
        lambda delay: nn.Sequential(snn.OverTime(nn.Identity()), delay),
        lambda delay: snn.Sequential(nn.Sequential(snn.OverTime(nn.Identity()), delay)),
        lambda delay: snn.Activation(nn.Identity(), norm=delay),
        lambda delay: snn.models.Network({"body": nn.Sequential(delay)}, (1,), 5),
    ],
    ids=["nn.Sequential", "snn.Sequential", "as a norm", "Network"],
)
def test_a_users_layer_streams(delay, hold):
    x = torch.arange(1.0, 6).view(5, 1, 1)
    assert delay()(x).flatten().tolist() == in_pieces(hold(delay()), x).flatten().tolist() == [0, 1, 2, 3, 4]


def test_the_hooks_of_a_users_layer_see_each_piece():
    delay, seen = Delay(), []
    delay.register_forward_hook(lambda module, args, y: seen.append(y.flatten().tolist()))
    in_pieces(snn.Sequential(delay), torch.arange(1.0, 5).view(4, 1, 1))
    assert seen == [[0, 1], [2, 3]]


@pytest.mark.parametrize("delay", [Delay, PlainDelay])
def test_a_users_layer_is_refused_where_its_state_would_be_lost(delay):
    with pytest.raises(InputError, match="beside OverTime"):
        snn.OverTime(delay())
    with pytest.raises(InputError, match="give it a method scan"):
        snn.scan(nn.ModuleList([delay()]), torch.ones(1, 1))


def test_a_stream_passes_through_a_compiled_model():
    torch.compiler.reset()
    model, graphs = snn.models.mlp(4, (), timesteps=4, hidden=[32], readout_leak=0.5).eval(), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    x = 3 * torch.randn(4, 6, 4)
    with torch.no_grad():
        expected = model(x, per_step=True)
        torch.testing.assert_close(in_pieces(compiled, x), expected)
    assert expected.any()
    assert len(graphs) == 2  # the first piece, and any later one


def test_a_subclass_is_not_streamed_by_what_it_has_replaced():
    class Skip(snn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    class Sevens(snn.Sequential):
        def scan(self, x, state=None):
            return torch.full_like(x, 7), ()

    with pytest.raises(InputError, match="Skip holds layers with state: give it a method scan"):
        snn.scan(Skip(snn.LIF()), torch.ones(1, 1))
    assert snn.scan(torch.compile(Sevens(snn.LIF()), backend="eager"), torch.ones(1, 1))[0] == 7


def test_a_type_error_inside_a_layer_is_not_taken_for_a_missing_scan():
    class Faulty(snn.LIF):
        def forward(self, x, *, carry=None):
            return nn.Identity()(x, carry=carry)

    with pytest.raises(TypeError, match="unexpected keyword argument 'carry'"):
        snn.scan(Faulty(), torch.ones(1, 1))


def test_a_method_that_only_shares_the_name_is_no_state():
    class Cumulative(nn.Module):
        def scan(self, x):
            return x.cumsum(-1)

        forward = scan

    net = nn.Sequential(snn.OverTime(Cumulative()))
    assert snn.scan(net, torch.ones(1, 1, 3))[0].flatten().tolist() == [1, 2, 3]
