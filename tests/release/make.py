"""Record a release in ``tests/release/v<version>``: its manual's code and names, and what it leaves on a disk.

Run this only with a release's code::

    PYTHONPATH=CHECKOUT OMP_NUM_THREADS=1 python tests/release/make.py v0.2.0

``stored.tar.xz`` holds one working folder twice: ``unfinished``, in which every job was interrupted, and ``finished``,
after the release has resumed them all. Nothing here is ever made again: when a test fails, the code has to change.
"""

import itertools
import json
import os
import re
import runpy
import shutil
import signal
import sys
import tarfile
import tempfile
import wave
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import snn
from snn.cli import main
from snn.train.step import TrainingStep
from tests.manual import TODAY

ROOT = Path(snn.__file__).parents[1]
# Two epochs of three steps each. Tiny networks have few membranes, so that none is within a rounding of its threshold.
SHORT = "data.batch_size=8 data.val_fraction=0.25 trainer.epochs=2 precision=fp32 device=cpu"
STOP_AFTER = 4
MLP = "model=mlp model.hidden=[8] norm.momentum=0.5"
VECTORS, IMAGES = "data=arrays data.root=vectors.npz", "data=arrays data.root=images.npz"
SEQUENCES = "data=arrays data.root=sequences.npz data.layout=NTF timesteps=6"
DEEP = f"{IMAGES} timesteps=2 norm=bn norm.momentum=0.7 neuron.threshold=0.5"

# Runs that others start from, and so are finished in both folders.
SOURCES = {
    "relu": f"{IMAGES} model=plif_net model.channels=4 model.stages=[1,1] model.hidden=24 model.dropout=0 neuron=relu "
    "norm=bn norm.momentum=0.5",
    "qcfs": f"{VECTORS} {MLP} neuron=qcfs norm=bn",
    "folder": f"data=folder data.root=photos data.image_size=8 {MLP}",
    "audio": f"data=audio data.root=sounds timesteps=12 {MLP}",
}
CONVERSIONS = {"relu-T8": "relu --timesteps 8", "qcfs-T4": "qcfs --timesteps 4 --per-layer"}
RUNS = {
    "per_step": "data=csv data.root=walks.csv data.sequence=trial data.time=time data.features=[x,y] timesteps=6 "
    "data.target=activity task=per_step task.warmup_steps=1 model.hidden=[8] neuron=se_adlif surrogate=superspike "
    "optimizer=adamw model.learn_readout_leak=true norm.momentum=0.5",
    "regression": "data=csv data.root=plant.csv data.time=date data.target=[flow,level] task=regression timesteps=5 "
    "model.hidden=[8] norm.momentum=0.5",
    "truncated": f"{VECTORS} {MLP} rule=truncated optimizer=sgd scheduler=step trainer.ema_decay=0.5",
    "sltt": f"{VECTORS} {MLP} rule=sltt loss=tet scheduler=cosine",
    "ottt": f"{VECTORS} {MLP} rule=ottt loss=mse optimizer=sgd_bntt",
    "rate": f"{VECTORS} {MLP} rule=rate norm=tdbn scheduler=constant optimizer=adamw",
    "delay_mlp": f"{SEQUENCES} model=delay_mlp model.hidden=[8] model.max_delay=3 model.anneal_epochs=0.9 norm=bn "
    "norm.momentum=0.5 loss=max_cross_entropy",
    "finetune": f"finetune=runs/folder {IMAGES} neuron.leak=0.8",
    "finetune_converted": "finetune=runs/qcfs-T4 optimizer=adamw",
    "student": f"{VECTORS} {MLP} teacher=runs/qcfs distill.per_step=true",
    "target": f"{VECTORS} {MLP} +neuron._target_=my_parts.Gated +neuron.gain=1.5",
}
# Of these only best.pt is kept.
CHECKPOINTS = {
    "fast_cnn": f"{DEEP} model=fast_cnn model.width=0.0625",
    "resnet19": f"{DEEP} model=resnet19 model.width=0.031",
    "spikformer": f"{DEEP} model=spikformer model.width=0.042 model.depth=1 model.mlp_ratio=1",
    "qkformer": f"{DEEP} model=qkformer model.width=0.042 model.depth=3 model.mlp_ratio=1",
    "spike_driven_transformer": f"{DEEP} model=spike_driven_transformer model.width=0.062 model.depth=1",
    "adlif": f"{SEQUENCES} model=rsnn model.hidden=[8] neuron=adlif norm=none",
    "brf": f"{SEQUENCES} {MLP} neuron=brf norm=bn",
    "izhikevich": f"{SEQUENCES} {MLP} neuron=izhikevich norm=bn",
    "ilif": f"{VECTORS} {MLP} neuron=ilif",
}
SWEEPS = {
    "long": f"{VECTORS} {MLP} seed=0,1,2",
    "short": f"{VECTORS} {MLP} neuron.learn_threshold=true,false seed=0,1 cell_names=short",
}

