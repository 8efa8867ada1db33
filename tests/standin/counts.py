"""Tests that only the stand-in can run. ``tests/test_standin.py`` starts them."""

import json
import signal
from pathlib import Path

import pytest
import torch

from snn.cli import main
from tests.marks import with_slow
from tests.standin.step_cost import step_cost

SMALL = ("data.batch_size=8", "data.train_limit=100", "data.test_limit=8", "data.crop_padding=4", "data.flip=true")


def test_the_stand_in_refuses_and_counts_as_a_card_would(card):
    first, second = (torch.ones(2, device=f"cuda:{index}") for index in range(2))
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    card.clear()
    assert (first + 1).view(1, 2).sum().item() == 4
    assert (card.launches.total(), card.syncs.total()) == (2, 1)


@pytest.mark.parametrize("width", with_slow([0.125, 1], 1))
def test_a_step_of_the_main_job(card, width):
    cost = step_cost(card, ["model=vgg9_bntt", f"model.width={width}", *SMALL])
    assert sum(count for (name, _), count in cost.launches.items() if name == "triton scan_backward") == 8
    assert cost.launches.total() <= (200 if width == 1 else 176)
    assert cost.calls.total() <= (2750 if width == 1 else 2550)
    assert not cost.syncs


MOST = {"tebn": 239, "tab": 256, "tdbn": 191, "bn": 175, "none": 213}


@pytest.mark.parametrize("norm", with_slow(MOST, "tab", "tdbn", "bn", "none"))
def test_a_step_with_another_norm(card, norm):
    """At the full width, packing and a second batch of Muon's add up to 24 launches."""
    cost = step_cost(card, ["model=vgg9_bntt", "model.width=0.125", f"norm={norm}", *SMALL])
    assert cost.launches.total() <= MOST[norm]
    assert not cost.syncs


def test_a_captured_step(card):
    cost = step_cost(card, ["model=vgg9_bntt", "model.width=0.1", "cuda_graphs=true", *SMALL])
    assert sum(count for (name, _), count in cost.launches.items() if name == "graph") == 2
    assert cost.launches.total() <= 20
    assert not cost.syncs


def test_a_recurrent_nets_launches_do_not_grow_with_its_steps(card):
    short, long = (step_cost(card, ["model=rsnn", f"timesteps={steps}", *SMALL]) for steps in (10, 100))
    assert long.launches.total() == short.launches.total()
    assert not long.syncs


def test_training_resuming_and_evaluating_on_the_second_card(card, train, folder, before_step):
    options = (
        "device=cuda:1 precision=auto timesteps=2 encoder=poisson trainer.epochs=1 data.test_limit=16 model.width=0.02"
    )
    results = train(*options.split(), run_dir="whole")
    assert (results["backend"], results["precision"]) == ("triton", "bf16")
    before_step(3, lambda training: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*options.split())
    train(*options.split())
    folder("run").assert_same_as("whole")
    main(["eval", "run", "device=cuda:1", "--json", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["test_loss"] == results["test_loss"]
    assert card.touched == {1}
