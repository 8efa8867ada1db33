"""The benchmark's statistics and tables, on made-up times."""

from dataclasses import replace
from functools import partial

import pytest

from benchmarks import chart, containers, results, tables
from benchmarks.cases import Case
from benchmarks.race import take_turns
from benchmarks.ratios import paired_ratio
from benchmarks.results import Race, Row

CASE = Case("train4", "train", 4, 8, 1, rounds=2)
ENVIRONMENT = {"hardware": {"device": "Card"}, "versions": {"torch": "2"}, "git_commit": "abc"}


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
        Row("snn", "ours", turns=[1, 1], tensors=10e6, resident=20e6),
        Row("snn, command line", "ours", tuned=True, turns=[0.5, 0.5], tensors=10e6),
        Row("snn, recompute", "ours", turns=[2, 2], tensors=4e6, resident=6e6),
        Row("plain PyTorch", "PyTorch", turns=[4, 4], tensors=50e6, resident=50e6),
        Row("Norse", "PyTorch", tuned=True, turns=[2, 2], tensors=80e6, resident=90e6),
        Row("snnTorch", "PyTorch", heats={"default": [5], "tuned": [6]}, tensors=40e6, resident=70e6),
        Row("torch.compile", "PyTorch", error="torch.compile failed"),
        Row("SpikingJelly, memopt", "saving", turns=[6, 6], tensors=8e6, resident=8e6),
    ]
    return Race(CASE, rows, ENVIRONMENT, 1)


def test_each_figure_is_against_the_best_peer_in_it(race):
    assert [line[1:] for line in tables.summary([race])] == [
        ["2.00 (2.00 to 2.00)", "4.00 (4.00 to 4.00)", "Norse, tuned malloc"],
        ["0.25", "", "snnTorch"],
        ["0.40", "", "plain PyTorch"],
    ]
    assert [line[1:] for line in tables.saving([race])] == [["3.00 (3.00 to 3.00)", "0.50", "0.75"]]
    for line in ("| Norse | 2,000† |", "| snnTorch | (5,000) |", "| torch.compile | failed |", "| snn | 10 / 20 |"):
        assert line in tables.markdown([race])


def test_alif_and_containers_are_against_the_shipped_model():
    rows = [Row("snn", "ours", turns=[2, 2], tensors=10e6), Row("snn, ALIF", "ours", turns=[3, 3], tensors=11e6)]
    race = Race(replace(CASE, kind="alif"), rows, ENVIRONMENT, 1)
    assert [line[1] for line in tables.summary([race])] == ["1.50 (1.50 to 1.50)", "1.10"]
    assert "| 1.50 (1.50 to 1.50) | 11 |" in containers.markdown(race)


def test_cases_from_different_commits_say_so(race):
    later = replace(race, case=replace(CASE, precision="bf16"), environment=ENVIRONMENT | {"git_commit": "def"})
    assert "For train4 bf16: Card; commit def" in tables.markdown([race, later])


def test_saved_results_come_back_and_draw(race, tmp_path):
    results.save([race], tmp_path / "results.json")
    assert results.load(tmp_path / "results.json") == [race]
    chart.draw([race], tmp_path / "chart")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
