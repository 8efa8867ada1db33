"""Checkpoints that are old, damaged, new or a stranger's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import snn
from snn.cli import main
from snn.errors import InputError
from snn.runs.saved import open_run

FORMAT_1 = Path(__file__).parents[1] / "train" / "format_1"
FORMAT_1_RUN = (
    "model=mlp model.hidden=[8] timesteps=2 data.train_limit=200 data.test_limit=100 data.val_fraction=0.2 "
    "data.batch_size=16 scheduler=constant optimizer=adamw optimizer.lr=0.02 precision=fp32 device=cpu run_dir=run"
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(FORMAT_1, "run"))


def evaluated(*arguments):
    main(["eval", *arguments, "--json", "scores.json"])
    return json.loads(Path("scores.json").read_text())


def edit(path, change):
    contents = torch.load(path, weights_only=True)
    change(contents)
    torch.save(contents, path)


def test_a_format_1_run_opens_scores_the_same_and_goes_on(run, capsys, folder):
    recorded = json.loads((run / "results.json").read_text())
    torch.testing.assert_close(snn.load(run).state_dict(), folder(run).weights("best.pt"), rtol=0, atol=0)
    scores = evaluated("run")
    assert scores["test_accuracy"] == recorded["test_accuracy"]
    assert scores["test_loss"] == pytest.approx(recorded["test_loss"], rel=1e-4)
    main(["train", *FORMAT_1_RUN.split()])
    assert "already finished" in capsys.readouterr().out
    main(["train", *FORMAT_1_RUN.split(), "trainer.epochs=3"])
    assert folder(run).epochs()[:2] == folder(FORMAT_1).epochs()
    assert [step for step, _ in folder(run).curves()["val/accuracy"]] == [10, 20, 30]


def test_a_format_1_run_goes_on_from_its_own_config_whatever_the_defaults(run, folder):
    main(["train", "--config-dir", "run", "--config-name", "config", "run_dir=run", "trainer.epochs=3", "--trust"])
    assert folder(run).epochs()[:2] == folder(FORMAT_1).epochs()
    assert len(folder(run).epochs()) == 3


def test_loading_and_the_trainer_import_only_what_they_need_and_draw_nothing():
    script = """
import sys, torch, snn
state = torch.get_rng_state()
snn.load(sys.argv[1])
assert torch.equal(state, torch.get_rng_state())
assert not {"hydra", "omegaconf", "tensorboard", "llvmlite"} & set(sys.modules)
import snn.train.fit
assert not {"hydra", "matplotlib", "scipy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, FORMAT_1], check=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: raw[: len(raw) // 2],
        lambda raw: b"",
        lambda raw: b"<html>",
        lambda raw: raw[:20000] + b"?" + raw[20001:],
    ],
)
def test_a_damaged_file_is_refused_and_kept(run, refusal, damage):
    raw = damage((run / "last.pt").read_bytes())
    (run / "last.pt").write_bytes(raw)
    with pytest.raises(InputError, match=r"last\.pt is damaged"):
        snn.load(run / "last.pt")
    assert "last.pt is damaged" in refusal(main, ["train", *FORMAT_1_RUN.split()])
    assert (run / "last.pt").read_bytes() == raw


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda contents: contents.update(format=3), "newer release.*Upgrade snn"),
        (lambda contents: contents.pop("format"), "no snn checkpoint"),
        (lambda contents: contents.pop("classes"), "lacks its classes"),
        (lambda contents: contents["state_dict"].pop("neuron1.threshold"), "neuron1.threshold"),
        (lambda contents: contents["config"]["model"].update(name="os.system"), "model=os.system is not an option"),
    ],
)
def test_other_contents_are_refused(run, change, message):
    edit(run / "best.pt", change)
    with pytest.raises(InputError, match=message):
        snn.load(run)


class Toucher:
    def __reduce__(self):
        return Path("touched").touch, ()


