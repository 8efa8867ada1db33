"""An integer network computes what Python's integers do, and nearly what the network that it was made from does."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.graph.tracing import trace
from snn.models import Network
from snn.models.container import Residual
from snn.neurons.general import GeneralLIF
from snn.neurons.integer import IntegerLIF
from snn.neurons.lif import ConvertedIF
from snn.ops.codegen.program import parse
from snn.ops.fixed_point import decayed
from snn.quantization.layers import IntegerInput, IntegerIntegrator, IntegerNorm

STEPS, INPUTS, WIDTH = 24, 6, 8


def divided(a, b):
    """As in C."""
    return abs(a) // b * (1 if a >= 0 else -1)


def clipped(a, limit=2**23):
    return max(-limit, min(limit, a))


def integers(tensor):
    assert torch.equal(tensor, tensor.round())
    return tensor.long().tolist()


def at(tensor, t, c):
    return integers(tensor[(t, c)[2 - tensor.dim() :]] if tensor.dim() else tensor)


def synapse(layer):
    """From the steps so far to the newest one's currents."""
    weight = integers(layer.weight)
    bias = [0] * len(weight) if layer.bias is None else integers(layer.bias)
    delay = integers(layer.rounded_delays() if isinstance(layer, snn.DelayedLinear) else 0 * layer.weight)

    def currents(rows):
        terms = [
            [b, *(w * rows[-1 - d][i] for i, (w, d) in enumerate(zip(ws, ds, strict=True)) if d < len(rows))]
            for ws, ds, b in zip(weight, delay, bias, strict=True)
        ]
        assert max(sum(map(abs, each)) for each in terms) <= 2**24
        return [sum(each) for each in terms]

    return currents


def neurons(layer, rows):
    feedback = synapse(layer.feedback) if isinstance(layer, snn.Recurrent) else None
    layer, size = getattr(layer, "neuron", layer), len(rows[0])
    has, spikes = layer._declared, [[0] * size]
    u, i, w = [0] * size, [0] * size, [0] * size
    for t, row in enumerate(rows):
        back = feedback(spikes) if feedback else [0] * size
        spikes.append([])
        for c in range(size):
            value = {name: at(getattr(layer, name), t, c) for name in ("threshold", *has) if name != "width"}.get
            i[c] = divided(i[c] * value("current_decay", 0), 4096) + row[c] + back[c] + value("late_bias", 0) * (t > 0)
            i[c] = clipped(i[c]) if "current_decay" in has else i[c]
            h = clipped(divided(u[c] * value("decay"), 4096) + i[c] - w[c] * ("coupling" in has))
            over = h + value("head_start", 0) - w[c] * ("coupling" not in has) - value("threshold")
            s = int(over >= 0 if layer.inclusive else over > 0)
            u[c] = clipped({"soft": h - s * value("threshold"), "hard": h - s * h, "none": h}[layer.reset])
            parts = w[c] * value("adaptation_decay", 0), u[c] * value("coupling", 0)
            w[c] = clipped(sum(divided(part, 4096) for part in parts) + s * value("jump", 0))
            spikes[-1].append(s)
    return spikes[1:]


def simulate(model, x):
    """One sample through a chain of dense layers. Returns each layer's output, but for the last scale's."""
    rows, found = x, {}
    for name in model._layer_names[:-1]:
        layer = getattr(model, name)
        layer = layer[0] if isinstance(layer, snn.OverTime) else layer
        if isinstance(layer, IntegerInput):
            rows = [[clipped(round(value), layer.limit) for value in row] for row in (rows * layer.scale).tolist()]
        elif isinstance(layer, nn.Linear | snn.DelayedLinear):
            currents = synapse(layer)
            rows = [currents(rows[: t + 1]) for t in range(len(rows))]
        elif isinstance(layer, IntegerNorm):
            rows = [
                [
                    clipped(divided(value * at(layer.gain, t, c), layer.divisor) + at(layer.bias, t, c), layer.limit)
                    for c, value in enumerate(row)
                ]
                for t, row in enumerate(rows)
            ]
        elif isinstance(layer, IntegerIntegrator):
            u, given, rows = [0] * len(rows[0]), rows, []
            for row in given:
                rows.append(u := [clipped(divided(u[c] * at(layer.decay, 0, c), 4096) + row[c]) for c in range(len(u))])
        elif not isinstance(layer, snn.Dropout):
            rows = neurons(layer, rows)
        found[name] = rows
    return found


