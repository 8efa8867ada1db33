"""What users type, and what they are told."""

import argparse
import os
import sys
from pathlib import Path

import pytest
import torch
import yaml

import snn.train.fit
from snn.cli import main


@pytest.fixture
def no_data(monkeypatch):
    monkeypatch.setattr(snn.train.fit, "load_splits", lambda *_, **__: pytest.fail("data was loaded"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("optimiser.lr=0.1", "Did you mean optimizer.lr?"),
        ("Optimizer.LR=0.1", "Did you mean optimizer.lr?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("+trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("+data.batchsize=3", "Did you mean data.batch_size?"),
        ("+neuron.treshold=3", "Did you mean neuron.threshold?"),
        ("+timestep=3", "Did you mean timesteps?"),
        ("+encoder.typo=1", "encoder.typo is not a key"),
        ("optimizer.conv_lr_factor=0", "optimizer.conv_lr_factor=0.0 is out of range"),
        ("trainer.calibration_batches=-1", "trainer.calibration_batches=-1 is out of range"),
        ("-m seed=0,1 sweep_dir=null", "${sweep_dir}"),
        ("experiment=spikformer neuron=ilif", "The experiment sets neuron.relative, which the chosen neuron does not"),
        ("experiment=spikformer neuron=lif +neuron.treshold=3", "Did you mean neuron.threshold?"),
        ("optimiser=sgd", "Did you mean optimizer?"),
        ("model=vgg9", "Did you mean vgg9_bntt?"),
        ("model=VGG9_BNTT", "Did you mean vgg9_bntt?"),
        ("optimizer.momentum=0.5", "belongs to optimizer=sgd"),
        ("+model.timesteps=3", "model.timesteps cannot be set here"),
        ("optimizer.lr=nan", "optimizer.lr=nan is out of range: give a number in [0, inf)"),
        ("optimizer.lr=fast", "optimizer.lr='fast' is refused: give a valid number"),
        ("optimizer.lr=true", "optimizer.lr=true is refused"),
        ("timesteps=0", "timesteps=0 is out of range: give a whole number, 1 or more"),
        ("timesteps=2.5", "timesteps=2.5 is refused"),
        ("neuron.leak=1.5", "neuron.leak=1.5 is out of range: give a number in [0, 1]"),
        ("neuron.threshold=inf", "neuron.threshold=inf is out of range"),
        ("neuron.threshold=[1,0.001]", "neuron.threshold=0.001 is out of range"),
        ("neuron=[if,lif]", "Name each layer that differs"),
        ("neuron.threshold=[1,2,3]", "has 3 values, but model=mlp has 2 neuron layers"),
        ("neuron.reset=Soft", "Did you mean soft?"),
        ("neuron.learn_threshold=maybe", "neuron.learn_threshold='maybe' is refused"),
        ("surrogate.scale=0", "surrogate.scale=0.0 is out of range"),
        ("model.width=-1", "model.width=-1.0 is out of range"),
        ("norm.momentum=2", "norm.momentum=2.0 is out of range"),
        ("loss.label_smoothing=2", "loss.label_smoothing=2.0 is out of range"),
        ("data.batch_size=0", "data.batch_size=0 is out of range"),
        *(
            (f"data.{setting}", f"data.{setting} is out of range")
            for setting in (
                "train_limit=-5",
                "test_limit=0",
                "val_fraction=1.0",
                "val_fraction=-0.1",
                "val_fraction=nan",
            )
        ),
        ("trainer.epochs=0", "trainer.epochs=0 is out of range"),
        ("trainer.train_only=[treshold]", "Did you mean threshold?"),
        ("precision=float16", "precision=float16 is not an option"),
        ("device=gpu", "give auto, cpu, cuda or cuda:N"),
        ("device=cuda:99", "give device=cpu"),
        ("backend=triton", "backend=triton cannot serve"),
        ("init_from=nowhere", "nowhere does not exist"),
        ("--lr 0.1", "optimizer.lr=0.1"),
        ("--batch-size=8", "data.batch_size=8"),
        ("timesteps 4", "KEY=VALUE"),
        ("seed=0,1", "add -m"),
        ("data.root=a,b", """'data.root="a,b"'"""),
        ("data.root=a=b", """'data.root="a=b"'"""),
        ("data.root=a(1)", """'data.root="a(1)"'"""),
        ("--config-dir nowhere", "nowhere does not exist"),
        ("devices=[0]", "give device=cuda:N"),
    ],
)
@pytest.mark.usefixtures("no_data")
def test_a_mistake_is_refused_before_data_loads_and_leaves_no_folder(train, refusal, arguments, expected):
    assert expected in refusal(train, *arguments.split(), run_dir=None)
    assert not list(Path().glob("checkpoints/*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.usefixtures("no_data")
def test_cuda_without_a_gpu_is_refused(train, refusal):
    assert "finds 0 CUDA devices" in refusal(train, "device=cuda")


def test_an_unknown_command_is_refused(refusal):
    assert "Did you mean train?" in refusal(main, ["trian"])


def composed(capsys, *arguments):
    capsys.readouterr()
    main(["train", "--cfg", "job", *arguments])
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize("word", ["no", "off", "False"])
def test_words_for_false_are_false(train, word):
    results = train(f"neuron.learn_threshold={word}", "trainer.epochs=1")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["neuron"]["learn_threshold"] is False
    assert set(results["thresholds"].values()) == {1.0}


@pytest.mark.parametrize("name", ["my runs/é 1", "007", "~/run", '"a,b=(c)"'])
def test_a_path_stays_text(tiny, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    main(["train", *tiny("trainer.epochs=1", f"run_dir={name}")])
    assert (Path(name.strip('"')).expanduser() / "results.json").exists()


def test_groups_yield_to_an_experiment_and_both_to_the_command_line(capsys):
    paper = composed(capsys, "experiment=bntt_cifar100")
    assert (paper["timesteps"], paper["neuron"]["leak"], paper["data"]["batch_size"]) == (30, 0.99, 128)
    assert (paper["model"]["name"], paper["model"]["init_gain"], paper["encoder"]["name"]) == (
        "vgg11_bntt",
        2,
        "poisson",
    )
    sgd = {"name": "sgd", "lr": 0.3, "momentum": 0.9, "weight_decay": 1e-4, "decay_norm_scales": True}
    assert sgd.items() <= paper["optimizer"].items()
    mine = composed(capsys, "experiment=bntt_cifar10", "timesteps=5", "optimizer=adamw", "data=fashion_sample")
    assert (mine["timesteps"], mine["optimizer"]["lr"], mine["data"]["batch_size"]) == (5, 2e-3, 256)
    assert composed(capsys, "neuron=relu")["timesteps"] == 1
    assert composed(capsys, "neuron=relu", "timesteps=3")["timesteps"] == 3


EXPERIMENT = (
    "# @package _global_\n# Größe\noptimizer:\n  lr: 1e-3\nneuron:\n  learn_threshold: No\ntrainer:\n  epochs: 1\n"
)


def with_experiment(train, contents, name="mine.yaml"):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment", name).write_bytes(contents)
    return train("--config-dir", "conf", "experiment=mine")


@pytest.mark.parametrize(
    "text",
    [EXPERIMENT, f"\ufeff{EXPERIMENT}", EXPERIMENT.replace("\n", "\r\n"), EXPERIMENT.replace("1e-3", "'1E-3'")],
    ids=["plain", "byte-order mark", "CRLF", "quoted"],
)
def test_a_users_file_works_as_people_save_it(train, text):
    with_experiment(train, text.encode())
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (saved["optimizer"]["lr"], saved["neuron"]["learn_threshold"]) == (0.001, False)


@pytest.mark.parametrize(
    ("contents", "name", "expected"),
    [
        (EXPERIMENT.encode("utf-16"), "mine.yaml", "mine.yaml is not in UTF-8"),
        ("seed: 1\n".encode("utf-16-le"), "mine.yaml", "mine.yaml is not in UTF-8"),
        (EXPERIMENT.encode("cp1252"), "mine.yaml", "not in UTF-8"),
        (EXPERIMENT.replace("  lr", "\tlr").encode(), "mine.yaml", "a tab in line 4"),
        (EXPERIMENT.replace("  lr", "\xa0\xa0lr").encode(), "mine.yaml", "non-breaking space in line 4"),
        (EXPERIMENT.replace("lr:", "LR:").encode(), "mine.yaml", "Did you mean optimizer.lr?"),
        (EXPERIMENT.replace("lr:", "LR:").encode("utf-8-sig"), "mine.yaml", "Did you mean optimizer.lr?"),
        (b"# @package _global_\nmodel: mlp\n", "mine.yaml", "override /model"),
        (EXPERIMENT.encode(), "mine.yml", "Rename it to mine.yaml"),
        (EXPERIMENT.encode(), "bntt_cifar10.yaml", "the name of a built-in config"),
    ],
    ids=range(10),
)
def test_or_the_message_names_the_cause(train, refusal, contents, name, expected):
    assert expected in refusal(with_experiment, train, contents, name)


def test_an_options_file_without_a_name_says_what_to_write(train, refusal):
    Path("conf/neuron").mkdir(parents=True)
    Path("conf/neuron/mine.yaml").write_text("threshold: 0.5\n")
    assert "neuron has no name. In its config file" in refusal(train, "--config-dir", "conf", "neuron=mine")


def test_a_runs_config_repeats_it(train):
    first = train()
    again = ["train", "--config-dir", "run", "--config-name", "config", "run_dir=again"]
    main(again)
    assert yaml.safe_load(Path("again/results.json").read_text())["test_loss"] == first["test_loss"]
    assert sorted(path.name for path in Path().iterdir()) == ["again", "run"]


def test_no_sweep_dir_means_a_single_run(train):
    train("sweep_dir=null", run_dir=None)
    assert [path.parts[0] for path in Path().rglob("results.json")] == ["checkpoints"]


def test_hydras_info_needs_no_value(capsys):
    main(["train", "--info"])
    assert "Defaults List" in capsys.readouterr().out


@pytest.mark.parametrize("argument", ["--help", "optimiser=sgd"])
def test_the_command_leaves_the_process_as_it_was(argument, monkeypatch):
    def state():
        return list(sys.argv), dict(os.environ), dict(vars(argparse.ArgumentParser))

    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    before = state()
    with pytest.raises(SystemExit):
        main(["train", argument])
    assert state() == before


@pytest.mark.parametrize(
    "command",
    [
        "experiment=ecg data=csv model.hidden=[3,4] optimizer.lr=1e-3 ++seed=2 run_dir=007",
        "data=tonic +data.options.a.b=x neuron=relu +loss._target_=snn.losses.CrossEntropy device=cpu sweep_dir=s",
    ],
)
def test_a_command_gives_one_config_with_hydra_and_without(configs, command):
    main(["train", *command.split()])
    main(["train", *command.split(), "hydra.job.name=other"])
    assert configs[0].values == configs[1].values
    assert configs[0].request.sources == configs[1].request.sources
