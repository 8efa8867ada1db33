"""Record a release in ``tests/release/v<version>``: its checkpoints, runs, interface and examples.

Run this only with a release's code, from the root of its checkout::

    OMP_NUM_THREADS=1 python -m tests.release.make_fixtures

Existing fixtures are never regenerated: they stand for what users have on their disks and in their programs. When a
test of them fails, the code is what has to change.
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import snn
from snn.cli import main
from tests.release import interface

ROOT = Path(__file__).parents[2]

SHORT = "data.train_limit=320 data.test_limit=16 data.batch_size=16 trainer.epochs=1 precision=fp32 device=cpu"
MLP = "model=mlp model.hidden=[8,8]"
VECTORS = "data=arrays data.root=vectors.npz model=mlp model.hidden=[16,12]"
SEQUENCES = "data=arrays data.root=sequences.npz data.layout=NTF timesteps=6"
CHECKPOINTS = {
    "vgg9": "model.width=0.047 model.dropout=0.2 neuron.per_channel=true neuron.learn_leak=true",
    "vgg11": "model=vgg11_bntt model.width=0.024 neuron=if norm=tdbn encoder=poisson neuron.threshold=0.5",
    "vgg16": "model=vgg16 model.width=0.024 norm=bn neuron.reset=hard neuron.threshold=0.5",
    "sew_resnet": "model=sew_resnet18 model.width=0.031 norm=tebn neuron.threshold=0.5",
    "ms_resnet": "model=ms_resnet18 model.width=0.031 model.stem=imagenet norm=tdbn neuron.threshold=0.5",
    "plif_net": "model=plif_net model.channels=4 model.hidden=24 model.init_gain=2 neuron=plif norm=tab "
    "neuron.threshold=0.25",
    "rsnn": f"{SEQUENCES} model=rsnn model.hidden=[16] neuron=alif encoder=delta neuron.per_channel=true",
    "rlif": f"{SEQUENCES} model=mlp model.hidden=[16,12] neuron=rlif model.readout_leak=0.5",
    "cuba_lif": f"{MLP} neuron=cuba_lif norm=none encoder=latency neuron.reset=none",
    "psn": f"{VECTORS} neuron=psn norm=bn neuron.threshold=[0.5,0.25]",
    "relu": f"{VECTORS} neuron=relu norm=none",
    "leaky_relu": f"{VECTORS} neuron=leaky_relu neuron.slope=0.1",
    "quantized_relu": f"{VECTORS} neuron=quantized_relu neuron.bits=3 neuron.clip=2.0",
    "step": f"{VECTORS} neuron=step",
    "topk_tanh": f"{VECTORS} neuron=topk_tanh neuron.keep=0.5",
}

# Two epochs of three steps each. Small images have few membranes, so that none lies within a rounding of its threshold.
RUN = (
    "train data=arrays data.root=images.npz data.batch_size=8 data.val_fraction=0.25 data.flip=true "
    "data.crop_padding=1 model.width=0.047 norm.momentum=0.9 trainer.epochs=2 precision=fp32 device=cpu run_dir=run"
)
SWEEP = "train -m model=mlp model.width=0.01 data.train_limit=100 data.test_limit=20 precision=fp32 device=cpu"
SWEEP += " seed=0,1,2 sweep_dir=sweep"
STOP_AFTER = 4

PACKAGES = ("snn", "snn.analysis", "snn.data", "snn.models")
OTHER_PATHS = (
    "snn:__version__",
    "snn.cli:main",
    "snn.errors:InputError",
    "snn.models.mlp:mlp",
    "snn.models.mlp:rsnn",
    "snn.models.plif_net:plif_net",
    "snn.models.resnet:ResNet.__call__",
    "snn.models.vgg:VGG.__call__",
)


def write_json(path, rows):
    path.write_text(json.dumps(rows, indent=2) + "\n")


def write_arrays(path, shape, samples):
    """Three classes, each a pattern under noise. Returns the test inputs."""
    random = np.random.default_rng(0)
    y = np.arange(samples + 8) % 3
    x = random.normal(size=(3, *shape))[y] + random.normal(size=(len(y), *shape))
    x = (128 + 40 * x).clip(0, 255).astype(np.uint8) if len(shape) == 3 else x.astype(np.float32)
    np.savez(path, x_train=x[8:], y_train=y[8:], x_test=x[:8], y_test=y[:8])
    return torch.from_numpy(x[:8])


def make_checkpoints(folder):
    folder.mkdir()
    raw = {
        (10,): write_arrays("vectors.npz", (10,), 320),
        (5,): write_arrays("sequences.npz", (6, 5), 320).transpose(0, 1).contiguous(),
        (1, 28, 28): snn.data.read_from(".", snn.data.DATASETS["fashion_sample"]).test.inputs[:4].clone(),
    }
    expected, inputs = {}, {}
    for name, overrides in CHECKPOINTS.items():
        # At this momentum the norms' statistics settle in a few steps, so that deep layers fire in eval mode.
        settle = [] if "norm=none" in overrides else ["norm.momentum=0.5"]
        # oneDNN corrupts the heap in a ResNet's strided 1 x 1 convolutions when they have so few channels.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            main(["train", *SHORT.split(), *overrides.split(), *settle, f"run_dir={name}"])
        model = snn.load(shutil.copy(f"{name}/best.pt", folder / f"{name}.pt"))
        x = inputs.setdefault(model.input_shape, model.preprocess(raw[model.input_shape]))  # saved once if shared
        torch.manual_seed(0)
        with torch.no_grad(), snn.record(model.double()) as trace:
            logits = model(x.double())
        for layer, spikes in trace.spikes.items():
            assert (spikes != spikes[:, :1]).any(), f"{layer} of {name} does not tell the samples apart"
        assert len(logits.unique(dim=0)) == len(logits), f"{name} gives two samples the same logits"
        expected[name] = {"raw": raw[model.input_shape], "input": x, "logits": logits, "classes": list(model.classes)}
    torch.save(expected, folder.with_name("logits.pt"))


@contextmanager
def stopping(ready=lambda: True):
    """End the first run for which ``ready()`` holds after ``STOP_AFTER`` updates, as a scheduler would."""

    def stop(optimizer, *_):
        if ready() and max(state["step"] for state in optimizer.state.values()) == STOP_AFTER:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop), pytest.raises(SystemExit, match="143"):
        yield


def make_runs(folder):
    copy = {"ignore": shutil.ignore_patterns(".lock", "multirun.yaml")}  # Hydra's file holds absolute paths.
    write_arrays("images.npz", (3, 8, 8), 32)
    with stopping():
        main(RUN.split())
    shutil.copytree("run", folder / "unfinished" / "run", **copy)
    shutil.copy("images.npz", folder / "unfinished")
    (folder / "unfinished" / "command.txt").write_text(f"snn {RUN}\n")
    main(RUN.split())
    (folder / "resumed").mkdir()
    for name in ("metrics.csv", "results.json"):
        shutil.copy(f"run/{name}", folder / "resumed")
    torch.save(torch.load("run/last.pt")["state_dict"], folder / "resumed" / "weights.pt")

    with stopping(lambda: any(Path("sweep").glob("*/results.json"))):
        main(SWEEP.split())
    shutil.copytree("sweep", folder / "half_done" / "sweep", **copy)
    (folder / "half_done" / "command.txt").write_text(f"snn {SWEEP}\n")
    main(SWEEP.split())
    cells = sorted(path.name for path in Path("sweep").iterdir() if path.is_dir())
    (folder / "half_done" / "cells.txt").write_text("".join(f"{cell}\n" for cell in cells))


def members(cls):
    names = {name for base in interface.own_classes(cls) for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted(name for name in names if name[0] != "_" or name in ("__call__", "__iter__", "__len__"))


def paths(module):
    yield f"{module.__name__}:__all__"
    given = {name for name, value in vars(module).items() if name[0] != "_" and not inspect.ismodule(value)}
    for name in sorted({*module.__all__, *(given if module.__name__ in PACKAGES else ())}):
        yield f"{module.__name__}:{name}"
        if inspect.ismodule(value := getattr(module, name)):
            yield from paths(value)
        elif inspect.isclass(value):
            yield from (f"{module.__name__}:{name}.{member}" for member in members(value))


def make_interface(folder):
    found = [*paths(snn), *OTHER_PATHS]
    found += [f"{root}:{name}" for root, result in interface.results().items() for name in members(type(result))]
    (folder / "names.txt").write_text("".join(f"{path} {interface.describe(path)}\n" for path in found))

    default, options = interface.composed(), {}
    groups = interface.output("train", "--help").partition("== Configuration groups ==")[2].partition("== Config ==")[0]
    for group, names in re.findall(r"^(\w+): (.*)", groups, re.MULTILINE):
        for name in names.split(", "):
            values = interface.composed(f"{group}={name}")
            options[f"{group}={name}"] = {key: values[key] for key in interface.changed(values, default)}
            if without := [key for key in default if key not in values]:
                options[f"{group}={name}"]["without"] = " ".join(without)
    write_json(folder / "config.json", {"default": default, "options": options})

    commands = re.findall(r"^  (\w+) ", interface.output("--help"), re.MULTILINE)
    write_json(folder / "flags.json", {name: interface.flags(name) for name in commands if name != "train"})


def make_examples(folder):
    """Each page's code blocks, and the training commands in its prose. As ``.txt``, no formatter touches them."""
    folder.mkdir()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        blocks += [("bash", f"{line}\n") for line in re.findall(r"`(snn train [^`]+)`", text)]
        kept = [
            f"```{language}\n{code}```\n"
            for language, code in blocks
            if language in ("python", "yaml") or re.search(r"snn train|scripts/train\.py|snn\.data", code)
        ]
        if kept:
            (folder / f"{page.stem}.txt").write_text("\n".join(kept), "utf-8")


def make(folder):
    folder.mkdir()  # It fails for a release that is recorded already.
    # Otherwise the logs would hold this environment's path, and TensorBoard's files the host's name.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", return_value="host"):
        os.chdir(scratch)
        make_checkpoints(folder / "checkpoints")
        make_runs(folder)
        make_interface(folder)
        make_examples(folder / "examples")
        os.chdir(ROOT)
    for path in filter(Path.is_file, folder.rglob("*")):
        assert not any(str(local).encode() in path.read_bytes() for local in (ROOT, scratch, sys.prefix)), path


if __name__ == "__main__":
    make(Path(__file__).with_name(f"v{snn.__version__}"))
