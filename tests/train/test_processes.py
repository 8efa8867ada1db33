"""Real processes under torchrun, on loopback."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.marks import with_slow

# Trains each command line in turn, so that several runs share one start of the processes.
SCRIPT = """
import json, os, signal, sys
from snn.cli import main
from snn.train.step import TrainingStep

step, calls, (fatal, number) = TrainingStep.run, [], json.loads(sys.argv[2])

def counted(self, *args):
    calls.append(None)
    if len(calls) == fatal and os.environ["RANK"] == "1" and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), number)
    step(self, *args)

TrainingStep.run = counted
for arguments in json.loads(sys.argv[1]):
    main(["train", *arguments])
"""


def torchrun(commands, *, nodes=1, restarts=0, fault=(0, 0)):
    """Two processes, under one agent or under one each."""
    Path("worker.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}"]
    launch += [f"--max-restarts={restarts}", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    launch += ["--local-addr=127.0.0.1", "worker.py", json.dumps(commands), json.dumps(fault)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    start = partial(subprocess.run, env=os.environ | loopback, capture_output=True, text=True, timeout=300)
    with ThreadPoolExecutor() as threads:
        agents = list(threads.map(start, [launch] * nodes))
    assert [agent.returncode for agent in agents] == [0] * nodes, [agent.stderr for agent in agents]
    return "".join(agent.stdout for agent in agents)


def results(path):
    return json.loads(Path(path, "results.json").read_text())


def test_two_processes_with_shared_statistics_equal_one_with_the_whole_batch(train, tiny, folder):
    # One plain SGD step at rate 1, so that the weights differ as the gradients do.
    step = ("optimizer=sgd", "optimizer.lr=1", "scheduler=constant", "trainer.epochs=1", "data.batch_size=80")
    runs = {
        "bntt": (*step, "trainer.sync_norm=true", "data.flip=true"),
        "tdbn": (*step, "trainer.sync_norm=true", "norm=tdbn", "data.batch_size=20", "trainer.accumulate=4"),
        "apart": (*step, "data.flip=true"),
    }
    x = np.random.default_rng(0).normal(size=(100, 6, 3))
    arrays = {"x": x, "y": np.where(x[..., 1] > 0.5, -100, x[..., 0] > 0), "lengths": 1 + np.arange(100) % 6}
    np.savez("steps.npz", **{f"{name}_{split}": arrays[name] for name in arrays for split in ("train", "test")})
    runs["steps"] = (
        *step,
        "trainer.sync_norm=true",
        "data=arrays",
        "data.root=steps.npz",
        "task=per_step",
        "timesteps=6",
    )
    train(*runs["steps"], "seed=1", run_dir="teacher")
    runs["taught"] = (*runs["steps"], "teacher=teacher")
    runs |= {rule: (*runs["tdbn"], f"rule={rule}", "timesteps=5") for rule in ("truncated", "ottt", "rate")}
    output = torchrun([tiny(*options, f"run_dir={name}") for name, options in runs.items()])
    assert output.count("Test accuracy") == 8
    for name in runs.keys() - {"apart"}:
        one, two = train(*runs[name], run_dir=f"{name}-one"), results(name)
        assert (two["backend"], two["hardware"]["processes"], two["test_samples"]) == ("cpu", 2, 50)
        assert (two["test_accuracy"], two["val_accuracy"]) == (one["test_accuracy"], one["val_accuracy"])
        assert two["firing_rate"] == pytest.approx(one["firing_rate"], rel=1e-3)
        torch.testing.assert_close(folder(name).weights(), folder(f"{name}-one").weights(), rtol=1e-4, atol=1e-5)
    key = "fc1.0.weight"
    assert not torch.allclose(folder("apart").weights()[key], folder("bntt").weights()[key], atol=1e-3)


@pytest.mark.parametrize("nodes", with_slow([1, 2], 1))
def test_a_restart_goes_on_in_the_same_folder_and_so_does_another_process_count(train, tiny, folder, nodes):
    noisy = ("encoder=poisson", "scheduler=constant", "trainer.checkpoint_minutes=0")
    output = torchrun([tiny(*noisy), tiny(*noisy, "run_dir=alone")], nodes=nodes, restarts=1, fault=(8, 9))
    (path,) = Path("checkpoints").iterdir()
    assert f"Resuming {path} at step 7" in output
    folder(path).assert_same_as("alone")

    (warning,) = train(*noisy, "trainer.epochs=3", run_dir=path)["warnings"]
    assert "hardware.processes (2, now 1)" in warning
    assert [row["epoch"] for row in folder(path).epochs()] == [1, 2, 3]


def test_processes_may_not_all_take_one_card(train, refusal, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert "Give device=cuda," in refusal(train, "device=cuda:1")
