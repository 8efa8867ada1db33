"""Ported models against their originals, in float64."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import snn
from snn.errors import InputError
from snn.neurons.base import neuron_layers

snntorch = pytest.importorskip("snntorch")
pytest.importorskip("spikingjelly")
from snntorch import surrogate as spike_grads  # noqa: E402
from spikingjelly.activation_based import functional, layer, neuron, surrogate  # noqa: E402

SURROGATES = [
    *(surrogate.Sigmoid(3.0), surrogate.ATan(1.5), surrogate.PiecewiseExp(1.5), surrogate.PiecewiseQuadratic(0.7)),
    *(surrogate.Erf(1.2), surrogate.Rect(0.6), surrogate.DeterministicPass(), surrogate.SoftSign(1.5)),
    *(surrogate.SuperSpike(0.8), surrogate.NonzeroSignLogAbs(), surrogate.PiecewiseLeakyReLU(0.5, 0.1)),
    *(surrogate.SquarewaveFourierSeries(3), surrogate.S2NN(), surrogate.QPseudoSpike(), surrogate.LeakyKReLU(0.1)),
    surrogate.FakeNumericalGradient(),
]
SPIKE_GRADS = [
    *(None, spike_grads.atan(1.5), spike_grads.fast_sigmoid(5), spike_grads.sigmoid(3)),
    *(spike_grads.straight_through_estimator(), spike_grads.spike_rate_escape(1, 2), spike_grads.SFS(3, -0.5)),
    spike_grads.custom_surrogate(lambda x, grad, spikes: grad / (1 + x * x)),
]
SLOW_SEEDS = [pytest.param(seed, "cpu", marks=pytest.mark.slow) for seed in range(32)]


def in_a_loop(model):
    return lambda x: torch.stack([y[0] if isinstance(y := model(step), tuple) else y for step in x])


def compare(theirs, run, ours, x, backend="reference", tolerance=1e-9):
    """The outputs, the gradients and the running statistics, in training and then in eval mode."""
    for part in ours.modules():
        if hasattr(part, "backend"):
            part.backend = backend
    results = []
    for model, call in ((theirs, run), (ours, ours)):
        y = call(x.requires_grad_()).double()
        weights = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))
        learnt = {name: p for name, p in model.named_parameters() if p.requires_grad}
        of_x, *grads = torch.autograd.grad(y, [x, *learnt.values()], weights)
        # A neuron may list its values in another order, and leak_logit is -w.
        grads = [-g if name.endswith("leak_logit") else g for name, g in zip(learnt, grads, strict=True)]
        grads = sorted((g.flatten() for g in grads), key=lambda g: (len(g), g[0].abs().item() > 1e-9 and g[0].item()))
        results.append((y, of_x, grads, [b for name, b in model.named_buffers() if "running" in name]))
    assert_close(*results, rtol=tolerance, atol=tolerance)
    assert results[0][0].std() > 0
    assert results[0][1].any()
    assert_close(ours.eval()(x), ours(x))  # Nothing is left of the earlier calls.


def jelly_node(draw, function, **more):
    options = {"v_threshold": draw.choice([1.0, 0.3, 0.005]), "v_reset": draw.choice([None, 0.0, -0.4, 0.2])}
    options |= {"surrogate_function": function, "detach_reset": draw.random() < 0.5, **more}
    kind, decay = draw.choice([neuron.IFNode, *[neuron.LIFNode, neuron.ParametricLIFNode] * 2]), draw.random() < 0.5
    return kind(**options) if kind is neuron.IFNode else kind(draw.uniform(1.1, 5), decay, **options)


@pytest.mark.parametrize(("seed", "backend"), [*((seed, "reference") for seed in range(32)), (2, "auto"), *SLOW_SEEDS])
def test_a_spikingjelly_neuron_with_any_options(seed, backend):
    draw, function = random.Random(seed), SURROGATES[seed % len(SURROGATES)]
    mode, x = draw.choice("sm"), 3 * torch.randn(9, 4, 5, dtype=torch.float64)
    theirs = nn.Sequential(layer.Linear(5, 6, step_mode=mode), jelly_node(draw, function, step_mode=mode)).double()
    ours = snn.from_spikingjelly(theirs)
    assert ours[1].backend_for(torch.zeros(9, 4, 6, requires_grad=True)) == "cpu"
    compare(theirs, theirs if mode == "m" else in_a_loop(theirs), ours, x, backend)


def test_a_tie_fires_as_in_each_library():
    x = torch.ones(1, 1, 1)
    assert snn.from_spikingjelly(neuron.IFNode(step_mode="m"))(x).item() == neuron.IFNode()(x[0]).item() == 1
    assert snn.from_snntorch(snntorch.Leaky(0.5))(x).item() == snntorch.Leaky(0.5)(x[0])[0].item() == 0


class Slower(neuron.LIFNode):
    def __init__(self):
        super().__init__(tau=3.0, v_threshold=0.3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.node = layer.Conv2d(4, 4, 3, padding=1), layer.GroupNorm(2, 4), Slower()
        self.in_a_list = [self.node]

    def forward(self, x):
        scale = self.node.v_threshold * self.conv.weight.mean() / self.conv.out_channels
        return x + scale * self.in_a_list[0](self.norm(self.conv(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *(layer.Conv2d(2, 4, 3, padding=1), layer.BatchNorm2d(4), neuron.ParametricLIFNode(v_threshold=0.4)),
            layer.MaxPool2d(2),
            layer.SeqToANNContainer(nn.Conv2d(4, 4, 1), layer.BatchNorm2d(4)),
            layer.MultiStepContainer(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), neuron.IFNode(), layer.Dropout(0.0)),
            layer.StepModeContainer(True, "m", layer.BatchNorm2d(4)),
            layer.StepModeContainer(False, "m", layer.BatchNorm2d(4)),
            layer.ThresholdDependentBatchNorm2d(1.0, 0.5, 4),
            layer.TemporalEffectiveBatchNorm2d(3, 4),
            layer.WSConv2d(4, 4, 1),
            layer.Upsample(scale_factor=2),
        )
        self.blocks, self.pool = nn.ModuleList([Block(), Block()]), layer.AdaptiveAvgPool2d(2)
        self.blocks[1].conv.weight = self.blocks[0].conv.weight
        self.blocks[0].norm.weight.requires_grad_(False)
        self.head = nn.Sequential(layer.Linear(16, 12), neuron.IFNode(0.2), layer.VotingLayer(2))
        self.last = layer.Linear(6, 3)
        functional.set_step_mode(self, "m")

    def forward(self, x):
        functional.reset_net(self)
        x = self.stem[1:](self.stem[0](x))
        for block in self.blocks:
            x = block(x)
        return self.last(self.head(self.pool(x).flatten(2 if self.pool.step_mode == "m" else 1)).mean(0))


@pytest.mark.parametrize("backend", ["reference", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_spikingjelly_model_with_its_own_forward(backend):
    theirs, x = Net().double(), torch.randn(3, 4, 2, 6, 6, dtype=torch.float64)
    theirs(x)  # It leaves states with a graph, which no deep copy takes.
    before, layers = copy.deepcopy(theirs.state_dict()), list(theirs.modules())
    ours = snn.from_spikingjelly(theirs)
    assert_close(theirs.state_dict(), before, rtol=0, atol=0)
    assert list(theirs.modules()) == layers
    assert not {p.data_ptr() for p in ours.parameters()} & {p.data_ptr() for p in theirs.parameters()}
    assert isinstance(ours.stem, snn.Sequential)
    assert [type(block[0]) for block in (ours.stem[0], ours.stem[8])] == [nn.Conv2d, nn.BatchNorm2d]
    assert len(neuron_layers(ours)) == 5
    compare(theirs, theirs, ours, x, backend)
    assert_close(ours(x), theirs.eval()(x))
    assert not any(part.training for part in snn.from_spikingjelly(theirs).modules())


class OneStep(nn.Module):
    """Its code counts on a step's axes, and mixes the samples of a step."""

    def __init__(self, node=neuron.ParametricLIFNode):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 1), layer.BatchNorm2d(4), node(), layer.MaxPool2d(2))
        self.norm, self.node, self.drop, self.last = nn.BatchNorm1d(4), node(), layer.Dropout(0.0), nn.Linear(16, 3)
        prune.l1_unstructured(self.stem[1], "weight", 0)

    def forward(self, x):
        y = self.stem(x / x.std()).view(len(x), self.norm.num_features, -1)
        y = y + self.node(3 * self.norm(y).transpose(0, 2)).transpose(0, 2)
        return self.last(self.drop(y).reshape(-1, self.last.in_features))


