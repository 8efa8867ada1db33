"""PyTorch's own tools work on the models, or are refused with the reason."""

import copy
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import snn
from snn.errors import InputError
from snn.layers.synapses import Synapse
from snn.ops import convolution
from tests.manual import TODAY


def one_by_one(output, leaves, grads):
    rows = [torch.autograd.grad(output, leaves, grad, retain_graph=True) for grad in grads]
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


def test_a_vectorised_jacobian_is_the_references():
    x, jacobian = torch.randn(3, 4, 2), torch.autograd.functional.jacobian
    ours, reference = (snn.LIF(norm=snn.BNTT(2, 3), backend=backend) for backend in ("cpu", "reference"))
    expected = jacobian(reference, x)
    assert expected.any()
    torch.testing.assert_close(jacobian(ours, x, vectorize=True), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("family", ["vgg9_bntt", "sew_resnet18"])
def test_batched_gradients_pass_every_fusion(build, images, family, monkeypatch):
    monkeypatch.setattr("snn.ops.compact._LEAST", 1)
    monkeypatch.setitem(convolution._LEAST, torch.float32, (32, 1, 1, 1.1))
    model = build(family, width=0.5 if family == "vgg9_bntt" else 1 / 16)
    model.recompute = True
    logits, leaves, grads = model(images), list(model.parameters()), torch.randn(2, 6, 10)
    expected = one_by_one(logits, leaves, grads)
    backward = partial(torch.autograd.grad, logits, leaves, retain_graph=True)
    for ours in (backward(grads, is_grads_batched=True), torch.func.vmap(backward)(grads)):
        for batched, single in zip(ours, expected, strict=True):
            torch.testing.assert_close(batched, single, rtol=0, atol=1e-4 * max(1, single.abs().max().item()))


def test_gradients_of_each_sample_by_torch_func(build, images):
    model = build(norm=None, init_gain=4.0).eval()
    weights = {name: value.detach() for name, value in model.named_parameters()}
    loss = lambda weights, image: torch.func.functional_call(model, weights, image[None]).square().sum()  # noqa: E731
    ours = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, images)
    expected = one_by_one(model(images).square().sum(1), list(model.parameters()), torch.eye(6))
    assert expected[0].any()
    torch.testing.assert_close(tuple(ours.values()), expected, rtol=1e-4, atol=1e-5)


def test_torch_func_is_refused_a_norm_in_training(build, images):
    model = build("mlp")
    for transformed in (torch.func.grad(lambda x: model(x[0]).sum()), torch.func.vmap(model)):
        with pytest.raises(InputError, match=r"^BNTT updates its running statistics.*eval\(\)"):
            transformed(images[None])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_agrees_with_backward(build, images):
    model, tangent = build(norm=None, init_gain=4.0).eval(), torch.randn_like(images)
    (backward,) = torch.autograd.grad(model(images.requires_grad_()).sum(), images)
    images, expected = images.detach(), (backward * tangent).sum()
    assert expected != 0
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(model(forward_ad.make_dual(images, tangent))).tangent
    for ours in (dual, torch.func.jvp(model, (images,), (tangent,))[1]):
        torch.testing.assert_close(ours.sum(), expected, rtol=1e-3, atol=0)


def test_flop_counters_find_every_synapse_at_every_step(build, images):
    model, counts = build(), []
    with FlopCounterMode(display=False) as counter:
        model(images)
    for layer in model.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.register_forward_hook(lambda layer, _, y: counts.append(y.numel() * layer.weight[0].numel()))
    model(images)
    convolutions = 9 * (64 * (3 * 4 + 4 * 4) + 16 * (4 * 8 + 8 * 8) + 4 * (8 * 16 + 2 * 16 * 16))
    assert sum(counts) == counter.get_total_flops() / 2 == 3 * 6 * (convolutions + 16 * 64 + 64 * 10)


@pytest.mark.filterwarnings("ignore:.*(quantization|reduce_range)")
def test_quantisation_aware_training_rounds_every_synapse(build, images):
    from torch.ao import quantization

    model, rounded = build(), build()
    weight = quantization.FakeQuantize.with_args(quant_min=-2, quant_max=1, dtype=torch.qint8)
    model.qconfig = quantization.QConfig(activation=nn.Identity, weight=weight)
    model = quantization.prepare_qat(model)
    for layer in rounded.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data = weight()(layer.weight.data)
    logits = model(images)
    assert not torch.allclose(logits, build()(images))
    torch.testing.assert_close(logits, rounded(images))
    logits.square().sum().backward()
    assert model.conv1[0].weight.grad.any()