def assert_exact(small, x):
    with torch.no_grad(), snn.record(small) as trace:
        outputs = small(x, per_step=True)
    found = simulate(small, x[:, 0])
    for name, spikes in trace.spikes.items():
        assert integers(spikes[:, 0]) == found[name]
    *_, last = found.values()
    assert torch.equal(outputs[:, 0], torch.tensor(last).float() * small.output[0].scale)
    return trace


def unsettled(model):
    """With norms that do something, and weights on an 8-bit grid, so that only the arithmetic differs."""
    for norm in model.modules():
        if hasattr(norm, "running_mean"):
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.1, 0.3)
            norm.weight.data.uniform_(0.7, 1.3)[..., 0] *= -1
    model.use_reference()
    return snn.quantize(model)


def events(batch=16, steps=STEPS):
    return torch.rand(steps, batch, INPUTS).round()


def build(family, neuron, **options):
    torch.manual_seed(0)
    options = {"norm": snn.BatchNorm, "hidden": [WIDTH], "bias": True} | options
    return unsettled(getattr(snn.models, family)(INPUTS, (), 3, STEPS, neuron=neuron, **options))


def converted(features, norm):
    neuron = ConvertedIF(features, channels=features)
    neuron.norm = norm
    neuron.bias.data.uniform_(-0.3, 0.3)
    neuron.threshold.uniform_(0.5, 2)
    return neuron


def imported(features, norm):
    neuron = GeneralLIF(features, norm=norm, reset="hard")
    neuron.synaptic_leak.uniform_(0, 0.8)
    neuron.late_bias.uniform_(-0.3, 0.3)
    return neuron


