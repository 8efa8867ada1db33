"""A learning rule is one class, and gets accumulation, the rate penalty and the logs from the trainer."""

from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_map

from snn.learning.base import LearningRule

# tdBN would take its statistics from each piece alone, and the mean over the steps is no sum over pieces.
OPTIONS = ("loss=tet", "optimizer=sgd", "trainer.epochs=1", "trainer.accumulate=2", "loss.rate_penalty=0.5")
OWN = f"+rule._target_={__name__}.Truncated"


@dataclass
class Truncated:
    window: int = 2

    def __call__(self, learner, inputs, targets):
        sequence, state, pieces = learner.model.encoder(inputs, learner.model.timesteps), None, []
        for piece in sequence.split(self.window):
            steps, state = learner.scan(piece, state)
            learner.backward(learner.loss(steps, targets) * len(piece) / len(sequence))
            state = tree_map(torch.Tensor.detach, state)
            pieces.append(steps.detach())
        return torch.cat(pieces)


def one_update(train, folder, *options, run_dir):
    train(*OPTIONS, "data.train_limit=40", "data.test_limit=2", *options, run_dir=run_dir)
    row = folder(run_dir).epochs()[0]
    return folder(run_dir).weights(), {key: row[key] for key in ("train_loss", "train_accuracy")}


@pytest.mark.parametrize(("leak", "windows"), [(0.95, {4: True, 1: False}), (0, {1: True})], ids=str)
def test_truncating_is_bptt_just_where_no_gradient_is_cut(train, folder, leak, windows):
    bptt, expected = one_update(train, folder, f"neuron.leak={leak}", run_dir="bptt")
    for window, same in windows.items():
        options = (f"neuron.leak={leak}", OWN, f"+rule.window={window}")
        ours, logged = one_update(train, folder, *options, run_dir=f"window{window}")
        assert logged == pytest.approx(expected, rel=1e-5)
        assert all(torch.allclose(ours[key], bptt[key], rtol=0, atol=1e-6) for key in bptt) == same


class Counting(LearningRule):
    """Has no loss. It sets every weight to the number of updates so far, in thousandths."""

    writes, updates = True, 0

    def prepare(self, model):
        model.requires_grad_(False)

    def __call__(self, learner, inputs, targets):
        return learner.forward(inputs)

    def update(self, learner, factor):
        self.updates += factor
        for parameter in learner.model.parameters():
            parameter.fill_(self.updates / 1000)


def test_a_rule_may_write_all_weights_and_have_no_loss(train, folder):
    options = ("data.train_limit=40", "data.test_limit=2", "data.batch_size=10", "data.val_fraction=0")
    rule = (f"+rule._target_={__name__}.Counting", "scheduler=constant", "trainer.clip_grad_norm=1")
    train(*options, *rule, "trainer.epochs=2", "trainer.accumulate=2", run_dir="run")
    matrices = [weight for key, weight in folder("run").weights().items() if key.endswith("weight")]
    assert matrices
    assert all(torch.equal(weight, torch.full_like(weight, 0.004)) for weight in matrices)
    assert folder("run").epochs()[1]["train_loss"] == pytest.approx(2.302585, abs=1e-4)  # All ten outputs are equal.
