"""A ``Network`` of plain layers is saved with them, and every command opens it with no code of its author's."""

import inspect
import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import snn
from snn.cli import main
from snn.config.modules import _classes
from snn.errors import InputError
from snn.models import Network

FEW = {"data.train_limit": 64, "data.test_limit": 40, "trainer.epochs": 1, "precision": "fp32", "device": "cpu"}


def network(neuron=lambda **options: snn.LIF(0.7, leak=0.8, reset="hard", **options), steps=3):
    pool = nn.MaxPool2d(2)
    layers = {
        "conv": snn.OverTime(nn.Conv2d(1, 3, 3, stride=2, padding=1), nn.BatchNorm2d(3, eps=0.01)),
        "neuron": neuron(),
        "head": snn.Sequential(
            OrderedDict(down=snn.OverTime(pool, pool, nn.Flatten(), nn.Linear(27, 8, bias=False)), neuron=neuron())
        ),
        "out": snn.OverTime(nn.Linear(8, 10)),
    }
    return Network(layers, (1, 28, 28), steps)


def same_outputs(model, loaded, x):
    assert repr(loaded) == repr(model)
    for mode in (False, True):
        outputs = []
        for each in (model, loaded):
            torch.manual_seed(1)
            outputs.append(each.train(mode)(x, per_step=True))
        assert outputs[0].std() > 0
        assert torch.equal(*outputs)


def test_every_public_layer_can_be_named():
    kinds = {
        kind for name in snn.__all__ if inspect.isclass(kind := getattr(snn, name)) and issubclass(kind, nn.Module)
    }
    assert kinds - {*_classes().values()} == {snn.Stateful, snn.StepNeuron}  # These two are for subclassing.


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_layers_come_back_as_they_were(seed):
    torch.manual_seed(seed)
    makers = [
        lambda: snn.LIF(0.5, leak=torch.rand(6), channels=6, surrogate=snn.surrogate.ArcTan(3.0), norm=snn.TdBN(6)),
        lambda: snn.PLIF(tau=3.0, threshold=0.3, norm=snn.BNTT(6, 4), inclusive=True),
        lambda: snn.Recurrent(snn.ALIF(0.4, adaptation=0.5), 6),
        lambda: snn.AdLIF(6, threshold=0.2),
        lambda: snn.PSN(4, threshold=0.1),
        lambda: snn.Activation(snn.activations.QuantizedReLU(2.0, bits=3), snn.BatchNorm(6)),
        lambda: snn.DelayedLinear(6, 6, max_delay=2),
        lambda: snn.LeakyIntegrator(0.5),
        lambda: snn.Dropout(0.2),
        lambda: snn.OverTime(nn.LayerNorm(6, bias=False), nn.LeakyReLU(0.3), nn.Dropout(0.1)),
        lambda: snn.OverTime(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 3, padding="same", groups=2), nn.Flatten()),
    ]
    layers = {}
    for index in torch.randperm(len(makers)).tolist():
        layers |= {f"layer{index}": makers[index](), f"fc{index}": nn.Linear(6, 6)}
    model = Network(layers, (6,), 4, [None, snn.DeltaEncoder(0.1)][seed % 2], skips_weight_decay=["fc0"])
    model.use_reference()
    snn.save(model, "mine.pt", preprocess=(0, 1))
    loaded = snn.load("mine.pt")
    loaded.use_reference()
    same_outputs(model, loaded, 3 * torch.randn(4, 5, 6))
    assert (loaded.spec.outputs, loaded.skips_weight_decay) == (6, ["fc0"])


