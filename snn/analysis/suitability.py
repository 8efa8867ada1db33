"""Which analyses make no sense for which task, or for a binary form."""

from torch import nn

from snn.analysis.running import targets_of
from snn.errors import InputError
from snn.models.binary.form import BinaryForm
from snn.models.binary.tracker import WAITS

_REASONS = {
    ("latency", "per_step"): "it asks how early a sequence's one class is known, and here every step has its own",
    ("latency", "regression"): "it asks how early a class is known, and a number has no confidence to exit on",
    ("errors", "regression"): "a confusion matrix needs classes. snn predict gives the predicted values",
    ("robustness", "regression"): "its curves are accuracies, and its attacks aim at a class",
}
_BINARY_REASONS = {
    "latency": f"it stops after each step, and {WAITS}",
    "robustness": "its attacks need gradients and its faults drop whole counts, so it is for the integer model",
}


def unsuitable(analysis: str, model: nn.Module) -> str | None:
    """A sentence that says why, or ``None`` where the analysis serves the model and its task."""
    if isinstance(model, BinaryForm) and analysis in _BINARY_REASONS:
        return f"The {analysis} analysis does not serve a binary form: {_BINARY_REASONS[analysis]}."
    reason = _REASONS.get((analysis, task := targets_of(model).task))
    return reason and f"The {analysis} analysis makes no sense for task={task}: {reason}."


def check_suitable(analysis: str, model: nn.Module) -> None:
    if reason := unsuitable(analysis, model):
        raise InputError(reason)
