"""The rules in the trainer: with its other options, and within their memory."""

import csv
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.cli import main
from snn.neurons.step import StepNeuron
from tests.marks import with_slow

RULES = ["truncated", "sltt", "ottt", "rate"]
EPROP = "eprop model=rsnn rule.feedback=random"
ONE_UPDATE = ("optimizer=sgd", "optimizer.lr=1", "scheduler=constant", "trainer.epochs=1", "data.train_limit=40")


@pytest.mark.parametrize("rule", with_slow([*RULES, EPROP], "truncated", "sltt", EPROP))
def test_a_stopped_run_ends_as_one_left_alone(train, folder, before_step, rule):
    options = f"rule={rule} encoder=poisson model.dropout=0.2 trainer.accumulate=2 precision=bf16 norm=tdbn".split()
    options += ["trainer.epochs=2", "timesteps=5", "data.train_limit=60", "data.test_limit=8"]
    train(*options, run_dir="alone")
    before_step(2, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*options)
    train(*options)
    folder("run").assert_same_as("alone")


def one_update(train, folder, rule, *options):
    options = ("trainer.accumulate=2", "loss.rate_penalty=0.5", "data.test_limit=2", f"rule={rule}", *options)
    train(*ONE_UPDATE, *options, run_dir=rule)
    rates = {tag: values for tag, values in folder(rule).curves().items() if tag.startswith("firing_rate/")}
    row = folder(rule).epochs()[0]
    return folder(rule).weights(), row["train_loss"], row.get("train_accuracy", row.get("train_mse")), rates


@pytest.mark.parametrize(("rules", "options"), [(["sltt", "ottt"], "loss=tet"), (["rate"], "timesteps=1")], ids=str)
def test_without_a_memory_they_train_and_log_as_bptt_does(train, folder, rules, options):
    ours = {name: one_update(train, folder, name, "neuron.leak=0", options) for name in rules}
    bptt = one_update(train, folder, "bptt", "neuron.leak=0", options)
    torch.testing.assert_close(ours, dict.fromkeys(rules, bptt), rtol=1e-4, atol=1e-5)


class Undeclared(snn.LIF):
    """With a step of its own, nothing says that its outputs are 0 and 1."""

    def step(self, x, state, threshold, leak):
        return super().step(x, state, threshold, leak)


def test_the_logs_of_a_rate_based_step_are_of_its_spikes(train, folder):
    options = ("loss=tet", "data.val_fraction=0", f"+neuron._target_={__name__}.Undeclared")
    ours, bptt = (one_update(train, folder, name, *options) for name in ("rate", "bptt"))
    torch.testing.assert_close(ours[1:], bptt[1:], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("task", ["per_step", "regression"])
def test_each_labelled_step_counts_alike_whichever_window_has_it(train, folder, task):
    x = np.random.default_rng(0).normal(size=(50, 5, 3))
    y = np.where(x[..., 1] > 0.5, np.nan, x[..., 0] > 0)
    np.savez("steps.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    options = f"data=arrays data.root=steps.npz data.layout=NTF task={task} task.warmup_steps=2 timesteps=5".split()
    options += ["neuron.leak=0", "norm=bntt"]
    ours, bptt = (one_update(train, folder, name, *options) for name in ("truncated", "bptt"))
    torch.testing.assert_close(ours, bptt, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rule", ["sltt", "ottt", "rate"])
def test_no_layer_ever_gets_more_values_for_more_steps(train, monkeypatch, capsys, rule):
    forward, sizes = StepNeuron.forward, []

    def noted(self, x, **keywords):
        sizes.append(x.shape[:2].numel())
        return forward(self, x, **keywords)

    monkeypatch.setattr(StepNeuron, "forward", noted)
    results = train(
        f"rule={rule}",
        "timesteps=32",
        "trainer.epochs=1",
        "encoder=poisson",
        "data.train_limit=20",
        "data.test_limit=20",
    )
    capsys.readouterr()
    main(["eval", "run"])
    assert f"{results['test_accuracy']:.2%}" in capsys.readouterr().out
    assert max(sizes) == 4 * 16


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["rate", "ottt"])
def test_a_report_shows_that_only_bptts_memory_grows(train, monkeypatch, rule):
    sweep = f"rule=bptt,{rule} timesteps=8,32 trainer.measure_memory=true sweep_dir=sweep"
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})  # Only the tables are read.
    few = ("data.train_limit=16", "data.val_fraction=0", "data.test_limit=2")
    train("-m", *sweep.split(), *ONE_UPDATE, "model=vgg9_bntt", *few, run_dir=None)
    main(["report", "sweep"])
    with Path("sweep/report.csv").open() as file:
        rows = {(row["rule"], row["timesteps"]): row for row in csv.DictReader(file)}
    memory = {key: float(row["step_bytes_mean"]) for key, row in rows.items()}
    assert memory["bptt", "32"] > 2 * memory["bptt", "8"] > 2 * 8 * 16 * 3 * 784 * 4  # the second layer's currents
    assert memory[rule, "32"] < 1.1 * memory[rule, "8"]
    table = Path("sweep/report.md").read_text()
    assert f" {memory[rule, '8'] / 1e6:.1f} |" in table
    assert f" {float(rows[rule, '8']['train_seconds_mean']):.1f} |" in table


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("rule=sltt norm=tab", "neuron1.norm, a TAB, which needs all steps at once"),
        ("rule=truncated neuron=psn", "neuron1, a PSN"),
        ("rule=truncated rule.window=0", "rule.window=0"),
        ("rule=ottt neuron=plif", "rule.decay=0.5"),
        ("rule=ottt neuron=izhikevich", "rule.decay=0.5"),
        ("rule=ottt model=rsnn", "keeps no traces"),
        ("rule=ottt compile=true", "compile=true"),
        ("rule=rate neuron=rlif", "no firing rate stands for"),
        ("rule=rate model.readout_leak=0.5", "integrator, a LeakyIntegrator"),
        ("rule=rate encoder=latency", "codes by timing"),
        ("rule=rate norm=tebn", "a TEBN"),
        ("rule=eprop", "needs an snn.Recurrent layer"),
        ("rule=eprop model=rsnn rule.feedback=adaptive", "symmetric"),
    ],
)
def test_what_a_rule_cannot_train_is_refused(train, refusal, options, reason):
    assert reason in refusal(train, *options.split())


class Softmax(snn.StepNeuron):
    def step(self, x, state, threshold, leak):
        return self.fire(x.softmax(1), threshold), x, state


def test_rates_need_a_step_that_acts_on_each_neuron_alone(train, refusal):
    assert "uses _softmax" in refusal(train, "rule=rate", f"+neuron._target_={__name__}.Softmax")


@pytest.mark.gpu
@pytest.mark.parametrize("rule", with_slow(["ottt", "rate"], "ottt"))
def test_on_a_gpu_they_train_as_on_the_cpu(train, folder, rule):
    options = (
        f"rule={rule} timesteps=2 model.width=0.02 data.batch_size=4 data.test_limit=4 data.val_fraction=0".split()
    )
    options += [*ONE_UPDATE, "data.train_limit=12", "optimizer.lr=0.01"]
    train(*options, run_dir="cpu")
    assert train(*options, "device=cuda", "cuda_graphs=true")["backend"] == "triton"
    torch.testing.assert_close(folder("run").weights(), folder("cpu").weights(), rtol=1e-3, atol=1e-4)