@pytest.mark.parametrize("backend", ["reference", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("around", [lambda net: net, nn.Sequential, layer.MultiStepContainer])
def test_a_forward_of_one_step(around, backend):
    theirs, x = around(OneStep()).double(), torch.randn(4, 4, 2, 4, 4, dtype=torch.float64)
    run, ours = theirs if around is layer.MultiStepContainer else in_a_loop(theirs), snn.from_spikingjelly(theirs)
    compare(theirs, run, ours, x, backend)
    functional.reset_net(theirs.eval())
    assert_close(ours(x), run(x))
    assert not any(part.training for part in snn.from_spikingjelly(theirs).modules())


def test_an_snntorch_forward_of_one_step():
    theirs = Calling(snntorch.Leaky(0.8, 0.3, init_hidden=True)).double()
    ours = snn.from_snntorch(theirs)
    in_float64(theirs.node)
    compare(theirs, in_a_loop(theirs), ours, torch.randn(6, 4, 3, dtype=torch.float64), tolerance=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        *(lambda: nn.Softmax(0), lambda: nn.Flatten(0), lambda: nn.TransformerEncoderLayer(4, 1, 4, 0.0)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    ],
)
def test_a_layer_that_mixes_samples_or_counts_calls_sees_one_step(build):
    theirs, x = nn.Sequential(neuron.IFNode(), build()), torch.rand(3, 5, 2, 4)
    (ours := snn.from_spikingjelly(theirs)).use_reference()
    assert_close(ours(x), in_a_loop(theirs)(x))


@pytest.mark.parametrize(("kind", "shared"), [(layer.Dropout, (0,)), (layer.Dropout2d, (0, 3, 4))])
def test_dropout_has_one_mask_for_a_sequence(kind, shared):
    ours, x = snn.from_spikingjelly(kind(0.25, step_mode="m")), torch.ones(3, 40, 50, 2, 2)
    y = ours(x)
    assert [axis for axis in range(5) if torch.equal(y.amin(axis), y.amax(axis))] == list(shared)
    assert_close(y.unique(), torch.tensor([0, 4 / 3]))
    assert abs(y.mean() - 1) < 0.05
    assert not torch.equal(y, ours(x))
    assert torch.equal(ours.eval()(x), x)


def snntorch_neuron(draw, seed, images):
    def value(low, high):
        shape = draw.choice([(), (), (4, 1, 1) if images else (4,)])
        return torch.empty(shape, dtype=torch.float64).uniform_(low, high)

    kind = [snntorch.Leaky, snntorch.Synaptic, snntorch.RLeaky, snntorch.Leaky, snntorch.RSynaptic][seed % 5]
    options = {"beta": value(0.3, 0.95), "threshold": value(-0.2, 1.0), "spike_grad": SPIKE_GRADS[seed % 8]}
    options |= {name: draw.random() < 0.5 for name in ("learn_beta", "learn_threshold", "output", "reset_delay")}
    if "Syn" in kind.__name__:
        options |= {"alpha": value(0.3, 0.9), "learn_alpha": draw.random() < 0.5}
    if kind is snntorch.RSynaptic:
        options["reset_delay"] = True  # It fails otherwise.
    if kind is snntorch.Leaky and draw.random() < 0.3:
        options |= {"graded_spikes_factor": torch.tensor(0.5), "learn_graded_spikes_factor": draw.random() < 0.5}
    if kind.__name__.startswith("R"):
        dense = {"conv2d_channels": 4, "kernel_size": 3} if images else {"linear_features": 4}
        options |= draw.choice([dense, {"all_to_all": False, "V": value(-1, 1)}])
    return kind(reset_mechanism=["subtract", "zero", "none"][seed % 3], init_hidden=True, **options)


def in_float64(theirs):
    """snnTorch rounds its spikes, and so their gradients, to float32."""
    theirs.spike_grad = lambda x, fire=theirs.spike_grad: fire(x).double()


@pytest.mark.parametrize(("seed", "backend"), [*((seed, "reference") for seed in range(45)), (0, "auto"), *SLOW_SEEDS])
def test_an_snntorch_neuron_with_any_options(seed, backend):
    draw = random.Random(seed)
    images = draw.random() < 0.4
    first = [nn.Conv2d(5, 4, 1), nn.BatchNorm2d(4)] if images else [nn.Flatten(), nn.Linear(20, 4)]
    theirs = nn.Sequential(*first, snntorch_neuron(draw, seed, images)).double()
    ours = snn.from_snntorch(theirs)
    sample = torch.zeros(9, 3, 4, *[2, 2] * images, requires_grad=True)
    assert [one.backend_for(sample) for one in neuron_layers(ours).values()] == ["cpu"]
    in_float64(theirs[2])
    compare(theirs, in_a_loop(theirs), ours, 2 * torch.randn(9, 3, 5, 2, 2, dtype=torch.float64), backend, 1e-5)


class Calling(nn.Module):
    def __init__(self, node, times=1):
        super().__init__()
        self.linear, self.node, self.times = nn.Linear(3, 3), node, times

    def forward(self, x):
        for _ in range(self.times):
            x = self.node(self.linear(x))
        return x


class Squared(neuron.LIFNode):
    def single_step_functional_forward(self, inputs, states):
        return super().single_step_functional_forward((inputs[0] ** 2,), states)


def changed(module, **values):
    for name, value in values.items():
        setattr(module, name, value)
    return module


def tied(first, second, name):
    return nn.Sequential(first, changed(second, **{name: getattr(first, name)}))


def hooked():
    (node := neuron.IFNode(step_mode="m")).register_forward_hook(lambda *_: None)
    return node


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Calling(neuron.QIFNode(step_mode="m")), r"model.node \(QIFNode\).*StepNeuron"),
        (lambda: Calling(Squared(step_mode="m")), r"model.node \(Squared\)"),
        (lambda: Calling(layer.SynapseFilter(step_mode="m")), "SynapseFilter"),
        (lambda: changed(neuron.IFNode(), v_reset=-0.5), "start at v_reset"),
        (lambda: changed(neuron.IFNode(), single_step_forward=torch.relu), "StepNeuron"),
        (lambda: tied(neuron.ParametricLIFNode(), neuron.ParametricLIFNode(), "w"), "shares a parameter"),
        (lambda: layer.SeqToANNContainer(neuron.LIFNode()), "one step at a time"),
        (lambda: nn.Sequential(layer.Flatten(step_mode="m"), neuron.LIFNode()), "model.0.*multi-step"),
        (lambda: neuron.LIFNode(surrogate_function=surrogate.ATan(spiking=False)), "no step function"),
        (lambda: neuron.LIFNode(surrogate_function=surrogate.PoissonPass()), "no step function"),
        (lambda: neuron.LIFNode(surrogate_function=surrogate.MultiLevelSpikeCount(4)), "no step function"),
        (hooked, "hook"),
        (lambda: neuron.LIFNode, "built model"),
    ],
)
def test_what_spikingjelly_model_is_refused(build, words):
    with pytest.raises(InputError, match=words):
        snn.from_spikingjelly(build())


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: nn.Sequential(snntorch.Lapicque(0.5)), r"model.0 \(Lapicque\)"),
        (lambda: Calling(snntorch.Leaky(0.5)), "model.node.*nn.Sequential"),
        (lambda: nn.Sequential(*[snntorch.Leaky(0.5)] * 2), "two places"),
        (lambda: Calling(snntorch.Leaky(0.5, init_hidden=True, output=True)), "model.node.*nn.Sequential"),
        (lambda: changed(snntorch.Leaky(0.5), reset_mechanism="zero"), "changed later"),
        (lambda: tied(*(snntorch.Leaky(0.5, learn_beta=True) for _ in "ab"), "beta"), "shares a parameter"),
        (lambda: snntorch.Leaky(0.5, state_quant=torch.round), "state_quant"),
        (lambda: snntorch.Leaky(0.5, surrogate_disable=True), "surrogate"),
        (lambda: snntorch.Leaky(torch.rand(2, 3, 3)), "several axes"),
        (lambda: snntorch.RLeaky(0.5, all_to_all=False), "number of channels"),
    ],
)
def test_what_snntorch_model_is_refused(build, words):
    with pytest.raises(InputError, match=words):
        snn.from_snntorch(build())


