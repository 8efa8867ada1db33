"""Unsupervised training of a competitive layer, beside which the labels only name its neurons."""

from torch import Tensor

from snn.errors import InputError
from snn.layers.encoders import DirectEncoder
from snn.layers.introspection import Observer
from snn.learning.base import Learner, LearningRule
from snn.models import Network
from snn.models.competitive import Vote
from snn.registry import register


@register("rule", "competitive")
class Unsupervised(LearningRule):
    """The layer learns by itself, in its forward pass. Its spikes on the training samples then label its neurons."""

    writes = True
    idle = ("optimizer", "scheduler", "teacher", "loss.rate_penalty", "trainer.clip_grad_norm", "trainer.train_only")

    def prepare(self, model: Network) -> None:
        if not isinstance(vote := getattr(model, "vote", None), Vote) or model.targets.task != "classification":
            raise InputError("it trains model=diehl_cook, on task=classification. Start from experiment=stdp_mnist.")
        if isinstance(model.encoder, DirectEncoder) and getattr(model.preprocess, "pixels", False):
            raise InputError("it needs spikes, which encoder=direct does not make. Start from experiment=stdp_mnist.")
        self._layer, self._vote = model.get_submodule("neuron1"), vote.requires_grad_(False)

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        spikes: list[Tensor] = []
        with self._layer.register_forward_hook(Observer(lambda *call: spikes.append(call[2]))):
            votes = learner.forward(inputs)
        self._vote.label(spikes[0], targets)
        return votes
