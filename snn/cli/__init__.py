"""The commands."""

import importlib
import sys
from collections.abc import Sequence

from snn import __version__
from snn.cli.malloc import keep_freed_memory
from snn.errors import InputError, NotFiniteError, suggest

_COMMANDS = {
    "train": "train a model, continue a run, or run a sweep",
    "eval": "score a run on the test set, and analyse it",
    "predict": "predict for images, sounds, tables or arrays",
    "report": "turn the runs of a sweep into tables and figures",
    "convert": "turn a run without spikes into a spiking one (ANN-to-SNN)",
    "export": "write a run's model as ONNX, torch.export or NIR",
    "doctor": "check this installation's kernels on each device",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in a short message and exit status 2, and a failed run in 1."""
    if argv is None:  # Otherwise the process is the caller's.
        keep_freed_memory()
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: snn COMMAND [--help]\n", *(f"  {name:9}{text}" for name, text in _COMMANDS.items()), sep="\n")
        elif command == "--version":
            print(f"snn {__version__}")
        elif command in _COMMANDS:
            with importlib.import_module("snn.api.isolation").isolated():
                importlib.import_module(f"snn.cli.{command}").main(arguments)
        else:
            raise InputError(f"{command} is not a command. {suggest(command, _COMMANDS)}")
    except (InputError, NotFiniteError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
