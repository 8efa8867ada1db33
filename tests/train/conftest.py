import json
import multiprocessing
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def _runs():
    return {}


@pytest.fixture
def trained(train, _runs, tmp_path_factory):
    """As ``train``, but it copies a run that an earlier test has made. Call it before anything is patched."""

    def run(*overrides, run_dir="run"):
        if overrides in _runs:
            shutil.copytree(_runs[overrides], run_dir)
        else:
            train(*overrides, run_dir=run_dir)
            _runs[overrides] = shutil.copytree(run_dir, tmp_path_factory.mktemp("trained") / "run")
        return json.loads(Path(run_dir, "results.json").read_text())

    return run


@pytest.fixture
def start():
    """Start ``function(*arguments)`` in a new process, which finds the imports done. None outlives the test."""
    context, processes = multiprocessing.get_context("forkserver"), []
    libraries = ["torch._dynamo", "torch.distributed.run", "matplotlib.backends.backend_agg", "matplotlib.figure"]
    context.set_forkserver_preload(["snn.cli.train", "snn.train.fit", "pytest", *libraries])

    def run(function, *arguments):
        processes.append(context.Process(target=function, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield run
    for process in processes:
        process.terminate()  # An agent of torchrun then ends its workers.
        process.join(60)
        process.kill()
