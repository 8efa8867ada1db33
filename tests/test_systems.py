"""Windows and macOS, as far as Linux can imitate what they are documented to do."""

import errno
import importlib.util
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from snn import files
from snn.cli import main
from snn.ops import backend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds the open files in /proc")


def is_open(path):
    """The file, or any in the folder, in this process."""
    own = Path(os.path.realpath(path))
    return any(Path(os.path.realpath(link)).is_relative_to(own) for link in Path("/proc/self/fd").iterdir())


def refuse(number, path):
    error = PermissionError(errno.EACCES, "Access is denied", str(path))
    error.winerror = number
    raise error


@pytest.fixture
def windows(monkeypatch):
    """Its rules for files. Returns a list of files, of which one is closed whenever ``snn`` waits."""
    opened, brief = io.open, []

    def checked_open(path, mode="r", buffering=-1, encoding=None, *more, **options):
        if not isinstance(path, int) and str(path).endswith(".lock") and is_open(path):
            raise PermissionError(errno.EACCES, "Permission denied")  # Locks are mandatory.
        if "b" not in mode and encoding in (None, "locale"):
            encoding = "cp1252"
        return opened(path, mode, buffering, encoding, *more, **options)

    def guarded(change):
        def call(*paths, **options):
            for path in () if options else paths:
                assert not re.search(r'[<>:"|?*]|[. ]$', Path(path).name)
                if is_open(path):
                    refuse(32 if path is paths[0] else 5, path)
            if change.__name__ == "rename" and os.path.lexists(paths[1]):
                raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists")
            return change(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    for name in ("sysconf", "sched_getaffinity", "killpg", "fork"):
        monkeypatch.delattr(os, name)
    for name in ("SIGUSR1", "SIGUSR2", "SIGKILL"):
        monkeypatch.delattr(signal, name)
    monkeypatch.setattr(io, "open", checked_open)
    monkeypatch.setattr("builtins.open", checked_open)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda _: brief and brief.pop().close()))
    return brief


def test_a_run_trains_stops_resumes_and_is_scored(train, windows, before_step, folder, capsys):
    name = "läufe 神経"
    before_step(7, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(run_dir=name)
    # A virus scanner has the checkpoint open for a moment.
    windows.extend(Path(name, "last.pt").open("rb") for _ in range(3))  # noqa: SIM115
    assert train(run_dir=name)["epochs"] == 2
    main(["eval", name])
    output = capsys.readouterr().out
    assert "at step 7" in output
    assert f'--logdir "{name}"' in output
    assert not windows


def test_a_sweep_runs(train, windows):
    train("-m", "seed=0,1", "trainer.epochs=1", "sweep_dir=sweep", run_dir=None)
    assert sorted(path.parent.name for path in Path("sweep").glob("*/results.json")) == ["seed-0", "seed-1"]


def test_a_second_run_is_told_that_the_folder_is_in_use(train, windows, refusal):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "in use by another run" in refusal(train)


def test_a_run_that_never_began_leaves_no_folder(train, windows, refusal):
    assert "none.npz" in refusal(train, "data=arrays", "data.root=none.npz", "timesteps=2", run_dir=None)
    assert not list(Path().glob("checkpoints/*"))


def test_a_spreadsheet_that_holds_the_metrics_costs_no_training(train, windows, before_step, refusal, folder):
    held = []
    before_step(1, lambda _: held.append(Path("run/metrics.csv").open("rb")))  # noqa: SIM115
    assert "metrics.csv is read-only, or open in another program" in refusal(train, status=1)
    assert folder("run").checkpoint()["step"] == 10
    held.pop().close()
    train()
    assert [row["epoch"] for row in folder("run").epochs()] == [1, 2]


def test_elsewhere_a_refusal_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(files, "time", None)
    with pytest.raises(PermissionError, match="Access is denied"):
        files.patiently(lambda path: refuse(None, path), Path("a"))


@pytest.mark.parametrize(
    ("system", "text", "word"),
    [
        ("win32", r"C:\runs\seed-0+v2", r"C:\runs\seed-0+v2"),
        ("win32", r"my runs\a&b", r'"my runs\a&b"'),
        ("win32", 'key="a"', '"key=""a"""'),
        ("linux", "my runs/$a", "'my runs/$a'"),
    ],
)
def test_a_command_is_quoted_for_the_systems_shell(monkeypatch, system, text, word):
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform=system))
    assert files.shell_word(text) == word


@pytest.mark.parametrize("path", [r"C:\Users\Ann Lee\new\runs", r"\\server\share\runs", "runs\\"])
def test_a_path_keeps_its_backslashes(configs, path):
    main(["train", f"run_dir={path}"])
    assert configs[0].run_dir == path


@pytest.mark.parametrize(("system", "wheel"), [("win32", "triton-windows"), ("linux", "triton")])
def test_the_advice_names_a_triton_that_the_system_has(monkeypatch, system, wheel):
    monkeypatch.setattr(backend, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert backend._unavailable("triton", torch.device("cuda")).endswith(f"(pip install {wheel})")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "cpu"),
    [
        ("arm64-apple-darwin", "apple-m1"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1"),
        ("x86_64-pc-windows-msvc-elf", "haswell"),
    ],
)
def test_the_kernels_of_a_run_compile_for_other_systems(tiny, tmp_path, triple, cpu):
    """In a process of its own, which has compiled none yet, and which LLVM may end."""
    arguments = [triple, cpu, *tiny("model=vgg9_bntt", "model.width=0.25", "trainer.epochs=1", "run_dir=run")]
    done = subprocess.run([sys.executable, "-c", CROSS, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("compiled for") > 3


# Each kernel is written as for that processor, compiled for it, and then run on this one.
CROSS = """
import sys
from llvmlite import binding
from snn.cli import main
from snn.ops.cpu import emitter, native

triple, cpu, *arguments = sys.argv[1:]
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
own, make = native.processor, native.Kernel.__init__
emitter.processor = other = lambda: (triple, cpu, "")

def both(self, source, names, quick):
    native.processor = other
    print(len(native._compile(source, native._FEW_PASSES if quick else ())), "bytes compiled for", cpu)
    native.processor = own
    make(self, source, names, quick)

native.Kernel.__init__ = both
main(["train", *arguments])
"""
