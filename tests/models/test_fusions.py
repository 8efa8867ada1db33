"""What a network skips or keeps in less space must change no result."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import snn
from snn.layers.introspection import Observer
from snn.ops import compact
from snn.train.monitor import Readings, watch


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(compact, "_LEAST", 0)
    return snn.models.vgg9_bntt(2, (8, 12), 5, 3, 1 / 16).double()


@pytest.fixture
def images():
    return torch.randn(4, 2, 8, 12, dtype=torch.float64, requires_grad=True)


def step(model, images, forward=None):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    logits = model(images) if forward is None else forward(model, images)
    grads = torch.autograd.grad(
        logits, [images, *model.parameters()], torch.randn(4, 5, generator=generator).to(logits)
    )
    return logits, grads, model.state_dict()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("norm", [snn.BNTT, snn.TdBN, None])
def test_a_network_equals_the_reference_and_updates_its_statistics_once(model, images, norm, recompute):
    model = snn.models.vgg9_bntt(2, (8, 12), 5, 3, 1 / 16, norm=norm, init_gain=3).double()
    reference = copy.deepcopy(model)
    reference.use_reference()
    model.recompute = recompute
    torch.testing.assert_close(step(model, images), step(reference, images), rtol=1e-9, atol=1e-11)


def test_integer_spikes_are_pooled_in_the_kernel_and_counted_as_before(model, images):
    model = snn.models.vgg9_bntt(2, (8, 12), 5, 1, 1 / 16, neuron=functools.partial(snn.ILIF, 0.4)).double()
    reference, shapes = copy.deepcopy(model), []
    reference.use_reference()
    torch.testing.assert_close(step(model, images), step(reference, images), rtol=1e-9, atol=1e-11)
    model.neuron2.register_forward_hook(Observer(lambda layer, args, spikes: shapes.append(spikes.shape[3:])))
    with watch(model, Readings()) as ours, watch(reference, Readings()) as theirs:
        model(images), reference(images)
    assert shapes == [(4, 6)]
    (spikes, places, fired), expected = ours.spike_counts(), theirs.spike_counts()
    assert [spikes, places] == expected[:2]
    assert expected[2]["neuron2"] <= fired["neuron2"] < places["neuron2"]


def test_recomputing_is_exact_under_autocast_and_for_a_second_backward(model, images):
    def forward(model, images):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(images)
        torch.autograd.grad(logits.sum(), images, retain_graph=True)
        return logits

    model, images = model.float(), images.detach().float().requires_grad_()
    expected = step(model, images, forward)
    model.recompute = True
    torch.testing.assert_close(step(model, images, forward), expected, rtol=0, atol=0)


def test_recomputing_is_exact_where_the_images_are_small_enough_for_pytorchs_norm():
    net = snn.Sequential(snn.OverTime(nn.Conv2d(4, 16, 1)), snn.LIF(norm=snn.BatchNorm(16)))
    x, results = torch.randn(4, 4, 4, 16, 16), []
    for net.recompute in (False, True):
        results.append(torch.autograd.grad(net(x).sum(), list(net.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_what_stays_alive_until_backward(model, images, monkeypatch, recompute):
    def watched(forward, storages, *args, **kwargs):
        output = forward(*args, **kwargs)
        storages.append(weakref.ref(output.untyped_storage()))
        return output

    currents, spikes = [], []
    kinds = {(type(model.conv1[0]), "forward"): currents, (snn.StepNeuron, "forward"): spikes}
    for (kind, name), storages in kinds.items():
        function = functools.partial(watched, getattr(kind, name), storages)
        monkeypatch.setattr(kind, name, lambda *args, function=function, **kwargs: function(*args, **kwargs))
    model.recompute = recompute
    gc.disable()  # Memory must go without the collector's help.
    try:
        logits = model(images)
        assert [ref() is not None for ref in spikes] == [False] * 8
        assert [ref() is not None for ref in currents] == [False] + [not recompute] * 6
        logits.sum().backward()
        assert not any(ref() for ref in currents)
    finally:
        gc.enable()


def test_pooled_spikes_are_packed_also_after_an_odd_size_and_before_a_pruned_layer(monkeypatch):
    monkeypatch.setattr(compact, "_LEAST", 0)
    net = snn.Sequential(snn.LIF(0.5), snn.OverTime(nn.AvgPool2d(2), conv := nn.Conv2d(4, 4, 1)))
    prune.l1_unstructured(conv, "weight", 0.5)
    x, storages = torch.randn(2, 2, 4, 7, 7), []
    conv.register_forward_hook(Observer(lambda _, args, y: storages.append(weakref.ref(args[0].untyped_storage()))))
    y = net(x)
    assert storages[0]() is None
    y.sum().backward()
    expected = snn.OverTime(nn.AvgPool2d(2))(net[0](x)).detach().sum((0, 1, 3, 4))
    torch.testing.assert_close(conv.weight_orig.grad, expected[:, None, None] * conv.weight_mask)


@pytest.mark.parametrize("change", [lambda y: y.mul_(0.3), lambda y: y * 0.3], ids=["in place", "anew"])
@pytest.mark.parametrize("layer", ["neuron1", "neuron2", "pool1", "conv3"])
def test_a_hook_that_changes_a_tensor_is_respected(model, images, layer, change):
    def hook(module, args, output):
        with torch.no_grad():  # An output that is a view cannot be changed in place with gradients on.
            changed = change(output)
        return None if changed is output else output * 0.3

    getattr(model, layer).register_forward_hook(hook)
    reference = copy.deepcopy(model)
    reference.use_reference()
    model.recompute = True
    torch.testing.assert_close(step(model, images), step(reference, images), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("layer", "before"),
    [("conv1", False), ("neuron1", False), ("neuron2", True), ("pool1", False), ("conv3.0", True), ("conv3", False)],
)
def test_so_is_one_that_writes_through_data_which_no_version_shows(model, images, layer, before):
    def hook(module, args, output=None):
        (args[0] if before else output).data.mul_(0.3).add_(0.1)

    module = model.get_submodule(layer)
    (module.register_forward_pre_hook if before else module.register_forward_hook)(hook)
    reference = copy.deepcopy(model)
    reference.use_reference()
    model.recompute = True
    ours = step(model, images)
    with torch.autograd.graph.saved_tensors_hooks(
        torch.clone, lambda x: x
    ):  # Autograd then keeps every tensor as it is.
        expected = step(reference, images)
    torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_weight_that_changes_before_backward_is_still_an_error(model, images, recompute):
    model.recompute = recompute
    logits = model(images)
    nn.init.zeros_(model.conv2[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()


def test_pytorchs_own_checkpointing_still_works(model, images):
    model.eval().recompute = True
    ours = step(model, images, lambda model, images: checkpoint(model, images, use_reentrant=False))
    torch.testing.assert_close(ours, step(model, images), rtol=0, atol=0)