def test_a_vector_that_snntorch_lays_along_the_width_is_refused():
    with pytest.raises(InputError, match="along the channels"):
        snn.from_snntorch(snntorch.Leaky(torch.rand(3)))(torch.ones(2, 1, 3, 3, 3))


def test_a_neuron_that_would_go_on_from_an_earlier_call_is_refused():
    x, node = torch.ones(2, 1, 3), neuron.IFNode(step_mode="m")
    for theirs in (Calling(node, times=2), nn.Sequential(node, node), Calling(neuron.IFNode(), times=2)):
        with torch.no_grad(), pytest.raises(InputError, match="twice in one pass"):
            copy.deepcopy(snn.from_spikingjelly(theirs))(x)
    ours = snn.from_spikingjelly(Calling(node))
    with torch.no_grad():
        ours.node(x), ours(x)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in ours.modules())


class Resetting(Calling):
    def forward(self, x):
        self.node.reset()
        return super().forward(x)


def test_a_forward_may_reset_its_neuron():
    theirs, x = Resetting(neuron.IFNode(0.2, step_mode="m")).double(), torch.randn(5, 4, 3, dtype=torch.float64)
    compare(theirs, theirs, copy.deepcopy(snn.from_spikingjelly(theirs)), x)


@pytest.mark.parametrize("mode", "sm")
def test_a_potential_that_is_set_by_hand_is_refused(mode):
    (ours := snn.from_spikingjelly(Calling(neuron.IFNode(step_mode=mode)))).eval()
    with pytest.raises(InputError, match="sets a neuron's v"):
        (ours if mode == "m" else ours[0]).node.v = 0.5


