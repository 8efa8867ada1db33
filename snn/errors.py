"""The errors that commands print without a traceback, and the checks of a user's values."""

import difflib
import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real


class InputError(ValueError):
    """A bad argument, key or file. Its message gives the cause and the cure, so commands print it alone.

    Attributes:
        key: The argument or config key with which the message begins, if it does.
    """

    def __init__(self, message: str = "", *, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class UnknownKey(InputError):
    """The chosen options have no such ``key``."""


class NotFiniteError(ArithmeticError):
    """A model gave a NaN or an infinity."""


def check_range(
    name: str, value: float, low: float = -math.inf, high: float = math.inf, *, exclude_low: bool = False
) -> None:
    """Refuse anything but a finite number from ``low`` to ``high``."""
    left = "(" if exclude_low or low == -math.inf else "["
    right = ")" if high == math.inf else "]"
    _check_number(name, value, f"a plain number in {left}{low:g}, {high:g}{right}")
    if math.isfinite(value) and low <= value <= high and not (exclude_low and value == low):
        return
    raise InputError(f"{name}={value!r} is out of range: give a number in {left}{low:g}, {high:g}{right}.", key=name)


def check_positive(name: str, value: float) -> None:
    check_range(name, value, 0, exclude_low=True)


def check_count(name: str, value: object) -> None:
    _check_number(name, value, "a plain whole number, 1 or more")
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name}={value!r} is out of range: give a whole number, 1 or more.", key=name)


def _check_number(name: str, value: object, wanted: str) -> None:
    if not isinstance(value, Real):
        raise InputError(
            f"{name}={reprlib.repr(value)} is of the type {type(value).__name__}: give {wanted}.", key=name
        )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value} is not an option. {suggest(str(value), choices)}", key=name)


def suggest(word: str, choices: Collection[str], *, list_all: bool = True) -> str:
    """A sentence with the valid name nearest to ``word``. When none is near, it lists them all or is empty."""
    lowered = word.lower()
    near = difflib.get_close_matches(lowered, choices, n=1, cutoff=0.7) or [c for c in choices if c.startswith(lowered)]
    if near:
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(sorted(choices))}." if list_all and choices else ""
