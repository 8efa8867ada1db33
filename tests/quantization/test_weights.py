"""Weights of a few bits, and the runs that hold them."""

import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import snn
from snn.cli import main
from snn.errors import InputError
from snn.graph.nodes import small_integers
from snn.layers.synapses import synapses


def build(family):
    torch.manual_seed(0)
    return getattr(snn.models, family)(6, (), 3, 8, hidden=[16], neuron=partial(snn.Izhikevich, backend="reference"))


@pytest.mark.parametrize("family", ["rsnn", "delay_mlp"])
def test_every_synapse_is_rounded_as_by_pytorch_and_the_gradient_passes(family):
    model, x = build(family).eval(), 3 * torch.randn(8, 4, 6)
    small, wanted = snn.quantize(model, [x], bits=6), copy.deepcopy(model)
    assert not any(map(torch.equal, *([s.weight for s in synapses(m).values()] for m in (small, model))))
    for layer in synapses(wanted).values():
        scale, zero = layer.weight.data.abs().amax(1) / 31, torch.zeros(len(layer.weight), dtype=torch.int32)
        layer.weight.data = torch.fake_quantize_per_channel_affine(layer.weight.data, scale, zero, 0, -31, 31)
    assert_close(small(x), wanted(x))
    for each in (small, wanted):
        each(x).sum().backward()
    for name, layer in synapses(wanted).items():
        assert layer.weight.grad.any()
        assert_close(synapses(small)[name].parametrizations.weight.original.grad, layer.weight.grad)


@pytest.mark.parametrize("bits", range(2, 9))
def test_the_levels_can_be_read_back_and_clipping_only_lowers_the_error(bits):
    torch.manual_seed(bits)
    layer, top = nn.Conv1d(20, 5, 5), 2 ** (bits - 1) - 1
    layer.weight.data.normal_().mul_(torch.tensor([1e-4, 0, 1, 10, 1e3]).view(-1, 1, 1))
    small = snn.quantize(layer, bits=bits)
    levels, scale = small_integers(small.weight)
    assert small_integers(layer.weight) is None
    assert levels.abs().max() == top
    assert_close((levels * scale.view(-1, 1, 1)).float(), small.weight, atol=0, rtol=1e-6)
    step = layer.weight.abs().amax((1, 2), keepdim=True).clamp_min(1e-9) / top
    errors = [(each - layer.weight).norm(dim=(1, 2)) for each in (small.weight, (layer.weight / step).round() * step)]
    assert (errors[0] <= (1.001 if bits > 3 else 0.95) * errors[1]).all()
    assert_close(snn.quantize(small).weight, small.weight)  # More bits leave it on its grid.


def test_a_transposed_convolution_has_a_scale_for_each_output():
    weight = snn.quantize(nn.ConvTranspose2d(7, 3, 3), bits=2).weight
    assert [len(row.abs().unique()) for row in weight.transpose(0, 1)] == [2, 2, 2]


def test_masks_and_parametrisations_are_taken_in_and_the_model_keeps_its_own():
    model = nn.Sequential(prune.l1_unstructured(nn.Linear(9, 9), "weight", 0.5), nn.Linear(9, 2))
    parametrizations.weight_norm(model[1])
    before = model(x := torch.randn(4, 9))
    small = snn.quantize(model)
    assert not small[0].weight[model[0].weight_mask == 0].any()
    assert_close(small(x), before, atol=0.02, rtol=0)
    assert torch.equal(model(x), before)


def test_pruned_weights_stay_zero_and_frozen_ones_frozen(tmp_path):
    layers = {"fc": nn.Linear(6, 9), "lif": snn.LIF(0.3, backend="reference"), "out": nn.Linear(9, 3)}
    mask = prune.l1_unstructured(layers["out"], "weight", 0.5).weight_mask
    layers["fc"].requires_grad_(False)
    small = snn.quantize(snn.quantize(snn.models.Network(layers, (6,), 4)), bits=4)
    assert not any(parameter.requires_grad for parameter in small.fc.parameters())
    snn.save(small, tmp_path / "a.pt", preprocess=(0, 1))
    np.savez(tmp_path / "a.npz", x_train=torch.randn(20, 6), y_train=torch.arange(20) % 3)
    keys = {"data": "arrays", "data.root": str(tmp_path / "a.npz"), "backend": "reference", "trainer.epochs": 1}
    snn.fit(keys | {"run_dir": str(tmp_path / "run")}, model=small)
    for model in (snn.load(tmp_path / "run"), snn.load(tmp_path / "a.pt")):
        model.out.parametrizations.weight.original.data.fill_(1)
        assert torch.equal(model.out.weight != 0, mask.bool())


