"""The ANN itself is the oracle: with enough steps, the rates must compute what it does."""

import copy
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import snn
from snn.activations import QCFS
from snn.api.convert import convert
from snn.conversion.spiking import RateMaxPool
from snn.errors import InputError
from snn.neurons.lif import FusedQCFS


class Functional(nn.Module):
    """One ReLU used twice and in place, a max pool of currents, and sizes that are computed on the way."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.grouped = nn.Conv2d(6, 6, 3, padding=1, groups=3, padding_mode="reflect")
        self.relu, self.weight = nn.ReLU(inplace=True), nn.Parameter(torch.randn(24, 5) / 5)

    def forward(self, x):
        x = self.relu(self.norm(self.conv((x - 0.2) / 1.5)))
        x = self.relu(F.max_pool2d(self.grouped(F.avg_pool2d(x, 3, 2, 1)), 2))
        return F.dropout(x.view(x.size(0), -1), 0.5, self.training) @ self.weight + 1


class Shortcuts(nn.Module):
    """An identity shortcut, one that pads channels, a concatenation, and norms that follow no synapse."""

    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 8, 3, 2, 1)
        self.before, self.after, self.fc = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.Linear(12, 5)

    def forward(self, x):
        x = self.stem(x).relu()
        y = self.a(self.after(x))
        y += x
        y = F.relu(self.before(y))
        z = torch.relu(self.b(y) + F.pad(y[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2)))
        return self.fc(torch.cat([z, F.max_pool2d(y, 3, 2, 1)], 1).mean((2, 3)))


def mlp():
    first, last = parametrizations.weight_norm(nn.Linear(192, 12)), nn.Linear(8, 5)
    prune.l1_unstructured(last, "weight", 0.5)
    hidden = [nn.ReLU6(), nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 8), nn.BatchNorm1d(8), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), first, *hidden, last, nn.ReLU())


def family(name, **options):
    def relu(norm):
        return snn.Activation(nn.ReLU(), norm)

    return lambda: getattr(snn.models, name)(3, 8, 5, 1, 1 / 16, neuron=relu, **options)


def prepared(make, shape=(3, 8, 8)):
    """With norms that do something, and channels of very different sizes."""
    torch.manual_seed(0)
    ann, x = make(), torch.randn(12, *shape)
    with torch.no_grad():
        for module in ann.modules():
            if hasattr(module, "running_mean"):
                module.momentum = 1.0
                module.weight.uniform_(0.2, 2)
        ann(x)
    return ann.eval(), x


def error(spiking, ann, x):
    """As a share of how much the ANN's outputs vary among the samples, which no bias can make up for."""
    with torch.no_grad():
        wanted = ann(x)
        return ((spiking(x) - wanted).norm() / (wanted - wanted.mean(0)).norm()).item()


@pytest.mark.parametrize(
    "make",
    [Functional, Shortcuts, mlp, family("vgg9_bntt"), family("plif_net", stages=(1, 1), norm=snn.TdBN)],
    ids=["functional", "shortcuts", "mlp", "vgg9", "plif_net"],
)
def test_rates_approach_the_ann_with_binary_spikes_and_it_streams(make):
    ann, x = prepared(make)
    spiking = convert(ann, [x], 512, calibrate_bias=False)
    assert error(spiking, ann, x) < 0.05
    assert not [module for module in spiking.modules() if hasattr(module, "running_mean")]
    steps = x.expand(8, *x.shape)
    with snn.record(spiking) as trace, torch.no_grad():
        whole = spiking(steps, per_step=True)
    assert trace.spikes
    assert all(spikes.unique().tolist() == [0, 1] for spikes in trace.spikes.values())
    first, state = spiking.scan(steps[:3])
    torch.testing.assert_close(torch.cat([first, spiking.scan(steps[3:], state)[0]]), whole)
    assert {spiking.get_submodule(name).backend_for(spikes) for name, spikes in trace.spikes.items()} == {"cpu"}


def moved(x):
    x = x.view(-1, 2, 2)[..., None, np.int64(0) :].permute([0, 3, 1, 2])[:, :, 1]
    return F.avg_pool1d(x.transpose(1, 2), x.shape[2:]).sum(2, keepdim=True).flatten(1)


