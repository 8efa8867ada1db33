"""Endurance. ``pytest --soak tests/train/test_soak.py -s`` runs these at full length and prints what they saw."""

import ctypes
import gc
import random
import sys
import time
from pathlib import Path

import pytest

import snn.cli.train
from snn.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture
def full(request):
    return request.config.getoption("--soak")


def wait_until(condition, process, pause=0.0002):
    while process.is_alive() and not condition():
        time.sleep(pause)


def test_a_run_killed_at_random_moments_ends_as_one_left_alone(tiny, folder, tmp_path, start, full):
    kills, draws, run = 30 if full else 4, random.Random(0), tmp_path / "killed"
    options = (
        f"model={'vgg9_bntt' if full else 'mlp'}",
        "encoder=poisson",
        "data.crop_padding=2",
        "data.flip=true",
        "data.batch_size=4",
    )
    options += ("timesteps=2", "trainer.log_every=3", f"trainer.epochs={kills}")

    def launch(*more):
        return start(main, ["train", *tiny(*options, *more)])

    def step():
        return folder(run).checkpoint()["step"] if (run / "last.pt").exists() else 0

    while_saving, steps = 0, [0]
    for kill in range(kills):
        process = launch(f"run_dir={run}", "trainer.checkpoint_minutes=0.001")
        if kill % 5 != 4:  # Every fifth kill comes during start-up.
            wait_until(lambda: step() > steps[-1], process, 0.05)
        time.sleep(draws.uniform(0, 0.4 if full else 0.03))
        if kill % 2:
            wait_until(lambda: any(run.glob(".*.pt.*.partial")), process)
        assert process.is_alive()
        process.kill()
        process.join()
        while_saving += any(run.glob(".*.pt.*.partial"))
        steps.append(step())
    for path in (run, tmp_path / "alone"):
        process = launch(f"run_dir={path}")
        process.join()
        assert process.exitcode == 0
    print(f"{kills} kills, {while_saving} of them while saving; the run stood at steps {steps} of {20 * kills}")
    assert len(set(steps)) > kills * 0.8
    folder(run).assert_same_as(tmp_path / "alone")


@pytest.fixture
def _small_pages():
    """Linux merges the heap that earlier tests used into huge pages whenever it likes, which would look like growth."""
    set_thp_disable, prctl = 41, ctypes.CDLL(None).prctl
    prctl(set_thp_disable, 1, 0, 0, 0)
    yield
    prctl(set_thp_disable, 0, 0, 0, 0)


def usage():
    """Resident MiB, open files and Python objects."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages / 256, len(list(Path("/proc/self/fd").iterdir())), len(gc.get_objects())


def assert_flat(early, late):
    print(f"MiB, files and objects: {early}, then {late}")
    assert late[0] < early[0] + 10
    assert late[1] <= early[1]
    assert late[2] < early[2] + 500


@pytest.mark.usefixtures("_small_pages")
def test_memory_and_files_stay_flat_over_steps(train, before_step, full):
    steps, seen = 2000 if full else 300, []
    for step in (101, steps + 101):  # An epoch has 100, and the first one's end loads the code for pictures.
        before_step(step, lambda _: seen.append(usage()))
    train("data.train_limit=250", "data.batch_size=2", f"trainer.epochs={steps // 100 + 2}")
    assert_flat(*seen)


@pytest.mark.usefixtures("_small_pages")
def test_memory_and_files_stay_flat_over_a_sweep(train, monkeypatch, full):
    cells, seen, run = 20 if full else 5, [], snn.cli.train._run
    monkeypatch.setattr(snn.cli.train, "_run", lambda *args, **keys: (run(*args, **keys), seen.append(usage()))[0])
    train("-m", f"seed=range({cells})", "sweep_dir=sweep", "model.width=1", f"trainer.epochs={1 + full}", run_dir=None)
    early, late = seen[1], seen[-1]
    assert_flat(early, (*late[:2], early[2]))  # Hydra keeps each cell's config, so objects are not counted.
