"""Whatever is linear in its inputs converts. The ANN itself is the oracle."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.cli import main
from snn.conversion.procedure import ann_graph, converted_form
from snn.conversion.spiking import spiking_graph
from snn.errors import InputError
from snn.graph.linear import Call
from snn.graph.nodes import evaluate
from snn.neurons.lif import ConvertedIF

SHAPE = (4, 4, 4)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.middle = nn.Conv2d(2, 4, 1), middle

    def forward(self, x):
        return self.middle(self.conv(x).relu())


class Own(nn.Module):
    """A low-rank map of the channels, with a position code, a mask and an order of its own."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(4, 2))
        self.position, self.order = nn.Buffer(torch.randn(4, 4)), nn.Buffer(torch.randperm(4))

    def forward(self, x):
        y = torch.einsum("or,ri,bihw->bohw", self.up, self.down, x) + self.position
        first, second = y.masked_fill(self.position > 0, 0)[:, self.order].chunk(2, 1)
        return torch.stack([first - second, 1 - x[:, 1:3]], -1).flatten(3)


def written_into_zeros(x):
    y = torch.zeros_like(x)
    y[:, :, 1:] = x[:, :, :-1]
    total = x.new_ones(len(x), 1, 1, 1).repeat(1, *SHAPE)
    total += y
    return torch.cat([total, torch.zeros(len(x), 1, 4, 4).type_as(x)], 1)


def blurred(x):
    return F.conv2d(x.reshape(-1, 1, 4, 4), x.new_full((1, 1, 2, 2), 0.25)).view(len(x), 4, 3, 3)


def with_a_norm(layer, norm):
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(layer, norm)


LINEAR = {
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: lambda x: F.interpolate(x[..., :3], size=x.shape[2:], mode="bilinear"),
    "transposed": lambda: with_a_norm(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), nn.BatchNorm2d(6)),
    "3-d": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)), with_a_norm(nn.Conv3d(2, 3, 2, padding=1), nn.BatchNorm3d(3)), nn.AvgPool3d(2)
    ),
    "shuffles": lambda: nn.Sequential(nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.ConstantPad2d(1, 0.5)),
    "moves": lambda: lambda x: x.flip(1).roll(1, 2).mT.permute(0, 2, 1, 3)[:, ::2, [0, 3]],
    "sums": lambda: lambda x: -x.cumsum(2) + x.mean(1, keepdim=True).expand(len(x), 4, 4, 4) - x.sum((2, 3), True),
    "tokens": lambda: nn.Sequential(nn.Flatten(2), nn.Linear(16, 3)),
    "product": lambda: lambda x: torch.mm(x.sum((2, 3), dtype=x.dtype), torch.ones(4, 4).tril()),
    "joined": lambda: lambda x: torch.cat([x, x.flip(1)], 3),
    "zeros": lambda: written_into_zeros,
    "merged": lambda: blurred,
    "own": Own,
}


@pytest.mark.parametrize("name", LINEAR)
def test_from_the_right_rates_the_spiking_layers_give_the_anns_outputs(name):
    """Thresholds that differ by channel show a scale that has gone the wrong way."""
    ann, x, thresholds = Around(LINEAR[name]()).eval(), torch.randn(3, 2, 4, 4), torch.tensor([0.5, 1, 2, 5])

    def neuron_for(node):
        neuron = ConvertedIF(4, channels=4)
        neuron.threshold.data = thresholds
        return neuron

    def call(node, *inputs):
        rates = ann.conv(x).relu() / thresholds[:, None, None]
        return rates[None] if isinstance(node.layer, ConvertedIF) else node.layer(*inputs)

    with torch.no_grad():
        *_, (_, found) = evaluate(spiking_graph(ann_graph(ann, x[:2]), neuron_for), x[None], call)
        torch.testing.assert_close(found[0], ann(x))


def converted(middle, timesteps):
    ann, x = Around(middle).eval(), torch.randn(5, 2, 4, 4)
    spiking = snn.convert(ann, [x], timesteps, calibrate_bias=False)
    spiking.use_reference()
    return ann, x, spiking


