"""The commands."""

import ctypes
import gc
import os
import pkgutil
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from snn import __version__
from snn.errors import InputError, NotFiniteError, suggest

_COMMANDS = {
    "train": ("train:main", "train a model, continue a run, or run a sweep"),
    "eval": ("eval:main", "score a run on the test set, and analyse it"),
    "predict": ("predict:main", "predict for images, sounds, tables or arrays"),
    "report": ("writing:report", "turn the runs of a sweep into tables and figures"),
    "convert": ("writing:convert", "turn a run without spikes into a spiking one (ANN-to-SNN)"),
    "quantize": ("writing:quantize", "give a run weights of a few bits, or make it an integer network"),
    "export": ("writing:export", "write a run's model as ONNX, torch.export, NIR or C"),
    "doctor": ("doctor:main", "check this installation's kernels on each device"),
}
"""Each with its function, which is imported only to run it, and its help."""
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # the parameters of mallopt


def __getattr__(name: str) -> Callable[..., None]:
    """``main`` is ``run`` for other programs. Importing it loads PyTorch, before they fork or limit their memory."""
    if name != "main":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    pkgutil.resolve_name("snn.isolation")
    return run


def run(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in a short message and exit status 2, and a failed run in 1."""
    if argv is None:  # Otherwise the process is the caller's.
        keep_freed_memory()
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            lines = [f"  {name:10}{text}" for name, (_, text) in _COMMANDS.items()]
            print("usage: snn COMMAND [--help]\n", *lines, sep="\n")
        elif command == "--version":
            print(f"snn {__version__}")
        elif command in _COMMANDS:
            with _importing() if argv is None else nullcontext():
                function = pkgutil.resolve_name(f"snn.cli.{_COMMANDS[command][0]}")
            with pkgutil.resolve_name("snn.isolation:state_kept")():
                function(arguments)
        else:
            raise InputError(f"{command} is not a command. {suggest(command, _COMMANDS)}")
    except (InputError, NotFiniteError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@contextmanager
def _importing() -> Iterator[None]:
    """The garbage collector would go through all of PyTorch's objects again and again, and find nothing to free."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and the next step then faults in every page of it anew.

    The setting holds for the whole process, so only a process of our own may make it.
    """
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)
