import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import snn
from snn.cli import main
from snn.errors import InputError
from snn.interop.agreement import compare

nir = pytest.importorskip("nir")
nir_file = pytest.importorskip("snn.interop.nir_file")

EXPORT = ["export", "run", "--format", "nir", "--output", "model.nir"]


@pytest.fixture
def deployed(trained):
    """Images, and the scores that the exported VGG must give at each step."""
    # So few steps leave the moving averages near their start, and the deep layers silent.
    trained("experiment=deployable", "model=vgg9_bntt", "neuron.per_channel=true", "trainer.calibration_batches=2")
    main(EXPORT)
    images = torch.randn(4, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    steps = snn.load("run")(images, per_step=True).detach()
    assert steps.std(1).max() > 0.01  # Spikes reach the readout.
    return images, steps


def test_deployable_runs_in_spikingjelly(deployed):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    (images, steps), network, state = deployed, exchange.import_from_nir("model.nir", dt=1e-4), None
    for expected in steps:
        scores, state = network(images, state)
        torch.testing.assert_close(scores, expected)


def test_deployable_runs_in_norse(deployed):
    norse = pytest.importorskip("norse.torch")
    (images, steps), network, state = deployed, norse.from_nir(nir.read("model.nir"), dt=1e-4), None
    for expected in steps:
        scores, state = network(images, state)
        torch.testing.assert_close(scores, expected)


@pytest.mark.parametrize(("leak", "size"), [(0.0, (4, 4)), (0.9, (7, 4)), (1.0, (5, 10))])
def test_any_leak_and_a_global_pool_run_in_norse(leak, size, tmp_path):
    norse = pytest.importorskip("norse.torch")
    layers = {
        "conv": snn.OverTime(nn.Conv2d(2, 4, 3, padding=1)),
        "neuron": snn.LIF(0.4, leak=leak, reset="hard", backend="reference"),
        "head": snn.OverTime(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    }
    model, x = snn.models.Network(layers, (2, *size), 5).eval(), torch.randn(5, 3, 2, *size)
    (tmp_path / "model.nir").write_bytes(nir_file.write(model, True, {}))
    network, state = norse.from_nir(nir.read(tmp_path / "model.nir"), dt=1e-4), None
    for step, expected in zip(x, model(x, per_step=True), strict=True):
        scores, state = network(step, state)
        torch.testing.assert_close(scores, expected)


def test_an_old_nir_is_refused_with_the_cure(trained, refusal, monkeypatch, tmp_path):
    trained("experiment=deployable")
    (record := tmp_path / "site" / "nir-1.0.4.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: nir\nVersion: 1.0.4\n")
    monkeypatch.syspath_prepend(record.parent)
    assert '1.0.4 is installed. Run: pip install "nir>=1.0.6"' in refusal(main, EXPORT)
    assert '"nir>=1.0.6"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_deployable_runs_in_snntorch(deployed):
    importer = pytest.importorskip("snntorch.import_nir")
    graph = nir.read("model.nir")
    assert json.loads(graph.metadata["classes"]) == list(snn.load("run").classes)
    (images, steps), network = deployed, importer.import_from_nir(graph)
    for expected in steps:
        torch.testing.assert_close(network(images)[0], expected)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["neuron.reset=hard"], "BNTT, whose scale changes at each step"),
        (["norm=tdbn"], "neuron.reset=soft"),
        (["norm=tdbn", "neuron=relu"], "neuron1 is of the type Activation"),
    ],
)
def test_what_has_no_exact_form_is_refused(trained, refusal, overrides, reason):
    trained("model.hidden=[40]", *overrides)
    message = refusal(main, EXPORT)
    assert reason in message
    assert "experiment=deployable" in message
    assert not Path("model.nir").exists()


def test_deployable_serves_a_recurrent_network(trained, capsys):
    trained("experiment=deployable", "model=rsnn", "neuron.per_channel_leak=true", "neuron.learn_leak=true")
    main(EXPORT)
    assert "never fired" not in capsys.readouterr().out
    images, model, again = torch.randn(4, 1, 28, 28), snn.load("run"), snn.from_nir("model.nir")
    assert (again.classes, again.preprocess, again.timesteps) == (model.classes, model.preprocess, model.timesteps)
    again.use_reference()
    torch.testing.assert_close(again(images), model(images), atol=1e-4, rtol=1e-4)


def test_a_poisson_run_exports_without_its_encoder(trained, refusal, capsys):
    trained("experiment=deployable", "encoder=poisson")
    assert "--input sequence" in refusal(main, EXPORT)
    main([*EXPORT, "--input", "sequence"])
    assert json.loads(nir.read("model.nir").metadata["input"]) == "sequence"
    assert "draws new Poisson" not in capsys.readouterr().out


def test_plif_neurons_and_dropout_export(trained, capsys):
    trained("neuron=plif", "norm=bn", "model.dropout=0.2", "neuron.threshold=0.3")
    main(EXPORT)
    assert "never fired" not in capsys.readouterr().out
    assert list(nir.read("model.nir").edges)[3] == ("neuron1", "fc2")


