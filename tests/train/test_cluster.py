"""Tasks that a scheduler starts, as real processes with its variables."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from snn.cluster import Placement, placement

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
STEP = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}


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
    return json.loads(Path(folder, "results.json").read_text())["hardware"]["processes"]


def test_tasks_with_one_command_are_one_run_and_others_stay_apart(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "import json, sys\nfrom snn.cli import main\nfor words in json.loads(sys.argv[1]): main(['train', *words])"
    tasks = []
    for rank in ("0", "1"):
        commands = [[], ["-m", "seed=0,1", "sweep_dir=sweep"], [f"seed={rank}", f"run_dir=apart{rank}"]]
        env = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        env |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(port), **LOOPBACK}
        words = json.dumps([tiny("trainer.epochs=1", *command) for command in commands])
        tasks.append(subprocess.Popen([sys.executable, "-c", script, words], env=os.environ | env))
    try:
        assert [task.wait(300) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    assert [processes(run) for run in Path("checkpoints").iterdir()] == [2]
    assert [processes(cell) for cell in Path("sweep").glob("*seed*")] == [2, 2]
    assert [processes("apart0"), processes("apart1")] == [1, 1]


def test_the_manuals_batch_script_saves_and_requeues_at_the_time_limit(tiny, tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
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