def test_a_unet_gets_binary_spikes_behind_upsampling_and_transposed_convolution():
    steps = nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 3, 2, 2), nn.ReLU(), nn.Unflatten(1, (1, 3))
    ann, x, spiking = converted(nn.Sequential(*steps, nn.MaxPool3d((1, 4, 4))), 64)
    seen = []
    spiking.middle_1[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert (spiking(x) - ann(x)).norm() < 0.03 * ann(x).norm()
    assert seen[0].unique().tolist() == [0, 1]


def test_such_a_network_is_saved_exported_and_trained(tmp_path, refusal):
    _, x, spiking = converted(nn.Sequential(Own(), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(2, 3, 2)), 2)
    snn.save(spiking, tmp_path / "a.pt", preprocess=(0, 1))
    loaded = snn.load(tmp_path / "a.pt")
    loaded.use_reference()
    assert loaded.classes == ("0", "1", "2")
    assert torch.equal(loaded(x), spiking(x))
    for command, *files in (["eval"], ["predict", "a.png"]):
        assert "a map of [3, 9, 17]" in refusal(main, [command, str(tmp_path / "a.pt"), *files])
    snn.export(loaded, tmp_path / "a.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "a.pt2").module()(x), spiking(x))
    assert loaded.sequence is False
    loaded(x).sum().backward()
    assert {(2, 4), (4, 2)} < {tuple(weight.shape) for weight in loaded.parameters() if weight.grad.any()}


@pytest.mark.parametrize(
    ("last", "logits"),
    [
        (torch.sigmoid, lambda x: x),
        (lambda x: F.logsigmoid(x).flatten(1), lambda x: x.flatten(1)),
        (nn.Softmax(1), lambda x: x),
        (lambda x: x.flatten(1).log_softmax(-1), lambda x: x.flatten(1)),
    ],
)
def test_a_last_sigmoid_or_softmax_gives_its_logits(last, logits, caplog):
    ann, x, spiking = converted(last, 64)
    wanted = logits(ann.conv(x).relu())
    assert (spiking(x) - wanted).norm() < 0.03 * wanted.norm()
    assert caplog.text.count("gives the logits") == 1


@pytest.mark.parametrize("family", ["vgg9_bntt", "plif_net", "ms_resnet18"])
def test_the_converted_layers_are_built_without_memory_as_a_configs_check_does(family):
    with torch.device("meta"):
        ann = getattr(snn.models, family)(3, 8, 5, 1, 0.02, neuron=partial(snn.Activation, nn.ReLU()), norm=None)
        assert all(weight.is_meta for weight in converted_form(ann, ConvertedIF).parameters())


def test_a_regression_keeps_its_sigmoid_and_so_is_refused():
    layers = {"body": snn.OverTime(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1), nn.Sigmoid())}
    ann = snn.models.Network(layers, (3,), 1)
    ann.targets = type(ann.targets)(mean=(0.0,), std=(1.0,))
    with pytest.raises(InputError, match=r"body_3 \(Sigmoid\).*regression"):
        snn.convert(ann, [torch.randn(4, 3)])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (nn.LeakyReLU(0.999), r"leaky_relu in middle \(LeakyReLU\)\."),
        (lambda x: x.clamp(-500, 500), "clamp in Around with those arguments"),
        (lambda x: x.median(1).values, r"median in Around\."),
        (lambda x: x - x.mean(0), "mean in Around, which mixes the samples"),
        (lambda x: x.flip(0), "flip in Around, which mixes the samples"),
        (lambda x: x.transpose(0, 1).transpose(0, 1), "transpose in Around, which .* moves their axis"),
        (lambda x: x.long().float(), "long in Around, which gives torch.int64"),
        (lambda x: x.sigmoid() * 2, r"sigmoid \(Sigmoid\)"),
    ],
)
def test_what_is_not_linear_in_each_sample_is_refused(function, reason):
    with pytest.raises(InputError, match=reason):
        converted(function, 2)


@pytest.mark.parametrize(
    "name", ["torch.load", "torch.from_file", "torch.hub.load", "torch.Tensor.set_", "torch.fbgemm_linear_fp16_weight"]
)
def test_a_checkpoint_can_name_only_functions_of_tensors(name):
    with pytest.raises(InputError, match="none of PyTorch's public functions"):
        Call(name, ())
