"""All that the release offered is still there, with the same kind, position and default. More may be added."""

import json
import logging
import shutil
from itertools import groupby, zip_longest
from unittest import mock

import pytest
import torch

import snn
from snn.errors import InputError
from tests.release.interface import RELEASE, changed, composed, describe, flags, keeps, output

NAMES = dict(line.split(" ", 1) for line in (RELEASE / "names.txt").read_text().splitlines())
CONFIG = json.loads((RELEASE / "config.json").read_text())
NAMES["snn:Recurrent.backend_for"] = NAMES["snn:LIF.backend_for"]  # It was a property that gave that method.
FLAGS = json.loads((RELEASE / "flags.json").read_text())


def broken():
    now = {path: describe(path) for path in NAMES}
    return {path: f"was {old}, is {now[path]}" for path, old in NAMES.items() if not keeps(old, now[path])}


def test_every_name_is_as_it_was():
    assert broken() == {}


def test_the_comparison_notices_changes_in_the_package(monkeypatch):
    monkeypatch.delattr(snn.data, "Augment")
    monkeypatch.delitem(snn.data.DATASETS, "mnist")
    monkeypatch.setattr(snn.StepNeuron, "variables", 2)
    monkeypatch.setattr(snn, "load", lambda source, *, trust=True: None)
    assert broken().keys() >= {"snn.data:Augment", "snn.data:DATASETS", "snn:StepNeuron.variables", "snn:load"}


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("(a, b=1, d=0, *, e=0, c=2, **more)", True),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=1.0, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(z, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(a, b=1)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters_that_shift_none(new, kept):
    assert keeps("function (a, b=1, *, c=2)", f"function {new}") == kept


def test_an_input_error_is_a_value_error():
    assert issubclass(InputError, ValueError)


def test_the_choice_of_back_end_goes_to_its_documented_logger(caplog):
    class Unfusable(snn.surrogate.Surrogate):  # Each reason is logged only once, and this one is new.
        def derivative(self, x):
            return x.cumsum(0)

    logger = logging.getLogger("snn.ops.backend")
    with mock.patch.object(logger, "handlers", [caplog.handler]):
        assert snn.LIF(surrogate=Unfusable()).backend_for(torch.ones(1, 1, 1)) == "reference"
    assert any(record.name == logger.name and "uses cumsum" in record.getMessage() for record in caplog.records)


def choices():
    """Every option once. Composing is slow, so the groups share commands: only experiments set another's keys."""
    groups = {group: list(names) for group, names in groupby(CONFIG["options"], lambda name: name.partition("=")[0])}
    alone = ["", *groups.pop("experiment")]
    return alone + [" ".join(filter(None, names)) for names in zip_longest(*groups.values())]


@pytest.mark.parametrize("options", choices(), ids=lambda options: options or "default")
def test_a_config_has_its_keys_and_defaults(options):
    expected = dict(CONFIG["default"])
    for option in options.split():
        expected |= CONFIG["options"][option]
        for key in expected.pop("without", "").split():
            del expected[key]
    assert changed(expected, composed(*options.split())) == {}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_its_flags(command):
    assert changed(FLAGS[command], flags(command)) == {}


def test_the_comparison_notices_a_lost_key_and_another_default():
    assert changed({"a": 1, "b": None, "c": 1, "d": 1}, {"a": 1, "c": 2, "d": True, "e": 1}).keys() == {"b", "c", "d"}


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("--version", f"snn {snn.__version__}"),
        ("train -h", "usage: snn train"),
        ("train --hydra-help", "--multirun"),
        ("train --resolve -c job -p model", "name: vgg9_bntt"),
        ("train --cfg job --package norm", "name: bntt"),
        ("train --info defaults", "vgg9_bntt"),
        ("train -i defaults", "vgg9_bntt"),
        ("train -cd run -cn config --trust --cfg job", "width: 0.047"),
        ("train -cp run -cn config --trust --cfg job", "width: 0.047"),
        ("train --config-path run --config-name config --trust --cfg job", "width: 0.047"),
    ],
)
def test_a_flag_that_no_help_lists_works(arguments, printed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "unfinished", tmp_path / "copy"))
    assert printed in output(*arguments.split())


@pytest.mark.parametrize("flag", ["--run", "-r", "--multirun"])
def test_a_flag_of_the_mode_is_taken(flag, train, refusal):
    # Only a job that has begun checks a value.
    assert "timesteps" in refusal(train, flag, "timesteps=0", run_dir=None)
