"""``make check-cuda``, with stages that need no card."""

import sys
from pathlib import Path

import pytest
import torch

from benchmarks.__main__ import parse
from benchmarks.cases import TITLES, Case
from benchmarks.networks import problem
from scripts import check_cuda
from scripts.check_cuda import Stage
from snn.cli import main
from tests.standin.library import Unavailable, build


def test_it_goes_on_after_a_failure_and_reports_each_stage(tmp_path):
    stages = [
        Stage("broken", ["timeit", "raise KeyError('```')"]),
        Stage("absent", ["this"], missing="there is no data"),
        Stage("sound", ["calendar", "2000", "1"]),
    ]
    assert not check_cuda.check("# A card", stages, tmp_path)
    report = (tmp_path / "report.md").read_text()
    for part in ("# A card", "| broken | failed with status 1 |", "| absent | skipped: there", "| sound | passed |"):
        assert part in report
    assert "KeyError: '```'\n````" in report
    assert "January 2000" in report
    assert check_cuda.check("# A card", stages[1:], tmp_path)


@pytest.mark.parametrize("windows", [False, True])
def test_a_stage_that_hangs_is_stopped(tmp_path, monkeypatch, windows):
    if windows:
        (taskkill := tmp_path / "taskkill").write_text('#!/bin/sh\n[ "$1 $2 $3" = "/F /T /PID" ] && kill -9 "$4"\n')
        taskkill.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delattr("os.killpg")
    stage = Stage("slow", ["timeit", "-s", "import time", "time.sleep(600)"], limit=0.2)
    assert check_cuda.run(stage, tmp_path / "log").result == "failed: stopped after 0.2 s"


def test_its_training_commands_pass_the_schema(tmp_path, configs):
    stages = [stage for stage in check_cuda.stages(tmp_path / "a b", tmp_path, False) if "train" in stage.arguments]
    for stage in stages:
        main([word.replace("device=cuda", "device=auto") for word in stage.arguments[1:]])
    assert [config.cuda_graphs for config in configs] == [False, True, "auto"]
    assert [bool(stage.missing) for stage in stages] == [False, False, True]


def test_its_benchmarks_take_their_flags_and_cover_every_kind(tmp_path):
    stages = [stage for stage in check_cuda.stages(tmp_path, tmp_path, False) if stage.arguments[0] == "benchmarks"]
    flags = [parse(stage.arguments[1:]) for stage in stages]
    assert (stages[0].name, stages[0].limit, flags[0].peers) == ("headline", 300, ["SpikingJelly"])
    assert [kind for one in flags if "compiled" in one.peers for kind in one.kinds] == [*TITLES]
    assert all(one.device == "cuda" and not one.tiny for one in flags)
    assert problem(Case("long", device="cuda:0")).x.shape[:2] == (256, 256)


@pytest.mark.slow
@pytest.mark.parametrize("name", [stage.name for stage in check_cuda.stages(Path(), Path(), True)])
def test_each_stage_passes_its_rehearsal(tmp_path, name):
    try:
        build()
    except Unavailable as reason:
        pytest.skip(str(reason))
    pytest.importorskip("spikingjelly")
    (stage,) = (stage for stage in check_cuda.stages(tmp_path, Path("data").resolve(), True) if stage.name == name)
    if stage.missing:
        pytest.skip(stage.missing)
    outcome = check_cuda.run(stage._replace(limit=3600), tmp_path / "log")
    assert outcome.result == "passed", outcome.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_without_a_card_it_says_so_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check_cuda", "--output", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match=r"error: .*CUDA"):
        check_cuda.main()
    assert not (tmp_path / "out").exists()
