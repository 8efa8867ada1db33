"""Integer spikes as binary ones: the same outputs, from synapses that get only zeros and ones."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode

import snn
from snn.conversion import trains
from snn.conversion.binary import Tracker, to_binary
from snn.errors import InputError
from snn.ops.convolution import convolve, winograd_wins

ILIF = partial(snn.ILIF, threshold=0.5, backend="reference")
exactly = partial(torch.testing.assert_close, rtol=1e-12, atol=1e-12)


def alive(model, x):
    """In float64 with all its digits in use, with biases and shifts, and with the statistics of ``x``."""
    model.double()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.02 if name.endswith("weight") else 0.2))
        for norm in model.modules():
            if hasattr(norm, "momentum"):
                norm.momentum = 1.0
        model(x)
    return model.eval()


def synapse_inputs(model, x):
    seen = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0]}))
    return model(x), seen


def is_binary(x):
    return set(x.unique().tolist()) == {0, 1}


def test_a_trace_by_hand():
    net = snn.Sequential(snn.ILIF(max_spikes=3), snn.OverTime(nn.Linear(3, 1)))
    net[1][0].weight.data, net[1][0].bias.data = torch.tensor([[1.0, 10, 100]]), torch.tensor([0.5])
    x = torch.tensor([[[1.9, -1.0, 7.0]]])
    binary = to_binary(net, x)
    output, seen = synapse_inputs(binary, x)
    assert seen["1.0"].tolist() == [[[1, 0, 1]], [[1, 0, 1]], [[0, 0, 1]]]
    assert output.item() == 302.5
    assert (binary.binary_steps, binary.latency, binary.input_steps) == (3, 3, {"1.0": 3})


@pytest.mark.parametrize("seed", range(4))
def test_against_a_simulation_of_binary_neurons(seed):
    """Each layer gathers for D steps, and then fires by subtraction for D steps, from a charge of half a threshold."""
    torch.manual_seed(seed)
    most, steps, x = 2 + seed, 1 + seed % 3, torch.randn(5, 6, dtype=torch.float64)
    neuron = partial(ILIF, max_spikes=most)
    model = alive(snn.models.mlp(6, (), 3, steps, hidden=(9, 7), neuron=neuron, norm=snn.BatchNorm, bias=True), x)
    first, *later = (getattr(model, f"fc{index}")[0] for index in (1, 2, 3))
    membranes, logits = [0, 0], 0
    for _ in range(steps):
        current = first(x)
        for index, (norm, synapse) in enumerate(zip((model.neuron1.norm, model.neuron2.norm), later, strict=True)):
            current = F.batch_norm(current, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
            membrane, current = 0.25 * membranes[index] + current, synapse.bias
            for _ in range(most):
                spikes = (membrane + 0.25 > 0.5).double()
                membrane, current = membrane - 0.5 * spikes, current + spikes @ synapse.weight.T
            membranes[index] = membrane
        logits = logits + current / steps
    binary = to_binary(model)
    exactly(binary(x), logits)
    assert binary.latency == (2 + steps - 1) * most


# With the layers of neurons on the longest path, and the synapses that take real values besides the first.
FAMILIES = {
    "vgg9_bntt": (8, []),
    "mlp": (2, []),
    "rsnn": (1, []),
    "plif_net": (8, []),
    "fast_cnn": (7, []),
    "sew_resnet18": (17, []),
    "ms_resnet18": (17, [f"block{index}.shortcut.conv.0" for index in (3, 5, 7)]),
}


@pytest.mark.parametrize("timesteps", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, timesteps):
    x, (depth, real) = torch.randn(6, 3, 8, 8, dtype=torch.float64), FAMILIES[family]
    model = alive(getattr(snn.models, family)(3, 8, 4, timesteps, 0.06, neuron=ILIF, norm=snn.TdBN), x)
    binary = to_binary(model)
    with snn.record(model) as theirs, snn.record(binary) as ours:
        expected, (logits, seen) = model(x), synapse_inputs(binary, x)
    exactly(logits, expected)
    assert expected.std(0).min() > 0
    assert all(torch.equal(ours.spikes[name], counts) and counts.amax() > 1 for name, counts in theirs.spikes.items())
    assert binary.latency == 4 * (depth + timesteps - 1)
    assert [name for name, steps in binary.input_steps.items() if not steps][1:] == real
    for name, train in seen.items():
        if binary.input_steps[name]:
            assert len(train) == 4
            if family == "vgg9_bntt" and name in ("conv3.0", "conv5.0", "fc1.0"):  # Means of four spikes.
                assert set(train.unique().tolist()) <= {0, 0.25, 0.5, 0.75, 1}
            elif family == "sew_resnet18" and not name.endswith("conv2.0"):  # The stem's spikes, and each block's.
                assert torch.equal(train, train.round())
                assert train.amax() <= 3
            elif name.endswith("feedback") and timesteps == 1:
                assert not train.any()
            else:
                assert is_binary(train), name


# The latencies by hand, in layers of 4 steps. A matrix product waits for one more, and an elementwise one for three.
@pytest.mark.parametrize(
    ("family", "options", "layers", "most"),
    [
        ("spikformer", {"depth": 1}, 5 + (1 + 2 + 2) + 2, 4),
        ("spike_driven_transformer", {"depth": 1}, 4 + (2 + 3 + 1 + 3) + 2 + 1, 16),
        ("qkformer", {"depth": 3}, (1 + 1 + 2 + 2) + 2 * (2 + 3 + 1) + (1 + 2 + 2) + 3 * 2, 16),
        ("resnet19", {}, 18, 4),
    ],
)
def test_the_transformers_and_resnet19(family, options, layers, most):
    x = torch.randn(6, 3, 8, 8, dtype=torch.float64)
    model = alive(getattr(snn.models, family)(3, 8, 4, 1, 0.05, neuron=ILIF, **options), x)
    binary = to_binary(model)
    with snn.record(model) as trace:
        expected, (logits, seen) = model(x), synapse_inputs(binary, x)
    exactly(logits, expected)
    assert all(counts.any() for counts in trace.spikes.values())
    assert (binary.latency, binary.binary_steps) == (4 * layers, most)
    assert list(binary.input_steps.values()).count(0) == 1
    _, *hidden, _ = seen.items()
    for name, train in hidden:
        # Spikformer's and QKFormer's shortcuts add spikes, and ResNet-19 pools before its linear layers.
        if family == "spike_driven_transformer" or name.endswith(("out.conv.0", "branch.conv2.0")):
            assert is_binary(train), name
    costs = [snn.analysis.measure_cost(each, [(x, torch.zeros(6))]) for each in (model, to_binary(model))]
    assert (costs[1].energy_pj, costs[1].left_out) == (costs[0].energy_pj, {})


class Own(nn.Module):
    """``between`` takes the spikes of two layers of neurons, and gives the last synapse its input."""

    def __init__(self, between, last=None, second=None):
        super().__init__()
        self.first, self.between = nn.Linear(4, 8), between
        self.a, self.b = ILIF(), second or ILIF(max_spikes=2)
        self.last = last or nn.Linear(4, 3)

    def forward(self, x):
        a, b = (self.first(x) * 3).chunk(2, -1)
        return self.last(self.between(self.a(a), self.b(b)))


def added_in_place(a, b):
    a += b
    return a


def changed_behind_its_back(a, b):
    a.data[..., 0].clamp_(max=1)
    return a


X = torch.randn(2, 16, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("between", "steps", "most"),
    [
        (lambda a, b: a, 4, 1),
        (lambda a, b: F.dropout(b, 0.5, False), 2, 1),
        (lambda a, b: a + b, 4, 2),
        (lambda a, b: sum([a, b]) / 2, 4, 1),
        (added_in_place, 4, 2),
        (lambda a, b: a * b, 8, 1),
        (lambda a, b: F.max_pool1d(torch.cat([a, b], -1), 2), 4, 1),
        (lambda a, b: torch.stack([a, b]).mT.amax(0).transpose(1, 2)[-1], 4, 1),
        (lambda a, b: a.mean(0), 4, 1),
        (lambda a, b: torch.cat([torch.zeros_like(a[:1]), a[:-1]]).index_select(0, torch.tensor([1])), 4, 1),
    ],
)
def test_a_forward_of_ones_own(between, steps, most):
    model = alive(Own(between), X)
    output, seen = synapse_inputs(to_binary(model, X), X)
    exactly(output, model(X))
    assert (len(seen["last"]), seen["last"].amin(), seen["last"].amax()) == (steps, 0, most)


class Calls(TorchFunctionMode):
    """The factors of all sums of products, as PyTorch gets them."""

    def __init__(self):
        super().__init__()
        self.factors = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("linear", "conv1d", "conv2d", "conv_transpose1d", "matmul"):
            self.factors.append(args[0])
        return func(*args, **(kwargs or {}))


@pytest.fixture
def calls(monkeypatch):
    """The tracker goes on top of this mode, and not beneath it."""
    monkeypatch.setattr(Tracker, "at_depth", lambda self, depth: self)
    return Calls()


class Signed(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.sign(), bias=self.bias)


def pruned():
    return prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5)


@pytest.mark.parametrize(
    "last",
    [
        lambda: Signed(4, 3),
        pruned,
        lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
        lambda: snn.DelayedLinear(4, 3, 1, bias=True),
        lambda: nn.Conv1d(16, 2, 3, padding=1, padding_mode="circular"),
        lambda: nn.ConvTranspose1d(16, 2, 3, stride=2),
    ],
)
def test_other_synapses_get_binary_spikes_too(last, calls):
    model = alive(Own(lambda a, b: a, last()), X)
    binary, expected = to_binary(model, X), model(X)
    with calls:
        exactly(binary(X), expected)
    assert len(calls.factors) == 1 + 4
    assert all(map(is_binary, calls.factors[1:]))


def test_a_matrix_product_takes_one_factor_spike_by_spike(calls):
    model = alive(Own(lambda a, b: a @ (b.mT @ a), nn.Identity()), X)
    binary, expected = to_binary(model, X), model(X)
    with calls:
        exactly(binary(X), expected)
    assert [is_binary(factor) for factor in calls.factors] == [False] + [True] * (2 + 4)
    assert binary.latency == 4 + 2 + 4 + 4  # a, then b's spikes, then a's again; and the second step


class Ternary(snn.StepNeuron):
    spike_range = (0, 2)

    def step(self, x, state, threshold, leak):
        h = leak * state[0] + x
        s = self.fire(h, threshold) + self.fire(h, 2 * threshold)
        return s, h, (h - s,)


@pytest.mark.parametrize(("neuron", "steps"), [(Ternary, 2), (snn.LIF, 1)])
def test_a_neuron_of_ones_own_and_a_binary_one_among_integers(neuron, steps):
    model = alive(Own(lambda a, b: b, second=neuron(backend="reference")), X)
    output, seen = synapse_inputs(to_binary(model, X), X)
    exactly(output, model(X))
    assert is_binary(seen["last"])
    assert len(seen["last"]) == steps


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda a, b: F.max_pool1d(a + b, 1), "max_pool1d of sums or means of spikes"),
        (lambda a, b: (a + b).clamp(max=3), "clamp, which is not known to be linear (in Own)"),
        (lambda a, b: a + 1, "add of spikes and values that are no spikes"),
        (lambda a, b: (a * torch.rand(4)).flip(0), "mul of spikes and values that are no spikes"),
        (lambda a, b: F.pad(a[..., 1:], (1, 0), value=1.0), "adds a constant"),
        (changed_behind_its_back, "a change in place"),
    ],
)
def test_what_spikes_cannot_pass_is_named(between, reason):
    with pytest.raises(InputError, match=r"^last cannot take binary spikes") as error:
        to_binary(Own(between).double(), X)
    assert reason in str(error.value)


@pytest.mark.parametrize(
    ("between", "last", "reason"),
    [
        (lambda a, b: a, nn.GRU(4, 2), "^last .* calls gru, which would get their counts"),
        (lambda a, b: F.scaled_dot_product_attention(a, a, b), nn.Identity(), "calls scaled_dot_product_attention"),
        (lambda a, b: torch.addmm(X[0, 0], a[0], X[0, :4]), nn.Identity(), "calls addmm"),
    ],
)
def test_no_other_sum_of_products_gets_counts_unnoticed(between, last, reason):
    with pytest.raises(InputError, match=reason):
        to_binary(Own(between, last).double(), X)


class StepByStep(Own):
    def forward(self, x):
        first = second = None
        for step in x.split(1):
            spikes, first = self.a.scan(self.last(step), first)
            spikes, second = self.b.scan(torch.matmul(input=spikes, other=X[0, :4].type_as(spikes)), second)
        return self.last(spikes)


def test_a_loop_over_the_steps_has_the_latency_of_a_pipeline():
    model, x = alive(StepByStep(None, nn.Linear(4, 4), ILIF()), X), torch.cat([X, X[:1]])
    binary = to_binary(model, x)
    exactly(binary(x), model(x))
    assert binary.latency == (2 + 3 - 1) * 4
    assert binary.input_steps == {"last": 0, "StepByStep": 4}  # One of last's calls takes real values.


def test_a_change_that_the_example_did_not_show_is_refused_when_it_comes():
    model = Own(changed_behind_its_back).double()
    nn.init.zeros_(model.first.bias)
    binary = to_binary(model, torch.zeros_like(X))
    with pytest.raises(InputError, match="a change in place"):
        binary(X)


def test_models_that_have_no_binary_form():
    def refused(neuron):
        with pytest.raises(InputError) as error:
            to_binary(snn.models.mlp(4, (), 2, 1, hidden=(4,), neuron=neuron))
        return str(error.value)

    assert "no layer of integer spikes" in refused(snn.LIF)
    assert "neuron1 is a QuantizedReLU" in refused(partial(snn.Activation, snn.activations.QuantizedReLU()))
    assert "neuron1, a Graded, has no binary" in refused(type("Graded", (Ternary,), {"spike_range": None}))
    assert "neuron1 has spike_range=(-1, 2)" in refused(type("Negative", (Ternary,), {"spike_range": (-1, 2)}))
    with pytest.raises(InputError, match="example_input"):
        to_binary(Own(torch.add))
    with pytest.raises(InputError, match="example is of the type ndarray"):
        to_binary(Own(torch.add), X.numpy())
    with pytest.raises(InputError, match=r"not neuron\.forward"):
        to_binary(type("Direct", (Own,), {"forward": lambda self, x: self.a.forward(x)})(None), X)
    with pytest.raises(InputError, match="give a module"):
        to_binary("run")


def test_it_neither_streams_nor_trains_and_leaves_the_model_as_it_was():
    model = snn.models.mlp(4, (), 2, 2, hidden=(4,), neuron=ILIF, encoder=snn.PoissonEncoder())
    noise, x = torch.get_rng_state(), X.float()
    binary = to_binary(model)
    assert torch.equal(torch.get_rng_state(), noise)
    assert type(model) is snn.models.Network
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    exactly(binary.state_dict(), model.state_dict())
    for call in (binary.scan, partial(snn.scan, binary), partial(snn.scan, snn.Sequential(binary)), binary.neuron1):
        with pytest.raises(InputError, match="each layer waits"):
            call(x)
    with pytest.raises(InputError, match="a binary form already"):
        to_binary(binary)
    with pytest.raises(InputError, match="for inference"):
        binary.train()(x)
    assert not torch.overrides._get_current_function_mode_stack()


def test_padding_the_kernels_and_inference_mode():
    model = alive(snn.models.mlp(4, (), 2, 2, hidden=(8,), neuron=snn.ILIF, bias=True, readout_leak=0.5), X)
    binary, lengths = to_binary(model), torch.arange(16) % 2 + 1
    assert binary.neuron1.backend_for(X) == "cpu"
    with torch.inference_mode():
        exactly(binary(X, lengths=lengths), model(X, lengths=lengths))


def test_it_can_be_pickled():
    model = alive(snn.models.mlp(4, (), 2, 2, hidden=(4,), neuron=ILIF), X)
    binary = pickle.loads(pickle.dumps(to_binary(model)))
    output, seen = synapse_inputs(binary, X)
    exactly(output, model(X))
    assert is_binary(seen["fc2.0"])


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_large_convolutions_take_binary_steps_by_winograds_algorithm(backend, monkeypatch):
    torch.manual_seed(0)
    conv, x, given = nn.Conv2d(32, 64, 3, padding=1), 3 * torch.rand(1, 16, 32, 16, 16), []
    model = snn.Sequential(snn.ILIF(backend="reference"), snn.OverTime(conv)).eval()
    model[1].backend = backend
    if not winograd_wins(x[0], conv.weight):
        pytest.skip("The processor has no vectors for it.")
    binary = to_binary(model, x[:, :1])
    monkeypatch.setattr(trains, "convolve", lambda step, *weights: given.append(step) or convolve(step, *weights))
    y = binary(x)
    torch.testing.assert_close(y[0], conv(model[0](x)[0]), rtol=0, atol=1e-4)
    assert y.is_contiguous()
    assert [step.unique().tolist() for step in given[:3]] == [[0, 1]] * 3 * (backend == "auto")
