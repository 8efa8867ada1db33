"""A command that is called inside somebody's interpreter leaves it as it was."""

import logging
import os
import sys
import warnings
from pathlib import Path

import hydra
import torch

from snn.cli import main


def test_commands_run_beside_a_hydra_program_and_change_no_state(train, tmp_path, capsys):
    def state():
        loggers = [logging.getLogger(name) for name in (None, "snn", "hydra")]
        logs = [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers]
        return logs, list(sys.path), list(sys.argv), dict(os.environ), torch.get_rng_state().tolist()

    train("trainer.epochs=1", run_dir="imports")  # Libraries set variables and filters of their own, once.
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    logging.root.addHandler(handler := logging.FileHandler("theirs.log", "w"))
    try:
        with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
            before, filters = state(), list(warnings.filters)
            train("-m", "trainer.epochs=1", "+surrogate._target_=snn.surrogate.Triangle", "sweep_dir=s", run_dir=None)
            main(["eval", "imports", "encoder=poisson"])
            assert (state(), warnings.filters) == (before, filters)
            assert hydra.compose("theirs").answer == 42
        logging.warning("still open")
    finally:
        logging.root.removeHandler(handler)
        handler.close()
    assert Path("theirs.log").read_text() == "still open\n"
    assert "Launching 1 jobs" in capsys.readouterr().out
