"""A config file gives what its author meant, or says what is wrong and where."""

from pathlib import Path

import pytest

from snn.cli import main
from snn.cli.config_files import read_file
from snn.config.schema import flatten
from snn.errors import InputError


def mine(input_shape, num_classes, gain=1.0, cap=5):
    raise AssertionError


OWN = f"model:\n  _target_: {__name__}.mine\n"


@pytest.fixture
def read(configs):
    def run(text):
        Path("conf/experiment").mkdir(parents=True)
        Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
        main(["train", "--config-dir", "conf", "experiment=mine"])
        return dict(flatten(configs[-1].values))

    return run


def test_values_mean_what_they_do_on_the_command_line(read):
    text = "seed: 010\nrun_dir: 007\ninit_skip: []\ntrainer: {epochs: 1e1, ema_decay: None}\noptimizer:\n  lr: .5e-2\n"
    values = read(f"{text}  betas: [0.5,0.75]\n{OWN}  gain: '2.5'\n  cap: 010")
    expected = {"seed": 10, "run_dir": "007", "trainer.epochs": 10, "trainer.ema_decay": None, "optimizer.lr": 0.005}
    expected |= {"optimizer.betas": [0.5, 0.75], "model.gain": 2.5, "model.cap": 10}
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trainer:\n  checkpoint_minutes: 1:30", "trainer.checkpoint_minutes='1:30' is refused"),
        (f"{OWN}  gain: 0,5", "model.gain='0,5' is refused: give a valid number, with a point for decimals"),
    ],
)
def test_text_that_is_no_number_is_refused(read, refusal, text, expected):
    assert expected in refusal(read, text)


def written(path, text):
    path.parent.mkdir()
    path.write_text(text)
    return path


@pytest.mark.parametrize("top", ["", "# Notes\n# @package _global_\n", "---\n# @package _global_ # as ever\n"])
def test_an_experiment_sets_the_whole_config_however_it_begins(tmp_path, top):
    path = written(tmp_path / "experiment/mine.yaml", f"{top}seed: 1\ntrainer:\n  # epochs: 3\n")
    assert read_file(path) == ("_global_", {"seed": 1})


@pytest.mark.parametrize(
    ("group", "text", "expected"),
    [
        ("experiment", "trainer:\n  epochs: 1.000", "line 2: epochs is a count"),
        ("experiment", "seed: 1\ntimesteps: 2\nseed: 3", "line 3: seed is given in line 1 too"),
        ("experiment", "\n", "is empty"),
        ("experiment", "optimizer.lr: 0.1", "line 1: write optimizer.lr as nested keys"),
        ("experiment", "optimizer:\n  lr:0.1", "a space after the colon"),
        ("experiment", "optimizer: {lr: 0,1}", "0,1 may be one number or two"),
        ("experiment", "model:\n  hidden: [1,024]", "1,024 may be one number or two"),
        ("experiment", 'run_dir: "runs\\new"', "put a path in single quotes"),
        ("experiment", "# @package global\nseed: 1", "Write '# @package _global_'"),
        ("experiment", "defaults:\n- override /model: mlp\n- override /model: rsnn", "each group once"),
        ("experiment", "defaults:\n- override /model: mlp\n  override /norm: bn", "each group once"),
        ("experiment", "defaults:\n- model: mlp", "Write '- override /model:'"),
        ("neuron", "name: lif\nthreshold: [0,5, 1,5]", "line 2: 0,5 may be one number or two"),
        ("neuron", "# @package _global_\nname: lif", "remove its @package line"),
        ("neuron", "neuron:\n  name: lif", "needs the first line"),
    ],
)
def test_what_has_two_readings_or_none_is_refused(tmp_path, group, text, expected):
    with pytest.raises(InputError, match=f"mine.yaml .*{expected}"):
        read_file(written(tmp_path / group / "mine.yaml", text))
