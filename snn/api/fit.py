"""``snn.fit``: the trainer of ``snn train``, called from Python."""

import itertools
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn.config.matching import set_spec, spec_of
from snn.config.objects import read_given
from snn.errors import InputError
from snn.isolation import state_kept
from snn.limits import check_nesting
from snn.models import Network
from snn.runs.folder import read_epochs, read_results
from snn.runs.saved import open_run
from snn.runs.sweep import own_device
from snn.train.fit import CallbackError, train
from snn.train.loop import Stopped
from snn.train.start import configure

_SET_BY_THE_TRAINER = ("surrogate", "backend", "recompute")


@dataclass(frozen=True)
class Run:
    """A finished training run, as ``snn.fit`` returns it.

    Attributes:
        model: The model of the best epoch, in eval mode, with its ``classes``, ``preprocess`` and ``targets``.
        results: The contents of ``results.json``, such as ``test_accuracy``.
        history: A dict of metrics for each epoch, the rows of ``metrics.csv``.
        folder: The run folder.
    """

    model: Network = field(repr=False)
    results: dict[str, Any] = field(repr=False)
    history: list[dict[str, float]] = field(repr=False)
    folder: Path


def fit(
    config: Mapping[str, Any] | None = None,
    *,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    data: Any = None,
    on_epoch: Callable[[dict[str, float]], object] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    trust: bool = False,
) -> Run:
    """Train a model from Python, as ``snn train`` does from the command line.

    If ``run_dir`` holds an interrupted run, that run is resumed. If it holds a finished one, that run is returned.

    Args:
        config: The command line's keys, dotted or nested. The value of a config group, such as ``neuron``, is an
            option's name, or a class, a function or a ``functools.partial`` that builds the part.
        model: Your own module from ``[T, B, ...]`` to ``[T, B, K]`` or ``[B, K]``, for K outputs. It is trained in
            place, starting from its present weights. One that is trained already keeps its input and its classes.
        data: A dataset from ``snn.data.from_arrays``, a PyTorch dataset, or a ``(train, test)`` pair of PyTorch
            datasets or of ``(x, y)`` arrays.
        on_epoch: A callback that gets each epoch's metrics once the epoch is saved. If it returns ``True``, training
            stops early.
        on_step: The same after each update, with its ``step``, ``epoch``, ``loss``, ``gradient_norm`` and
            ``learning_rate``.
        trust: Whether the runs in ``finetune`` and ``teacher`` may import the code that they name.

    Returns:
        The run, with its best ``model``, its ``results``, its ``history`` and its ``folder``.

    Example:
        ```python
        run = snn.fit({"model": "mlp", "neuron": "plif", "trainer.epochs": 1, "run_dir": "runs/a"})
        print(run.results["test_accuracy"], run.history[-1])
        ```
    """
    callbacks = {name: f for name, f in (("on_epoch", on_epoch), ("on_step", on_step)) if f is not None}
    for name, callback in callbacks.items():
        if not callable(callback):
            raise InputError(f"{name} is a {type(callback).__name__}: give a function of a dict of metrics.")
    if isinstance(config, Mapping):  # The data may stand in it too, and be of any size.
        check_nesting("config", {key: v for key, v in config.items() if key != "data" or isinstance(v, Mapping)})

    def stops(callback: Callable[[dict[str, float]], object], metrics: dict[str, float]) -> bool:
        try:
            answer = callback(metrics)
        except Exception as error:
            raise CallbackError from error
        # Not any true value: a callback such as ``lambda row: file.write(...)`` returns one by accident.
        answer = answer.item() if isinstance(answer, np.bool_ | Tensor) and np.size(answer) == 1 else answer
        return answer is True

    try:
        with state_kept():
            given = read_given({} if config is None else config, model, data)
            checked = configure(given.request(trust=trust))
            with nullcontext() if given.module is None else _lent(given.module), own_device(checked) as placed:
                folder, _, changed = train(placed, **{name: partial(stops, f) for name, f in callbacks.items()})
            best = open_run(
                folder, objects=checked.objects, module=changed if given.module is None else given.module
            ).model
            history = read_epochs(folder) if checked.trainer.epochs else []
            return Run(best, read_results(folder), history, folder.absolute())
    except Stopped as stop:
        if stop.code == 128 + signal.SIGTERM:  # It was held back only to save, and now ends the process as it would.
            signal.raise_signal(signal.SIGTERM)
        raise KeyboardInterrupt from None
    except CallbackError as error:
        theirs = error.__cause__ or error
    raise theirs


@contextmanager
def _lent(module: nn.Module) -> Iterator[None]:
    """The run changes the module's weights and its mode. Whatever else it sets there is put back."""
    device = next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0)).device
    trained = {parameter: parameter.requires_grad for parameter in module.parameters()}
    settings = [
        (layer, name, getattr(layer, name))
        for layer in module.modules()
        for name in _SET_BY_THE_TRAINER
        if hasattr(layer, name)
    ]
    spec = spec_of(module)
    try:
        yield
    except InputError:  # A run that was refused has taught it nothing.
        set_spec(module, spec)
        raise
    finally:
        module.to(device).zero_grad()
        for parameter, requires_grad in trained.items():
            parameter.requires_grad_(requires_grad)
        for layer, name, value in settings:
            setattr(layer, name, value)
