"""Runs that are stopped, killed, continued, extended, or started from another."""

import errno
import os
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import snn.hardware
import snn.train.loop

FEW = ("data.train_limit=25", "data.batch_size=4", "data.test_limit=4")
NOISY = ("encoder=poisson", "data.crop_padding=2", "data.flip=true", "trainer.epochs=3", "trainer.log_every=2")


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


@pytest.mark.parametrize(("name", "step"), [("SIGINT", 2), ("SIGTERM", 7), ("SIGTERM", 10), ("SIGTERM", 15)])
def test_a_stopped_run_ends_as_one_left_alone(train, trained, folder, before_step, capsys, name, step):
    expected = trained(*NOISY, run_dir="alone")
    handler = signal.getsignal(signal.Signals[name])
    before_step(step, lambda _: signal.raise_signal(signal.Signals[name]))
    with pytest.raises(SystemExit) as stop:
        train(*NOISY)
    assert stop.value.code == 128 + signal.Signals[name]
    assert signal.getsignal(signal.Signals[name]) is handler
    assert folder("run").checkpoint()["step"] == step
    assert "run_dir=run" in capsys.readouterr().out
    assert train(*NOISY) | {"train_seconds": 0} == expected | {"train_seconds": 0}
    folder("run").assert_same_as("alone")


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_a_warning_signal_saves_and_goes_on(train, folder, before_step, name):
    saved = []
    before_step(2, lambda _: signal.raise_signal(signal.Signals[name]))
    before_step(4, lambda _: saved.append(folder("run").checkpoint()["step"]))
    train()
    assert saved == [2]


def test_a_launchers_handler_runs_after_the_save(train, folder, before_step):
    saved = []
    previous = signal.signal(signal.SIGUSR2, lambda *_: saved.append(folder("run").checkpoint()["step"]))
    before_step(3, lambda _: signal.raise_signal(signal.SIGUSR2))
    try:
        train()
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert saved == [3]


@pytest.mark.parametrize(("minutes", "saved"), [(0, 8), (5, 6)])
def test_a_killed_run_goes_on_from_its_last_save(train, trained, folder, before_step, minutes, saved):
    options = (
        *NOISY,
        "trainer.accumulate=2",
        "optimizer=sgd",
        "trainer.epochs=4",
        "norm=tdbn",
        "trainer.ema_decay=0.9",
    )
    trained(*options, run_dir="alone")
    before_step(9, kill)
    with pytest.raises(Killed):
        train(*options, f"trainer.checkpoint_minutes={minutes}")
    assert folder("run").checkpoint()["step"] == saved
    train(*options)
    folder("run").assert_same_as("alone")


def test_a_kill_between_two_files_is_mended(train, trained, folder, monkeypatch):
    trained("trainer.epochs=1", run_dir="alone")
    write = snn.train.loop.write_checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(snn.train.loop, "write_checkpoint", lambda p, c: kill() if p.name == "best.pt" else write(p, c))
        with pytest.raises(Killed):
            train("trainer.epochs=1")
    Path("run/.last.pt.1234.partial").touch()
    train("trainer.epochs=1")
    folder("run").assert_same_as("alone")
    assert not list(Path("run").glob(".*.partial"))


def test_a_full_disk_leaves_the_previous_checkpoint(train, trained, folder, before_step, refusal, monkeypatch):
    trained(run_dir="alone")

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_step(7, lambda _: patch.setattr(os, "fsync", full))
        assert "No space left on device. The previous checkpoint is whole" in refusal(train)
    assert folder("run").checkpoint()["step"] == 5
    assert not list(Path("run").glob(".*.partial"))
    train()
    folder("run").assert_same_as("alone")


def contents(path="run"):
    return {file.name: file.read_bytes() for file in Path(path).iterdir() if file.name != ".lock"}


def test_a_finished_run_says_so_and_is_left_alone(train, trained, capsys):
    trained()
    before = contents()
    train("data.root=elsewhere", "trainer.log_every=1")
    assert "already finished" in capsys.readouterr().out
    assert contents() == before


def test_a_change_is_refused_by_its_keys(train, trained, refusal):
    trained()
    before = contents()
    message = refusal(train, "seed=1", "neuron.leak=0.5")
    assert "seed (0 there, 1 here)" in message
    assert "neuron.leak (0.95 there, 0.5 here)" in message
    assert "init_from=run" in refusal(train, "trainer.epochs=3")
    assert "differs in optimizer (muon there, sgd here). " in refusal(train, "optimizer=sgd")
    assert "trainer.epochs (2 there, 1 here)" in refusal(train, "trainer.epochs=1")
    assert contents() == before


@pytest.mark.parametrize("schedule", [["scheduler=constant"], ["scheduler=step", "scheduler.milestones=[1,3]"]])
def test_more_epochs_extend_a_run_whose_schedule_allows_it(train, folder, schedule, monkeypatch):
    monkeypatch.setattr("snn.train.calibration._FEWEST", 16)
    monkeypatch.setattr("snn.train.calibration._LATE", 2)  # The second epoch is then late among two, but not four.
    train(*schedule, "trainer.epochs=4", run_dir="alone")
    train(*schedule)
    assert train(*schedule, "trainer.epochs=4")["epochs"] == 4
    folder("run").assert_same_as("alone")


