"""Work that the cost leaves out is named, and looking for it changes no score."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.analysis import measure_cost
from snn.analysis.counting import count_operations
from snn.cli import main
from snn.errors import InputError
from snn.models import Network, fusions

PRODUCT = "elementwise product of spikes"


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


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (lambda self, q, k: q @ k.mT, ["matmul"]),
        (lambda self, q, k: torch.einsum("tbnd,tbmd->tbnm", q, k), ["einsum"]),
        (lambda self, q, k: torch.bmm(q[0], k[0]) + q * k.sum(2, keepdim=True), ["bmm", PRODUCT]),
        (lambda self, q, k: (q.bool() & k.bool()).float(), [PRODUCT]),
        (lambda self, q, k: F.scaled_dot_product_attention(q, k, k), ["scaled_dot_product_attention"]),
        (lambda self, q, k: F.linear(q, self.weight), ["linear"]),
        (lambda self, q, k: F.conv2d(q, torch.ones(3, 3, 1, 1)), ["conv2d"]),
        (lambda self, q, k: (q + k) * 0.125 * self.weight[None] * torch.rand(4, 4), None),
    ],
)
def test_a_users_function_is_named(work, named):
    cost = cost_of(Block(work))
    assert cost.left_out == cost.to_json()["left_out"] == ({"block": named} if named else {})
    assert ("Not counted" in str(cost)) == bool(named)
    assert cost.energy_without_spikes_pj == pytest.approx(2 * 4 * 4 * 4 * 4.6)  # q and k still count.


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "call", "named"),
    [
        (lambda: nn.MultiheadAttention(4, 2), lambda layer, x: layer(x, x, x)[0], "MultiheadAttention"),
        (lambda: nn.ConvTranspose1d(4, 4, 1), lambda layer, x: layer(x), "ConvTranspose1d"),
        (lambda: nn.GRU(4, 4), lambda layer, x: layer(x)[0], "GRU"),
        (lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 4))), lambda layer, x: layer(x), "TorchScript"),
    ],
)
def test_a_layer_of_pytorchs_is_named(make, call, named):
    cost = cost_of(Block(lambda self, q, k: call(self.layer, q[0])[None], make()))
    assert cost.left_out == {"block.layer": [named]}
    assert list(cost.layers) == ["block.q.0", "block.k.0"]


def test_a_neurons_matrix_is_named_and_its_reset_is_not():
    class Gated(snn.StepNeuron):
        def step(self, x, state, threshold, leak):
            spikes = self.fire(state[0] + x, threshold)
            return spikes, x, (state[0] * (1 - spikes),)

    cost = cost_of(snn.Sequential(snn.OverTime(nn.Linear(4, 4)), snn.PSN(2), Gated()))
    assert cost.left_out == {"block.1": ["tensordot"]}
    assert "tensordot in block.1" in cost.figure().get_suptitle()
    with pytest.raises(InputError, match=r"nothing to count.*tensordot in block"):
        cost_of(snn.PSN(2))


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
        return lambda *args: taken.append(name) or function(*args)

    monkeypatch.setattr(fusions, "convolve", spy("winograd", lambda x, weight: F.conv2d(x, weight, padding=1)))
    monkeypatch.setattr(fusions, "winograd_wins", lambda x, weight: not snn.ops.backend.needs_plain_operations(x))
    monkeypatch.setattr(torch, "_native_multi_head_attention", spy("attention", torch._native_multi_head_attention))
    model, x = Mine().eval(), torch.randn(2, 1, 32, 4, 4)
    with torch.no_grad():
        expected = model(x)
        with count_operations(model) as operations:
            assert torch.equal(model(x), expected)
    assert taken == ["winograd", "attention"] * 2
    assert ("attention", "MultiheadAttention") in operations.omissions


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
    assert outer.omissions == inner.omissions == {("block", "matmul")}
    assert not torch._C._is_torch_function_mode_enabled()


def test_a_runs_results_and_its_analysis_name_what_is_left_out(train, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert train("neuron=psn", "trainer.epochs=1")["cost_left_out"]["neuron1"] == ["tensordot"]
    monkeypatch.setattr("snn.plot.style.save_figure", lambda *args, **kwargs: None)  # It is slow.
    main(["eval", "run", "--cost"])
    assert "tensordot in neuron1" in capsys.readouterr().out
    assert json.loads(Path("run/analysis/cost.json").read_text())["left_out"]["neuron1"] == ["tensordot"]