@pytest.mark.parametrize("make", [Functional, Shortcuts, mlp, None])
def test_each_layer_is_rebuilt_from_plain_arguments_and_its_state(make, monkeypatch):
    ann, x = prepared(make) if make else prepared(lambda: Calls(moved), (4,))
    given, layers = {}, list(convert(ann, [x], 1, calibrate_bias=False).modules())[1:]

    def noting(init):
        def construct(self, *args, **kwargs):
            given.setdefault(self, (args, kwargs))
            init(self, *args, **kwargs)

        return construct

    def rebuilt(layer):
        text = json.dumps(given[layer], default=lambda module: {"module": list(given).index(module)})
        args, kwargs = json.loads(text, object_hook=lambda d: rebuilt(list(given)[d["module"]]) if "module" in d else d)
        return type(layer)(*args, **kwargs)

    for kind in {type(layer) for layer in layers}:
        monkeypatch.setattr(kind, "__init__", noting(kind.__init__))
    spiking = convert(ann, [x], 8)
    parts = {name: rebuilt(layer) for name, layer in spiking.named_children() if name != "encoder"}
    again = snn.models.Network(parts, x.shape[1:], 8).eval()
    again.load_state_dict(spiking.state_dict())
    torch.testing.assert_close(again(x), spiking(x))


@pytest.mark.parametrize("name", ["sew_resnet18", "ms_resnet18"])
def test_our_resnets_convert_and_are_saved(name, tmp_path):
    ann, x = prepared(family(name, norm=snn.BatchNorm))
    spiking = convert(ann, [x], 256)
    assert error(spiking, ann, x) < 0.2
    snn.save(spiking, tmp_path / "a.pt", preprocess=(0, 1))
    assert torch.equal(snn.load(tmp_path / "a.pt")(x[:2]), spiking(x[:2]))


@pytest.mark.parametrize("name", ["resnet", "vgg", "vgg_bn"])
def test_torchvisions_models_convert_and_only_the_first_layer_multiplies(name):
    models = pytest.importorskip("torchvision.models")

    def make():
        if name == "resnet":
            block = models.resnet.BasicBlock
            ann = models.ResNet(block, [1, 1, 1, 1], num_classes=5)
            ann.layer3, ann.layer4, ann.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 5)
            return ann
        with torch.device("meta"):  # Its own classifier has 120 million weights.
            ann = models.VGG(nn.Identity(), init_weights=False)
        ann.features = models.vgg.make_layers([8, "M", 8, "M"], batch_norm=name == "vgg_bn")
        ann.avgpool = nn.AdaptiveAvgPool2d(2)
        ann.classifier = nn.Sequential(nn.Linear(32, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 5))
        return ann

    ann, x = prepared(make)
    spiking = convert(ann, [x], 256)
    assert error(spiking, ann, x) < 0.1
    cost = snn.analysis.measure_cost(spiking, [(x[:2], torch.zeros(2, dtype=torch.long))])
    first, *others = cost.layers.values()
    assert first["multiply_accumulates"] > 0
    assert all(layer["accumulates"] > 0 and layer["multiply_accumulates"] == 0 for layer in others)


def test_the_ann_and_the_generator_stay_as_they_are_and_batches_are_read_once():
    ann, x = prepared(Functional)
    ann.train().norm.eval()
    before, random = copy.deepcopy(ann.state_dict()), torch.get_rng_state()
    spiking = convert(ann, ((x, "labels") for _ in itertools.count()), 8, samples=12)
    assert torch.equal(spiking(x), convert(ann, x.split(5), 8)(x))
    with torch.no_grad():
        for parameter in spiking.parameters():
            parameter.zero_()
    torch.testing.assert_close(ann.state_dict(), before, rtol=0, atol=0)
    assert (ann.training, ann.norm.training, ann.conv._forward_hooks) == (True, False, {})
    assert torch.equal(torch.get_rng_state(), random)


def test_thresholds_for_each_channel_and_calibrated_biases_each_help():
    def make():
        ann = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)).requires_grad_(
            False
        )
        sizes = torch.logspace(-1, 1, 32)
        ann[0].weight *= sizes[:, None]
        ann[0].bias *= sizes
        ann[2].weight /= sizes
        return ann

    ann, _ = prepared(make, (8,))
    x = torch.randn(512, 8)
    plain, biased = (convert(ann, [x], 8, per_channel=False, calibrate_bias=each) for each in (False, True))
    assert error(convert(ann, [x], 8), ann, x) < 0.5 * error(biased, ann, x) < 0.5 * error(plain, ann, x)


@pytest.mark.parametrize("timesteps", [4, 64])
def test_the_first_layers_gradient_has_the_size_of_the_anns_at_any_number_of_steps(timesteps):
    def make():
        hidden = [layer for _ in range(5) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(32, 4))

    ann, _ = prepared(make, (32,))
    x = torch.randn(64, 32, requires_grad=True)
    wanted, found = (torch.autograd.grad(model(x).sum(), x)[0].norm() for model in (ann, convert(ann, [x], timesteps)))
    assert 0.3 < found / wanted < 3