def test_a_folder_in_use_or_of_another_kind_is_refused(train, refusal):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "in use by another run" in refusal(train)
    Path("run/config.yaml").write_text("mine: 1\n")
    assert "run/config.yaml is in the way" in refusal(train)
    assert contents() == {"config.yaml": b"mine: 1\n"}
    assert "Cannot write to run_dir" in refusal(train, run_dir="run/config.yaml")


def test_a_run_that_lost_its_last_checkpoint_is_not_overwritten(train, trained, refusal):
    trained()
    Path("run/last.pt").unlink()
    train()  # It is still finished.
    Path("run/results.json").unlink()
    assert "init_from=run" in refusal(train)


def test_other_hardware_goes_on_with_what_auto_chose_and_a_warning(train, before_step, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    before_step(7, kill)
    with pytest.raises(Killed):
        train("precision=auto")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(snn.hardware, "_processor", lambda: "a newer one")
    results = train("precision=auto")
    assert results["precision"] == "fp32"
    (warning,) = results["warnings"]
    assert "hardware.cpu" in warning
    assert "now a newer one" in warning


def test_other_data_under_the_same_name_is_refused(train, folder, before_step, refusal):
    before_step(7, kill)
    with pytest.raises(Killed):
        train()
    checkpoint = folder("run").checkpoint()
    checkpoint["setup"]["data"][0] += 1
    torch.save(checkpoint, "run/last.pt")
    assert "is not the data that run_dir=run began with" in refusal(train)


FROZEN = ("init_from=old", "optimizer.lr=0", "trainer.epochs=1")


def test_init_from_takes_the_weights_and_thresholds(train, folder):
    train("neuron.leak=0.5", run_dir="old")
    train(*FROZEN, "seed=1", "timesteps=2", "neuron.per_channel=true")
    old, new = folder("old").weights("best.pt"), folder("run").weights()
    assert torch.equal(new["fc1.0.weight"], old["fc1.0.weight"])
    assert torch.equal(new["neuron1.norm.weight"], old["neuron1.norm.weight"][:2])
    assert new["neuron1.threshold"].tolist() == [old["neuron1.threshold"].item()] * 26
    assert new["neuron1.leak"] == 0.5


def test_a_given_threshold_or_leak_wins_even_at_its_default(train, folder):
    train("neuron.leak=0.5", "neuron.per_channel=true", run_dir="old")
    train(*FROZEN, "neuron.threshold=1.0", "neuron.leak=0.25", "neuron.per_channel=true")
    new = folder("run").weights()
    assert (new["neuron2.threshold"].tolist(), new["neuron2.leak"].item()) == ([1.0] * 26, 0.25)


def test_init_from_another_class_count_renews_only_the_readout(train, trained, folder):
    trained(run_dir="old")
    old = folder("old").checkpoint("best.pt")
    old["classes"], old["state_dict"]["fc3.0.weight"] = ["a", "b"], torch.zeros(2, 26)
    torch.save(old, "old/best.pt")
    train(*FROZEN)
    new = folder("run").weights()
    assert torch.equal(new["fc2.0.weight"], old["state_dict"]["fc2.0.weight"])
    assert new["fc3.0.weight"].shape == (10, 26)


def test_init_from_another_network_says_what_it_had(train, trained, refusal):
    trained(run_dir="old")
    assert "That run had model.width=0.05" in refusal(train, *FROZEN, "model.width=0.1")
    assert "That run had norm=bntt" in refusal(train, *FROZEN, "norm=tdbn")
    assert "statistics for 4 steps" in refusal(train, *FROZEN, "timesteps=5")


@pytest.mark.parametrize("neuron", ["lif", "alif"])
def test_a_convolutional_run_resumes_on_the_same_convolutions(train, folder, before_step, neuron):
    options = ("model=vgg9_bntt", f"neuron={neuron}", "timesteps=2", "trainer.calibration_batches=2", *FEW)
    train(*options, run_dir="alone")
    before_step(7, kill)
    with pytest.raises(Killed):
        train(*options)
    backends = []
    before_step(1, lambda training: backends.append(training.model.conv2.backend))
    train(*options)
    assert backends == ["auto"]
    folder("run").assert_same_as("alone")


def test_init_from_yields_to_a_given_alpha(train, trained, folder):
    trained("norm=tdbn", run_dir="old")
    train(*FROZEN, "norm=tdbn", "norm.alpha=2")
    assert folder("run").weights()["neuron1.norm.gain"] == 2


def test_init_skip_takes_keys_that_only_the_old_run_has(train, trained, folder, refusal):
    trained("norm=tdbn", run_dir="old")
    assert "but absent in this model" in refusal(train, *FROZEN, "norm=none", run_dir="refused")
    train(*FROZEN, "norm=none", "init_skip=[norm]")
    old, new = folder("old").weights("best.pt"), folder("run").weights()
    assert {key for key in old if ".norm." in key} == old.keys() - new.keys() != set()
    torch.testing.assert_close(new, {key: old[key] for key in new}, rtol=0, atol=0)