class Feeding(Calling):
    last = 0

    def forward(self, x):
        self.last = super().forward(x + self.last)
        return self.last


@pytest.mark.parametrize(
    ("kind", "width", "words"),
    [(Feeding, 3, r"last \(Feeding\).*state"), (Calling, 2, "no loop over time"), (Resetting, 3, "at each step")],
)
def test_what_forward_of_one_step_is_refused(kind, width, words):
    with torch.no_grad(), pytest.raises(InputError, match=words):
        snn.from_spikingjelly(kind(neuron.IFNode()))(torch.ones(2, 1, width))


@pytest.fixture
def fit(tmp_path):
    x, y = torch.randn(40, 4, 3), torch.arange(40) % 3
    data = snn.data.from_arrays(x[:30], y[:30], x[30:], y[30:], layout="NTF")
    config = {"trainer.epochs": 2, "backend": "reference", "device": "cpu", "run_dir": tmp_path / "run"}
    return lambda model, **more: snn.fit(config, model=model, data=data, **more)


def test_fit_refuses_a_model_that_needs_a_reset(fit):
    with pytest.raises(InputError, match=r"model.node is spikingjelly's LIFNode.*snn.from_spikingjelly\(model\)"):
        fit(Calling(neuron.LIFNode(step_mode="m")))
    with pytest.raises(InputError, match=r"snn.from_snntorch\(model\)"):
        fit(lambda: Calling(snntorch.Leaky(0.5, init_hidden=True)))
    with pytest.raises(InputError, match="from_snntorch"):
        fit(nn.Sequential(nn.Linear(3, 3), snntorch.Leaky(0.5)))


