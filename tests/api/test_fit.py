"""``snn.fit`` is the command line's trainer, in somebody's interpreter."""

import json
import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import snn
from snn.errors import InputError
from snn.report.runs import find_runs


def same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_it_gives_the_commands_numbers_and_continues_its_runs(train, folder, before_step):
    results = train("neuron=plif", "data.flip=true", "encoder=poisson", run_dir="command")
    config = {
        "model": {"name": "mlp", "width": 0.05},
        "data": {"train_limit": 100, "test_limit": np.int64(50), "val_fraction": 0.2, "batch_size": 16},
        **{"neuron": snn.PLIF, "encoder": "poisson", "data.flip": True, "precision": "fp32", "device": "cpu"},
    }
    before_step(7, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        snn.fit(config | {"run_dir": Path("python")})
    assert folder("python").checkpoint()["step"] == 7
    run = snn.fit(config | {"run_dir": Path("python")})

    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(folder("python").weights(name), folder("command").weights(name), rtol=0, atol=0)
    assert run.results | {"train_seconds": 0} == results | {"train_seconds": 0}
    assert run.history == folder("python").epochs()
    assert run.folder.samefile("python")
    assert not run.model.training
    same_weights(run.model, snn.load("command"))

    again = snn.fit(config | {"run_dir": "command"}, on_epoch=pytest.fail)
    assert (again.results, again.history) == (results, folder("command").epochs())
    same_weights(again.model, run.model)


@pytest.mark.parametrize(
    ("key", "value"), [("trainer.epoch", 3), ("neuron", "lfi"), ("neuron.tau", 2), ("lr", 1), ("neuron.leak", 1.5)]
)
def test_a_mistake_gets_the_commands_message(key, value, train, refusal):
    with pytest.raises(InputError) as caught:
        snn.fit({key: value})
    assert refusal(train, f"{key}={value}") == f"error: {caught.value}\n"


def test_a_value_is_neither_parsed_nor_resolved(fit):
    name = "a=b,c (d) ${oc.env:HOME} 'e' ???"
    assert fit(name, trainer__epochs=1).folder == Path(name).absolute()


def test_it_changes_no_state_of_the_process(fit, tmp_path):
    def state():
        loggers = [logging.getLogger(name) for name in (None, "snn", "hydra")]
        return (
            [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
            (list(sys.path), dict(os.environ), Path.cwd(), list(warnings.filters)),
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
            (torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark, torch.is_grad_enabled()),
            OmegaConf.create({"a": "${now:x}"}).a,
        )

    def callback(metrics):
        seen.append(hydra.compose("theirs").answer)
        random.random(), np.random.rand(700)

    seen = []
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"), torch.no_grad():
        OmegaConf.register_new_resolver("now", lambda _: "theirs", replace=True)
        before = state()
        fit(on_epoch=callback, deterministic=True, rule="bptt")  # With these options, Hydra composes anew.
        assert state() == before
    assert seen == [42, 42]


def test_true_from_on_epoch_finishes_the_run_there(fit):
    rows = []
    run = fit(trainer__epochs=4, on_epoch=lambda row: rows.append(row) or np.bool_(row["epoch"] == 2))
    assert rows == run.history
    assert [row["epoch"] for row in rows] == [1, 2]
    assert (run.results["stopped_early"], run.results["epochs"]) == (True, 2)
    assert run.results["val_accuracy"] == max(row["val_accuracy"] for row in rows)
    assert fit(trainer__epochs=4).results == run.results

    Path("run/results.json").unlink()
    continued, whole = fit(trainer__epochs=4), fit("whole", trainer__epochs=4, on_epoch=lambda row: 17)
    assert (whole.results["stopped_early"], whole.results["epochs"]) == (False, 4)
    same_weights(continued.model, whole.model)


def test_an_error_in_on_epoch_is_the_callers_and_no_failure_of_the_run(fit, folder):
    def prune(metrics):
        raise MemoryError("mine")  # The trainer has a message of its own for this one.

    with pytest.raises(MemoryError, match="mine"):
        fit(on_epoch=prune)
    assert len(folder("run").epochs()) == 1
    assert [run.status for run in find_runs([Path("run")])] == ["unfinished"]
    epochs = []
    fit(on_epoch=lambda row: epochs.append(row["epoch"]))
    assert epochs == [2]


def test_in_jupyter_a_bar_is_drawn_on_standard_output(fit, monkeypatch):
    class OutStream(type(sys.__stdout__).__mro__[1]):
        __module__ = "ipykernel.iostream"

        def write(self, text):
            written.append(text)

    written = []
    monkeypatch.setattr(sys, "stdout", OutStream())
    fit(trainer__epochs=1)
    assert "\repoch 1/1:   0%|" in "".join(written)


def test_sweep_dir_names_each_run_by_its_values_and_the_report_names_the_best(fit, monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    x = torch.randn(40, 5, 3)
    data = snn.data.from_arrays(x[:30], x[:30].mean((1, 2)), x[30:], 9 + x[30:].mean((1, 2)), layout="NTF")
    runs = {
        rate: fit(None, data=data, sweep_dir="search", task="regression", optimizer__lr=rate)
        for rate in (0.0031622776601, 0.31622776601)
    }
    page = snn.write_report("search", baseline={"optimizer.lr": 0.0031622776601})
    assert page == Path("search/report.html")
    best = min(runs, key=lambda rate: runs[rate].results["val_mse"])
    text = page.read_text()
    assert f"(optimizer.lr={best:.3}) has the lowest validation mse, {runs[best].results['val_mse']:.4g}" in text
    assert runs[best].results["test_r2"] < 0
    assert f"{runs[best].results['test_r2']:#.4g}" in text
    assert json.loads((runs[best].folder / "results.json").read_text()) == runs[best].results
