"""The benchmark from end to end, at a tiny size. No test looks at a time."""

import os
import sys
from dataclasses import replace

import pytest

from benchmarks import results
from benchmarks.__main__ import main
from benchmarks.cases import MEMOPT, PYTORCH, SNN, Case, Contender
from benchmarks.race import race

CASE = Case("adaptive", "adaptive", 10, 2, 8, rounds=2, heats=1)


@pytest.fixture(autouse=True)
def _default_malloc(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)


def test_a_run_saves_its_turns_and_renders_them_again(tmp_path):
    output = ["--output", str(tmp_path)]
    main(["--tiny", "--only", "infer", "--peers", "plain PyTorch", "--precision", "fp32", "--device", "cpu", *output])
    (saved,) = results.load(tmp_path / "benchmark.json")
    assert {row.name: list(row.heats) for row in saved.rows} == {
        "snn": ["default"],
        "snn, command line": ["tuned"],
        "plain PyTorch": ["default", "tuned"],
    }
    assert all(len(row.turns) == 2 for row in saved.rows)
    assert saved.rows[2].tensors > 4 * 4 * 8 * 32 * 32 * 4  # the first layer's spikes
    assert saved.rows[1].resident is None
    text = (tmp_path / "benchmark.md").read_text(encoding="utf-8")
    assert "VGG9-BNTT inference" in text
    (tmp_path / "benchmark.md").unlink()
    main(["--render", *output])
    assert (tmp_path / "benchmark.md").read_text(encoding="utf-8") == text


def test_only_finalists_go_on_and_a_failed_peer_is_reported():
    plain = replace(PYTORCH[0], mallocs=(False,))
    broken = Contender("JAX", "JAX", "jax", mallocs=(False,))
    rows = race(replace(CASE, finalists=1), [plain, plain]).rows
    assert sorted(len(row.turns) for row in rows) == [0, 2]
    (row,) = race(replace(CASE, batch=-1), [broken]).rows
    assert row.error == "JAX failed"


def test_a_card_gets_no_tuned_malloc():
    contenders = replace(CASE, kind="train", device="cuda:1").contenders
    assert {one.mallocs for one in contenders} == {(False,)}
    assert {SNN.name, MEMOPT.name} <= {one.name for one in contenders}


def test_refusals(tmp_path, monkeypatch):
    arguments = ["--only", "adaptive", "--output", str(tmp_path)]
    (tmp_path / "benchmark.json").write_text('{"cases": []}')
    with pytest.raises(SystemExit, match="holds no results"):
        main([*arguments, "--peers"])
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(SystemExit, match="jax is not installed"):
        main([*arguments, "--peers", "JAX"])
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1")
    with pytest.raises(SystemExit, match="Unset MALLOC_TRIM_THRESHOLD_"):
        main(arguments)
