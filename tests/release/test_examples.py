"""The examples of the release's manual run as they stood, whatever the manual says now."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import snn
from snn.cli import main
from tests.release.interface import RELEASE, composed

PAGES = {path.stem: path.read_text("utf-8") for path in sorted((RELEASE / "examples").glob("*.txt"))}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # The trainer adds the working folder.
    torch.manual_seed(0)
    yield
    for module in ("my_parts", "my_data"):
        sys.modules.pop(module, None)


def blocks(page, language="python"):
    return re.findall(rf"```(?:{language})\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page, name="train"):
    text = "".join(blocks(page, "bash|sh")).replace("\\\n", " ")
    lines = re.findall(rf"^(?:snn |python scripts/|torchrun .* (?:snn |scripts/)){name}(?:\.py)?(.*)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def run(*code, **names):
    assert code
    names["__name__"] = __name__
    exec("\n".join(code), names)
    return names


@pytest.mark.parametrize("page", ["README", "neurons", "custom-backward", "analysis", "migrating"])
def test_a_pages_python_runs(page):
    for peer in ("spikingjelly", "snntorch") if page == "migrating" else ():
        pytest.importorskip(peer)
    run(*blocks(page))


def test_loading_a_run():
    shutil.copytree(RELEASE / "unfinished" / "run", "checkpoints/my-run")
    names = run(*blocks("runs"), snn=snn, images=torch.zeros(2, 3, 8, 8, dtype=torch.uint8))["names"]
    assert len(names) == 2
    assert set(names) <= {"0", "1", "2"}


def test_your_own_parts():
    parts, loading, norm = blocks("extending")
    Path("my_parts.py").write_text(parts)
    main(["train", *commands("extending")[0], "device=cpu"])
    assert json.loads(Path("runs/mine/results.json").read_text())["test_accuracy"] > 0.9
    names = run(loading)
    assert names["steps"].shape == (2, 5, 2)
    assert names["trace"].membranes["body.1"].shape == (8, 5, 32)

    lif = snn.LIF(leak=0.0, norm=run(norm)["Gain"](2, 3))
    lif.norm.weight.data = torch.tensor([[1.0, 3.0], [3.0, 1.0], [3.0, 3.0]])
    first, state = lif.scan(torch.full((1, 1, 2), 0.5))
    rest, _ = lif.scan(torch.full((2, 1, 2), 0.5), state)
    assert torch.cat([first, rest])[:, 0].tolist() == [[0, 1], [1, 0], [1, 1]]


def test_your_own_reader(train):
    Path("my_data.py").write_text(*blocks("data"))
    Path("recordings").mkdir()
    np.save("recordings/readings.npy", np.random.default_rng(0).normal(size=(260, 10, 12)))
    np.save("recordings/activities.npy", np.arange(260) % 3)
    train(*next(arguments for arguments in commands("data") if "data.root=recordings" in arguments))
    assert snn.load("run", trust=True).input_shape == (6,)


def test_timing_the_batches(monkeypatch):
    monkeypatch.setitem(snn.data.DATASETS, "cifar10", snn.data.DATASETS["fashion_sample"])  # no download
    setup, statement = re.search(r'timeit .*?"(.*?)" "(.*?)"', PAGES["data"], re.DOTALL).groups()
    images, labels = run(setup, statement)["_"]
    assert images.shape == (len(labels), 1, 28, 28)


def test_running_exports(train, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for package in ("onnxscript", "nir", "snntorch", "spikingjelly"):
        pytest.importorskip(package)
    train("experiment=deployable", run_dir="checkpoints/deployable")
    for arguments in commands("export", "export"):
        main(["export", *arguments])
    expected, names = snn.load("checkpoints/deployable")(torch.zeros(5, 1, 28, 28)), {}
    assert expected.any()
    for block in blocks("export"):
        names = run(block, **names)
        torch.testing.assert_close(torch.as_tensor(names.pop("logits")), expected, atol=1e-5, rtol=0)


TRAINING = {" ".join(arguments): arguments for page in PAGES for arguments in commands(page)}


@pytest.mark.parametrize("line", [line for line in TRAINING if line != "--help"])
def test_a_training_command_composes(line):
    if launcher := re.search(r"hydra/launcher=([a-z]+)", line):
        pytest.importorskip(f"hydra_plugins.hydra_{launcher[1]}_launcher")
    shutil.copytree(RELEASE / "unfinished" / "run", "RUN")
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(*blocks("training", "yaml"))
    # Hydra composes no sweep, so its last values stand for all. The prose has placeholders for further overrides.
    words = [re.sub(r"=[^[]*,", "=", word) for word in TRAINING[line] if word not in ("-m", "...", "OPTION")]
    values = composed(*words)
    for key, _, value in (word.lstrip("+").partition("=") for word in words):
        if value and key in values:
            assert values[key] == yaml.safe_load(value)