def test_the_max_pool_follows_the_highest_count():
    spikes = torch.tensor([[1.0, 0], [0, 1], [0, 1], [1, 0], [1, 1], [1, 0]]).view(6, 1, 1, 2)
    assert RateMaxPool(nn.MaxPool1d(2))(spikes).flatten().tolist() == [1, 0, 1, 0, 1, 1]
    spikes = (torch.rand(300, 2, 3, 5, 5, generator=torch.Generator().manual_seed(0)) < 0.95).bfloat16()
    pooled = RateMaxPool(nn.MaxPool2d(3, 2, 1))(spikes)
    assert pooled.unique().tolist() == [0, 1]
    assert torch.equal(pooled.float().sum(0), F.max_pool2d(spikes.float().sum(0), 3, 2, 1))


def test_one_layer_of_qcfs_is_exact_at_as_many_steps_as_levels():
    ann, x = prepared(lambda: nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), QCFS(1.5, 3), nn.Linear(16, 4)), (8,))
    torch.testing.assert_close(convert(ann.double(), [x], 3)(x.double()), ann(x.double()))


@pytest.mark.parametrize("fused", [False, True])
def test_qcfs_against_values_worked_by_hand(fused):
    layer = (FusedQCFS if fused else QCFS)(2.0, levels=4)
    x = torch.tensor([[[-1.0, 0.2, 0.25, 1.1, 3.0]]], requires_grad=True)
    (y := layer(x)).sum().backward()
    assert y.flatten().tolist() == [0, 0, 0.5, 1, 2]
    assert x.grad.flatten().tolist() == [0, 1, 1, 1, 0]
    assert layer.threshold.grad.item() == pytest.approx((0 - 0.1) + (0.25 - 0.125) + (0.5 - 0.55) + 1)
    assert not fused or layer.backend_for(x) == "cpu"


def test_rounding_that_differs_after_folding_is_no_reason_to_refuse():
    """Each input lies on a boundary between two levels, so folding the norm moves some across it."""
    ann = nn.Sequential(nn.Linear(1, 64), nn.BatchNorm1d(64), QCFS(1.0, 1)).eval().requires_grad_(False)
    x = torch.ones(3, 1)
    ann[1].running_var.uniform_(0.5, 2)
    ann[1].bias += 0.5 - ann[:2](x)[0]
    assert convert(ann, [x], 1, calibrate_bias=False)(x).ne(ann(x)).any()
    assert ann[2].levels == 1


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.fc(x).relu())


def through_a_view(x):
    x[:, :2].mul_(5)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (nn.Sequential(nn.GELU(), nn.LayerNorm(4)), r"gelu in function.0 \(GELU\), layer_norm in function.1"),
        (nn.Sequential(*(nn.GELU() for _ in range(6)), nn.Tanh()), r"0 \(GELU\) and elsewhere, tanh in function.6"),
        (lambda x: x.sum(1), r"\[B, 1\] in place of \[B\]"),
        (torch.tanh, "tanh in Calls"),
        (lambda x: x * x, "mul in Calls with those arguments"),
        (lambda x: 1 / (x + 1), "(div|reciprocal) in Calls"),
        (lambda x: x.softmax(1).relu(), "softmax"),
        (nn.Hardtanh(), "hardtanh in function"),
        (nn.BatchNorm1d(4, track_running_stats=False), "batch_norm in function"),
        (lambda x: F.dropout(x), "dropout in Calls"),
        (lambda x: x if x.sum() > 0 else -x, "bool in Calls: it takes values out"),
        (lambda x: (x, x), "returns a tuple"),
        (through_a_view, "give other outputs"),
    ],
)
def test_what_cannot_be_converted_is_named(function, reason):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=reason):
        convert(Calls(function), [torch.randn(8, 4)])


def test_keywords_and_a_layer_with_the_name_of_a_networks_attribute():
    def make():
        ann = Calls(lambda x: ann.input_shape(x=torch.concatenate([x, x], axis=1).cpu()))
        ann.input_shape = QCFS(levels=256)
        return ann

    ann, x = prepared(make, (4,))
    assert error(convert(ann, [x], 256), ann, x) < 0.05


@pytest.mark.parametrize(
    ("batches", "reason"),
    [
        ([], "is empty"),
        (torch.ones(2, 4), r"such as \[images\]"),
        (torch.utils.data.TensorDataset(torch.ones(2, 1, 4)), "give a DataLoader"),
        ([torch.ones(2, 1, 1, 4)], "fails on .*expected 2D or 3D"),
        ([torch.ones(2, 4, dtype=torch.uint8)], "floating-point"),
        ([torch.full((2, 4), torch.nan)], "not finite"),
        ([torch.ones(2, 5)], r"fails on .*\[5\]"),
    ],
)
def test_bad_batches_are_refused(batches, reason):
    with pytest.raises(InputError, match=reason):
        convert(Calls(nn.BatchNorm1d(4)), batches)
