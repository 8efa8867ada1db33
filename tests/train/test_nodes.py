"""Two torchrun launchers on loopback as two hosts, each with a working directory and caches of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback")]

# One parameter gets no gradient.
NEURON = """
import torch
import snn

class Idle(snn.LIF):
    def __init__(self, **options):
        super().__init__(**options)
        self.idle = torch.nn.Parameter(torch.ones(1))
"""
# The doomed node waits in its eighth step, for the test to kill it.
SCRIPT = """
import os, pathlib, sys, time
from snn.cli import main
from snn.train.step import TrainingStep

def run(self, batches, count, number, factor, step=TrainingStep.run):
    if number == 8 and "DOOMED" in os.environ:
        pathlib.Path("pid").write_text(str(os.getpid()))
        os.rename("pid", os.environ["DOOMED"])
        time.sleep(600)
    step(self, batches, count, number, factor)

TrainingStep.run = run
main(["train", *sys.argv[1:]])
"""
RUN = ("neuron._target_=idle.Idle", "encoder=poisson", "trainer.checkpoint_minutes=0", "trainer.epochs=2")


class Cluster:
    def __init__(self, root, tiny):
        self.root, self.tiny, self.launchers, self.pid = root, tiny, [], root / "doomed"

    def launch(self, host, flags, *overrides, disk=None, doomed=False):
        home, work = self.root / host, self.root / (disk or host) / "work"
        for path in (home / "tmp", work):
            path.mkdir(parents=True, exist_ok=True)
        (work / "idle.py").write_text(NEURON)
        (work / "worker.py").write_text(SCRIPT)
        own = {"XDG_CACHE_HOME": home / "cache", "SNN_KERNEL_CACHE": home / "kernels", "TMPDIR": home / "tmp"}
        env = os.environ | own | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1", *flags]
        with (home / "output").open("a") as output:
            launcher = subprocess.Popen(
                [*command, "worker.py", *self.tiny(*RUN, *overrides)],
                cwd=work,
                env=env | ({"DOOMED": self.pid} if doomed else {}),
                stdout=output,
                stderr=output,
            )
        self.launchers.append(launcher)
        return launcher

    def job(self, hosts, *overrides, doomed=None):
        """As a scheduler starts it, with the nodes in this order."""
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return [
            self.launch(host, [*meeting, f"--node-rank={rank}"], *overrides, doomed=host == doomed)
            for rank, host in enumerate(hosts)
        ]

    def kill(self, launcher):
        """A host that fails takes its worker with it."""
        deadline = time.monotonic() + 300
        while not self.pid.exists():
            assert launcher.poll() is None, self.output()
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.1)
        launcher.kill()
        os.kill(int(self.pid.read_text()), signal.SIGKILL)
        self.pid.unlink()

    def finish(self, launchers, *codes):
        assert [launcher.wait(300) for launcher in launchers] == list(codes), self.output()

    def output(self):
        return "".join(path.read_text() for path in sorted(self.root.glob("*/output")))

    def close(self):
        for launcher in self.launchers:
            launcher.terminate()  # It ends its worker.
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(60)
            launcher.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def cluster(tmp_path, tiny):
    cluster = Cluster(tmp_path, tiny)
    yield cluster
    cluster.close()


@pytest.fixture
def unbroken(cluster):
    cluster.finish(cluster.job("yz", "run_dir=run"), 0, 0)
    return cluster.root / "y/work/run"


def test_without_a_shared_disk_the_node_that_has_the_checkpoint_goes_on(cluster, unbroken, folder):
    first, second = cluster.job("ab", "run_dir=run", doomed="b")
    cluster.kill(second)
    cluster.finish([first], 1)
    cluster.finish(cluster.job("ca", "run_dir=run"), 0, 0)  # Requeued, and a new host comes first.
    assert "Resuming run at step 7" in cluster.output()
    folder(cluster.root / "a/work/run").assert_same_as(unbroken)
    assert [path.parts[-3] for path in cluster.root.glob("[abc]/work/run")] == ["a"]


def test_on_a_shared_disk_a_new_host_replaces_the_first_with_no_run_dir_given(cluster, unbroken, folder):
    flags = ["--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]

    def launch(host, **options):  # They are ranked by their process ids. The one that lives on keeps the rendezvous.
        settings = f"--rdzv-conf=is_host={int(host == 'b')},keep_alive_interval=2,last_call_timeout=1"
        return cluster.launch(host, [*flags, settings], disk="shared", **options)

    first, second = launch("a", doomed=True), launch("b")
    cluster.kill(first)
    cluster.finish([second, launch("c")], 0, 0)
    (run,) = cluster.root.glob("shared/work/checkpoints/*")
    assert f"Resuming checkpoints/{run.name} at step 7" in cluster.output()
    folder(run).assert_same_as(unbroken)


def test_nodes_whose_copies_of_the_data_differ_are_refused(cluster):
    for seed, host in enumerate("ab"):
        (work := Path(cluster.root, host, "work")).mkdir(parents=True)
        x, y = np.random.default_rng(seed).normal(size=(40, 5)), np.arange(40) % 2
        np.savez(work / "own.npz", x_train=x, y_train=y, x_test=-x, y_test=y)
    cluster.finish(cluster.job("ab", "run_dir=run", "data=arrays", "data.root=own.npz"), 1, 1)
    assert "error: The processes have read different data" in cluster.output()


def test_nodes_that_round_their_features_otherwise_train_together_and_go_on(cluster):
    x, y = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 2
    for host, own in zip("ab", (x, x * (1 + 3e-7)), strict=True):
        (work := Path(cluster.root, host, "work")).mkdir(parents=True)
        np.savez(work / "own.npz", x_train=own, y_train=y, x_test=-own, y_test=y)
    keys = ("run_dir=run", "data=arrays", "data.root=own.npz", "scheduler=constant")
    cluster.finish(cluster.job("ab", *keys), 0, 0)
    cluster.finish(cluster.job("ba", *keys, "trainer.epochs=3"), 0, 0)
    assert "Resuming run" in cluster.output()
