"""Diehl and Cook's network as a run."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import snn
from snn.cli import main
from snn.errors import InputError
from snn.models.competitive import Vote

SMALL = "experiment=stdp_mnist data=fashion_sample model.neurons=30 data.train_limit=500 data.test_limit=100"


def train(folder, *overrides):
    main(["train", *SMALL.split(), "trainer.epochs=2", f"run_dir={folder}", *overrides])
    return json.loads(Path(folder, "results.json").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("stdp") / "run")
    return folder


def test_it_learns_and_counts_its_cost(run, tmp_path):
    results = json.loads((run / "results.json").read_text())
    assert results["test_accuracy"] > 0.55
    assert (results["neuron_updates"], results["multiply_accumulates"]) == (12 * 30, 0)
    main(["eval", str(run), "--json", str(tmp_path / "scores.json")])
    assert json.loads((tmp_path / "scores.json").read_text())["test_accuracy"] == results["test_accuracy"]
    x = (torch.rand(32, 1, 1, 28, 28) < 0.1).float()
    with snn.record(model := snn.load(run)) as trace:
        cost = snn.analysis.measure_cost(model, [(x, torch.zeros(1, dtype=torch.int64))])
    assert cost.accumulates == 30 * x.sum() + trace.spikes["neuron1"].sum()


def test_tensorboard_shows_the_receptive_fields_after_each_epoch(run):
    images = EventAccumulator(str(run)).Reload().Images("receptive_fields/neuron1")
    shown = np.asarray(Image.open(io.BytesIO(images[-1].encoded_image_string))) / 255
    assert len(images) == 2
    assert abs(shown - snn.load(run / "last.pt").neuron1.receptive_fields(28, 28).numpy()).max() < 0.005


def test_a_resumed_run_is_the_same_to_the_last_bit(run, tmp_path, before_step, folder):
    def fail(step):
        raise KeyboardInterrupt

    before_step(8, fail)
    with pytest.raises(SystemExit):
        train(tmp_path / "run", "trainer.checkpoint_minutes=0")
    assert len(folder(tmp_path / "run").epochs()) == 1
    train(tmp_path / "run")
    assert_close(folder(tmp_path / "run").weights(), folder(run).weights(), rtol=0, atol=0)


def test_labels_reach_only_the_vote_and_only_those_of_the_training_split(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.random((60, 16), np.float32), np.arange(60) % 3

    def weights(name, y_train, y_held_out):
        data = (x[:40], y_train), (x[40:50], y_held_out[:10]), (x[50:], y_held_out[10:])
        config = {"experiment": "stdp_mnist", "model.neurons": 6, "trainer.epochs": 1, "run_dir": tmp_path / name}
        return snn.fit(config, data=data).model.state_dict()

    usual, other = weights("a", y[:40], y[40:]), weights("b", rng.permutation(y[:40]), y[40:])
    assert_close(usual, weights("c", y[:40], rng.permutation(y[40:])), rtol=0, atol=0)
    assert usual["neuron1.fired"].all()
    assert {key.partition(".")[0] for key in usual if not torch.equal(usual[key], other[key])} == {"vote"}


def test_a_neuron_gets_the_class_of_its_highest_mean_response_and_the_highest_mean_count_wins():
    vote = Vote(neurons=4, classes=2, timesteps=1)
    counts = torch.tensor([[1.0, 1, 2, 0], [1, 1, 2, 0], [1, 1, 2, 0], [2, 0, 1, 0]])
    vote.label(counts[None], torch.tensor([0, 0, 0, 1]))  # The first neuron fires more in all for class 0.
    assert (vote.weight / vote.scale).tolist() == [[0, 0.5, 0.5, 0], [1, 0, 0, 0]]
    assert vote(torch.tensor([3.0, 2, 2, 9])).argmax() == 1


def test_attacks_are_left_out_of_the_robustness(run):
    batches = [(torch.zeros(2, 1, 28, 28), torch.arange(2))]
    result = snn.analysis.measure_robustness(snn.load(run), batches, noise=[8], drops=[0.1], bits=[4])
    assert (result.fgsm, result.pgd, list(result.noise)) == ({}, {}, [8])
    assert "No attacks" in result.notes[0]


def test_what_has_no_such_layer_refuses_it(run, tmp_path):
    for name in ("a.c", "a.pt2"):
        with pytest.raises(InputError, match="--input sequence"):
            snn.export(run, tmp_path / name)
    with pytest.raises(InputError, match="Competitive layer has no form"):
        snn.export(run, tmp_path / "a.c", input="sequence")
    with pytest.raises(InputError, match="Competitive layer has no form"):
        snn.quantize(snn.load(run), [torch.zeros(2, 1, 28, 28)], integer=True)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("optimizer.lr=0.1", "optimizer.lr has no effect"),
        ("neuron.threshold=2", "neuron.threshold has no effect"),
        ("trainer.train_only=[vote]", "trainer.train_only has no effect"),
        ("loss.rate_penalty=1", "loss.rate_penalty has no effect"),
        ("encoder=direct", "it needs spikes"),
        ("model.leak=2", "model.leak=2.0 is out of range"),
        ("compile=true", "changes weights itself"),
    ],
)
def test_a_key_that_cannot_act_is_refused(override, reason, refusal, tmp_path):
    assert reason in refusal(train, tmp_path / "run", override)


def test_gradients_never_train_the_vote(run, refusal, tmp_path):
    for start in ("model=diehl_cook", f"finetune={run}"):
        assert "rule=bptt cannot train diehl_cook" in refusal(main, ["train", start, f"run_dir={tmp_path / 'run'}"])


def test_a_given_threshold_wins_over_the_old_ones_and_silence_names_it(run, tmp_path):
    train(tmp_path / "run", f"finetune={run}", "model.threshold=1000")
    assert snn.load(tmp_path / "run").neuron1.thresholds.unique().tolist() == [1000]
    assert "never fires. Try a lower model.threshold." in (tmp_path / "run" / "train.log").read_text()


def test_what_a_report_lists_repeats_the_run(run, tmp_path, capsys, folder):
    main(["report", str(run)])
    common = capsys.readouterr().out.partition("In common: ")[2].partition(".\n")[0].split(", ")
    assert not {key.partition("=")[0] for key in common} & {"neuron", "norm", "surrogate", "optimizer", "scheduler"}
    main(["train", *common, f"run_dir={tmp_path / 'run'}"])
    assert_close(folder(tmp_path / "run").weights(), folder(run).weights(), rtol=0, atol=0)


def test_the_rule_refuses_another_model(train, refusal):
    assert "experiment=stdp_mnist" in refusal(train, "rule=competitive")
