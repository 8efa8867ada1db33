"""Products outside a linear layer or a convolution are counted or else named, and following them changes no score."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.analysis import measure_cost
from snn.analysis.counting import count_operations
from snn.layers import image_layers
from snn.models import Network, fusions

SPIKES = torch.tensor([[1.0, 0, 1], [0, 0, 1]])
WEIGHT = torch.tensor([[0.5, 0, 2], [-1, 3, 0.25], [4, 0, 0.1], [0, 0, 0.2]])  # Its columns have 3, 1 and 4 weights.


class Block(nn.Module):
    """``work`` on two layers' spikes ``[T, B, 4, 4]``."""

    def __init__(self, work, layer=None):
        super().__init__()
        self.q, self.k = (nn.Sequential(nn.Linear(4, 4), snn.LIF(0.1, backend="reference")) for _ in range(2))
        self.work, self.layer, self.weight = work, layer, nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        return self.work(self, self.q(x), self.k(x))


def cost_of(layer):
    return measure_cost(Network({"block": layer}, (4, 4), 2), [(torch.randn(3, 4, 4), torch.zeros(3))])


class Work(nn.Module):
    def __init__(self, work, layer=None):
        super().__init__()
        self.work, self.layer, self.w = work, layer, nn.Parameter(WEIGHT.clone())

    def forward(self, x):
        return self.work(self, x)


def counts(model, x):
    """The SynOps, the MACs and the MACs without spikes, for one step of one sample."""
    cost = measure_cost(model, [(x[None, None], torch.zeros(1))], multiply_accumulate_pj=1)
    assert cost.left_out == {}
    return cost.accumulates, cost.multiply_accumulates, cost.energy_without_spikes_pj


@pytest.mark.parametrize(
    "work",
    [
        lambda self, x: F.linear(x, self.w, self.w[:, 0]),
        lambda self, x: F.linear(input=x, weight=self.w.sign() * self.w.abs().mean()),
        lambda self, x: x @ self.w.T,
        lambda self, x: self.w @ x.mT,
        lambda self, x: x @ (self.w.T @ torch.eye(4)),
        lambda self, x: torch.einsum("tbni,oi->tbno", x, self.w),
        lambda self, x: torch.tensordot(x, self.w, ([3], [1])),
        lambda self, x: torch.addmm(self.w[:, 0], x[0, 0], self.w.T, alpha=2),
        lambda self, x: torch.sparse.mm(self.w.to_sparse(), x[0, 0].T),
        lambda self, x: F.conv1d(x[0].mT, self.w[..., None]),
        lambda self, x: F.conv2d(x.movedim(3, 1), self.w[..., None, None], None, 1, 0),
        lambda self, x: F.conv_transpose1d(x[0].mT, self.w.T[..., None], stride=2),
    ],
)
def test_a_function_with_a_weight(work):
    assert counts(Work(work), SPIKES) == (3 + 4 + 4, 0, 2 * 8)
    assert counts(Work(work), SPIKES + 0.5) == (0, 2 * 8, 2 * 8)


@pytest.mark.parametrize(("axes", "groups"), [(1, 1), (2, 2), (3, 1)])
def test_a_transposed_convolution(axes, groups):
    """Of the 3 outputs that an input reaches on an axis, the padding cuts off one at each end."""
    layer = getattr(nn, f"ConvTranspose{axes}d")(2, 6, 3, stride=2, padding=1, groups=groups)
    x = torch.zeros(2, *(3,) * axes)
    x[(0,) * x.dim()], x[(1,) * x.dim()] = 1, 2
    outputs = 6 // groups
    assert counts(snn.OverTime(layer), x) == (outputs * (2**axes + 2 * 3**axes), 0, 2 * outputs * 7**axes)


def test_a_subclass_counts_the_weights_that_it_uses():
    class Masked(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight * (WEIGHT != 0))

    assert counts(Masked(3, 4), SPIKES) == (11, 0, 16)


def test_a_parallel_spiking_neuron_multiplies_each_step_with_each():
    layers = {"fc1": nn.Linear(2, 5), "neuron": snn.PSN(3, 0.1), "fc2": nn.Linear(5, 4)}
    model, x = Network(layers, (2,), 3), torch.randn(6, 2)
    with snn.record(model) as trace:
        model(x)
    cost = measure_cost(model, [(x, torch.zeros(6))], multiply_accumulate_pj=1)
    assert cost.accumulates == pytest.approx(4 * trace.spikes["neuron"].sum().item() / 6)
    assert (cost.multiply_accumulates, cost.energy_without_spikes_pj) == (2 * 5 + 3 * 3 * 5, 2 * 5 + 5 * 4)
    assert (list(cost.layers), cost.left_out) == (["fc1", "neuron", "fc2"], {})