def test_every_command_takes_a_saved_one(capsys, refusal):
    model, test = network().eval(), snn.data.DATASETS["fashion_sample"](Path()).test
    data = {"data": "fashion_sample"}
    snn.save(model, "mine.pt", preprocess=(0.5, 0.1), config=data)
    with torch.no_grad():
        steps = model((test.inputs / 255 - 0.5) / 0.1, per_step=True)

    for count in (3, 2):
        main(["eval", "mine.pt", f"timesteps={count}", "--json", "scores.json"])
        loss = nn.functional.cross_entropy(steps[:count].mean(0), test.labels).item()
        assert json.loads(Path("scores.json").read_text())["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert "neuron.leak would have no effect" in refusal(main, ["eval", "mine.pt", "neuron.leak=0.5"])
    Image.fromarray(test.inputs[0, 0].numpy()).save("one.png")
    main(["predict", "mine.pt", "one.png"])
    assert f"one.png: {steps.mean(0)[0].argmax()} " in capsys.readouterr().out
    main(["export", "mine.pt", "--format", "pt2", "--output", "mine.pt2"])
    exported = torch.export.load("mine.pt2").module()((test.inputs[:40] / 255 - 0.5) / 0.1)
    torch.testing.assert_close(exported, steps.mean(0)[:40])


def test_it_is_fine_tuned_on_other_classes_and_teaches():
    model = network()
    snn.save(model, "mine.pt", preprocess=(0.5, 0.1))
    x, y = np.random.default_rng(0).integers(0, 255, (30, 28, 28), np.uint8), np.arange(30) % 3
    np.savez("x.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    data = ["data=arrays", "data.root=x.npz", "trainer.epochs=1", "precision=fp32", "device=cpu"]
    main(["train", "finetune=mine.pt", *data, "optimizer.lr=0", "run_dir=tuned"])
    tuned = snn.load("tuned")
    assert torch.equal(tuned.conv[0].weight, model.conv[0].weight)
    assert (tuned.out[0].out_features, tuned.neuron.reset, tuned.timesteps) == (3, "hard", 3)
    main(["train", "teacher=tuned", *data, "model=mlp", "model.hidden=[4]", "run_dir=student"])
    assert "The teacher is tuned" in Path("student/train.log").read_text()


def test_the_run_of_a_plain_module_opens_without_it_and_converts():
    ann = network(lambda: snn.Activation(nn.ReLU()), steps=1)
    run = snn.fit(FEW | {"run_dir": "ann"}, model=ann)
    main(["eval", "ann", "--json", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["test_loss"] == run.results["test_loss"]
    main(["convert", "ann", "--timesteps", "4", "--samples", "16"])
    main(["eval", "ann-T4", "--json", "scores.json"])
    recorded = json.loads(Path("ann-T4/results.json").read_text())
    assert json.loads(Path("scores.json").read_text())["test_loss"] == recorded["test_loss"]


def test_a_conversion_of_a_module_with_its_own_forward_is_saved():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.out = nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3, padding=1), nn.Linear(2, 3)

        def forward(self, x):
            x = self.first(x).relu()
            return self.out(nn.functional.max_pool2d((self.second(x) + x).relu(), 2).mean((2, 3)))

    x = torch.randn(16, 1, 6, 6)
    converted = snn.convert(Residual(), [x], 4)
    snn.save(converted, "converted.pt", preprocess=(0, 1))
    same_outputs(converted, snn.load("converted.pt"), x)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"class": "nn.DataParallel", "args": [], "keywords": {}}, "nn.DataParallel"),
        ({"class": "os.system", "args": ["true"], "keywords": {}}, "os.system"),
        ({"class": "snn.Call", "args": ["torch.load", []], "keywords": {}}, "torch.load is none of"),
        ({"class": "nn.Dropout", "args": [3], "keywords": {}}, "In mine.pt: .* cannot be built"),
        ({"class": "nn.Linear", "args": [], "keywords": {"size": 1}}, "cannot be built"),
    ],
)
def test_a_checkpoint_names_only_layers(node, message):
    snn.save(network(), "mine.pt", preprocess=(0, 1))
    contents = torch.load("mine.pt", weights_only=True)
    contents["layers"]["keywords"]["layers"]["named"]["out"] = node
    torch.save(contents, "mine.pt")
    with pytest.raises(InputError, match=message):
        snn.load("mine.pt", trust=True)


def test_a_replaced_readout_is_saved_with_its_own_outputs():
    snn.save(network(), "first.pt", classes=list("abcdefghij"), preprocess=(0, 1))
    model = snn.load("first.pt")
    model.out = snn.OverTime(nn.Linear(8, 3))
    snn.save(model, "mine.pt", preprocess=(0, 1))
    assert snn.load("mine.pt").classes == ("0", "1", "2")
    same_outputs(model, snn.load("mine.pt"), torch.randn(2, 1, 28, 28))


def test_a_hook_is_not_dropped_in_silence(fit):
    net = snn.Sequential(snn.OverTime(nn.Linear(6, 3)))
    net[0][0].register_forward_hook(lambda layer, inputs, outputs: 8 * outputs)
    fit(model=net, trainer__epochs=1)
    with pytest.raises(InputError, match="was an object in a Python program"):
        snn.load("run")
    with pytest.raises(InputError, match=r"body\.0\.0 has a forward hook"):
        snn.save(Network({"body": net}, (6,), 2), "mine.pt")


@pytest.mark.parametrize(("key", "classes"), [("finetune", 2), ("init_from", 3)])
def test_a_readout_that_votes_goes_on_by_the_command_and_from_the_runs_config(key, classes, refusal, capsys):
    head = nn.Sequential(nn.Linear(4, 5), snn.LIF(), nn.Linear(5, 6))
    layers = {"fc": nn.Linear(3, 4), "head": head, "vote": snn.OverTime(nn.AvgPool1d(3))}
    model = Network(layers, (3,), 5, readout_name="head")
    snn.save(model, "mine.pt", preprocess=(0, 1))
    rows = [f"{index // 5},{index % 7},{index % 3},{index % 11},{index // 5 % classes}" for index in range(200)]
    Path("x.csv").write_text("\n".join(["id,a,b,c,y", *rows]))
    data = ["data=csv", "data.root=x.csv", "data.sequence=id", "data.target=y"]  # It would bring model=rsnn.
    command = ["train", f"{key}=mine.pt", *data, "scheduler=constant", "optimizer.lr=0", "run_dir=run"]
    assert "backend would have no effect" in refusal(main, [*command, "backend=cpu"])
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nneuron:\n  leak: 0.3\n")
    assert "neuron.leak would have no effect" in refusal(main, [*command, "-cd", "conf", "experiment=mine"])
    main([*command, "trainer.epochs=1"])
    assert "with another" not in capsys.readouterr().err
    Path("mine.pt").unlink()
    config = Path("run/config.yaml")
    config.write_text(edited := config.read_text().replace("epochs: 1", "epochs: 2 # longer"))
    main(["train", "--config-dir", "run", "--config-name", "config"])
    assert (json.loads(Path("run/results.json").read_text())["epochs"], Path("run/config.yaml.bak").read_text()) == (
        2,
        edited,
    )
    tuned = snn.load("run")
    assert torch.equal(tuned.fc.weight, model.fc.weight)
    assert (tuned.head[2].out_features, tuned.timesteps) == (3 * classes, 5)
