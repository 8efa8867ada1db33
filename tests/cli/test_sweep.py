import json
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

import snn.cli.train
import snn.runs.sweep
import snn.train.fit
from snn.cli import main
from snn.runs import migrate
from snn.runs.sweep import cell_name, free_device


def cells(folder="sweep"):
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(folder).glob("*/results.json")}


def sweep(train, *overrides):
    train("-m", "trainer.epochs=1", "sweep_dir=sweep", *overrides, run_dir=None)


def name(*overrides):
    return cell_name(snn.cli.train.by_key(OverridesParser.create().parse_overrides(list(overrides))), {"sweep_dir"})


def test_a_cells_name_is_readable_stable_and_its_own():
    assert name("seed=0", "sweep_dir=a", "neuron.threshold=0.5") == "neuron.threshold-0.5+seed-0"
    assert name("optimizer.lr=1e-3", "deterministic=True") == name("deterministic=true", "optimizer.lr=0.001")
    odd = ["init_from=a/b", "init_from=a_b", "init_from=A_b", "init_from=../../x", "model.hidden=[1,2]"]
    odd += [f"init_from={'x' * 300}{end}" for end in "12"] + [f"init_from='{'é' * 200}'"]
    names = [name(override) for override in odd]
    assert len({text.lower() for text in names}) == len(odd)
    assert all(len(text.encode()) <= 160 and not set(text) & set("/,=[ ") for text in names)


def test_a_sweep_runs_only_what_is_missing(train):
    sweep(train, "neuron.threshold=0.5,1.0", "seed=0")
    first = cells()
    sweep(train, "seed=0,1", "neuron.threshold=0.5,1.0", "trainer.log_every=3")
    assert (len(first), len(cells())) == (2, 4)
    assert first.items() <= cells().items()
    configs = [yaml.safe_load(Path("sweep", cell, "config.yaml").read_text()) for cell in cells()]
    assert {(c["neuron"]["threshold"], c["seed"]) for c in configs} == {(0.5, 0), (0.5, 1), (1, 0), (1, 1)}
    assert [path.name for path in Path().iterdir()] == ["sweep"]


def test_without_sweep_dir_the_cells_share_a_new_folder(train):
    train("-m", "trainer.epochs=1", "seed=0,1", run_dir=None)
    (folder,) = Path("checkpoints").iterdir()
    assert len(cells(folder)) == 2


def test_a_failed_cell_spares_the_others_and_alone_runs_again(train, before_step, refusal):
    before_step(7, lambda training: training.model.fc1[0].weight.data.fill_(float("nan")))
    assert "not finite" in refusal(sweep, train, "seed=0,1,2", status=1)
    first, (error,) = cells(), Path("sweep").glob("*/error.txt")
    assert len(first) == 2
    assert yaml.safe_load((error.parent / "config.yaml").read_text())["seed"] == 1
    sweep(train, "seed=0,1,2")
    assert len(cells()) == 3
    assert first.items() <= cells().items()
    assert not error.exists()


@pytest.mark.parametrize("error", [MemoryError, KeyError])
def test_a_failed_cell_leaves_its_memory_to_the_next(train, before_step, capsys, error):
    held, alive = [], []

    def fail(layer, args, output):
        held.extend(weakref.ref(tensor.untyped_storage()) for tensor in (layer.weight, output))
        raise error

    before_step(1, lambda training: training.model.fc2[0].register_forward_hook(fail))
    before_step(2, lambda training: alive.extend(ref() is not None for ref in held))
    with pytest.raises(SystemExit if error is MemoryError else error):
        sweep(train, "seed=0,1")
    assert alive == [False, False]
    assert (", in fail\n" in capsys.readouterr().err) == (error is KeyError)  # A bug still shows where it is.


def test_a_refused_cell_leaves_its_reason(train, refusal):
    assert "neuron.leak=1.5" in refusal(sweep, train, "neuron.leak=1.5,0.5")
    (error,) = Path("sweep").glob("*/error.txt")
    assert "neuron.leak=1.5" in error.read_text()
    assert len(cells()) == 1