@pytest.mark.parametrize(
    ("work", "accumulates", "multiplies"),
    [
        (lambda self, q, k: q @ k.mT, lambda q, k: q @ k.mT, 0),
        (lambda self, q, k: torch.einsum("tbnd,tbmd->tbnm", q, k), lambda q, k: q @ k.mT, 0),
        (lambda self, q, k: (q.bool() & k.bool()).float(), torch.mul, 0),
        (lambda self, q, k: q * k, torch.mul, 0),
        (lambda self, q, k: F.scaled_dot_product_attention(q, k, k), lambda q, k: q @ k.mT, 2 * 4**3),
        (lambda self, q, k: (q + k) * 0.125 * self.weight[None] * torch.rand(4, 4), lambda q, k: 0 * q, 0),
    ],
)
def test_a_product_of_spikes(work, accumulates, multiplies):
    torch.manual_seed(0)
    model, x = Network({"block": Block(work)}, (4, 4), 2), torch.randn(3, 4, 4)
    with snn.record(model) as trace:
        model(x)
    cost = measure_cost(model, [(x, torch.zeros(3))])
    assert cost.accumulates == pytest.approx(accumulates(*trace.spikes.values()).sum().item() / 3)
    assert cost.multiply_accumulates == 2 * 4**3 + multiplies  # Both q and k take the image, once.


def test_pytorchs_attention_and_recurrent_layers():
    def after_neurons(layer, call):
        neuron = snn.LIF(0.5, leak=0.0, backend="reference")
        work = Work(lambda self, x: call(self.layer, x[0].transpose(0, 1)), layer)
        return counts(nn.Sequential(neuron, work), SPIKES)

    attention = after_neurons(nn.MultiheadAttention(3, 1), lambda layer, x: layer(x, x, x)[0])
    assert attention == (3 * 3 * 3, 2 * 2 * 2 * 3 + 2 * 9, 24 + 4 * 2 * 9)
    assert after_neurons(nn.GRU(3, 5), lambda layer, x: layer(x)[0]) == (3 * 15, 2 * 5 * 15, 2 * 8 * 15)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda self, q, k: self.layer[0](q), {"block.layer.0": ["TorchScript"]}),
        (lambda self, q, k: torch.cdist(q, k), {"block": ["cdist"]}),
    ],
)
def test_work_that_cannot_be_counted_leaves_no_total(call, named):
    scripts = [nn.Linear(4, 4), nn.Tanh()] if "block.layer.0" in named else [nn.Tanh()]
    cost = cost_of(Block(call, nn.ModuleList(map(torch.jit.script, scripts))))
    assert cost.left_out == cost.to_json()["left_out"] == named
    assert cost.accumulates is cost.multiply_accumulates is cost.energy_pj is cost.energy_without_spikes_pj is None
    assert list(cost.layers) == ["block.q.0", "block.k.0"]
    assert "unknown" in str(cost)
    assert next(iter(named)) in cost.figure().get_suptitle()


def test_counting_changes_no_bit_and_leaves_the_fast_paths_on(monkeypatch):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            convolution = snn.OverTime(nn.Conv2d(32, 32, 3, padding=1, bias=False))
            self.body = Network({"conv": convolution, "neuron": snn.LIF(0.2)}, (32, 4, 4), 2)
            self.body._any_layout = True  # As in the shipped models.
            self.attention = nn.MultiheadAttention(32, 2, batch_first=True)

        def forward(self, x):
            tokens = self.body(x, per_step=True).flatten(0, 1).flatten(2).mT
            return self.attention(tokens, tokens, tokens, need_weights=False)[0]

    taken = []

    def spy(name, function):
        return lambda *args, **_: taken.append(name) or function(*args)

    monkeypatch.setattr(fusions, "convolve", spy("winograd", lambda *args: F.conv2d(*args, padding=1)))
    monkeypatch.setattr(image_layers, "winograd_wins", lambda x, *_: not snn.ops.backend.needs_plain_operations(x))
    monkeypatch.setattr(torch, "_native_multi_head_attention", spy("attention", torch._native_multi_head_attention))
    model, x = Mine().eval(), torch.randn(2, 1, 32, 4, 4)
    with torch.no_grad():
        expected = model(x)
        with count_operations(model) as operations:
            assert torch.equal(model(x), expected)
    assert taken == ["winograd", "attention"] * 2
    assert operations.by_layer()["attention.out_proj"]["dense"] == 2 * 16 * 32 * 32


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_a_layer_leaves_pytorch_as_it_was(error):
    class Failing(nn.Linear):
        def forward(self, x):
            raise error

    with pytest.raises(error) as kept:  # Its traceback keeps alive whatever was not closed.
        cost_of(Failing(4, 4))
    assert kept.traceback
    assert not torch._C._is_torch_function_mode_enabled()


def test_one_count_inside_another():
    model = Network({"block": Block(lambda self, q, k: q @ k)}, (4, 4), 2)
    with count_operations(model) as outer, count_operations(model) as inner:
        model(torch.randn(3, 4, 4))
    assert outer.by_layer() == inner.by_layer()
    assert inner.by_layer()["block.matmul"]["dense"] == 3 * 4**3
    assert not torch._C._is_torch_function_mode_enabled()
