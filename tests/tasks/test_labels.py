"""The task, and not the reader, decides what y means."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import snn
from snn.data import Batches, read_from
from snn.errors import InputError
from snn.models.spec import Targets
from snn.tasks.classification import Classification, PerStep
from snn.tasks.regression import Regression

NAN, NONE = np.nan, -100
RAGGED = [np.full((3, 2), 1.0), np.full((1, 2), 5.0), np.full((2, 2), 3.0)]
DENSE = np.arange(18.0).reshape(3, 3, 2)
TASKS = {
    "classification": lambda **keys: Classification(None, **keys),
    "per_step": lambda **keys: PerStep(None, **keys),
    "regression": lambda **keys: Regression(None, None, **keys),
}


class NAType:
    """As pandas's, it does not say whether it equals anything."""

    def __ne__(self, other):
        raise TypeError


def read(task, x, y, classes=None, **keys):
    return TASKS[task](**keys).read(snn.data.from_arrays(x, y, x, y, layout="NTF", classes=classes))


@pytest.mark.parametrize(
    ("x", "y", "keys", "labels", "classes"),
    [
        (RAGGED, [[7, 3, NONE], [3], [7, 7]], {}, [[1, 0, NONE], [0, NONE, NONE], [1, 1, NONE]], "37"),
        (
            RAGGED,
            [["a", None, "b"], [""], ["-", "a"]],
            {"ignore": "-"},
            [[0, NONE, 1], [NONE] * 3, [NONE, 0, NONE]],
            "ab",
        ),
        (
            RAGGED,
            [[0, 1, NAN], [1], [-1, 0]],
            {"ignore": -1, "warmup_steps": 1},
            [[NONE, 1, NONE], [NONE] * 3, [NONE, 0, NONE]],
            "01",
        ),
        (RAGGED, [[NAN, "a", "b"], ["a"], ["b", NAN]], {}, [[NONE, 0, 1], [0, NONE, NONE], [1, NONE, NONE]], "ab"),
        (RAGGED, [[NAType(), "a", "b"], ["a"], ["b"] * 2], {}, [[NONE, 0, 1], [0, NONE, NONE], [1, 1, NONE]], "ab"),
        (RAGGED, np.eye(3), {}, [[1, 0, 0], [0, NONE, NONE], [0, 0, NONE]], "01"),
        (DENSE, np.eye(3, dtype=int), {}, np.eye(3).tolist(), "01"),  # As one-hot rows, it would be three classes.
        (DENSE, np.tile([[0, 1], [1, 0], [0, 0]], (3, 1, 1)), {}, [[1, 0, NONE]] * 3, "01"),
    ],
)
def test_a_label_for_each_step(x, y, keys, labels, classes):
    dataset = read("per_step", x, y, **keys)
    assert (dataset.test.labels.tolist(), dataset.classes, dataset.test.each_step) == (labels, tuple(classes), True)


@pytest.mark.parametrize(
    ("x", "y", "keys", "labels"),
    [
        (DENSE, [20, 30, 20], {}, [[20], [30], [20]]),  # As classes, these would be 0, 1 and 0.
        (DENSE, DENSE[:, 0], {}, DENSE[:, 0]),
        (DENSE, DENSE[..., 0], {}, DENSE[..., :1]),
        (DENSE, DENSE[..., 0], {"per_step": False}, DENSE[..., 0]),
        (RAGGED, DENSE[..., 0], {"per_step": False}, DENSE[..., 0]),
        (RAGGED, DENSE[..., 0], {}, [[[0], [2], [4]], [[6], [NAN], [NAN]], [[12], [14], [NAN]]]),
        (RAGGED, [[NAN, NAN, 1.5], [2], [4, 4]], {}, [[1.5], [2], [4]]),
        (
            RAGGED,
            [[1, NAN, 1], [2], [4, 4]],
            {"per_step": True},
            [[[1], [NAN], [1]], [[2], [NAN], [NAN]], [[4], [4], [NAN]]],
        ),
    ],
)
def test_real_targets(x, y, keys, labels):
    dataset = read("regression", x, y, **keys)
    np.testing.assert_array_equal(dataset.train.labels, np.array(labels, np.float32), strict=True)
    assert dataset.train.each_step == (np.ndim(labels) == 3)


