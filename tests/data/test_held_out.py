import random

import pytest

from snn.data.splits import choose_test
from snn.errors import InputError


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
