"""The benchmark's statistics and tables, on made-up times."""

from dataclasses import replace
from functools import partial

import pytest

from benchmarks import tables
from benchmarks.cases import Case
from benchmarks.race import Race, Row, paired_ratio, take_turns


def test_a_ratio_and_its_interval():
    # The ratios 1, 2 and 4 have base-2 logarithms of mean 1 and deviation 1. t is 4.3027 for 2 degrees of freedom,
    # so the half-width is 4.3027 / sqrt(3) = 2.4841, and the ends are 2 ** -1.4841 and 2 ** 3.4841.
    ratio = paired_ratio([3, 10, 8], [3, 5, 2])
    assert ratio == pytest.approx((2, 0.35746, 11.190), rel=1e-4)
    assert str(ratio) == "2.00 (0.36 to 11.19)"


def test_a_slow_round_cancels():
    assert paired_ratio([3, 30, 6], [1, 10, 2]) == pytest.approx((3, 3, 3))


def test_one_round_gives_no_interval():
    with pytest.raises(ValueError, match="two rounds"):
        paired_ratio([2], [1])


def test_the_order_rotates_and_reverses():
    order = []

    def play(name):
        order.append(name)
        return len(order)

    times = take_turns([partial(play, name) for name in "abc"], 6)
    assert "".join(order) == "abc cba bca acb cab bac".replace(" ", "")
    assert times[0] == [1, 6, 9, 10, 14, 17]


@pytest.fixture
def race():
    rows = [
        Row("snn", turns=[1, 1], tensors=10e6),
        Row("recompute", turns=[1.5, 1.5], tensors=4e6),
        Row("loop", heats=[1, 1], turns=[4, 4], tensors=50e6),
        Row("SpikingJelly", heats=[2, 2], turns=[2, 2], tensors=80e6),
        Row("snnTorch", heats=[5, 6], tensors=40e6),
        Row("compiled", error="failed"),
    ]
    return Race(Case("vgg4"), "T=4", rows, "Card; commit abc")


def test_each_figure_is_against_the_best_peer_in_it(race):
    text = tables.markdown([race])
    assert "| VGG9-BNTT | T=4 | SpikingJelly (without compiled) | 2.00 (2.00 to 2.00) | 1,000 | 10 | 40 |" in text
    for line in ("| recompute | 1,500 | 1.50 (1.50 to 1.50) | 4 |", "| snnTorch | 5,000 |  | 40 |", "| failed |"):
        assert line in text


def test_the_worst_ratio_comes_first_and_each_setting_names_its_cases(race):
    worse = replace(race, case=Case("dense", 7), rows=[Row("snn", turns=[4, 4]), *race.rows[1:]], setting="commit def")
    assert [outcome.speed_up.value for outcome in tables.outcomes([race, worse])] == pytest.approx([0.5, 2])
    assert "dense, seed 7, fp32: commit def" in tables.markdown([race, worse])
