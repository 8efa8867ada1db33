"""A config file gives what its author meant, or says what is wrong and where."""

from pathlib import Path

import pytest

from snn.cli import main
from snn.config.schema import flatten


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
        ("trainer:\n  epochs: 1.000", "line 3: epochs is a count"),
        ("seed: 1\ntimesteps: 2\nseed: 3", "mine.yaml is not valid YAML in line 4: seed is given in line 2 too"),
        ("optimizer.lr: 0.1", "line 2: write optimizer.lr as nested keys"),
        ("optimizer:\n  lr: 0,1", "a point for decimals"),
        ("optimizer: {lr: 0,1}", "0,1 may be one number or two"),
        ("neuron:\n  threshold: [0,5, 1,5]", "line 3: 0,5 may be one number or two"),
        ("model:\n  hidden: [1,024]", "1,024 may be one number or two"),
        (f"{OWN}  gain: 0,5", "model.gain='0,5' is refused"),
    ],
)
def test_what_has_two_readings_is_refused(read, refusal, text, expected):
    assert expected in refusal(read, text)
