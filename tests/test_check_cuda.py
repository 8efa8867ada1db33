"""``make check-cuda``, with stages that need no card."""

import sys

import pytest
import torch

from scripts import check_cuda
from scripts.check_cuda import Stage
from snn.cli import main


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


def test_a_stage_that_hangs_is_stopped(tmp_path):
    stage = Stage("slow", ["timeit", "-s", "import time", "time.sleep(600)"])
    assert check_cuda.run(stage, tmp_path / "log", limit=0.2).result == "failed: stopped after 0.2 s"


def test_its_training_commands_pass_the_schema(tmp_path, configs):
    stages = [stage for stage in check_cuda.stages(tmp_path / "a b", tmp_path, False) if "train" in stage.arguments]
    for stage in stages:
        main([word.replace("device=cuda", "device=auto") for word in stage.arguments[1:]])
    assert [config.cuda_graphs for config in configs] == [False, True, False]
    assert [bool(stage.missing) for stage in stages] == [False, False, True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_without_a_card_it_says_so_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check_cuda", "--output", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match=r"error: .*CUDA"):
        check_cuda.main()
    assert not (tmp_path / "out").exists()