def test_cells_cannot_share_a_run_dir(train, refusal):
    assert "Give sweep_dir" in refusal(train, "-m", "seed=0,1")


def test_a_job_returns_the_validation_score(train, monkeypatch):
    returned, job = [], snn.cli.train.run_job
    monkeypatch.setattr("snn.cli.train.run_job", lambda node, **flags: returned.append(job(node, **flags)))
    for _ in ("trained", "found finished"):
        sweep(train, "seed=0")
    assert returned == [json.loads(Path("sweep", *cells(), "results.json").read_text())["val_accuracy"]] * 2


def test_running_cells_hold_a_device_each(tmp_path):
    taken = []

    def third():
        with free_device(tmp_path, [3, 5]) as device:
            taken.append(device)

    waiting = threading.Thread(target=third)
    with free_device(tmp_path, [3, 5]) as first:
        with free_device(tmp_path, [3, 5]) as second:
            waiting.start()
            waiting.join(0.3)
            assert (first, second, taken) == (3, 5, [])
        waiting.join()
    assert taken == [5]


TRAINED = Path("cell"), migrate.results({"val_accuracy": 0})


def test_a_cell_trains_on_the_device_that_it_holds(train, monkeypatch):
    seen = []
    monkeypatch.setattr(snn.runs.sweep, "choose_device", lambda name: None)
    monkeypatch.setattr(snn.cli.train, "train", lambda config: seen.append(config.device) or TRAINED)
    with free_device(Path("sweep"), [2, 7]):
        sweep(train, "seed=0,1", "devices=[2,7]", "device=auto")
    assert seen == ["cuda:7", "cuda:7"]


def test_a_cell_touches_no_gpu_before_it_holds_one(train, monkeypatch):
    monkeypatch.setattr(snn.runs.sweep, "choose_device", lambda name: None)
    monkeypatch.setattr("snn.config.build.choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr("snn.config.build.backend_in_use", lambda model, device: pytest.fail(f"{device} was used"))
    monkeypatch.setattr(snn.cli.train, "train", lambda config: TRAINED)
    sweep(train, "seed=0,1", "devices=[2,7]", "device=auto")


@pytest.mark.slow
def test_the_joblib_launcher_gives_the_same_results(train, tiny):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    options = tiny("-m", "trainer.epochs=1", "seed=0,1", "backend=reference")
    command = [sys.executable, "-m", "snn", "train", *options, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    subprocess.run(command, check=True)
    (folder,) = Path("checkpoints").iterdir()
    main(["train", *options, "sweep_dir=sweep"])
    assert len(cells(folder)) == 2
    for cell in cells():
        ours, theirs = (json.loads(Path(root, cell, "results.json").read_text()) for root in (folder, "sweep"))
        assert ours["test_loss"] == pytest.approx(theirs["test_loss"], rel=1e-4)


# A loss that, once, does to its job what SLURM does when it preempts one.
PREEMPTING = """
import os, pathlib, signal
from snn.losses import CrossEntropy

class Loss(CrossEntropy):
    def __call__(self, steps, labels):
        calls = pathlib.Path("calls")
        with calls.open("a") as file:
            file.write(".")
        if calls.stat().st_size == 7:
            os.kill(os.getpid(), signal.SIGUSR2)
        return super().__call__(steps, labels)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.slow
def test_submitit_requeues_into_the_same_folder(train):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    Path("preempting.py").write_text(PREEMPTING)
    sweep(train, "trainer.epochs=2", "+loss._target_=preempting.Loss", "hydra/launcher=submitit_local")
    (cell,) = cells()
    log = Path("sweep", cell, "train.log").read_text()
    assert "SIGUSR2: saved at step 7" in log
    assert "at step 7, in epoch 2" in log
    assert Path("calls").stat().st_size == 10
