import random

import pytest
import torch

from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.splits import DataSettings, choose_test, hold_out, make_splits
from snn.errors import InputError


def numbered(samples):
    labels = torch.arange(samples)
    return Split(labels.to(torch.uint8).view(-1, 1, 1, 1), labels)


def cut(val_fraction=0.1, **settings):
    dataset = Dataset(numbered(200), numbered(50), ("a",), Preprocess((0.0,), (1.0,)))
    splits = make_splits(dataset, DataSettings(val_fraction=val_fraction, **settings))
    assert all(split is None or split.inputs.flatten().tolist() == split.labels.tolist() for split in splits)
    return [None if split is None else split.labels.tolist() for split in splits]


def test_validation_and_training_share_out_the_training_set():
    train, val, test = cut()
    assert len(val) == 20
    assert sorted(train + val) == list(range(200))
    assert test == list(range(50))


def test_only_the_split_seed_moves_the_validation_split():
    torch.manual_seed(1)
    first = cut()
    torch.manual_seed(2)
    assert cut() == first
    assert cut(split_seed=1)[1] != first[1]


def test_no_validation_trains_on_everything():
    assert cut(val_fraction=0)[:2] == [list(range(200)), None]


def test_limits():
    train, val, test = cut(train_limit=40, test_limit=7)
    assert (len(train), len(val), len(set(train + val))) == (36, 4, 40)
    assert max(train) > 100  # a set that is sorted by class would otherwise lose its last classes
    assert test == list(range(7))
    assert cut(train_limit=10**6, test_limit=10**6) == cut()


def test_a_small_fraction_still_holds_out_one_image():
    assert [len(split) for split in cut(train_limit=3)[:2]] == [2, 1]


@pytest.mark.parametrize("options", [{"train_limit": 2}, {"train_limit": 1, "val_fraction": 0}])
def test_too_few_samples_to_train_on_are_refused(options):
    with pytest.raises(InputError, match=r"data\.train_limit="):
        cut(**options)


def test_classes_are_drawn_from_in_proportion():
    classes = [{"a"}] * 40 + [{"b"}] * 10 + [{"c"}]
    assert sorted(min(classes[index]) for index in choose_test(classes, 0.2)) == ["a"] * 8 + ["b"] * 2


def test_every_class_stays_in_training():
    rng = random.Random(0)
    for _ in range(50):
        classes = [set(rng.sample(range(12), rng.randint(1, 3))) for _ in range(15)]
        tested = choose_test(classes, 0.6)
        assert 0 < len(tested) <= 9
        assert set().union(*(each for i, each in enumerate(classes) if i not in tested)) == set().union(*classes)
    with pytest.raises(InputError, match="one sample a class"):
        choose_test([{"a"}, {"b"}], 0.5)


def test_the_held_out_samples_are_those_that_existing_runs_were_tested_on():
    labels = [0] * 13 + [1] * 7 + [2] * 3 + [3] * 2 + [4]
    train, test, _ = hold_out(Split(torch.arange(26), torch.tensor(labels)), 0.2)
    assert test.inputs.tolist() == [1, 3, 5, 17, 21, 23]
    assert train.inputs.tolist() == sorted({*range(26)} - {*test.inputs.tolist()})
    assert choose_test([{label} for label in labels], 0.2) == {1, 3, 5, 17, 21}
    assert choose_test([{label, n % 3} for n, label in enumerate(labels)], 0.4) == {0, 1, 3, 4, 5, 10, 16, 17, 19, 21}
    assert choose_test([set()] * 26, 0.2) == {5, 17, 19, 21, 25}