def test_a_ported_chain_is_saved_with_its_layers(fit):
    theirs = nn.Sequential(
        *(nn.Linear(3, 4), nn.BatchNorm1d(4), snntorch.Synaptic(torch.rand(4), 0.8, 0.3, learn_alpha=True)),
        *(nn.Linear(4, 4), snntorch.RLeaky(0.7, all_to_all=False, threshold=torch.rand(4) / 4), nn.Linear(4, 3)),
    )
    run, x = fit(snn.from_snntorch(theirs)), torch.randn(4, 8, 3)
    loaded = snn.load(run.folder)
    loaded.use_reference()
    run.model.use_reference()
    assert run.model(x).std(0).all()
    assert torch.equal(loaded(x), run.model(x))


class Pair(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.conv, self.node = layer.Conv2d(1, 2, 1, step_mode=mode), neuron.LIFNode(step_mode=mode)

    def forward(self, x):
        return self.node(self.conv(x))


@pytest.mark.parametrize("mode", "sm")
def test_an_attribute_that_is_set_after_porting_acts_or_is_refused(mode):
    ours = snn.from_spikingjelly(Pair(mode))
    conv, node = (getattr(ours if mode == "m" else ours[0], name) for name in ("conv", "node"))
    for name, value in {
        "v_threshold": 0.5,
        "tau": 4.0,
        "v_reset": None,
        "surrogate_function": surrogate.ATan(),
    }.items():
        with pytest.raises(InputError, match=f"{name}, which the ported one does not read"):
            setattr(node, name, value)
    conv.bias = nn.Parameter(torch.full((2,), 100.0))
    assert ours(torch.zeros(3, 2, 1, 4, 4)).all()
    with pytest.raises(InputError, match="beta, which"):
        snn.from_snntorch(snntorch.Leaky(0.5)).beta = torch.tensor(0.9)