LEARNT_READOUT = {"learn_readout_leak": True, "readout_unit_gain": True}
CASES = {
    "if": ("mlp", partial(snn.IF, reset="hard", inclusive=True), {"dropout": 0.2}),
    "lif": ("rsnn", partial(snn.LIF, leak=torch.linspace(0.5, 0.99, WIDTH), channels=WIDTH), {}),
    "by step": ("rsnn", partial(snn.LIF, threshold_steps=STEPS, reset="none", relative=False), {"norm": snn.BNTT}),
    "plif": ("rsnn", partial(snn.PLIF, 0.5, 3.0), LEARNT_READOUT),
    "cuba": ("delay_mlp", partial(snn.CubaLIF, synaptic_leak=0.7), {"max_delay": 3}),
    "alif": ("mlp", partial(snn.ALIF, adaptation=0.8), {"norm": snn.TdBN}),
    "adlif": ("rsnn", snn.AdLIF, {}),
    "se_adlif": ("rsnn", snn.SEAdLIF, LEARNT_READOUT),
    "converted": ("mlp", converted, {}),
    "imported": ("rsnn", imported, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_exact_and_has_the_spikes_of_its_source(case):
    family, neuron, options = CASES[case]
    model, x = build(family, neuron, **options), events()
    small = snn.quantize(model, [x], integer=True)
    spikes = assert_exact(small, x).spikes["neuron1"]
    with torch.no_grad(), snn.record(model) as trace:
        wanted = model(x)
    assert 0.03 < spikes.mean() < 0.8
    assert (spikes != trace.spikes["neuron1"]).float().mean() < 0.01
    assert (small(x) - wanted).norm() < 0.03 * wanted.norm()


def test_the_kernels_are_exact_in_a_stream_and_under_autocast_where_the_state_saturates():
    model = build("rsnn", partial(snn.CubaLIF, leak=1.0, synaptic_leak=0.99), readout_leak=1.0)
    small = snn.quantize(model, [torch.randn(4, 4, INPUTS)], bits=5, integer=True)
    small.neuron1.backend = small.integrator.backend = "cpu"
    x = 9 * torch.randn(1, 2, INPUTS).expand(60, -1, -1) + torch.randn(60, 2, INPUTS)
    assert_exact(small, x)
    with torch.no_grad(), torch.autocast("cpu"):
        first, state = small.scan(x[:50])
        rest = small.scan(x[50:], state)[0]
    with torch.no_grad():
        assert torch.equal(torch.cat([first, rest]), small(x, per_step=True))
    variables = torch.cat([each.flatten() for each in torch.utils._pytree.tree_leaves(state)])
    assert integers(variables.min()) == -(2**23)
    assert max(integers(variables)) == 2**23 * round(0.99 * 4096) // 4096  # A current is kept as it has decayed.


def test_a_decay_is_that_of_c():
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-(2**23), 2**23 + 1, (2000,), generator=generator)
    x, decay = x >> torch.arange(2000) % 24, torch.randint(-4096, 4097, (2000,), generator=generator)
    wanted = [divided(a * b, 4096) for a, b in zip(x.tolist(), decay.tolist(), strict=True)]
    assert integers(decayed(x.float(), decay.float())) == wanted


def test_without_gradients_the_program_divides_only_by_4096():
    layer = snn.quantize(build("mlp", snn.SEAdLIF), [events()], integer=True).neuron1
    layer.backend = "cpu"
    with torch.no_grad():
        traced = layer._plan(torch.zeros(1, 2, WIDTH)).traced
    entries = parse(traced.program).entries
    assert "width" not in traced.values
    assert {traced.numbers[entries[entry[2]][1]] for entry in entries if entry[0] == "div"} == {4096}


def convolutional():
    branch = snn.Sequential(snn.OverTime(nn.Conv2d(4, 4, 3, padding=1)), snn.BNTT(4, 6))
    layers = {
        "conv": snn.OverTime(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.AvgPool2d(2)),
        "lif": snn.LIF(0.5),
        "block": Residual(branch, snn.Sequential()),
        "plif": snn.PLIF(0.5),
        "sum": Residual(snn.Sequential(snn.OverTime(nn.Conv2d(4, 4, 1)), snn.IF(0.3)), snn.Sequential()),
        "pools": snn.OverTime(nn.MaxPool2d(2), nn.Flatten(2), nn.AdaptiveAvgPool1d(2)),
        "flat": nn.Flatten(2),
        "readout": snn.OverTime(nn.Linear(8, 8), nn.Linear(8, 3)),
    }
    return Network(layers, (2, 8, 8), 6)


def test_convolutions_pools_and_residual_sums():
    torch.manual_seed(0)
    model, x = unsettled(convolutional()), torch.randn(16, 2, 8, 8).round()
    small = snn.quantize(model, [(x, None)], integer=True)
    assert (small(x) - model(x)).norm() < 0.05 * (model(x) - model(0 * x)).norm()
    assert torch.equal(small(x, per_step=True), copy.deepcopy(small).double()(x.double(), per_step=True).float())
    kinds = [type(node.layer) for node in trace(small, x)]
    assert kinds.count(IntegerLIF) == 3
    for name in small._layer_names[:-1]:
        getattr(small, name).register_forward_hook(lambda layer, args, y: integers(y) and None)
    small(100 * x)


def test_a_norm_with_no_synapse_to_fold_into():
    torch.manual_seed(0)
    layers = {"norm": snn.BatchNorm(INPUTS), "lif": snn.LIF(), "fc": nn.Linear(INPUTS, 3)}
    model, x = unsettled(Network(layers, (INPUTS,), STEPS)), events()
    assert_exact(small := snn.quantize(model, [x], integer=True), x)
    assert (small(x) - model(x)).norm() < 0.03 * model(x).norm()


def test_fine_tuning_follows_the_real_gradient_and_no_weight_makes_a_sum_inexact():
    model, x = build("rsnn", snn.ALIF, norm=None, init_gain=2), events()
    small = snn.quantize(model, [x], integer=True)
    for each in (model, small):
        each.train()(x).square().sum().backward()
    for path in ("fc1.0", "neuron1.feedback", "fc2.0"):
        found, wanted = (each.get_submodule(path).parametrizations.weight.original.grad for each in (small, model))
        assert (found - wanted).norm() < 0.2 * wanted.norm()
    for parameter in small.parameters():
        parameter.data.fill_(1e3)
    assert_exact(small.eval(), torch.full((4, 1, INPUTS), 1e3))


@pytest.mark.parametrize("spikes", [False, True])
def test_a_rounded_input_costs_multiplications_and_spikes_do_not(spikes):
    x = events(4) if spikes else torch.randn(STEPS, 4, INPUTS)
    small = snn.quantize(build("mlp", snn.LIF), [x], integer=True)
    cost = snn.analysis.measure_cost(small, [(x, torch.zeros(4, dtype=torch.long))])
    assert cost.multiply_accumulates == (0 if spikes else STEPS * INPUTS * WIDTH)
    assert cost.accumulates > 0


class Own(snn.LIF):
    pass


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (snn.Izhikevich(), "Izhikevich"),
        (Own(), "Own"),
        (snn.OverTime(nn.Tanh()), "tanh"),
        (snn.Recurrent(snn.LIF(), INPUTS, nn.Tanh()), "feedback through Tanh"),
    ],
)
def test_a_layer_without_an_integer_form_is_named(layer, words):
    model = Network({"fc": nn.Linear(INPUTS, INPUTS), "odd": layer}, (INPUTS,), 2)
    model.use_reference()
    with pytest.raises(InputError, match=rf"odd \({words}.* no integer form"):
        snn.quantize(model, [events(2, 2)], integer=True)


