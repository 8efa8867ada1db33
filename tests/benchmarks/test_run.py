"""The benchmark from end to end, at a tiny size. No test looks at a time."""

import os
import sys

import pytest

from benchmarks.__main__ import main, saved
from benchmarks.cases import Case
from benchmarks.race import race
from benchmarks.worker import Contender


@pytest.fixture(autouse=True)
def _default_malloc(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)


def test_a_run_saves_its_turns_and_writes_its_tables_again(tmp_path):
    output = ["--device", "cpu", "--output", str(tmp_path), "--peers", "loop"]
    main(["--tiny", "--kinds", "small", "--seeds", "3", "--rounds", "2", *output])
    (result,) = saved(tmp_path / "benchmark.json")
    assert result.case == Case("small", 3, tiny=True)
    assert [(row.name, len(row.heats), len(row.turns)) for row in result.rows] == [("snn", 0, 2), ("loop", 2, 2)]
    assert result.rows[1].tensors > 4 * 3 * 8 * 4  # the first layer's spikes
    text = (tmp_path / "benchmark.md").read_text(encoding="utf-8")
    assert "| A small network | 8-8-8, T=4, batch 3 | loop |" in text
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "benchmark.md").unlink()
    main(["--kinds", *output])
    assert (tmp_path / "benchmark.md").read_text(encoding="utf-8") == text


@pytest.mark.slow
def test_a_peer_that_fails_or_compiles_too_long_is_reported():
    assert race(Case("small", batch=-1), [Contender("loop")], 2, None, "").rows[0].error == "failed"
    assert race(Case("small"), [Contender("compiled")], 2, 0, "").rows[0].error == "took over 0 s to start"


@pytest.mark.slow
def test_a_checkout_gets_its_own_snn(tmp_path, capfd):
    (tmp_path / "snn").mkdir()
    (tmp_path / "snn" / "__init__.py").write_text("raise SystemExit('the other snn')")
    assert race(Case("small"), [Contender("other", tmp_path)], 2, None, "").rows[0].error == "failed"
    assert "the other snn" in capfd.readouterr().err


def test_refusals(tmp_path, monkeypatch):
    arguments = ["--kinds", "adaptive", "--output", str(tmp_path), "--peers"]
    (tmp_path / "benchmark.json").write_text('{"cases": []}')
    with pytest.raises(SystemExit, match="holds no results"):
        main(arguments)
    with pytest.raises(SystemExit, match="is no checkout of snn"):
        main([*arguments, "--checkouts", str(tmp_path)])
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(SystemExit, match="jax is not installed"):
        main([*arguments, "JAX"])
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1")
    with pytest.raises(SystemExit, match="Unset MALLOC_TRIM_THRESHOLD_"):
        main(arguments)
