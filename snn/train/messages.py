"""A run's lines for people, on the console and in its folder."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from snn.runs.folder import LOG


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Above the progress bar, and at once, as a scheduler's log is read while the job runs."""
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(f"{'warning: ' if warning else ''}{record.getMessage()}", stream)
        stream.flush()


@contextmanager
def handling(handler: logging.Handler, name: str = "snn") -> Iterator[None]:
    logger = logging.getLogger(name)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()


def log_to_console(enabled: bool = True) -> Any:
    return handling(_Console() if enabled else logging.NullHandler())


def log_to_file(folder: Path) -> Any:
    handler = logging.FileHandler(folder / LOG, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    return handling(handler)
