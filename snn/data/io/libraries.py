"""Calling the dataset classes of torchvision and Tonic, which find and download their files by themselves."""

import hashlib
import inspect
import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from snn.data.frames import cache_folder
from snn.data.io.download import STALL_SECONDS
from snn.errors import InputError, suggest

SUPPLIED = {"root", "save_to", "train", "download", "loader", "kwargs", "transform", "target_transform", "transforms"}


def find_class(library: Any, name: str, excluded: Collection[str]) -> Any:
    """The class in ``library`` that is called ``name``. Those in ``excluded`` have no class for each sample."""
    names = {
        key.lower(): key for key in library.__all__ if inspect.isclass(getattr(library, key)) and key not in excluded
    }
    if name in excluded:
        raise InputError(f"data.dataset={name} is no classification dataset. Choose from: {', '.join(names.values())}.")
    if name.lower() not in names:
        raise InputError(f"data.dataset={name} is not in {library.__name__}. {suggest(name, names)}")
    return getattr(library, names[name.lower()])


def split_arguments(cls: type, options: Mapping[str, Any], test: str | None = "test") -> list[dict[str, Any]]:
    """The arguments for the training split, then those for the test split if the dataset has one to use."""
    takes = parameters(cls)
    if unknown := [key for key in options if key not in takes - SUPPLIED]:
        cure = suggest(unknown[0], takes - SUPPLIED) or "Leave it out."
        raise InputError(f"data.options.{unknown[0]} is no option of {cls.__name__}. {cure}")
    for key, parameter in list(inspect.signature(cls).parameters.items())[1:]:
        if key not in options and parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            raise InputError(f"data.dataset={cls.__name__} needs its {key}: give +data.options.{key}=VALUE.")
    if "train" in takes:
        return [{**options, "train": True}, {**options, "train": False}]
    if "split" not in takes or test is None:
        return [dict(options)]
    if options.get("split") == test:
        raise InputError(f"data.options.split={test} would train on the test split of {cls.__name__}: leave it out.")
    return [dict(options), {**options, "split": test}]


def parameters(cls: type) -> set[str]:
    """The arguments that ``cls`` takes, with those that it passes on to its base class."""
    own = inspect.signature(cls).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    return set(own) | (parameters(cls.__mro__[1]) if passes_on else set())


@contextmanager
def download_guard(cls: type, root: Path) -> Iterator[None]:
    """One process at a time, no endless wait for a server, and an error that says what to do."""
    lock = cache_folder() / f"download-{hashlib.sha256(ascii((cls.__name__, root)).encode()).hexdigest()[:24]}.lock"
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALL_SECONDS)  # Neither library sets one, or takes one.
    try:
        with FileLock(lock):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        urls = [url for key, url in inspect.getmembers(cls) if "url" in key.lower() and isinstance(url, str)]
        raise InputError(
            f"Cannot load or download {cls.__name__} under data.root={root}: {str(error).strip().rstrip('.')}.\n"
            "Check data.options and the network, or set data.root to a folder that has the library's own copy."
            + "".join(f"\n  {url}" for url in urls)
        ) from error
    finally:
        socket.setdefaulttimeout(before)
