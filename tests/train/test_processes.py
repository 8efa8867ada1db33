"""Real processes on loopback: under torchrun, and as the tasks that a scheduler starts."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.run

from snn.cli import main
from snn.hardware import Placement, placement

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
STEP = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}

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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def agent(arguments, output):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    with Path(output).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    torch.distributed.run.main(arguments)


@pytest.fixture
def torchrun(start):
    """Two processes, under one agent or under one each. They are forked, and so need not import anything."""

    def run(commands, *, nodes=1, restarts=0, fault=(0, 0)):
        Path("worker.py").write_text(SCRIPT)
        launch = [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}", f"--max-restarts={restarts}"]
        launch += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        launch += ["--start-method=fork", "--run-path", "worker.py", json.dumps(commands), json.dumps(fault)]
        codes = exit_codes([start(agent, launch, f"node{node}.txt") for node in range(nodes)])
        output = "".join(path.read_text() for path in Path().glob("node*.txt"))
        assert codes == [0] * nodes, output
        return output

    return run


def exit_codes(processes):
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]


def results(path):
    return json.loads(Path(path, "results.json").read_text())


def test_two_processes_with_shared_statistics_equal_one_with_the_whole_batch(train, tiny, folder, torchrun):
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
        "loss.class_weights=[1,5]",
    )
    runs["tdbn"] += ("loss.class_weights=balanced",)
    train(*runs["steps"], "seed=1", run_dir="teacher")
    runs["taught"] = (*runs["steps"], "teacher=teacher")
    runs |= {rule: (*runs["tdbn"], f"rule={rule}", "timesteps=5") for rule in ("truncated", "ottt", "rate")}
    runs["eprop"] = (*runs["tdbn"], "model=rsnn", "rule=eprop", "rule.feedback=random")
    runs["stdp"] = (*runs["tdbn"], "rule=stdp", "rule.a_plus=0.5")
    runs["unsupervised"] = (*runs["stdp"], "rule.layers=[fc2]", "trainer.train_only=[fc2]")
    output = torchrun([tiny(*options, f"run_dir={name}") for name, options in runs.items()])
    assert output.count("Test accuracy") == 11
    for name in runs.keys() - {"apart"}:
        one, two = train(*runs[name], run_dir=f"{name}-one"), results(name)
        assert (two["backend"], two["hardware"]["processes"], two["test_samples"]) == ("cpu", 2, 50)
        assert (two["test_accuracy"], two["val_accuracy"]) == (one["test_accuracy"], one["val_accuracy"])
        for key in ("firing_rate", "test_balanced_accuracy", "test_f1", "test_auc", "val_f1"):
            assert two[key] == pytest.approx(one[key], rel=1e-3), key
        torch.testing.assert_close(folder(name).weights(), folder(f"{name}-one").weights(), rtol=1e-4, atol=1e-5)
    key = "fc1.0.weight"
    assert not torch.allclose(folder("apart").weights()[key], folder("bntt").weights()[key], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_restart_goes_on_in_the_same_folder_and_so_does_another_process_count(train, tiny, folder, torchrun, nodes):
    noisy = ("encoder=poisson", "scheduler=constant", "trainer.checkpoint_minutes=0")
    output = torchrun([tiny(*noisy), tiny(*noisy, "run_dir=alone")], nodes=nodes, restarts=1, fault=(8, 9))
    (path,) = Path("checkpoints").iterdir()
    assert f"Resuming {path} at step 7" in output
    folder(path).assert_same_as("alone")

    (warning,) = train(*noisy, "trainer.epochs=3", run_dir=path)["warnings"]
    assert "hardware.processes (2, now 1)" in warning
    assert [row["epoch"] for row in folder(path).epochs()] == [1, 2, 3]


WITH_HEAD = """
import snn, torch

