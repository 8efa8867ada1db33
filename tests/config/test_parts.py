"""A part is registered once, and its signature gives its keys and their defaults."""

import inspect
import subprocess
import sys

import pytest
import yaml
from torch import nn

import snn
from snn.cli import main
from snn.config.defaults import CONFIGS, current_defaults, registered
from snn.config.options import parameters
from snn.config.schema import flatten
from snn.registry import PARTS, register


def test_no_config_file_repeats_a_default():
    for path in CONFIGS.rglob("*.yaml"):
        text = path.read_text()
        node = yaml.safe_load(text)
        included = [entry[1:] for entry in node.pop("defaults", []) if str(entry).startswith("/registered_")]
        top = node if path.parent == CONFIGS or "@package _global_" in text else {path.parent.name: node}
        own = [(key, value) for key, value in flatten(top) if not key.endswith(".name")]
        assert not [leaf for name in included for leaf in flatten(registered(name)) if leaf in own], path


@pytest.mark.parametrize(
    ("child", "parent"),
    [
        (snn.ALIF, snn.StepNeuron),
        (snn.CubaLIF, snn.StepNeuron),
        (snn.StepNeuron, snn.LIF),
        (snn.IF, snn.LIF),
        (snn.PLIF, snn.LIF),
    ],
)
def test_a_neuron_hands_on_every_argument_that_it_spells_out(child, parent):
    child = type("Concrete", (child,), {"step": None}) if inspect.isabstract(child) else child
    shared = parameters(child).keys() & parameters(parent).keys()
    other = {"reset", "learn_leak"} if child is snn.PLIF else set()
    assert {key for key in shared if parameters(child)[key].default != parameters(parent)[key].default} == other
    given = {
        "threshold": 0.5,
        "leak": 0.25,
        "reset": "none",
        "channels": 3,
        "norm": snn.Norm(3),
        "backend": "reference",
    }
    given |= {"surrogate": snn.surrogate.ArcTan(), "min_threshold": 0.125, "detach_reset": False, "relative": False}
    neuron = child(**{key: given[key] for key in shared & given.keys()}, learn_threshold=False)
    assert neuron.threshold.tolist() == [0.5] * 3
    assert not isinstance(neuron.threshold, nn.Parameter)
    for key in shared & given.keys() - {"threshold", "channels"}:
        assert getattr(neuron, key) == given[key]


class Gain:
    def __init__(self, gain: float = 2.0, **options):
        super().__init__(**options)
        self.gain = gain


class Mine(Gain, snn.ALIF):
    def __init__(self, offset: int = 1, **options):
        super().__init__(**options)
        self.offset = offset


def test_options_stand_for_the_arguments_of_every_parent(train, refusal):
    own = f"+neuron._target_={__name__}.Mine"
    train(own, "+neuron.gain=3", "+neuron.adaptation=0.5", "neuron.reset=hard", "trainer.epochs=1")
    neuron = snn.load("run", trust=True).neuron1
    assert (repr(neuron.gain), neuron.adaptation, neuron.reset, type(neuron.norm)) == ("3.0", 0.5, "hard", snn.BNTT)
    assert "Did you mean neuron.offset?" in refusal(train, own, "+neuron.ofset=2", run_dir=None)


def test_a_new_part_needs_only_a_file_that_selects_it(configs, monkeypatch, tmp_path):
    monkeypatch.setitem(PARTS, "neuron", dict(PARTS["neuron"]))
    current_defaults()  # It is kept, and so is read before the part that only this test has.
    register("neuron", "mine")(Mine)
    (tmp_path / "conf" / "neuron").mkdir(parents=True)
    (tmp_path / "conf" / "neuron" / "mine.yaml").write_text("defaults: [/registered_neuron_mine]\nname: mine\n")
    main(["train", "--config-dir", "conf", "neuron=mine", "neuron.gain=4", "neuron.per_channel=true"])
    assert {"name": "mine", "gain": 4.0, "offset": 1, "leak": 0.95}.items() <= configs[0].values["neuron"].items()


def test_a_plus_is_harmless_before_a_key_that_is_listed(configs):
    main(["train", "data=dvs_gesture", "+data.test_fraction=0.3", "+data.options.a=1", "+neuron.leak=0.5"])
    values = configs[0].values
    assert (values["data"]["test_fraction"], values["data"]["options"], values["neuron"]["leak"]) == (
        0.3,
        {"a": 1},
        0.5,
    )


def test_the_files_compose_in_a_hydra_program_of_ones_own():
    script = f"""
import hydra, sys
with hydra.initialize_config_dir({str(CONFIGS)!r}, version_base="1.3"):
    hydra.compose(overrides=["+seed=1"])
    assert "snn" not in sys.modules
    config = hydra.compose("train", ["neuron=alif", "neuron.leak=0.5"])
    assert (config.neuron.leak, config.neuron.adaptation, config.data.val_fraction) == (0.5, 0.2, None)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
