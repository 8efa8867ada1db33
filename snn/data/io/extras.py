"""Importing a package that only some datasets need."""

import importlib
from typing import Any

from snn.errors import InputError


def require(module: str, command: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This dataset needs {module.partition('.')[0]} ({error}). Install it: {command}") from None