def test_autocast_changes_nothing_and_a_collapse_is_told(caplog):
    model, x = build("mlp", snn.LIF), torch.randn(8, 16, INPUTS)
    small = snn.quantize(model, [x], integer=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(snn.quantize(model, [x], integer=True).state_dict(), small.state_dict())
    assert "off" not in caplog.text
    snn.quantize(model, [x], bits=2, integer=True)
    assert "% off" in caplog.text
    x[-1, 0, 0] = 1e3
    with pytest.raises(InputError, match=r"most round to 0 .*% off"):
        snn.quantize(model, [x[:, 1:], x], integer=True)


@pytest.mark.parametrize("path", ["fc1", "neuron1", "neuron1.feedback"])
def test_a_hook_is_not_lost(path):
    model = build("rsnn", snn.LIF)
    model.get_submodule(path).register_forward_hook(lambda layer, args, y: 2 * y)
    with pytest.raises(InputError, match="has a hook"):
        snn.quantize(model, [events()], integer=True)


def test_no_matrix_stays_in_floating_point():
    model = build("mlp", snn.LIF)
    model.encoder.mixing = nn.Parameter(torch.eye(INPUTS))
    with pytest.raises(InputError, match="encoder has weights"):
        snn.quantize(model, [events()], integer=True)
    model = snn.models.Network({"fc": snn.OverTime(nn.GRUCell(INPUTS, 3)), "lif": snn.LIF()}, (INPUTS,), 4)
    with pytest.raises(InputError, match="has no integer form"):
        snn.quantize(model, [events()], integer=True)


@pytest.mark.parametrize(
    ("batches", "words"),
    [((), "empty"), ([0 * events()], "only zeros"), (events(), "is a Tensor"), ([torch.ones(2, 5)], r"\[B, 6\]")],
)
def test_bad_batches_are_refused(batches, words):
    with pytest.raises(InputError, match=words):
        snn.quantize(build("mlp", snn.LIF), batches, integer=True)


def test_products_of_fewer_bits_are_refused(request):
    for flags in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    x = torch.randn(8, 16, INPUTS)
    small = snn.quantize(build("mlp", snn.LIF), [x], integer=True)
    exact = small(x)
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # The CPU does not read it.
    assert torch.equal(small(x), exact)
    assert torch.backends.cudnn.enabled
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    with pytest.raises(InputError, match="24 bits"):
        small(x)
