"""``init_from`` a run with other neurons or other values."""

from pathlib import Path

import pytest
import torch
import yaml

import snn
from snn.cli import main

FROZEN = ("init_from=old", "optimizer.lr=0", "trainer.epochs=1", "scheduler=constant")


def test_no_default_changes_what_the_weights_compute_and_the_config_has_the_values_in_effect(train, refusal):
    train("neuron.reset=hard", "neuron.leak=0.5", "encoder=poisson", "trainer.epochs=1", run_dir="old")
    message = refusal(train, *FROZEN)
    assert "neuron.reset=hard" in message
    assert "encoder=poisson" in message
    assert "leak" not in message
    given = (*FROZEN, "neuron.reset=soft", "encoder=poisson")
    train(*given)
    log = Path("run/train.log").read_text()
    assert "neuron.reset (hard there, soft here)" in log
    assert "neuron.leak (0.5 there, which the weights bring" in log
    assert yaml.safe_load(Path("run/config.yaml").read_text())["neuron"]["leak"] == snn.load("run").neuron1.leak == 0.5

    Path("old").rename("gone")
    assert train(*given, "trainer.epochs=2")["epochs"] == 2
    main(["train", "--config-dir", "run", "--config-name", "config", "trainer.epochs=3"])
    assert snn.load("run").neuron1.leak == 0.5


def test_a_given_value_wins_and_then_counts_for_resuming(train, refusal):
    train("neuron.leak=0.5", "trainer.epochs=1", run_dir="old")
    train(*FROZEN, "neuron.leak=0.25")
    assert snn.load("run").neuron1.leak == 0.25
    assert "neuron.leak (0.25 there, 0.75 here)" in refusal(train, *FROZEN, "neuron.leak=0.75")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("lif", "plif", "start anew: leak_logit."),
        ("lif", "if", "no use for: leak."),
        ("relu", "lif", "start anew: leak, threshold."),
        ("leaky_relu", "lif", "no use for: function.slope."),
    ],
)
def test_other_neurons_take_the_synapses_and_the_norms(train, folder, capsys, old, new, said):
    train(f"neuron={old}", "trainer.epochs=1", run_dir="old")
    train(*FROZEN, f"neuron={new}")
    assert said in capsys.readouterr().out
    before, after = folder("old").weights("best.pt"), folder("run").weights()
    assert after["neuron1.norm.weight"].shape[0] == 4
    for key in ("fc1.0.weight", "fc3.0.weight", "neuron1.norm.weight"):
        assert torch.equal(after[key], before[key].expand_as(after[key]))


@pytest.mark.parametrize("key", ["init_from", "finetune"])
def test_parts_of_the_users_start_from_old_weights_too(train, key):
    own = ("+norm._target_=snn.BNTT", "+encoder._target_=snn.DirectEncoder", "+model._target_=snn.models.mlp")
    train("trainer.epochs=1", run_dir="old")
    train(f"{key}=old", *FROZEN[1:], *own)
    assert torch.equal(snn.load("run", trust=True).fc1[0].weight, snn.load("old").fc1[0].weight)


def test_eval_still_refuses_a_neuron_that_was_never_trained(train, refusal):
    train("trainer.epochs=1")
    assert "That run had neuron=lif" in refusal(main, ["eval", "run", "neuron=plif"])
