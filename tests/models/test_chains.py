"""A chain of small linear layers and neurons gives what its layers give one by one."""

import copy
import random

import pytest
import torch
from torch import nn

import snn
from snn.neurons import direct
from snn.private import tree_leaves

NEURONS = (lambda: snn.LIF(0.5), lambda: snn.LIF(0.5, learn_leak=True, learn_threshold=True), snn.PLIF, snn.CubaLIF)


def network():
    torch.manual_seed(0)
    lifs = [NEURONS[1]() for _ in range(2)]
    return snn.Sequential(nn.Linear(4, 3), lifs[0], nn.Linear(3, 5, bias=False), lifs[1], nn.Linear(5, 2))


def is_chained(y):
    return y.grad_fn is not None and any(node and "_Chain" in node.name() for node, _ in y.grad_fn.next_functions)


def results(net, x):
    y = net(x).mul_(2)
    leaves = [leaf for leaf in (x, *net.parameters()) if leaf.requires_grad]
    grads = torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)
    with torch.no_grad():
        return y, grads, tree_leaves(net.scan(x, net.scan(x)[1]))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_it_equals_the_unplanned_layers_bit_for_bit(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    widths, layers = [draw.choice([1, 3, 17, 40]) for _ in range(4)], []
    for before, after in zip(widths, [*widths[1:], 6], strict=True):
        linear = nn.Linear(before, after, bias=draw.random() < 0.7).requires_grad_(draw.random() < 0.85)
        layers += [snn.OverTime(linear) if draw.random() < 0.3 else linear, draw.choice(NEURONS[: seed + 1])()]
    shared = [nn.Linear(6, 6), NEURONS[1]()] * 3
    net = snn.Sequential(*layers, *shared[: draw.choice([5, 6])]).to(torch.float64 if seed % 7 == 6 else torch.float32)
    x = 4 * torch.randn(draw.choice([1, 4]), draw.choice([1, 5]), widths[0], dtype=shared[0].weight.dtype)
    x.requires_grad_(draw.random() < 0.5)
    twin, ours = copy.deepcopy(net), [results(net, x) for _ in range(2)][-1]
    monkeypatch.setattr(direct, "_suits", lambda *_: False)
    torch.testing.assert_close(ours, results(twin, x), rtol=0, atol=0)


CHANGES = {
    "threshold": lambda net: net[1].threshold.data.mul_(2),
    "reset": lambda net: setattr(net[3], "reset", "hard"),
    "hook": lambda net: net[1].register_forward_hook(lambda layer, args, spikes: 1 - spikes),
    "backward hook": lambda net: net[2].register_full_backward_hook(lambda layer, grads, _: (-grads[0],)),
    "own forward": lambda net: setattr(net[4], "forward", torch.cos),
    "bias": lambda net: setattr(net[2], "bias", nn.Parameter(torch.ones(5))),
    "parametrised": lambda net: nn.utils.parametrize.register_parametrization(net[2], "weight", nn.Sigmoid()),
    "frozen": lambda net: net[0].requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name):
    used, fresh, x = network(), network(), 3 * torch.randn(6, 5, 4)
    fresh.use_reference()
    results(used, x)
    assert is_chained(used(x))
    CHANGES[name](used), CHANGES[name](fresh)
    torch.testing.assert_close(results(used, x), results(fresh, x))


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_change_takes_effect_at_the_next_step_of_one_sample(name):
    def stream(net):
        state, seen = None, []
        for number, step in enumerate(x):
            CHANGES[name](net) if number == 4 else None
            y, state = net.scan(step, state)
            seen.append((y, tree_leaves(state)))
        return seen

    plain, x = network(), 3 * torch.randn(8, 1, 1, 4)
    plain.use_reference()
    for layer in plain:  # so that each is called
        layer.register_forward_pre_hook(lambda *_: None)
    torch.testing.assert_close(stream(network()), stream(plain))


def test_second_and_batched_gradients_are_the_references():
    def gradients(net):
        y, leaves = [net(x) for _ in range(2)][-1], [x, *net.parameters()]
        batched = torch.autograd.grad(y, leaves, upstream, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return is_chained(y), (batched, first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves))

    plain, x, upstream = network(), torch.randn(6, 5, 4, requires_grad=True), torch.randn(3, 6, 5, 2)
    plain.use_reference()
    chained, ours = gradients(network())
    assert chained
    torch.testing.assert_close(ours, gradients(plain)[1], rtol=1e-4, atol=1e-4)


def test_backward_refuses_a_weight_that_has_changed():
    net, x = network(), torch.randn(6, 5, 4)
    y = [net(x) for _ in range(2)][-1]
    net[2].weight.detach().neg_()
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


def test_an_attribute_that_takes_anothers_place_is_seen():
    lif, x = snn.LIF(0.5), torch.full((1, 1, 4), 0.5)
    lif.inclusive = vars(lif).pop("inclusive") or True  # It is now the last, and the class has False.
    assert lif(x).all()
    assert lif(x).all()
    vars(lif)["other"] = vars(lif).pop("inclusive")
    assert not lif(x).any()
