"""The CPU's machine code on disk."""

import multiprocessing
import os
from pathlib import Path

import llvmlite
import pytest
import torch

import snn
from snn.ops.cpu import native, scan_kernels
from snn.ops.cpu.emitter import Emitter


def filled(number=2.0):
    """What a new kernel writes, which is to write ``number``."""
    code, out = Emitter(torch.float32), torch.zeros(1)
    code.array("out").store(code.constant(number, 1))
    code.compile()(1, {"out": out})
    return out.item()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SNN_KERNEL_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiled(monkeypatch):
    calls, original = [], native._compile
    monkeypatch.setattr(native, "_compile", lambda *args: calls.append(None) or original(*args))
    return calls


def test_a_kernel_is_compiled_once(compiled, cache):
    assert [filled(2.0), filled(3.0), filled(2.0), filled(3.0)] == [2, 3, 2, 3]
    assert len(compiled) == len(list(cache.iterdir())) == 2


def test_it_lies_in_the_users_cache_by_default(tmp_path, monkeypatch):
    monkeypatch.delenv("SNN_KERNEL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    filled()
    assert len(list(tmp_path.glob("snn/kernels/*.kernel"))) == 1


def test_a_changed_neuron_gets_its_own_kernel(compiled):
    def run(function):
        class Mine(snn.StepNeuron):
            def step(self, x, state):
                return function(x), x, state

        scan_kernels.forward.cache_clear()  # as in a new process
        scan_kernels._forward.cache_clear()
        return Mine(backend="cpu")(torch.full((1, 1), -3.0)).item()

    assert [run(torch.abs), run(torch.square), run(torch.abs)] == [3, 9, 3]
    assert len(compiled) == 2


@pytest.mark.parametrize("other", ["processor", "features", "version"])
def test_another_processor_or_compiler_shares_no_entry(compiled, monkeypatch, other):
    filled()
    triple, name, features = native.processor()
    if other == "version":
        monkeypatch.setattr(llvmlite, "__version__", "0.0")
    else:
        changed = (triple, "generic", features) if other == "processor" else (triple, name, "")
        monkeypatch.setattr(native, "processor", lambda: changed)
    assert (filled(), len(compiled)) == (2, 2)


DAMAGES = {
    "empty": lambda whole, _: b"",
    "cut short": lambda whole, _: whole[:-9],
    "one bit": lambda whole, _: whole[:100] + bytes([whole[100] ^ 1]) + whole[101:],
    "another kernel": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_replaced(compiled, cache, damage):
    filled()
    (entry,) = cache.iterdir()
    filled(3.0)
    (other,) = set(cache.iterdir()) - {entry}
    entry.write_bytes(DAMAGES[damage](entry.read_bytes(), other.read_bytes()))
    assert [filled(), filled(), len(compiled)] == [2, 2, 3]


@pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
def test_an_entry_that_others_could_have_written_is_not_run(compiled, cache, monkeypatch):
    umask = os.umask(0)
    try:
        assert [filled(), filled(), len(compiled)] == [2, 2, 1]
    finally:
        os.umask(umask)
    (entry,) = cache.iterdir()
    for count, mode in enumerate((0o664, 0o646), 2):
        entry.chmod(mode)
        assert (filled(), len(compiled)) == (2, count)
    status = entry.stat()
    monkeypatch.setattr(os, "fstat", lambda _: os.stat_result((*status[:4], os.geteuid() + 1, *status[5:])))
    assert (filled(), len(compiled)) == (2, 4)


def fail(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize("fault", ["a file in its place", "read-only", "full", "no home"])
def test_a_cache_that_cannot_be_written_only_costs_time(compiled, cache, monkeypatch, fault):
    if fault == "a file in its place":
        cache.touch()
    elif fault == "no home":
        for name in ("SNN_KERNEL_CACHE", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(Path, "home", fail(RuntimeError()))
    else:  # File modes do not stop root.
        monkeypatch.setattr("tempfile.mkdtemp" if fault == "read-only" else "pathlib.Path.replace", fail(OSError()))
    assert [filled(), filled(), len(compiled)] == [2, 2, 2]
    assert not cache.is_dir() or not list(cache.iterdir())


def test_a_read_only_cache_still_serves(compiled, monkeypatch):
    filled()
    monkeypatch.setattr("tempfile.mkdtemp", fail(PermissionError()))
    assert (filled(), len(compiled)) == (2, 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_side_by_side_share_it(compiled, cache):
    numbers = [float(number) for number in range(4) for _ in range(3)]
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert pool.map(filled, numbers, chunksize=1) == numbers
    assert len(list(cache.iterdir())) == 4
    assert (filled(3.0), len(compiled)) == (3, 0)
