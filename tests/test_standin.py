"""The trainer on stand-in CUDA devices, which take a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.marks import with_slow
from tests.standin.library import Unavailable, build

TESTS = ["standin/counts.py", "train/test_cuda_graphs.py", "data/test_batches.py", "optim/test_optimizers.py"]
TESTS += ["learning/test_training.py", "test_losses.py"]


def on_the_stand_in(*arguments, **environment):
    try:
        build()
    except Unavailable as reason:
        pytest.skip(str(reason))
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-p", "tests.standin.plugin"]
    root = Path(__file__).parents[1]
    run = subprocess.run([*command, *arguments], cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout.splitlines()[-1]


@pytest.mark.parametrize("cases", with_slow(["not slow", "slow"], "slow"))
def test_the_trainer_on_the_stand_in(cases):
    on_the_stand_in("-m", cases, "-k", "gpu or counts.py", *(f"tests/{name}" for name in TESTS))


CARDS = [("not slow", "9.0"), *(pytest.param("slow", card, marks=pytest.mark.slow) for card in ("7.5", "8.6", "9.0"))]


@pytest.mark.parametrize(("cases", "capability"), CARDS)
def test_the_kernels_through_tritons_own_launcher(cases, capability):
    on_the_stand_in("-m", cases, "tests/standin/launched.py", STANDIN_COMPILE="1", STANDIN_SM=capability)


@pytest.mark.slow
def test_the_benchmark_on_the_stand_in():
    pytest.importorskip("spikingjelly")
    on_the_stand_in("-m", "slow", "tests/standin/races.py")
