"""A later release changes its defaults, and the runs and sweeps that have begun stay as they were."""

import dataclasses
import shutil
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import snn
from snn.cli import main
from snn.config import defaults
from snn.config.defaults import CHOICES, CONFIGS, current_defaults
from snn.config.options import parameters
from snn.config.schema import DistillSettings, Source, flatten
from snn.runs import migrate
from snn.runs.folder import read_config

RELEASED = Path(__file__).parents[1] / "release" / "v0.1.0" / "half_done"


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    """Become a release with another optimiser, loss and leak, and with another default for a key that 0.1.0 lacks."""

    def change():
        configs = Path(shutil.copytree(CONFIGS, tmp_path / "new" / "configs"))
        for name, old, new in (("train", "optimizer: muon", "optimizer: sgd"), ("loss/cross_entropy", "0.1", "0.3")):
            path = configs / f"{name}.yaml"
            path.write_text(path.read_text().replace(old, new))
        for module in ("config.defaults", "cli.train", "cli.config_files"):
            monkeypatch.setattr(f"snn.{module}.CONFIGS", configs)
        changes = {snn.LIF: {"leak": 0.5}, DistillSettings: {"weight": 2.0}}
        declared = defaults.default_arguments
        monkeypatch.setattr(defaults, "default_arguments", lambda f, *rest: declared(f, *rest) | changes.get(f, {}))
        current_defaults.cache_clear()

    yield change
    current_defaults.cache_clear()


def changed_keys(folder):
    values = read_config(Path(folder))
    return values["optimizer"]["name"], values["loss"]["label_smoothing"], values["neuron"]["leak"]


OLD, NEW = ("muon", 0.1, 0.95), ("sgd", 0.3, 0.5)


def stop(_):
    raise KeyboardInterrupt


def test_the_command_that_began_a_run_resumes_it_to_the_same_weights(train, before_step, upgrade, folder, refusal):
    keys = ("optimizer.eps=1e-7", "neuron.threshold=0.5")  # The new optimiser has no such key.
    train(*keys, run_dir="whole")
    before_step(7, stop)
    with pytest.raises(SystemExit):
        train(*keys)
    upgrade()
    train(*keys)
    torch.testing.assert_close(folder("run").weights(), folder("whole").weights(), rtol=0, atol=0)
    assert changed_keys("run") == OLD
    train("trainer.epochs=1", run_dir="new")
    assert changed_keys("new") == NEW
    # What the user sets, or stops setting, is still another run.
    assert "neuron.leak (0.95 there, 0.5 here)" in refusal(train, *keys, "neuron.leak=0.5")
    assert "neuron.threshold (0.5 there, 1.0 here)" in refusal(train, keys[0])


def test_from_python_too(upgrade, tmp_path):
    x, y = torch.randn(20, 3), torch.arange(20) % 2
    config = {"model": "mlp", "model.hidden": [4], "scheduler": "constant", "run_dir": tmp_path / "run"}
    first = snn.fit(config | {"trainer.epochs": 1}, data=((x, y), (x, y)))
    upgrade()
    longer = snn.fit(config | {"trainer.epochs": 2}, data=((x, y), (x, y)))
    assert (longer.history[:1], len(longer.history), changed_keys(longer.folder)) == (first.history, 2, OLD)


def test_a_neuron_of_the_users_keeps_what_it_had_from_its_parent(upgrade, tmp_path, monkeypatch):
    class Mine(snn.LIF):
        def __init__(self, gain: float = 1.0, **options):
            super().__init__(**options)

    x, y = torch.randn(20, 3), torch.arange(20) % 2
    config = {"model": "mlp", "model.hidden": [4], "neuron": Mine, "trainer.epochs": 1, "run_dir": tmp_path / "run"}
    first = snn.fit(config, data=((x, y), (x, y)))
    upgrade()
    monkeypatch.setattr("snn.config.options.parameters", with_another_leak)
    monkeypatch.setattr("snn.config.options._is_handed_on", lambda *_: True)
    assert snn.fit(config, data=((x, y), (x, y))).results == first.results
    assert snn.fit(config | {"run_dir": tmp_path / "new"}, data=((x, y), (x, y))).model.neuron1.leak == 0.5