# The manual shows these too, beside the modules that the API reference lists whole.
OTHER_NAMES = """
snn:StepNeuron.backend_for snn:StepNeuron.fire snn.data:from_arrays snn.data:from_samples snn.data:DATASETS
snn.data.readers:found_by_path snn.errors:InputError snn.errors:NotFiniteError snn.registry:register
"""


def write_data():
    """Three classes, each a pattern under noise."""
    random, raw, y = np.random.default_rng(0), {}, np.arange(40) % 3
    for name, shape in {"vectors": (10,), "sequences": (6, 5), "images": (3, 8, 8)}.items():
        x = random.normal(size=(3, *shape))[y] + random.normal(size=(len(y), *shape))
        x = (128 + 40 * x).clip(0, 255).astype(np.uint8) if name == "images" else x.astype(np.float32)
        np.savez(f"{name}.npz", x_train=x[8:], y_train=y[8:], x_test=x[:8], y_test=y[:8])
        raw[name] = x
    for index, label in enumerate(y):
        for kind in ("photos", "sounds"):
            Path(kind, ("ant", "bee", "fly")[label]).mkdir(parents=True, exist_ok=True)
        stem = f"{('ant', 'bee', 'fly')[label]}/{index}"
        Image.fromarray(raw["images"][index].transpose(1, 2, 0)).save(f"photos/{stem}.png")
        with wave.open(f"sounds/{stem}.wav", "wb") as sound:
            sound.setparams((1, 1, 8000, 0, "NONE", ""))
            period = random.integers(64, 192, size=5 + 4 * label).astype(np.uint8)
            sound.writeframes(np.resize(period, 600 + 5 * index).tobytes())
    rows = [(trial, time, *random.normal(size=2)) for trial in range(40) for time in range(4 + trial % 3)]
    lines = [f"t{trial},{time},{x:.2f},{z:.2f},{'run' if x > 0 else 'walk'}\n" for trial, time, x, z in rows]
    Path("walks.csv").write_text("trial,time,x,y,activity\n" + "".join(lines))
    rows = zip(np.datetime64("2024-01-01") + np.arange(200), *random.normal(size=(2, 200)), strict=True)
    lines = [f"{day},{rain:.2f},{heat:.2f},{20 + 5 * rain:.2f},{rain - heat:.2f}\n" for day, rain, heat in rows]
    Path("plant.csv").write_text("date,rain,heat,flow,level\n" + "".join(lines))


@contextmanager
def interrupted(after):
    """Press Ctrl-C during update number ``after``."""
    run, count = TrainingStep.run, itertools.count(1)

    def step(*arguments):
        if next(count) == after:
            signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    with mock.patch.object(TrainingStep, "run", step), suppress(SystemExit, KeyboardInterrupt):
        yield
    assert next(count) == after + 1


def record(source, **parts):
    """What a stored model gives for some inputs, in float64, and what ``snn eval`` says of it."""
    model, random = snn.load(source, trust=True, **parts), torch.Generator().manual_seed(0)
    shape = (model.timesteps, 4, *model.input_shape) if model.sequence else (4, *model.input_shape)
    raw = torch.randn(shape, generator=random) * 2
    raw = (128 + 25 * raw).clamp(0, 255).byte() if len(model.input_shape) == 3 else raw
    x = model.preprocess(raw)
    with torch.no_grad(), snn.record(model.double()) as trace:
        logits = model(x.double())
    assert len(logits.unique(dim=-2).unbind(-2)) > 2, f"{source} does not tell the samples apart"
    if silent := [layer for layer, spikes in trace.spikes.items() if (spikes == spikes[:, :1]).all()]:
        print(f"In {source}, these layers do not tell the samples apart: {silent}")
    found = {"raw": raw, "input": x, "logits": logits, "classes": list(model.classes), "sequence": bool(model.sequence)}
    with suppress(SystemExit):  # It needs objects or data that only the program has.
        main(["eval", source, "--trust", "--json", "scores.json"])
        found["scores"] = json.loads(Path("scores.json").read_text())
    return found


