"""The models of other papers than BNTT's."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import snn
from snn.analysis.counting import count_operations
from snn.errors import InputError
from tests.marks import with_slow

FAMILIES = ["vgg16", "plif_net", "fast_cnn", "sew_resnet18", "ms_resnet18", "rsnn"]
FIXED = partial(snn.LIF, learn_threshold=False)


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.fixture
def jelly():
    pytest.importorskip("spikingjelly")
    from spikingjelly.activation_based import functional, neuron
    from spikingjelly.activation_based.model import ms_resnet, parametric_lif_net, sew_resnet

    def build(name, **options):
        (module,) = (module for module in (ms_resnet, parametric_lif_net, sew_resnet) if hasattr(module, name))
        model = getattr(module, name)(spiking_neuron=neuron.IFNode, **options)
        functional.set_step_mode(model, "m")
        return model

    return build


@pytest.mark.parametrize(
    ("family", "shape", "options", "expected"),
    [
        ("sew_resnet18", (3, 224, 1000), {}, 11_689_512),
        ("ms_resnet18", (3, 224, 1000), {}, 11_693_736),
        ("vgg16", (3, 224, 1000), {"norm": None}, 138_357_544 - 13_416),  # torchvision's, less its biases
        ("plif_net", (3, 32, 10), {}, 3 * 256 * 9 + 5 * 256 * 256 * 9 + 6 * 512 + 256 * 64 * 2048 + 2048 * 100),
        ("rsnn", (700, (), 20), {"norm": None}, 700 * 128 + 128 * 128 + 128 * 20),
    ],
)
def test_parameter_counts(family, shape, options, expected):
    with torch.device("meta"):
        model = getattr(snn.models, family)(*shape, **{"neuron": FIXED, "norm": snn.BatchNorm} | options)
    assert parameters(model) == expected


@pytest.mark.parametrize(
    ("family", "options", "name", "theirs"),
    [
        ("sew_resnet18", {"stem": "imagenet", "width": 1}, "sew_resnet18", {"cnf": "ADD", "num_classes": 10}),
        (
            "ms_resnet18",
            {"stem": "imagenet", "width": 1 / 8},
            "MSResNet",
            {"base_channels": 8, "num_classes": 10, "T": 3},
        ),
        ("plif_net", {"channels": 4, "width": 1, "votes": "mean"}, "CIFAR10Net", {"channels": 4}),
    ],
)
def test_with_the_same_weights_it_equals_spikingjellys(jelly, family, options, name, theirs):
    torch.manual_seed(0)
    neuron = partial(snn.IF, reset="hard", learn_threshold=False, backend="reference")
    ours = getattr(snn.models, family)(neuron=neuron, norm=snn.BatchNorm, init_gain=3.0, **options).double().eval()
    theirs = jelly(name, **theirs).double().eval()
    for kinds in ((nn.Conv2d, nn.Linear), (nn.BatchNorm2d, snn.BatchNorm)):
        layers = ([layer for layer in model.modules() if isinstance(layer, kinds)] for model in (ours, theirs))
        for our, their in zip(*layers, strict=True):
            if isinstance(our, snn.BatchNorm):
                our.weight.data.uniform_(0.5, 1.5)
            assert our.weight.shape == their.weight.shape
            their.weight, their.bias = our.weight, our.bias
    x = torch.randn(3, 2, 3, 32, 32, dtype=torch.float64)
    with torch.no_grad():
        logits, expected = ours(x), theirs(x)
    assert not torch.allclose(logits[0], logits[1])
    torch.testing.assert_close(logits, expected.mean(0) if expected.dim() == 3 else expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_equal_one_go(build, images, family):
    model = build(family, "reference", norm=partial(snn.TAB, momentum=1.0), init_gain=4.0, readout_leak=0.5).double()
    sequence = torch.stack([images, images.flip(0), -images]).double()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("norm2.weight"):
                parameter.fill_(1)
        model(sequence)
        steps = model.eval()(sequence, per_step=True)
        first, state = model.scan(sequence[:1])
        assert steps[-1].std(0).sum() > 0
        torch.testing.assert_close(torch.cat([first, model.scan(sequence[1:], state)[0]]), steps)


@pytest.mark.parametrize("family", with_slow(FAMILIES, "vgg16", "sew_resnet18", "ms_resnet18", "fast_cnn"))
def test_it_compiles_to_one_graph(build, images, family):
    torch.compiler.reset()
    shallow = {"stages": [1]} if family == "plif_net" else {}
    model = build(family, timesteps=2, init_gain=4.0, **shallow).double()
    outputs = []
    for run in (model, torch.compile(model, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        outputs.append(run(images.double()))
    assert outputs[0].any()
    torch.testing.assert_close(*outputs)


def test_ms_resnet_starts_as_its_shortcuts_unless_the_scales_are_fixed(build):
    assert not build("ms_resnet18").block3.branch.norm2.weight.any()
    assert build("ms_resnet18", norm=partial(snn.BNTT, learn_scale=False)).block3.branch.norm2.weight.all()


@pytest.mark.parametrize("family", ["mlp", "rsnn"])
def test_vectors_are_an_input(build, family):
    model = build(family, "reference", in_channels=7, image_size=())
    assert model(torch.randn(5, 7)).shape == model(torch.randn(3, 5, 7)).shape == (5, 10)


def test_a_convolutional_model_refuses_vectors(build):
    with pytest.raises(InputError, match=r"^image_size=.*model=mlp"):
        build("sew_resnet18", in_channels=7, image_size=())


def test_feedback_and_delta_spikes_cost_accumulates(build):
    model = build("rsnn", "reference", in_channels=7, image_size=(), encoder=snn.DeltaEncoder()).eval()
    x = 3 * torch.randn(5, 7)
    with snn.record(model) as trace, count_operations(model) as operations:
        model(x)
    counts = operations.by_layer()
    assert counts["fc1"]["accumulates"] == 8 * (x.abs() > 0.5).sum()
    assert counts["neuron1.feedback"]["accumulates"] == 8 * trace.spikes["neuron1"][:-1].sum() > 0


@pytest.mark.parametrize(
    ("family", "options", "gains"),
    [
        ("mlp", {}, {}),
        ("mlp", {"norm": None}, {"fc1": 2, "fc2": 2}),
        ("rsnn", {"norm": None}, {"fc1": 2}),
        ("mlp", {"norm": None, "neuron": lambda norm: snn.Activation(nn.ReLU(), norm)}, {}),
        ("plif_net", {"norm": None, "stages": [1]}, {"conv1": 2, "fc1": 2, "fc2": 2}),
        ("plif_net", {"neuron": snn.LIF, "norm": None, "stages": [1]}, {"conv1": 2, "fc1": 0.5, "fc2": 0.5}),
        ("ms_resnet18", {}, {}),
    ],
)
def test_the_default_gain_is_2_before_spikes_without_a_norm(family, options, gains):
    def weights(**gain):
        torch.manual_seed(0)
        return getattr(snn.models, family)(1, 8, width=0.1, **options, **gain).state_dict()

    plain = weights(init_gain=1.0)
    for key, value in weights().items():
        assert torch.equal(value, plain[key] * gains.get(key.removesuffix(".0.weight"), 1)), key


def test_a_resnet_of_few_channels_does_not_crash_in_backward():
    """In a process of its own, since the fault is a corrupted heap."""
    script = (
        "import torch, snn\n"
        "model = snn.models.sew_resnet18(1, 28, timesteps=2, width=1 / 32)\n"
        "for _ in range(5): model(torch.randn(16, 1, 28, 28)).square().sum().backward()\n"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