def with_another_leak(function):
    return {name: p.replace(default=0.5) if name == "leak" else p for name, p in parameters(function).items()}


def test_a_sweep_keeps_its_defaults_in_the_cells_that_had_not_begun(train, upgrade):
    train("trainer.epochs=1", "sweep_dir=sweep", "seed=0", run_dir=None)
    upgrade()
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nneuron:\n  leak: 0.5\n")
    train("-m", "trainer.epochs=1", "sweep_dir=sweep", "seed=0,1", run_dir=None)
    assert [changed_keys(path.parent) for path in Path("sweep").glob("*/results.json")] == [OLD, OLD]
    # A value in the user's file is the user's, also where it equals the new default.
    train("trainer.epochs=1", "sweep_dir=sweep", "--config-dir", "conf", "experiment=mine", run_dir=None)
    assert changed_keys(next(Path("sweep").glob("*mine*"))) == ("muon", 0.1, 0.5)


def test_a_released_sweep_recorded_none_and_goes_on_under_its_own(upgrade, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    upgrade()
    main(Path("command.txt").read_text().split()[1:])
    cells = [path.parent for path in Path("sweep").glob("*/results.json")]
    assert [changed_keys(cell) for cell in cells] == [OLD] * 3
    assert {snn.load(cell).spec.config["distill"]["weight"] for cell in cells} == {1.0}
    finished = Path("sweep", Path("cells.txt").read_text().split()[0])
    main(["train", "--config-dir", str(finished), "--config-name", "config", "run_dir=again", "sweep_dir=null"])
    assert yaml.safe_load(Path("again/config.yaml").read_text())["distill"]["weight"] == 1.0


def test_an_old_config_gets_a_literal_value_for_every_key_of_today():
    """If this fails for a new key, give ``migrate.LATER_KEYS`` the value that it had in effect."""
    old, today = migrate.old_defaults(), current_defaults()
    for entry in old.files.keys() - {"all"}:
        choice = dict([entry.split("=")])
        migrated = migrate.config(old.compose(choice))
        assert dict(flatten(today.complete(migrated))) == dict(flatten(migrated)), entry


def test_damaged_or_planted_defaults_are_refused(train, refusal):
    train("trainer.epochs=1")
    path = Path("run/defaults.yaml")
    text = path.read_text()
    path.write_text(text[: len(text) // 2] + "]")
    assert "defaults.yaml is damaged" in refusal(train, "trainer.epochs=1")
    planted = dataclasses.asdict(current_defaults())
    planted["declared"]["all"]["surrogate._target_"] = "stranger.Triangle"
    path.write_text(text.partition("\n")[0] + "\n" + yaml.safe_dump(planted, sort_keys=False))
    assert "would import and run code" in refusal(train, "trainer.epochs=1")


def test_the_table_composes_as_hydra_does():
    table = current_defaults()
    options = {group: table.options(group) for group in CHOICES}
    # Each option once, beside others; then each experiment alone, so that its own choices count.
    cases = [
        {group: names[i % len(names)] for group, names in options.items()}
        for i in range(max(map(len, options.values())))
    ]
    cases = [{group: name for group, name in case.items() if group != "experiment"} for case in cases]
    cases += [{"experiment": name} for name in options["experiment"]] + [{"data": "csv", "task": "regression"}]
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        for choices in cases:
            node = hydra.compose("train", [*map("=".join, choices.items()), "sweep_dir=null"])
            assert table.complete(OmegaConf.to_container(node)) == table.compose(choices), choices


def test_a_config_knows_who_set_each_value(configs):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nneuron:\n  leak: 0.95\n")
    snn.save(snn.models.mlp(1, 28, hidden=[2]), "a.pt", preprocess=(0, 1))
    main(["train", "-cd", "conf", "experiment=mine", "seed=0"])
    main(["train", "finetune=a.pt", "data=mnist"])
    keys = ("seed", "neuron.leak", "model.width")
    assert [configs[0].request.source(key) for key in keys] == [Source.GIVEN, Source.FILE, Source.DEFAULT]
    assert [configs[1].request.source(key) for key in keys] == [Source.DEFAULT, Source.RUN, Source.RUN]
