"""The manual's page on Python runs, and its search prunes."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_page_runs(monkeypatch):
    optuna = pytest.importorskip("optuna")
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    names = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)

    study, report = names["study"], names["page"].read_text("utf-8")
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    assert 0 < len(pruned) == report.count("Unfinished: ")
    assert not list(Path("runs/search").glob("*/error.txt"))
    assert f"has the highest validation accuracy, {study.best_value:.2%}" in report
    assert f"{study.best_params['lr']:.3g}" in report