def make():
    write_data()
    program = runpy.run_path("program.py", run_name="__main__")
    commands = {
        f"runs/{name}": f"train {SHORT} {keys} run_dir=runs/{name}"
        for name, keys in (SOURCES | RUNS | CHECKPOINTS).items()
    }
    commands |= {f"sweeps/{name}": f"train -m {SHORT} {keys} sweep_dir=sweeps/{name}" for name, keys in SWEEPS.items()}
    Path("checkpoints").mkdir()
    for name in CHECKPOINTS:
        # oneDNN corrupts the heap in a ResNet's strided 1 x 1 convolutions when they have so few channels.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            main(commands.pop(f"runs/{name}").split())
        shutil.move(f"runs/{name}/best.pt", f"checkpoints/{name}.pt")
        shutil.rmtree(f"runs/{name}")
    for name in SOURCES:
        main(commands[f"runs/{name}"].split())
    for name, arguments in CONVERSIONS.items():  # The default folder would be stored as an absolute path.
        main(f"convert runs/{arguments} --output runs/{name}".split())
    Path("commands.json").write_text(json.dumps(commands, indent=2) + "\n")

    jobs = [(STOP_AFTER, main, commands[f"runs/{name}"].split()) for name in RUNS]
    jobs += [(6 + STOP_AFTER, main, commands[f"sweeps/{name}"].split()) for name in SWEEPS]
    jobs += [(STOP_AFTER, program["fit"], folder) for folder in program["FITS"]]
    for after, job, argument in jobs:
        with interrupted(after):
            job(argument)
    main(["report", "sweeps/short"])
    shutil.copytree(".", "../unfinished")
    for _, job, argument in jobs:
        job(argument)
    main(["report", "sweeps/short", "--output", "../report"])  # The one in the sweep is left out of date.
    shutil.copy("../report/report.csv", "report.csv")
    main(["report", "sweeps/long"])
    main(["eval", "runs/sltt", "--cost"])

    program["save"]()
    sources = sorted(map(str, [*Path("checkpoints").iterdir(), *Path("runs").iterdir()]))
    expected = {source: record(source, **program["parts"](source)) for source in sources}
    torch.save(expected, "../logits.pt")
    main(["predict", "runs/per_step", "walks.csv", "--json", "walks.json"])
    main(["predict", "runs/regression", "plant.csv", "--json", "plant.json"])
    main(["predict", "runs/folder", "photos/ant/0.png", "photos/bee/1.png", "--json", "photos.json"])
    main(["predict", "runs/audio", "sounds/ant/0.wav", "sounds/bee/1.wav", "--json", "sounds.json"])


def pack(scratch, release):
    local = [str(path) for path in (scratch / "finished", ROOT, sys.prefix)]
    for path in scratch.rglob("multirun.yaml"):  # Hydra records where it ran.
        for place in local:
            path.write_text(path.read_text().replace(place, "/home/user"))
    files = [path for path in scratch.glob("*finished/**/*") if path.is_file() and "__pycache__" not in path.parts]
    with tarfile.open(release / "stored.tar.xz", "x:xz", preset=9) as archive:
        for path in sorted(files):
            contents = path.read_bytes()
            assert not any(place.encode() in contents for place in (*local, str(scratch))), path
            entry = tarfile.TarInfo(str(path.relative_to(scratch)))  # without an owner
            entry.size = len(contents)
            with path.open("rb") as file:
                archive.addfile(entry, file)
    shutil.copy(scratch / "logits.pt", release)


def record_manual(release):
    """Each page's code blocks, and the commands in its prose. As ``.txt``, no formatter touches them."""
    (release / "examples").mkdir()
    for page in TODAY.values():
        text = page.text
        blocks = re.findall(r"^```(?:python|py|yaml|bash|sh|console)\n.*?^```\n", text, re.DOTALL | re.MULTILINE)
        blocks += [f"```bash\n{line}\n```\n" for line in re.findall(r"`(snn [a-z]+ [^`\n]+)`", text)]
        if blocks and page.name not in ("architecture", "changelog", "contributing"):
            (release / "examples" / f"{page.name}.txt").write_text("\n".join(blocks), "utf-8")
    modules = [snn, snn.activations, snn.analysis, snn.losses, snn.models, snn.plot, snn.surrogate]
    names = [f"{module.__name__}:{name}" for module in modules for name in module.__all__]
    (release / "api.txt").write_text("".join(f"{name}\n" for name in sorted(names + OTHER_NAMES.split())))


if __name__ == "__main__":
    release = Path(__file__).absolute().with_name(sys.argv[1])
    # Otherwise the logs would hold this environment's path, and TensorBoard's files the host's name.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", return_value="host"):
        os.chdir(shutil.copytree(release / "code", Path(scratch, "finished")))
        make()
        pack(Path(scratch), release)
    record_manual(release)