@pytest.mark.parametrize(("leak", "kind"), [(0.0, "LIF"), (0.5, "LIF"), (1.0, "IF")])
def test_any_leak_and_a_global_pool_export_without_a_norm(leak, kind):
    torch.manual_seed(0)
    neuron = partial(snn.LIF, threshold=0.3, leak=leak, reset="hard")
    model = snn.models.vgg11_bntt(2, (32, 48), width=0.02, neuron=neuron, norm=None, init_gain=3.0).eval()
    assert type(nir_file.to_graph(model, False, {}).nodes["neuron1"]).__name__ == kind
    agreement = compare(model, nir_file.read(nir_file.write(model, False, {}), model, False), sequence=False)
    assert all(agreement.fired.values())


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (snn.OverTime(nn.MaxPool2d(2)), "odd is of the type MaxPool2d.* maximum. Train with average pooling"),
        (snn.OverTime(nn.Conv2d(1, 1, (2, 1))), r"odd has a kernel of \(2, 1\).* both odd or both even"),
        (snn.OverTime(nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect")), "padding_mode='zeros'"),
        (snn.OverTime(nn.ConvTranspose2d(1, 1, 2)), "not transposed"),
        (snn.OverTime(nn.AvgPool2d(3, ceil_mode=True)), "windows of one size"),
        (snn.OverTime(nn.AvgPool2d(3, 1, 1, count_include_pad=False)), "windows of one size"),
        (snn.OverTime(nn.Upsample(scale_factor=2)), "no node for .*interpolate on feature maps"),
        (snn.OverTime(nn.GELU()), "no node for gelu"),
        (snn.Recurrent(snn.LIF(), 1), "odd has neuron.reset=soft"),
        (snn.Recurrent(snn.LIF(reset="hard"), 1, nn.Tanh()), "odd_feedback is of the type Tanh"),
        (snn.LIF(reset="hard", threshold_steps=2), "odd has a threshold for each step"),
        (snn.SEAdLIF(1), "odd is of the type SEAdLIF.*neuron=lif"),
        (snn.ILIF(), "odd is of the type ILIF"),
        (snn.LIF(reset="hard", norm=snn.OverTime(nn.GroupNorm(1, 1))), "cannot fold"),
    ],
)
def test_a_layer_of_the_users_own_is_refused_by_name(layer, reason):
    with pytest.raises(InputError, match=reason):
        nir_file.write(snn.models.Network({"odd": layer}, (1, 4, 4), 2).eval(), False, {})


@pytest.mark.parametrize("inclusive", [False, True])
def test_a_potential_at_the_threshold_fires_as_in_the_model(inclusive, tmp_path):
    model = snn.models.Network({"lif": snn.IF(reset="hard", inclusive=inclusive)}, (2,), 4).eval()
    (tmp_path / "tie.nir").write_bytes(nir_file.write(model, False, {}))
    imported, x = snn.load(tmp_path / "tie.nir"), torch.tensor([[0.5, 0.4999]])
    assert imported(x.expand(4, 1, 2), per_step=True).sum((0, 1)).tolist() == [1 + inclusive, 1]


class Renamed(nn.Linear):
    pass


class Adapted(nn.Linear):
    """Its weight alone does not say what it computes."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.sign() / 4, self.bias) + x[..., : self.out_features].flip(-1)


def pruned():
    return prune.l1_unstructured(nn.Linear(6, 4), "weight", 0.5)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (partial(nn.Conv2d, 2, 4, (3, 1)), (2, 8, 6)),
        (partial(nn.Conv2d, 2, 4, (1, 5), (2, 1), (0, 1), (1, 2)), (2, 5, 9)),
        (partial(nn.Conv2d, 2, 4, (3, 2), 2, "valid"), (2, 5, 7)),
        (partial(nn.Conv2d, 2, 4, (1, 3), padding="same"), (2, 4, 5)),
        (lambda: nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.AvgPool2d((1, 3))), (4, 5, 8)),
        (lambda: nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1, groups=2), nn.AdaptiveAvgPool1d(2)), (2, 8)),
        (partial(Renamed, 6, 4), (6,)),
        (partial(Adapted, 6, 4), (6,)),
        (pruned, (6,)),
    ],
    ids=["3x1", "dilated", "3x2", "same", "groups", "1-d", "subclass", "own forward", "pruned"],
)
def test_a_synapse_is_exported_by_what_it_computes(make, shape, tmp_path):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    torch.manual_seed(0)
    synapse, x = make().eval(), torch.randn(3, 5, *shape)
    outputs = synapse(x[0]).shape[1:]
    layers = {
        "synapse": synapse if isinstance(synapse, nn.Linear) else snn.OverTime(synapse),
        "neuron": snn.LIF(0.2, leak=0.9, reset="hard", backend="reference"),
        "head": snn.OverTime(nn.Flatten(), nn.Linear(outputs.numel(), 2)),
    }
    model = snn.models.Network(layers, shape, 3).eval()
    path = snn.export(model, tmp_path / "model.nir", input="sequence").path
    assert nir.read(path).nodes["neuron"].tau.shape == outputs
    network, state, steps = exchange.import_from_nir(str(path), dt=1e-4), None, model(x, per_step=True)
    assert steps.std(1).max() > 0.01  # Spikes reach the readout.
    for step, expected in zip(x, steps, strict=True):
        scores, state = network(step, state)
        torch.testing.assert_close(scores, expected)


@pytest.mark.parametrize(("family", "reason"), [("sew_resnet18", "neuron.reset=soft"), ("plif_net", "takes a maximum")])
def test_what_no_other_norm_or_reset_would_cure_is_said_first(family, reason):
    model = getattr(snn.models, family)(3, 8, width=0.02, neuron=snn.LIF, norm=snn.BNTT).eval()
    with pytest.raises(InputError, match=reason):
        nir_file.write(model, False, {})


def test_attention_is_refused_before_the_norm_and_the_neuron(tmp_path):
    model = snn.models.spikformer(width=0.02, depth=1, norm=snn.BNTT)
    with pytest.raises(InputError, match=r"attention1\.branch\.kv .* multiplies spikes by spikes"):
        snn.export(model, format="nir", output=tmp_path / "model.nir", input="static")