class Net(torch.nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.fc, self.lif = torch.nn.Linear(torch.Size(input_shape).numel(), 8), snn.LIF(0.3)
        self.out, self.head = torch.nn.Linear(8, num_classes), torch.nn.Linear(8, 1)

    def forward(self, x):
        spikes = self.lif(self.fc(x.flatten(2)))
        return self.out(spikes), self.head(spikes)

def loss(steps, labels, extras, membranes):
    penalty = extras[0].square().mean() + membranes["body.lif"].square().mean()
    return torch.nn.functional.cross_entropy(steps.mean(0), labels) + penalty
"""


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [["scheduler=OneCycleLR"], ["scheduler=plateau", "scheduler.patience=0"]])
def test_a_restart_with_pytorchs_parts_and_a_head_that_only_the_loss_uses(train, tiny, folder, torchrun, schedule):
    Path("headed.py").write_text(WITH_HEAD)
    keys = [key for key in tiny(*schedule, "trainer.epochs=5") if not key.startswith("model")]
    keys += ["+model._target_=headed.Net", "+loss._target_=headed.loss", "optimizer=Adamax", "optimizer.lr=0.5"]
    keys += ["trainer.checkpoint_minutes=0"]
    output = torchrun([[*keys, "run_dir=run"], [*keys, "run_dir=alone"]], restarts=1, fault=(18, 9))
    assert "at step 17" in output
    folder("run").assert_same_as("alone")
    assert len({row["learning_rate"] for row in folder("run").epochs()}) > 1


FROM_PYTHON = """
import json, os, time, snn, torch
from snn.train import fit

write, rank = fit.write_output, os.environ["RANK"]
fit.write_output = lambda *arguments: (time.sleep(0.3), write(*arguments))  # The first process ends last.
torch.manual_seed(0)
net, data, steps = torch.nn.Linear(3, 2), ((torch.randn(40, 3), torch.arange(40) % 2),) * 2, []
keys = {"data.batch_size": 10, "trainer.epochs": 3, "run_dir": "run"}
run = snn.fit(keys, model=net, data=data, on_step=lambda v: steps.append(v) or (rank, v["step"]) == ("1", 2))
given = snn.fit(keys | {"trainer.epochs": 0, "run_dir": "given"}, model=net, data=data)
open(f"{rank}.json", "w").write(json.dumps([steps, run.results, given.results]))
"""


@pytest.mark.slow
def test_from_python_one_process_stops_all_and_each_gets_the_results(torchrun, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(globals(), "SCRIPT", FROM_PYTHON)
    torchrun([])
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    steps, stopped, given = first
    assert (len(steps), stopped["stopped_early"], given["test_loss"]) == (2, True, stopped["test_loss"])


def test_processes_may_not_all_take_one_card(train, refusal, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert "Give device=cuda," in refusal(train, "device=cuda:1")


@pytest.mark.parametrize(
    ("nodes", "host"), [("a", "a"), ("a,b[1-2]", "a"), ("gpu[07-09,12],big", "gpu07"), ("r[1-2]n[3,4]", "r1n3")]
)
def test_a_task_of_srun_finds_its_place(monkeypatch, nodes, host):
    monkeypatch.setattr(os, "environ", STEP | {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": nodes})
    place = placement()
    assert (place.rank, place.count, place.local_rank, place.address[0]) == (3, 4, 1, host)


@pytest.mark.parametrize(
    "more",
    [{}, {"SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1"}, {"SLURM_STEP_ID": "0", "WORLD_SIZE": "1"}],
    ids=["batch script", "interactive shell", "by choice"],
)
def test_a_process_that_only_sees_the_jobs_tasks_is_alone(monkeypatch, more):
    monkeypatch.setattr(os, "environ", STEP | more)
    assert placement() == Placement()


def processes(folder):
    return results(folder)["hardware"]["processes"]


def task(environment, commands):
    os.environ.update(environment)
    torch.set_num_threads(1)
    for words in commands:
        main(["train", *words])


@pytest.mark.slow
def test_tasks_with_one_command_are_one_run_and_others_stay_apart(tiny, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks, port = [], free_port()
    for rank in ("0", "1"):
        commands = [[], ["-m", "seed=0,1", "sweep_dir=sweep"], [f"seed={rank}", f"run_dir=apart{rank}"]]
        env = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        env |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(port), **LOOPBACK}
        tasks.append(start(task, env, [tiny("trainer.epochs=1", *command) for command in commands]))
    assert exit_codes(tasks) == [0, 0]
    assert [processes(run) for run in Path("checkpoints").iterdir()] == [2]
    assert [processes(cell) for cell in Path("sweep").glob("*seed*")] == [2, 2]
    assert [processes("apart0"), processes("apart1")] == [1, 1]


@pytest.mark.slow
def test_the_manuals_batch_script_saves_and_requeues_at_the_time_limit(tiny, tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text()
    script = re.search(r"```bash\n(#!/bin/bash.*?)```", page, re.DOTALL)[1]
    script = script.replace("--nproc-per-node 4", "--nproc-per-node 2 --local-addr 127.0.0.1")
    script = script.replace("data=cifar10", " ".join(tiny("trainer.epochs=100000")))
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    Path("scontrol").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | LOOPBACK | {"PATH": path, "SLURM_JOB_ID": "7"}
    job, log = (
        subprocess.Popen(["bash", "-c", script], env=env, start_new_session=True),
        Path("checkpoints/job-7/train.log"),
    )
    try:
        while job.poll() is None and not (log.exists() and "epoch 2/" in log.read_text()):
            time.sleep(0.1)
        job.send_signal(signal.SIGUSR1)
        job.wait(120)
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGTERM)
    saved = int(re.search(r"SIGTERM: saved at step (\d+)", log.read_text())[1])
    assert folder(log.parent).checkpoint()["step"] == saved
    assert Path("asked").read_text() == "requeue 7\n"
