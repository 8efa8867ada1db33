"""A call that was planned before gives what it would give if it were planned anew."""

import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import snn
from snn.errors import InputError
from snn.neurons import direct
from snn.private import tree_leaves

NEURONS = {
    "lif": lambda: snn.LIF(leak=0.9),
    "by channel": lambda: snn.LIF(leak=torch.rand(3), learn_leak=True, channels=3),
    "two variables": snn.CubaLIF,
    "computed leak": snn.PLIF,
    "norm": lambda: snn.LIF(norm=snn.TEBN(3, 40)),
}


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def network(container=snn.Sequential):
    torch.manual_seed(0)
    return container(nn.Linear(4, 3), snn.LIF(0.25), nn.Linear(3, 3), snn.LIF(0.25), nn.Linear(3, 2))


def results(model, x, cut=None):
    x = x.detach().requires_grad_(x.stride(0) > 0)
    if cut is None:
        outputs = [model(x)]
    else:
        first, state = snn.scan(model, x[:cut])
        outputs = [first, *tree_leaves(snn.scan(model, x[cut:], state))]
    if not torch.is_grad_enabled():
        return outputs
    loss = sum((y * torch.arange(y.numel()).sin().view(y.shape)).sum() for y in outputs)
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True), *model.buffers()]


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 60))])
def test_it_equals_the_unplanned_call_bit_for_bit(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layer, dtype = [*NEURONS.values()][seed % 5](), torch.float32
    if seed >= 5:
        dtype = draw.choice([torch.float32, torch.float64, torch.bfloat16])
        layer = layer.double() if dtype == torch.float64 else layer
    for _ in range(6):
        shape = (draw.choice([2, 5, 40]), draw.choice([1, 2, 7]), 3, *draw.choice([(), (), (1,), (2, 3), (9, 8)]))
        x = (torch.randn(shape) + 0.5).to(dtype)
        x = x.movedim(2, -1).contiguous().movedim(-1, 2) if draw.random() < 0.5 else x
        x = x[:1].expand(shape) if seed >= 5 and draw.random() < 0.3 else x
        layer.threshold.data.view(-1)[0] = draw.choice([1.0, 0.01, -1.0])  # inside, at and past its bound
        pools = [snn.OverTime(draw.choice([nn.AvgPool2d, nn.MaxPool2d])(2))] if seed >= 4 and x.dim() == 5 else []
        model = snn.Sequential(layer, *pools)
        cut, whole = draw.choice([None, 1]), draw.choice([model, layer])
        with torch.set_grad_enabled(draw.random() < 0.7):
            results(whole, x, cut)
            twin = copy.deepcopy(whole)
            ours = results(whole, x, cut)
            with monkeypatch.context() as patch:
                patch.setattr(direct, "_suits", lambda *_: False)
                expected = results(twin, x, cut)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("norm", [snn.BatchNorm, snn.BNTT, snn.TdBN])
def test_a_small_batch_norm_is_the_references(norm, static):
    torch.manual_seed(0)
    net = snn.Sequential(snn.OverTime(nn.Linear(4, 3)), snn.LIF(0.5, norm=norm(3, 6))).double()
    net[1].norm.weight.data.uniform_(0.5, 2)
    plain, x = copy.deepcopy(net), torch.randn(5, 7, 4, dtype=torch.float64)
    plain.use_reference()
    x = x[:1].expand(x.shape) if static else x
    assert "batch_norm" in python_calls(lambda: [net(x), plain(x)])
    torch.testing.assert_close(results(net, x), results(plain, x), rtol=0, atol=1e-10)
    earlier = net(x)
    net.scan(x)  # It updates the statistics in another way.
    earlier.sum().backward()


@pytest.mark.parametrize("norm", [snn.BatchNorm, snn.TdBN])
def test_so_is_that_of_small_images(norm):
    torch.manual_seed(0)
    net = snn.Sequential(snn.OverTime(nn.Conv2d(4, 8, 1, bias=False)), snn.LIF(0.5, norm=norm(8)))
    plain, x = copy.deepcopy(net), torch.randn(2, 4, 4, 12, 12)
    plain.use_reference()
    assert "batch_norm" in python_calls(lambda: [net(x), plain(x)])
    torch.testing.assert_close(results(net, x), results(plain, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("norm", "layout"), [(snn.TdBN, torch.contiguous_format), (snn.BNTT, torch.channels_last)])
def test_so_is_that_of_large_images_as_the_number_of_threads_changes(norm, layout):
    torch.manual_seed(0)
    layer = snn.LIF(0.5, channels=21, norm=norm(21, 3)).double()
    plain, threads = copy.deepcopy(layer), torch.get_num_threads()
    plain.backend = "reference"
    x = (torch.randn(15, 21, 19, 19).double() + 100).contiguous(memory_format=layout).view(3, 5, 21, 19, 19)
    try:
        for count in (1, 3, 2):
            torch.set_num_threads(count)
            torch.testing.assert_close(results(layer, x), results(plain, x), rtol=1e-9, atol=1e-9)
    finally:
        torch.set_num_threads(threads)
    calls = python_calls(lambda: layer(x))
    assert "standardized" in calls
    assert "scan_stacked" not in calls


def set_data(tensor, value):
    tensor.data = torch.tensor(value)


CHANGES = {
    "in place": lambda net: net[1].threshold.detach().mul_(2),
    "through data": lambda net: set_data(net[1].leak, 0.1),
    "past a bound": lambda net: net[1].leak.data.fill_(7),
    "by channel": lambda net: set_data(net[1].threshold, [0.1, 2.0, 0.7]),
    "a new parameter": lambda net: setattr(net[1], "threshold", nn.Parameter(torch.tensor(0.75))),
    "frozen": lambda net: net[1].requires_grad_(False),
    "reset": lambda net: setattr(net[1], "reset", "hard"),
    "bound": lambda net: setattr(net[1], "min_threshold", 0.75),
    "surrogate": lambda net: setattr(net[1], "surrogate", snn.surrogate.Triangle(2.0)),
    "norm": lambda net: setattr(net[1], "norm", nn.Tanh()),
    "hook": lambda net: net[1].register_forward_hook(lambda layer, args, spikes: 1 - spikes),
    "hook on a synapse": lambda net: net[2].register_forward_pre_hook(lambda layer, args: -args[0]),
    "own forward": lambda net: setattr(net[2], "forward", torch.cos),
    "parametrised": lambda net: nn.utils.parametrize.register_parametrization(net[1], "threshold", nn.Sigmoid()),
    "another layer": lambda net: net.__setitem__(1, snn.LIF(0.75)),
    "weights": lambda net: net[0].weight.data.neg_(),
}


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name, learns):
    used, fresh, x = network(), network(), torch.randn(6, 5, 4)
    fresh.use_reference()
    with torch.set_grad_enabled(learns):
        before = [[y.detach() for y in results(used, x, 3)] for _ in range(2)][-1]
        CHANGES[name](used), CHANGES[name](fresh)
        ours, expected = results(used, x, 3), results(fresh, x, 3)
    torch.testing.assert_close(ours, expected)
    assert name in ("frozen", "surrogate") or not all(map(torch.equal, before[:4], ours[:4]))


def test_modes_that_begin_after_a_call():
    net, x = network(), torch.randn(6, 5, 4)
    expected = [results(net, x) for _ in range(2)][-1]
    with torch.autocast("cpu"):
        assert net(x).dtype == torch.bfloat16
    with snn.record(net, membrane=True) as trace:
        net(x)
    assert len(trace.membranes) == 2
    with FlopCounterMode(display=False):
        y = checkpoint(net, x, use_reentrant=False)
    y.sum().backward()
    with pytest.raises(InputError, match="The state has the shape"):
        net.scan(x, net.scan(x[:, :1])[1])
    torch.testing.assert_close(results(net, x), expected, rtol=0, atol=0)


def test_backward_uses_the_values_of_its_own_forward_pass():
    lif, x = snn.LIF(), torch.randn(4, 2, 3, requires_grad=True)
    expected = torch.autograd.grad(lif(x).sum(), (x, lif.threshold))
    spikes = lif(x)
    lif.threshold.data.fill_(-3)
    for again in (False, True):
        grads = torch.autograd.grad(spikes.sum(), (x, lif.threshold), retain_graph=True, create_graph=again)
        torch.testing.assert_close(grads, expected)


def test_threads_share_a_plan():
    lif, inputs = snn.LIF(), torch.randn(40, 100, 4, 128).unbind()
    expected = list(map(lif, inputs))
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(lif, inputs), expected))


