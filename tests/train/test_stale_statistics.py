"""A short run whose norms lag behind its weights says so, and the cure that it names works."""

import re

SHORT = ("model=vgg9_bntt", "model.width=0.125", "timesteps=2", "data.train_limit=300", "data.batch_size=32")


def stale(results):
    return [text for text in results["warnings"] if "statistics are stale" in text]


def test_stale_statistics_are_noticed_and_the_cure_works(train):
    results = train(*SHORT)
    (warning,) = stale(results)
    cured = train(*SHORT, re.search(r"trainer\.\w+=\d+", warning)[0], run_dir="cured")
    assert not stale(cured)
    assert cured["val_accuracy"] > results["val_accuracy"] + 0.15


def test_statistics_that_have_caught_up_give_no_warning(train):
    results = train("model.width=0.25", "timesteps=2", "data.train_limit=300", "trainer.epochs=3")
    assert results["val_accuracy"] > 0.5
    assert not stale(results)


def test_looking_changes_nothing_in_the_run(train, trained, folder, monkeypatch):
    looked = trained("encoder=poisson")
    monkeypatch.setattr("snn.train.checks.StatisticsCheck.look", lambda *_: None)
    alone = train("encoder=poisson", run_dir="alone")
    folder("run").assert_same_as("alone")
    assert (looked["test_loss"], looked["firing_rate"]) == (alone["test_loss"], alone["firing_rate"])
