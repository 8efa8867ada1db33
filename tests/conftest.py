import functools
import gc
import json
import logging
import os
import sys
import tempfile
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from snn.cli import keep_freed_memory, main
from snn.train.board import RasterImages
from snn.train.step import TrainingStep
from tests.run_folder import Folder

TINY = (
    "model=mlp model.width=0.05 data.train_limit=100 data.test_limit=50 data.val_fraction=0.2 data.batch_size=16 "
    "precision=fp32 device=cpu"
)
LONGEST = ("test_standin.py", "test_triton.py", "test_options.py", "test_processes.py", "test_speed_options.py")
LONGEST += ("test_examples.py", "test_docs.py", "test_stored_0_2.py")


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the endurance tests at full length")


def pytest_configure(config):
    # Workers and subprocesses inherit these. Set them yourself to keep the kernels from session to session.
    kernels = tempfile.TemporaryDirectory(prefix="snn-kernels-")
    config.add_cleanup(kernels.cleanup)
    for name in ("SNN_KERNEL_CACHE", "TRITON_CACHE_DIR"):
        os.environ.setdefault(name, str(Path(kernels.name, name)))
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    gc.set_threshold(50_000, 50)  # Tracing and importing make many objects, and little garbage.
    keep_freed_memory()  # as a command does
    # pytest listens to each logger that does not propagate, and for a listener torch.compile describes every tensor.
    trace = logging.getLogger("torch.__trace")
    trace.handlers, trace.propagate = [], True


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left to finish one alone."""
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _freeze():
    """Each full collection would go through all that the imports and the compilers have left behind."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _blank_rasters(monkeypatch):
    """Drawing them takes a sixth of a tiny run. ``tests/train/test_board.py`` draws real ones."""
    monkeypatch.setattr(RasterImages, "draw", lambda self, spikes: torch.zeros(1, 1, 3))


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a loss of power could tell the difference."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _exporters_remember():
    """A third of a small export goes to ONNX's table of operators, or to the types of each node in a pt2 file."""
    registry = getattr(sys.modules.get("torch.onnx._internal.exporter._registration"), "ONNXRegistry", None)
    if registry and not hasattr(registry.from_torchlib, "cache_info"):
        registry.from_torchlib = staticmethod(functools.cache(registry.from_torchlib))
    if getattr(reader := sys.modules.get("torch._export.serde.serialize"), "typing", None) is typing:
        hints = functools.cache(lambda kind: typing.get_type_hints(kind, vars(sys.modules[kind.__module__])))
        reader.typing = SimpleNamespace(**vars(typing) | {"get_type_hints": lambda kind, **_: hints(kind)})


@pytest.fixture(autouse=True)
def _few_updates(monkeypatch):
    """The tests' datasets are tiny, and would each be trained for hundreds of epochs."""
    monkeypatch.setattr("snn.config.follow.UPDATES", 0)


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return request.param


@pytest.fixture
def folder():
    return Folder


@pytest.fixture
def tiny():
    """The arguments of a run of 2 epochs of 5 steps, with some of them replaced or added."""

    def arguments(*overrides):
        given = {override.partition("=")[0]: override for override in (*TINY.split(), *overrides)}
        return list(given.values())

    return arguments


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    """Run ``snn train`` in this process and in an empty folder. Returns the results of a single run."""
    monkeypatch.chdir(tmp_path)

    def run(*overrides, run_dir="run"):
        main(["train", *tiny(*overrides), *([f"run_dir={run_dir}"] if run_dir else [])])
        return json.loads(Path(run_dir, "results.json").read_text()) if run_dir else None

    return run


@pytest.fixture
def refusal(capsys):
    """Call a command that must fail, and return its message, which must be short and have no traceback."""

    def message(command, *arguments, status=2, **keywords):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            command(*arguments, **keywords)
        text = capsys.readouterr().err
        assert stop.value.code == status, text
        text = text[text.rindex("error: ") :]
        assert len(text) < 700
        assert "Traceback" not in text
        return text

    return message


@pytest.fixture
def before_step(monkeypatch):
    """Have ``action(step)`` happen once, before this process's update number ``number`` from now on."""

    def arrange(number, action):
        original, calls = TrainingStep.run, []

        def step(self, *args):
            calls.append(None)
            if len(calls) == number:
                action(self)
            return original(self, *args)

        monkeypatch.setattr(TrainingStep, "run", step)

    return arrange


@pytest.fixture
def configs(tmp_path, monkeypatch):
    """The configs that ``snn train`` composes, collected here in place of being trained. No data is read."""
    configs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.cli.train._run", configs.append)
    monkeypatch.setattr("snn.config.follow._varies", lambda data: False)
    return configs