def test_the_label_to_ignore_may_go_by_its_name():
    dataset = read("per_step", RAGGED, [[0, 2, 1], [2], [1, 1]], classes=["low", "high", "rest"], ignore="rest")
    assert dataset.train.labels.tolist() == [[0, NONE, 1], [NONE] * 3, [1, 1, NONE]]


def test_each_split_may_have_a_length_of_its_own():
    data = snn.data.from_arrays(DENSE, DENSE[..., 0], DENSE[:, :2], DENSE[:, :2, 1], layout="NTF")
    np.testing.assert_array_equal(
        TASKS["regression"]().read(data).test.labels[..., 0], [[1, 3, NAN], [7, 9, NAN], [13, 15, NAN]]
    )


def test_labels_that_are_no_classes_cannot_pass_for_some():
    with pytest.raises(InputError, match="has the class 'c'"):
        snn.data.from_arrays(DENSE[:, 0], list("aba"), DENSE[:, 0], list("abc"))
    with pytest.raises(IndexError):
        F.cross_entropy(
            torch.ones(3, 2), snn.data.from_arrays(DENSE[:, 0], [0, 1, 0], DENSE[:, 0], [0, 1, 2]).train.labels
        )


def test_a_class_that_is_repeated_at_each_step_is_the_sequences():
    assert read("classification", RAGGED, [["b", "b", ""], ["a"], ["", "b"]]).train.labels.tolist() == [1, 0, 1]


def test_the_targets_are_standardised_by_those_that_count():
    task = Regression(None, None)
    dataset = read(
        "regression", RAGGED, [[[1, 5], [NAN, 9], [3, 5]], [[1, 5]], [[3, 5], [NAN, NAN]]], classes=["a", "b"]
    )
    assert (task.describe(dataset.train), dataset.classes) == (Targets(True, (2, 5), (1, 1)), ("a", "b"))
    with pytest.raises(InputError, match="subtract an offset"):
        task.describe(read("regression", DENSE, 1e7 + np.arange(3)).train)


@pytest.mark.parametrize(
    ("task", "x", "y", "message"),
    [
        ("classification", RAGGED, [[0, 1, 0], [1], [0, 0]], "Give task=per_step"),
        ("classification", DENSE, [0.5, 1, 2], "give task=regression"),
        ("per_step", RAGGED, [0, 1, 0], "a label for each step"),
        ("per_step", RAGGED, [[0, 1], [1], [0, 0]], r"y_train\[0\] has 2 values, but its sequence has 3"),
        ("per_step", RAGGED, [[0.5, 1, 0], [1], [0, 0]], "give task=regression"),
        ("per_step", RAGGED, [[NONE] * 3, [NAN], [NAN] * 2], "No step of the training split"),
        ("regression", DENSE, ["cat", "dog", "cat"], "needs numbers"),
        ("classification", DENSE, ["cat", NAN, "dog"], r"y_train\[1\] has no label"),
        ("regression", DENSE, [1, NAN, 2], "holds NaN"),
        ("regression", [np.ones((2, 2)), np.ones((3, 1))], [1, 2], r"give each as \[steps, features\]"),
        ("regression", [np.ones((2, 2)), np.ones((0, 2))], [1, 2], "has no steps"),
    ],
)
def test_labels_that_do_not_suit_the_task(task, x, y, message):
    with pytest.raises(InputError, match=message):
        read(task, x, y)