def recipe(word, model, images):
    """The names that the manual's example leaves, when it is run on this model."""
    page = TODAY["pytorch-tools"]
    (block,) = (block for block in page.blocks() if word in block)
    return page.run(block, model=model, images=images, copy=copy, nn=nn, snn=snn, torch=torch)


class FourBits(nn.Module):
    def forward(self, weight):
        step = weight.detach().abs().max().clamp_min(1e-12) / 7
        return (weight.detach() / step).round() * step + (weight - weight.detach())


@pytest.mark.parametrize(("family", "backend"), [("rsnn", "cpu"), ("rsnn", "reference"), ("delay_mlp", "reference")])
def test_a_users_parametrisation_rounds_the_feedback_too_and_keeps_the_kernel(family, backend):
    torch.manual_seed(0)
    model = getattr(snn.models, family)(6, (), 3, 8, hidden=[16], neuron=partial(snn.LIF, backend=backend))
    x = torch.randn(8, 4, 6)
    rounded = copy.deepcopy(model)
    for layer in [layer for layer in rounded.modules() if isinstance(layer, Synapse)]:
        nn.utils.parametrize.register_parametrization(layer, "weight", FourBits())
    rounded(x).sum().backward()
    assert rounded.neuron1.backend_for(torch.zeros(8, 4, 16)) == backend
    weights = {name: layer.weight for name, layer in model.named_modules() if isinstance(layer, Synapse)}
    assert family != "rsnn" or "neuron1.feedback" in weights
    for weight in weights.values():
        weight.data = torch.fake_quantize_per_tensor_affine(weight.data, weight.abs().max().item() / 7, 0, -7, 7)
    model.use_reference()
    torch.manual_seed(0)
    (logits := model(x)).sum().backward()
    torch.manual_seed(0)
    torch.testing.assert_close(rounded(x), logits)
    for name, weight in weights.items():
        assert weight.grad.any()
        torch.testing.assert_close(rounded.get_submodule(name).parametrizations.weight.original.grad, weight.grad)


@pytest.mark.filterwarnings("ignore:.*(quantiz|quant_min|reduce_range)")
def test_the_manuals_prepare_qat_leaves_no_synapse_of_an_rsnn_in_float():
    torch.manual_seed(0)
    model = snn.models.rsnn(6, (), 3, 8, hidden=[16], neuron=partial(snn.LIF, backend="reference"))
    names = recipe("prepare_qat", model, torch.randn(8, 4, 6))
    converted = names["quantization"].convert(names["quantized"])
    assert converted.neuron1.feedback.module.weight().dtype == torch.qint8
    assert not [layer for layer in converted.modules() if isinstance(layer, Synapse)]
    assert names["quantized"].neuron1.feedback.module.weight.grad.any()
    assert names["logits"].std(0).all()


def test_symbolic_tracing_is_refused():
    with pytest.raises(InputError, match=r"torch\.fx cannot trace"):
        torch.fx.symbolic_trace(nn.Sequential(snn.OverTime(nn.Linear(2, 2)), snn.LIF()))


@pytest.fixture
def replica(monkeypatch):
    """One card's copy from ``nn.DataParallel``, with the copying between cards left out."""
    module = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [[t + 0 for t in tensors]])

    def replicate(model, dim=0):
        wrapper = nn.DataParallel(nn.Identity())
        wrapper.module, wrapper.dim = model, dim  # Its constructor moves the model to a card, or else drops dim.
        return wrapper.replicate(model, [0])[0]

    return replicate


class BatchFirst(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.transpose(0, 1))


def test_data_parallel_is_refused_where_it_would_cut_time(build, images, replica):
    model, sequence = build("mlp"), torch.stack([images] * 3)
    layers = [snn.OverTime(nn.Linear(8, 8)), snn.LIF()]
    for call in (
        lambda: replica(model)(sequence),
        lambda: replica(model)(images, per_step=True),
        lambda: replica(model, dim=1)(sequence),
        lambda: replica(snn.LIF()),
        lambda: replica(nn.Sequential(*layers)),
        lambda: replica(snn.Sequential(*layers)),
    ):
        with pytest.raises(InputError, match=r"^nn\.DataParallel cuts.*torchrun"):
            call()


@pytest.mark.parametrize("family", ["mlp", "rsnn"])
def test_data_parallel_works_where_it_cuts_samples(build, images, replica, family):
    model, sequence = build(family, norm=None), torch.randn(3, *images.shape)
    assert model(images).any()
    assert torch.equal(replica(model)(images), model(images))
    assert torch.equal(replica(model, dim=1)(sequence, per_step=True), model(sequence, per_step=True))
    assert torch.equal(replica(BatchFirst(model))(sequence.transpose(0, 1)), model(sequence))
    assert torch.equal(replica(snn.LIF(), dim=1)(sequence), snn.LIF()(sequence))