@pytest.mark.parametrize(("container", "stream", "training"), [(snn.Sequential, 135, 210), (nn.Sequential, 185, 190)])
def test_the_python_calls_of_a_step_stay_few(container, stream, training):
    net, x, state = network(container), torch.randn(4, 16, 4), None
    for _ in range(3):
        count = len(python_calls(lambda: net(x).sum().backward()))
    assert count <= training
    with torch.no_grad():
        for _ in range(3):
            _, state = snn.scan(net, step := x[:1, :1], state)
        assert len(python_calls(lambda: snn.scan(net, step, state))) <= stream


def test_the_python_calls_of_a_convolutional_layer_stay_few(monkeypatch):
    monkeypatch.setattr("snn.layers.folding._LEAST", 0)
    block = snn.OverTime(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
    net, x = snn.Sequential(block, snn.LIF(), snn.OverTime(nn.MaxPool2d(2))), torch.randn(2, 2, 4, 6, 6)
    for _ in range(3):
        calls = python_calls(lambda: net(x).sum().backward())
    assert not {"_check_input", "_plan", "scan_stacked", "batch_norm"} & set(calls)
    assert len(calls) <= 420


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_backward_does_not_need_the_callers_state(mode):
    layer, x = snn.LIF(0.25), torch.rand(1, 2, 3, requires_grad=True)
    with mode():
        _, state = layer.scan(x)
    expected = torch.autograd.grad(layer.scan(x, state)[0].sum(), x)
    spikes, _ = layer.scan(x, state)
    with mode():
        tree_leaves(state)[0].fill_(9)
    torch.testing.assert_close(torch.autograd.grad(spikes.sum(), x), expected, rtol=0, atol=0)