def test_the_inputs_are_standardised_without_the_padding_and_batched_with_their_lengths():
    dataset = read("per_step", RAGGED, [[0, 1, 0], [1], [0, 0]])
    assert dataset.preprocess.mean == pytest.approx([14 / 6] * 2)
    batches = Batches(dataset.train, dataset.preprocess, batch_size=2, device="cpu")
    found = [(list(x.shape), labels.tolist(), lengths.tolist()) for _, x, labels, lengths in batches.evaluate()]
    assert found == [([3, 2, 2], [[0, 0], [1, 0], [0, NONE]], [3, 2]), ([1, 1, 2], [[1]], [1])]
    for epoch in range(6):
        ((x, labels, lengths),) = batches.train(0, epoch, snn.data.Augment())
        assert len(x) == lengths.max()
        assert (labels != NONE).sum(0).tolist() == lengths.tolist()
        first = x[0, :, 0] * dataset.preprocess.std[0] + dataset.preprocess.mean[0]
        assert first.tolist() == pytest.approx((7 - 2 * lengths).tolist())


class Recordings(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.full((1 + index, 2), float(index)), index % 4


def test_pytorchs_datasets_may_hold_sequences_of_unequal_length_and_need_no_test_split():
    pair = read_from(".", lambda root: (DataLoader(Recordings()), DataLoader(Recordings())), 20)
    assert pair.train.lengths.tolist() == list(range(1, 21))
    single = read_from(".", lambda root: Recordings(), 20)
    assert sorted(single.test.labels.tolist()) == [0, 1, 2, 3]
    assert sorted([*single.train.lengths, *single.test.lengths]) == list(range(1, 21))


def smoothed(steps, labels):
    """A user's loss, which knows of no lengths."""
    return F.cross_entropy(steps.mean(0), labels, label_smoothing=0.1) + steps.square().mean()


LOSSES = snn.losses
CLASS_LOSSES = [LOSSES.CrossEntropy(0.1), LOSSES.MaxCrossEntropy(), LOSSES.TET(0.1), LOSSES.RateMSE(0.1), smoothed]


@pytest.mark.parametrize("loss", CLASS_LOSSES)
def test_a_padded_batchs_loss_is_the_mean_of_its_samples(loss):
    steps, labels, lengths = (
        torch.randn(5, 4, 3, requires_grad=True),
        torch.tensor([0, 2, 1, 1]),
        torch.tensor([5, 1, 3, 3]),
    )
    alone = sum(loss(steps[:length, [sample]], labels[[sample]]) for sample, length in enumerate(lengths)) / 4
    found = Classification(loss).loss(steps, labels, lengths)
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, steps)) for value in (found, alone)))


@pytest.mark.parametrize("loss", CLASS_LOSSES)
def test_the_loss_at_each_step_is_that_of_the_labelled_steps(loss):
    steps, labels = torch.randn(3, 2, 3, requires_grad=True), torch.tensor([[0, NONE], [NONE, 2], [1, 1]])
    expected, found = loss(steps[labels >= 0][None], labels[labels >= 0]), PerStep(loss).loss(steps, labels)
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, steps)) for value in (found, expected)))
    nothing = PerStep(loss).loss(steps, torch.full_like(labels, NONE))
    assert (nothing, torch.autograd.grad(nothing, steps)[0].abs().sum()) == (0, 0)


def test_a_regression_by_hand():
    model = snn.models.Network({"body": torch.nn.Identity()}, (1,), 2)
    model.set_targets(Targets(True, (10.0,), (2.0,)))
    steps, targets = model(torch.tensor([[0.0, 1], [2, 3]])[..., None]), torch.tensor([[8, 12], [NAN, 10]])[..., None]
    assert steps.flatten().tolist() == [10, 12, 14, 16]
    task = Regression(snn.losses.SquaredError(), model)
    assert task.loss(steps, targets.float()) == pytest.approx((1 + 0 + 9) / 3)
    scores = task.scores([float(tally) for tally in task.tally(steps, targets)], 2)
    assert scores == pytest.approx({"mse": 40 / 3, "r2": 1 - 40 / 8})
