"""Nothing that a stranger's run names is imported without --trust, and one's own files need no flag."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from snn.cli import main

TARGET = "stranger.Triangle"


@pytest.fixture
def theirs(train):
    """The text of a run's config, in a folder where importing ``stranger`` leaves a trace."""
    train("trainer.epochs=1")
    Path("stranger.py").write_text("from snn.surrogate import Triangle\nopen('touched', 'w').close()\n")
    Path("theirs").mkdir()
    sys.modules.pop("stranger", None)  # Another test's would not be imported again.
    return Path("run/config.yaml").read_text()


def test_a_runs_config_imports_nothing_however_hydra_comes_to_it(theirs, refusal):
    named = theirs.replace("  name: triangle\n", f"  name: triangle\n  _target_: {TARGET}\n")
    texts = [
        named,
        "\ufeff" + named.replace("\n", "\r\n"),
        yaml.safe_dump(yaml.safe_load(named)),
        named.replace("_target_", '"\\x5ftarget_"'),
        theirs + f"hydra:\n  callbacks:\n    first:\n      _target_: {TARGET}\n",
        theirs + "hydra:\n  searchpath: [pkg://stranger]\n",
    ]
    Path("own.yaml").write_text("defaults: [theirs/config@_here_, _self_]\n")
    ways = ["-cd theirs -cn config", "-cp theirs -cn config", "-cd . -cn theirs/config", "-cd . -cn own"]
    for text, way in [*((text, ways[0]) for text in texts), *((named, way) for way in ways[1:])]:
        Path("theirs/config.yaml").write_bytes(text.encode())
        assert "--trust" in refusal(main, ["train", *way.split(), "++run_dir=again"]), way
        assert not Path("touched").exists()
    main(["train", *ways[0].split(), "run_dir=again", "--trust"])
    assert Path("touched").exists()


@pytest.mark.parametrize("way", ["-cd", "-cp"])
@pytest.mark.parametrize("name", ["launcher/basic", "sweeper/basic"])
def test_a_runs_folder_does_not_replace_hydras_own_settings(theirs, refusal, way, name):
    Path("theirs/config.yaml").write_text(theirs)
    (settings := Path(f"theirs/hydra/{name}.yaml")).parent.mkdir(parents=True)
    settings.write_text(f"_target_: {TARGET}\n")
    assert "--trust" in refusal(main, ["train", way, "theirs", "-cn", "config", "run_dir=again"])
    assert not Path("touched").exists()


def test_ones_own_config_needs_no_flag_whatever_lies_beside_it(theirs, tiny):
    shutil.copy("run/best.pt", "theirs")
    Path("theirs/config.yaml").write_text(f"defaults: [train, _self_]\nsurrogate:\n  _target_: {TARGET}\n")
    main(["train", "--config-dir", "theirs", "--config-name", "config", *tiny("trainer.epochs=1", "run_dir=mine")])
    assert Path("touched").exists()


def test_a_target_in_a_checkpoint_that_is_no_text_is_not_imported(theirs, train, refusal):
    # As text, this mapping names the module below.
    Path("{'a': 'b.py").write_text("open('touched', 'w').close()\n")
    contents = torch.load("run/last.pt", weights_only=True)
    contents["config"]["surrogate"]["_target_"] = {"a": "b.c"}
    torch.save(contents, "run/last.pt")
    assert "surrogate._target_" in refusal(train, "trainer.epochs=1")
    assert "no import path" in refusal(main, ["eval", "run/last.pt", "--trust"])
    assert not Path("touched").exists()


@pytest.mark.parametrize("place", ["file://.", ".", "pkg://above"])
def test_a_search_path_does_not_get_around_it(theirs, refusal, monkeypatch, place):
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "above", raising=False)
    for folder in ("theirs", "above/theirs"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "config.yaml").write_text(theirs.replace("  name: triangle\n", f"  _target_: {TARGET}\n"))
    Path("above/__init__.py").touch()
    command = ["train", f'hydra.searchpath=["{place}"]', "+theirs@_global_=config", "run_dir=again"]
    assert "--trust" in refusal(main, command)
    assert not Path("touched").exists()
