"""The cells of a sweep: a name for each, and a GPU for each that is running."""

import dataclasses
import hashlib
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from snn.config.schema import Config
from snn.errors import InputError
from snn.hardware import choose_device
from snn.registry import PARTS
from snn.runs.ownership import locked

_LONGEST = 160  # characters; most file systems allow 255 bytes
_LONGEST_VALUE = 32
_CURE = "Give another sweep_dir"


def cell_name(overrides: Mapping[str, object], neutral: Collection[str]) -> str:
    """A name such as ``neuron.threshold-0.5+seed-0``. It depends on the values alone, not on their order.

    It has no ``,`` or ``=``, so that it can be given to ``run_dir`` and ``init_from`` with no quotes.
    """
    pairs = sorted((key, _lowered(str(value))) for key, value in overrides.items() if key not in neutral)
    plain = [(re.sub(r"[^\w.]", "_", key), re.sub(r"[^a-z0-9_.-]+", "_", value.lower())) for key, value in pairs]
    name = "+".join(f"{key}-{value}" for key, value in plain) or "default"
    if plain == pairs and len(name) <= _LONGEST:
        return name
    if len(name) > _LONGEST:  # The ends of keys and of paths say the most.
        name = "+".join(f"{key.rpartition('.')[2]}-{value[-24:]}" for key, value in plain)
    return f"{name[: _LONGEST - 9]}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]}"


def short_name(values: Mapping[str, object]) -> str:
    """A name such as ``neuron-lif+seed-0``. It is only for people, and two cells may ask for the same."""
    words = []
    for key, value in sorted(values.items()):
        text = _lowered(str(value)).lower()
        text = text.rpartition(".")[2] if key in PARTS else text  # A user's class needs no module.
        text = re.sub(r"[^a-z0-9_.-]+", "_", text)[-_LONGEST_VALUE:].strip("_.")  # The end of a path says the most.
        words.append(f"{re.sub(r'[^A-Za-z0-9_.]', '_', key)}-{text or 'none'}")
    return "+".join(words)[:_LONGEST]


def _lowered(value: str) -> str:
    return {"True": "true", "False": "false", "None": "null"}.get(value, value)


@contextmanager
def free_device(folder: Path, devices: Sequence[int]) -> Iterator[int]:
    """One of ``devices`` that no other cell of the sweep in ``folder`` holds. It waits for one."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        for slot, device in enumerate(devices):  # A device that is listed twice takes two cells.
            try:
                lock = locked(folder / f".device-{slot}.lock", _CURE).acquire(timeout=0)
            except Timeout:
                continue
            with lock:
                yield device
            return
        time.sleep(0.2)


@contextmanager
def own_device(config: Config) -> Iterator[Config]:
    """With ``devices``, the config on one of them, which no other cell has meanwhile."""
    if not config.devices:
        yield config
        return
    if config.sweep_dir is None or config.device not in ("auto", "cuda"):
        raise InputError("devices shares GPUs among the cells of a sweep. For one run, give device=cuda:N.")
    for index in config.devices:
        choose_device(f"cuda:{index}")
    with free_device(Path(config.sweep_dir).expanduser(), config.devices) as index:
        yield dataclasses.replace(config, device=f"cuda:{index}")
