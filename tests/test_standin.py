"""The trainer on stand-in CUDA devices, which take a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.marks import with_slow
from tests.standin.library import Unavailable, build

TESTS = ["standin/counts.py", "train/test_cuda_graphs.py", "data/test_batches.py", "optim/test_optimizers.py"]
TESTS += ["learning/test_training.py"]


@pytest.mark.parametrize("cases", with_slow(["not slow", "slow"], "slow"))
def test_the_trainer_on_the_stand_in(cases):
    try:
        build()
    except Unavailable as reason:
        pytest.skip(str(reason))
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-p", "tests.standin.plugin"]
    command += ["-m", cases, "-k", "gpu or counts.py", *(f"tests/{name}" for name in TESTS)]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout.splitlines()[-1]
