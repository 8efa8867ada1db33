"""A frozen model that predicts for each of the student's batches."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from snn.config.matching import READING, numbers, places, some
from snn.config.schema import Config, differences, listed
from snn.data.dataset import Preprocess
from snn.data.images import MODES, translation
from snn.errors import InputError
from snn.hardware import autocast
from snn.layers.padding import with_lengths
from snn.models import Network
from snn.runs.saved import SavedRun
from snn.seeds import fork_rng
from snn.train.evaluation import seed_noise
from snn.train.monitor import count_parameters

_log = logging.getLogger(__name__)


class Teacher:
    """It takes the student's inputs, and gives outputs in the student's order. One that cannot do so is refused."""

    def __init__(self, saved: SavedRun, student: Network, config: Config, device: torch.device, precision: str) -> None:
        model, unknown = saved.model.requires_grad_(False), saved.unknown
        if "preprocess" in unknown:
            _log.warning("The teacher does not say how its inputs were normalised, and is given the student's.")
        given, wanted = student.spec.preprocess, (student if "preprocess" in unknown else model).spec.preprocess
        try:
            _check_task(model, student)
            order = _order_of_outputs(model, student)
            columns = _order_of_columns(wanted, given)
            given = given if columns is None else _of_columns(given, columns)
            _check_inputs(model, student, wanted, given, resizes="preprocess" not in unknown)
            _check_reading(model, saved.config, student, config)
        except InputError as error:
            raise InputError(f"teacher={config.teacher} {error}") from None
        self._model, self._device, self._precision = model.to(device), device, precision
        self._order = torch.tensor(order, device=device)
        self._columns = None if columns is None else torch.tensor(columns, device=device)
        self._translate = translation(given, wanted, model.input_shape, device)
        self._try_out(student, config)
        size = f"{count_parameters(model):,} parameters"
        _log.info("The teacher is %s: %s (%s), T=%d.", config.teacher, saved.config.model.name, size, model.timesteps)

    @torch.no_grad()
    def __call__(self, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        """``[B, K, ...]``, or ``[T, B, K, ...]`` where there is a target for each step."""
        inputs = self._translate(inputs if self._columns is None else inputs[..., self._columns])
        with fork_rng(self._device), autocast(self._device, self._precision):
            seed_noise(self._device, torch.initial_seed(), "teacher")  # It follows the batch's seed, as the student's.
            outputs, targets = self._model(inputs, **with_lengths(lengths)), self._model.targets
        if targets.shape:
            return outputs.flatten(-len(targets.shape))[..., self._order].view(outputs.shape)
        return outputs.index_select(-1 - len(targets.size), self._order)

    def _try_out(self, student: Network, config: Config) -> None:
        """So that what its layers refuse, such as more steps than a norm has values for, is said of the teacher."""
        steps = (student.timesteps,) if student.sequence else ()
        lengths = torch.tensor(steps, device=self._device) if student.padded else None
        try:
            self(torch.zeros(*steps, 1, *student.input_shape, device=self._device), lengths)
        except InputError as error:
            raise InputError(f"teacher={config.teacher} cannot run on the student's batches. {error}") from None


def _check_task(teacher: Network, student: Network) -> None:
    def spelt(model: Network) -> str:
        targets = model.targets
        stepwise = " with a target for each step" if targets.each_step and targets.task != "per_step" else ""
        shape = targets.size or targets.shape
        return f"task={targets.task}{stepwise}{f' on targets of {list(shape)}' * bool(shape)}"

    if teacher.targets.own_read_out:
        raise InputError("has a task with its own read_out, but distillation compares means. Give another teacher.")
    if spelt(teacher) != spelt(student):
        raise InputError(f"was trained for {spelt(teacher)}, but this run has {spelt(student)}. Give one of that task.")


def _order_of_outputs(teacher: Network, student: Network) -> list[int]:
    """For each of the student's outputs, the teacher's of that name."""
    theirs, ours = teacher.classes or (), student.classes or ()
    found = places(theirs, ours)
    if len(ours) != len(theirs) and numbers(ours) and not numbers(theirs):  # They could be any of the teacher's.
        found = [None] * len(ours)
    if unknown := [name for name, place in zip(ours, found, strict=True) if place is None]:
        raise InputError(
            f"does not know the data's {'targets' if student.targets.mean else 'classes'} {some(unknown)}. Its "
            f"{len(theirs)} are {some(theirs)}. Use those names, or fine-tune it on the data first, with finetune=RUN."
        )
    return [place for place in found if place is not None]


def _order_of_columns(wanted: Preprocess, given: Preprocess) -> list[int] | None:
    """For each of the teacher's columns, the student's of that name, unless they are the same."""
    if not (wanted.features and given.features) or tuple(wanted.features) == tuple(given.features):
        return None
    found = places(given.features, wanted.features)
    if lacking := [name for name, place in zip(wanted.features, found, strict=True) if place is None]:
        raise InputError(f"takes columns that the data lacks: {some(lacking)}. Add them to data.features.")
    return [place for place in found if place is not None]


def _of_columns(preprocess: Preprocess, columns: list[int]) -> Preprocess:
    mean, std = (tuple(values[column] for column in columns) for values in (preprocess.mean, preprocess.std))
    return replace(preprocess, mean=mean, std=std)


def _check_inputs(teacher: Network, student: Network, wanted: Preprocess, given: Preprocess, resizes: bool) -> None:
    def spelt(model: Network, preprocess: Preprocess) -> str:
        sequence = student.sequence if model.sequence is None else model.sequence
        kind = "8-bit images" if preprocess.pixels else "sequences of numbers" if sequence else "static numbers"
        return f"{kind}{' stored transposed' * preprocess.transposed}"

    theirs, ours = spelt(teacher, wanted), spelt(student, given)
    images = resizes and given.pixels and {teacher.input_shape[0], student.input_shape[0]} <= MODES.keys()
    if theirs != ours or not (images or teacher.input_shape == (len(given.mean), *student.input_shape[1:])):
        raise InputError(
            f"takes {theirs} of the shape {list(teacher.input_shape)}, but the data has {ours} of the shape "
            f"{list(student.input_shape)}. Only grey or colour images can be converted. Give a teacher of such data."
        )
    if wanted.bits and given.bits and wanted.bits != given.bits:
        raise InputError(
            f"read its images as {wanted.bits} bits, but this run as {given.bits}. Give one of such images."
        )


def _check_reading(teacher: Network, own: Config, student: Network, config: Config) -> None:
    """A batch cannot be read again from the files, so the teacher gets the student's frames."""
    if not student.sequence:
        return
    binned = (
        all(each.dataset.takes("bin_by") for each in (own, config)) and config.dataset.options.get("bin_ms") is None
    )
    if binned and teacher.timesteps != student.timesteps:
        raise InputError(
            f"was trained on events in {teacher.timesteps} frames, and would get this run's {student.timesteps}, which "
            "hold other counts. Give both the same timesteps, or the same data.bin_ms."
        )
    shared = own.dataset.options.keys() & config.dataset.options.keys() & set(READING)
    changes = differences(own.dataset.options, config.dataset.options)
    if keys := {f"data.{key}": pair for key, pair in changes.items() if key in shared}:
        raise InputError(f"was trained with another {listed(keys)}, and would get this run's steps. Give its values.")
