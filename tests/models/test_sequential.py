"""``snn.Sequential`` against ``nn.Sequential`` of the same layers, which fuses nothing between them."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.ops import compact
from snn.ops.cpu import launch, winograd


@pytest.fixture(autouse=True)
def _every_size_is_worth_packing(monkeypatch):
    monkeypatch.setattr(compact, "_LEAST", 0)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through_data(x):
    x.data.mul_(0.7).add_(0.1)
    return x


def conv(before=4, after=4):
    return snn.OverTime(nn.Conv2d(before, after, 3, padding=1, bias=False))


def lif():
    return snn.LIF(0.4, norm=snn.BNTT(4, 3))


def results(net, x, run=lambda net, x: net(x)):
    net = copy.deepcopy(net)
    torch.manual_seed(0)
    y = run(net, x)
    leaves = [leaf for leaf in (x, *net.parameters()) if leaf.requires_grad]
    grads = torch.autograd.grad(y, leaves, torch.arange(y.numel()).sin().view(y.shape).to(y))
    return y, grads, list(net.buffers()), y.is_contiguous()


def assert_like_pytorchs(layers, x, recompute=False, run=lambda net, x: net(x)):
    plain = nn.Sequential(*layers).double()
    ours = snn.Sequential(*copy.deepcopy(plain))
    ours.recompute = recompute
    torch.testing.assert_close(results(ours, x, run), results(plain, x, run), rtol=1e-9, atol=1e-10)


LAYERS = [
    conv,
    conv,
    lif,
    lif,
    lambda: snn.PLIF(0.3, channels=4),
    lambda: snn.LIF(0.3, norm=snn.OverTime(nn.GroupNorm(2, 4))),
    lambda: snn.ALIF(0.4),
    lambda: snn.TdBN(4),
    lambda: snn.Dropout(0.2),
    lambda: snn.OverTime(nn.AvgPool2d(2)),
    lambda: snn.OverTime(nn.AvgPool2d(2), nn.Conv2d(4, 4, 1)),
    lambda: snn.OverTime(nn.MaxPool2d(2)),
    lambda: snn.OverTime(nn.Identity()),
    lambda: snn.OverTime(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.1)),
    lambda: nn.Sequential(conv(), lif()),
    lambda: nn.Sequential(),
    lambda: Lambda(lambda x: x.view(len(x), -1).sin().view(x.shape)),
]


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_layers(seed):
    draw = random.Random(seed)
    layers = [conv(2), *(make() for make in draw.sample(LAYERS, draw.randint(2, 7)))]
    x = torch.randn(3, 2, 2, draw.choice([8, 9, 12]), 8, dtype=torch.float64)
    x = x[:1].expand_as(x) if draw.random() < 0.5 else x
    assert_like_pytorchs(layers, x.requires_grad_(draw.random() < 0.3), recompute=draw.random() < 0.5)


@pytest.mark.parametrize("seed", range(10))
def test_any_chain_streams(seed):
    draw = random.Random(seed)
    net = snn.Sequential(conv(2), lif(), *(make() for make in draw.sample(LAYERS, 5))).double().eval()
    x = torch.randn(3, 2, 2, 8, 8, dtype=torch.float64)

    def in_pieces(net, x):
        first, state = net.scan(x[:1])
        return torch.cat([first, net.scan(x[1:], state)[0]])

    torch.testing.assert_close(results(net, x, in_pieces), results(net, x), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("inside", [False, True], ids=["as a layer", "inside OverTime"])
@pytest.mark.parametrize("place", range(1, 6))
def test_a_layer_that_writes_through_data(place, inside):
    layers = [conv(2), lif(), snn.OverTime(nn.AvgPool2d(2)), conv(), lif(), conv()]
    layers.insert(place, snn.OverTime(Lambda(through_data)) if inside else Lambda(through_data))
    assert_like_pytorchs(layers, torch.randn(3, 2, 2, 8, 8, dtype=torch.float64), recompute=True)


@pytest.mark.parametrize("use", ["read", "write"])
def test_a_forward_of_ones_own_that_uses_data(use):
    def run(net, x):
        spikes = net[:2](x)
        later = net[2:4](through_data(spikes) if use == "write" else spikes)
        if use == "read":
            later = later.clone()
            later += spikes
            later = later.data + 0 * later
        return net[4:](later)

    assert_like_pytorchs([conv(2), lif(), conv(), lif(), conv()], torch.randn(3, 2, 2, 8, 8).double(), True, run)


def test_one_path_of_a_residual_block_that_writes_through_data():
    model = snn.models.sew_resnet18(2, 8, timesteps=2, width=1 / 16).double()
    model.block1.branch = snn.Sequential(Lambda(through_data), model.block1.branch)
    model.block1.shortcut.append(conv().double())
    plain, x = copy.deepcopy(model), torch.randn(4, 2, 8, 8).double()
    plain.use_reference()
    torch.testing.assert_close(results(model, x), results(plain, x), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("recompute", [False, True])
def test_weights_that_are_binarised_through_data_and_restored(recompute):
    def run(net, x):
        weights = [net[0][0].weight, net[2][0].weight]
        real = [weight.data.clone() for weight in weights]
        for weight in weights:
            weight.data.sign_()
        y = net(x)
        for weight, values in zip(weights, real, strict=True):
            weight.data.copy_(values)
        return y

    assert_like_pytorchs([conv(2), lif(), conv(), lif()], torch.randn(3, 2, 2, 8, 8).double(), recompute, run)


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "autocast"])
def test_an_input_buffer_may_be_refilled_where_pytorch_does_not_keep_it(frozen):
    net = snn.Sequential(conv(1), lif())
    net[0].requires_grad_(not frozen)

    def run(net, x, refill):
        buffer = x.clone()
        with torch.autocast("cpu", enabled=not frozen):
            y = net(buffer)
        if refill:
            buffer.normal_()
        return y

    x = torch.randn(3, 2, 1, 8, 8)
    refilled, kept = (results(net, x, lambda net, x, refill=refill: run(net, x, refill)) for refill in (True, False))
    torch.testing.assert_close(refilled, kept, rtol=0, atol=0)


def vgg_like(kind):
    def block(before, after):
        return nn.Sequential(conv(before, after), snn.LIF(norm=snn.BNTT(after, 3)))

    head = snn.OverTime(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32 * 16, 10))
    return kind(block(3, 32), block(32, 32), snn.OverTime(nn.AvgPool2d(2)), block(32, 32), head)


@pytest.mark.parametrize("way", ["snn.Sequential", "nn.Sequential in a Network"])
def test_a_users_layers_get_every_fusion(monkeypatch, way):

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    packed, convolved = [], []
    monkeypatch.setattr(winograd, "convolve", lambda *args, real=winograd.convolve: convolved.append(0) or real(*args))
    monkeypatch.setattr(launch, "pack", lambda *args, pack=launch.pack: packed.append(args[1]) or pack(*args))
    images = torch.randn(48, 3, 16, 16)
    if way == "snn.Sequential":
        net, x = vgg_like(snn.Sequential), images.expand(3, *images.shape)
    else:
        net, x = snn.models.Network({"body": vgg_like(nn.Sequential)}, (3, 16, 16), 3), images
    net.recompute = True
    with warnings.catch_warnings(), torch.profiler.profile(record_shapes=True) as profile:
        warnings.filterwarnings("error", "recompute")
        net(x).sum().backward()
    assert [event.input_shapes[0][0] for event in profile.events() if event.name == "aten::conv2d"] == [48, 48]
    assert not [event for event in profile.events() if "avg_pool" in event.name]
    assert len(convolved) == 2 * 3  # forward, once more in backward, and the input's gradient
    assert packed == [1, 4]


def test_each_step_of_an_expanded_input_gets_its_own_gradient():
    x = torch.randn(1, 2, 2, 8, 8).double().expand(3, -1, -1, -1, -1).requires_grad_()
    assert_like_pytorchs([conv(2), lif()], x)


def test_recompute_warns_in_a_forward_of_ones_own():
    class Own(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, x):
            return self.layers(x).flatten(2)

    def step(kind):
        model = snn.models.Network({"body": Own(kind(conv(2), lif()))}, (2, 8, 8), 3)
        model.recompute = True
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(torch.randn(2, 2, 8, 8))
        return ["snn.Sequential" in str(warning.message) for warning in caught]

    assert step(nn.Sequential) == [True]
    assert step(snn.Sequential) == []


def test_it_has_the_keys_and_the_slices_of_pytorchs():
    ours, plain = vgg_like(snn.Sequential), vgg_like(nn.Sequential)
    assert list(ours.state_dict()) == list(plain.state_dict())
    assert type(ours[1:3]) is snn.Sequential


def test_the_state_of_another_model_is_refused():
    x = torch.randn(1, 2, 4, 4, 4)
    _, state = snn.Sequential(conv(), lif(), lif()).scan(x)
    with pytest.raises(InputError, match="state=None"):
        snn.Sequential(conv(), lif()).scan(x, state)


@pytest.mark.parametrize("family", ["vgg9_bntt", "sew_resnet18", "plif_net"])
def test_the_shipped_models_synapses_and_pools_are_pytorchs_own(build, family):
    kinds = (nn.Conv2d, nn.Linear, nn.AvgPool2d)
    found = {type(layer) for layer in build(family).modules() if isinstance(layer, kinds)}
    assert nn.Conv2d in found
    assert found <= set(kinds)


def test_a_counter_that_matches_exact_types_finds_every_operation():
    model, counts = snn.models.vgg9_bntt(width=0.125, timesteps=2).eval(), []
    for layer in model.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.register_forward_hook(lambda layer, _, y: counts.append(y.numel() * layer.weight[0].numel()))
    model(torch.randn(1, 3, 32, 32))
    convolutions = 32**2 * (3 * 8 + 8 * 8) + 16**2 * (8 * 16 + 16 * 16) + 8**2 * (16 * 32 + 2 * 32 * 32)
    assert sum(counts) == 2 * (9 * convolutions + 32 * 4**2 * 128 + 128 * 10)


@pytest.mark.parametrize(
    "view", [lambda x: x[..., 1:-1, 1:-1], lambda x: x[:, :, :1].expand_as(x)], ids=["crop", "grey"]
)
def test_a_users_layer_can_view_what_comes_of_a_strided_input(view):
    layers = [conv(3), lif(), Lambda(lambda x: x.view(3, 2, -1))]
    assert_like_pytorchs(layers, view(torch.randn(3, 2, 3, 8, 8).double()))


def test_a_hook_on_the_first_convolution_can_view_the_images(build, images):
    model, seen = build(), []
    model.conv1[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].view(3, 6, -1)))
    model(images)
    assert torch.equal(seen[0][2], images.flatten(1))


def test_a_network_without_spikes_has_forward_mode_gradients():
    layers = [conv(2), snn.Activation(nn.Tanh()), snn.OverTime(nn.AvgPool2d(2))]
    x, tangent = torch.randn(2, 1, 2, 2, 4, 4)
    torch.testing.assert_close(
        *(torch.func.jvp(kind(*layers), (x,), (tangent,)) for kind in (snn.Sequential, nn.Sequential))
    )
