import logging
import os
import threading

import numpy as np
import pytest
import torch

from snn import hardware
from snn.data.dataset import Stream
from snn.errors import InputError


@pytest.mark.parametrize(
    ("capability", "name", "chosen", "level", "cure"),
    [
        ((7, 5), "auto", "fp32", "INFO", "precision=fp16"),
        ((7, 5), "bf16", "bf16", "WARNING", "precision=fp16"),
        ((7, 5), "fp16", "fp16", None, None),
        ((7, 5), "fp32", "fp32", None, None),
        ((6, 1), "auto", "fp32", None, None),
        ((6, 1), "bf16", "bf16", "WARNING", "precision=fp32"),
        ((8, 0), "auto", "bf16", None, None),
        ((8, 0), "bf16", "bf16", None, None),
    ],
)
def test_a_card_without_bf16_is_told_what_to_use(monkeypatch, caplog, capability, name, chosen, level, cure):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla")
    with caplog.at_level(logging.INFO, "snn"):
        assert hardware.precision_again({}, name, torch.device("cuda", 0)) == chosen
    said = [(record.levelname, cure in record.message, "Tesla" in record.message) for record in caplog.records]
    assert said == ([(level, True, True)] if level else [])


CU130 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CU126 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


@pytest.mark.parametrize(
    ("build", "capability", "cure"),
    [
        (CU130, (7, 0), "cu126"),
        (CU130, (6, 0), "cu126"),
        (CU130, (7, 5), None),
        (CU130, (8, 9), None),
        (CU126, (6, 1), None),
        (CU126, (12, 0), "a newer CUDA"),
        (f"{CU126} compute_90", (12, 0), None),
        ("sm_90a", (9, 0), None),
        ("gfx90a gfx942", (9, 4), None),
    ],
)
@pytest.mark.parametrize("name", ["auto", "cuda:0"])
def test_a_card_that_the_build_has_no_kernels_for_is_refused(monkeypatch, name, build, capability, cure):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "Tesla"}
    for function, answer in (answers | {"get_arch_list": build.split(), "get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    if cure is None:
        assert hardware.choose_device(name) == torch.device("cuda:0")
    else:
        with pytest.raises(InputError, match=f"Tesla .*{cure}"):
            hardware.choose_device(name)
    assert hardware.choose_device("cpu") == torch.device("cpu")


def test_on_a_mac_auto_is_the_cpu_and_mps_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert hardware.choose_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match=r"device=mps is not supported.*Give device=cpu"):
        hardware.choose_device("mps")


@pytest.mark.parametrize(
    ("more", "options", "searches"),
    [({}, (), True), ({}, ("deterministic=true",), False), ({"lengths": 1 + np.arange(20) % 3}, (), False)],
)
def test_cudnn_searches_only_where_shapes_repeat(train, before_step, more, options, searches):
    arrays, seen = {"x": np.random.default_rng(0).normal(size=(20, 3, 2)), "y": np.arange(20) % 2, **more}, []
    np.savez("a.npz", **{f"{name}_{split}": arrays[name] for name in arrays for split in ("train", "test")})
    before_step(1, lambda _: seen.append(torch.backends.cudnn.benchmark))
    train("data=arrays", "data.root=a.npz", "data.layout=NTF", "timesteps=3", "backend=reference", *options)
    assert seen == [searches]
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("affinity", [True, False], ids=["Linux", "elsewhere"])
@pytest.mark.parametrize(("processes", "threads"), [(None, 1), ("1", 1), ("2", 4), ("16", 1)])
def test_torchruns_processes_share_the_cores_out_to_decode(monkeypatch, affinity, processes, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 64 if affinity else 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    if not affinity:
        monkeypatch.delattr(os, "sched_getaffinity")
    if processes:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", processes)
    together, readers = threading.Barrier(threads, timeout=60), set()

    def read(row):
        together.wait()
        readers.add(threading.get_ident())
        return torch.tensor(row)

    assert Stream(read, torch.arange(16), (), torch.int64, threaded=True).load().tolist() == list(range(16))
    assert len(readers) == threads