def test_pickled_code_does_not_run(run):
    edit(run / "best.pt", lambda contents: contents.update(extra=Toucher()))
    with pytest.raises(InputError, match="pickled Python object"):
        snn.load(run, trust=True)
    assert not Path("touched").exists()


def test_an_import_path_needs_trust(run, refusal, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    sys.modules.pop("stranger", None)  # Another test's would not be imported again.
    Path("stranger.py").write_text("from snn.surrogate import Triangle\nopen('touched', 'w').close()\n")
    for name in ("best.pt", "last.pt"):
        edit(run / name, lambda contents: contents["config"]["surrogate"].update(_target_="stranger.Triangle"))
    with pytest.raises(InputError, match="trust=True"):
        snn.load(run)
    assert "--trust" in refusal(main, ["eval", "run"])
    assert "surrogate._target_" in refusal(main, ["train", *FORMAT_1_RUN.split()])
    main(["train", *FORMAT_1_RUN.split(), "run_dir=new", "init_from=run"])
    assert not Path("touched").exists()
    assert evaluated("run", "--trust")["test_samples"] == 100
    assert Path("touched").exists()


def test_an_interpolation_stays_text(run, refusal, monkeypatch):
    monkeypatch.setenv("STEPS", "2")
    edit(run / "best.pt", lambda contents: contents["config"].update(timesteps="${oc.env:STEPS}"))
    assert "timesteps='${oc.env:STEPS}' is refused" in refusal(main, ["eval", "run"])


def test_eval_repeats_a_noisy_runs_score(train):
    results = train("encoder=poisson", "precision=auto")
    scores = evaluated("run")
    for key in ("test_accuracy", "test_loss", "firing_rates", "precision", "backend"):
        assert scores[key] == results[key]


def test_eval_takes_fewer_steps_other_data_and_another_neuron(run, refusal):
    from snn.data import DATASETS

    model, test = snn.load(run), DATASETS["fashion_sample"](Path()).test

    def loss(images, steps=2):
        logits = model(model.preprocess(test.inputs[:images]), per_step=True)[:steps].mean(0)
        return pytest.approx(torch.nn.functional.cross_entropy(logits, test.labels[:images]).item(), rel=1e-4)

    assert evaluated("run", "timesteps=1")["test_loss"] == loss(100, steps=1)
    assert evaluated("run", "data=fashion_sample")["test_loss"] == loss(1000)
    model.neuron1.threshold.data.fill_(1)
    model.neuron1.leak.fill_(0.25)
    assert evaluated("run", "neuron.threshold=1", "neuron.leak=0.25")["test_loss"] == loss(100)
    assert "has BNTT statistics for 2 steps" in refusal(main, ["eval", "run", "timesteps=8"])
    assert "timesteps=1" in refusal(main, ["eval", "run", "--timesteps", "1"])
    assert "model.width cannot change" in refusal(main, ["eval", "run", "model.width=2"])
    assert "Did you mean cifar10?" in refusal(main, ["eval", "run", "data=cifar-10"])


def test_eval_writes_under_the_home_folder_and_refuses_a_key_of_no_encoder(run, refusal, monkeypatch):
    monkeypatch.setenv("HOME", str(run))
    main(["eval", "run", "--json=~/new/scores.json"])
    assert (run / "new/scores.json").is_file()
    assert "encoder.rescale is not a key" in refusal(main, ["eval", "run", "encoder.rescale=1"])
    assert "Did you mean neuron.leak?" in refusal(main, ["eval", "run", "neuron.leak.x=1"])


def test_a_saved_run_takes_a_nested_key_and_the_reference_for_all_layers(train):
    train("model=vgg9_bntt", "neuron=alif", "trainer.epochs=1")
    changes = {"data": {"name": "torchvision", "dataset": "EMNIST"}, "data.options.split": "digits"}
    opened = open_run("run", changes | {"backend": "reference"}, trust=False)
    assert opened.config.dataset.options["options"] == {"split": "digits"}
    assert opened.model.conv2.backend == "reference"