def test_half_precision_has_room_for_the_scale_of_a_channel_of_zeros():
    layer = nn.Linear(90, 3)
    layer.weight.data *= torch.tensor([[0], [1e-3], [1]])
    for small in (snn.quantize(layer).half(), snn.quantize(layer.half())):
        assert ((small.weight - layer.weight).float().norm(dim=1) <= 0.01 * layer.weight.float().norm(dim=1)).all()


def test_matrices_that_stay_in_floating_point_are_named(caplog):
    snn.quantize(nn.ModuleList([nn.MultiheadAttention(4, 2), snn.BNTT(4, 3), snn.DelayedLinear(2, 2)]))
    assert "not quantised: 0.in_proj_weight." in caplog.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((nn.Linear(2, 2), (), 1), "from 2 to 8"),
        ((nn.Linear(2, 2), (), 4.0), "from 2 to 8"),
        ((nn.Linear(2, 2), 4), "bits="),
        ((snn.LIF(),), "nothing to quantise"),
        (("runs/a",), "snn.load"),
        ((nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2))),), "A hook makes the weight of 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        snn.quantize(*arguments)


@pytest.mark.parametrize("integer", [False, True])
def test_a_network_of_plain_layers_is_saved_with_its_rounding(integer, tmp_path):
    layers = {"fc": nn.Linear(6, 9), "lif": snn.LIF(0.3, backend="reference"), "out": nn.Linear(9, 3)}
    x = torch.randn(5, 6)
    small = snn.quantize(snn.models.Network(layers, (6,), 4), [x], 3, integer=integer)
    snn.save(small, tmp_path / "a.pt", preprocess=(0, 1))
    (loaded := snn.load(tmp_path / "a.pt")).use_reference()
    assert torch.equal(loaded(x), small(x))


def test_the_command_makes_runs_that_are_scored_fine_tuned_and_reported(tmp_path, monkeypatch, capsys):
    def train(folder, *keys):
        main(["train", f"run_dir={folder}", "backend=reference", "trainer.epochs=1", *keys])

    def results(folder):
        return json.loads((tmp_path / folder / "results.json").read_text())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    torch.manual_seed(0)
    x = torch.randn(100, 5, 4)
    np.savez("data.npz", x_train=x, y_train=x.mean((1, 2)).gt(0).long())
    train("runs/a", "data=arrays", "data.root=data.npz", "data.layout=NTF", "model=rsnn", "model.hidden=[8]", "norm=bn")
    main(["quantize", "runs/a", "--bits", "2"])
    assert f"{results('runs/a-2bit')['test_accuracy']:.2%} 2-bit" in capsys.readouterr().out
    assert not torch.equal(*(snn.load(run).neuron1.norm.running_var for run in ("runs/a", "runs/a-2bit")))
    train("tuned", "finetune=runs/a-2bit")
    main(["quantize", "tuned", "--bits", "2"])  # Weights that stay as they are keep their statistics.
    assert torch.equal(*(snn.load(run).neuron1.norm.running_var for run in ("tuned", "tuned-2bit")))
    main(["quantize", "tuned", "--bits", "2", "--integer"])
    train("whole", "finetune=tuned-2bit-integer")
    for folder in ("runs/a-2bit", "tuned", "tuned-2bit-integer", "whole"):
        assert {small_integers(s.weight)[0].abs().max().item() for s in synapses(snn.load(folder)).values()} == {1}
    for pair in (("runs/a-2bit", "tuned"), ("tuned-2bit-integer", "whole")):
        assert not torch.equal(*(snn.load(run).fc1[0].parametrizations.weight.original for run in pair))
    capsys.readouterr()
    main(["eval", "tuned-2bit-integer"])
    assert f"{100 * results('tuned-2bit-integer')['test_accuracy']:.2f}" in capsys.readouterr().out
    main(["report", "runs"])
    assert "quantization" in (tmp_path / "runs" / "report.md").read_text()
    for arguments, words in (
        (["runs/a", "--output", "tuned"], "snn quantize did not write"),
        (["runs/a-2bit", "--output", "runs/a-2bit"], "the run itself"),
        (["whole"], "integer network already"),
    ):
        with pytest.raises(SystemExit):
            main(["quantize", *arguments])
        assert words in capsys.readouterr().err
