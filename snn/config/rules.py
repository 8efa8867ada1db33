"""A config's learning rule, and how much it lets the rest of a run hold in memory."""

from snn.config.given_model import OneStep
from snn.config.schema import Config
from snn.errors import InputError
from snn.learning.base import LearningRule
from snn.models import Network

_STEPS_WITHOUT_GRAPH = 4  # that take about the memory of one step with its graph


def build_rule(config: Config, model: Network) -> LearningRule:
    """Ready to train ``model``, or refused."""
    rule = config.rule.build()
    if not isinstance(rule, LearningRule):  # One of the user's needs only __call__.
        return rule
    try:
        if config.compile and not rule.compiles:
            raise InputError("it changes the layers' gradients as it runs, which compile=true would miss. Choose one.")
        if rule.steps_in_memory and isinstance(getattr(model, "one_step", None), OneStep):
            raise InputError("it needs each step's outputs, but model returns [B, K]. Return [T, B, K].")
        rule.prepare(model)
    except InputError as error:
        raise InputError(f"rule={config.rule.name} does not go with this run: {error}") from None
    return rule


def steps_in_memory(config: Config) -> int | None:
    """How many steps training holds at once, unless that is all of them. Scoring a run imports no user's rule."""
    return None if config.rule.is_own else config.rule.build().steps_in_memory


def evaluation_size(config: Config) -> int:
    """The samples in a batch that is only scored: as many as in training, or fewer where that holds fewer steps."""
    size, steps = config.data.batch_size, steps_in_memory(config) or config.timesteps
    return max(1, min(size, size * steps * _STEPS_WITHOUT_GRAPH // config.timesteps))
