"""Which folder each cell gets. Most tests stand in for the trainer, by leaving only a config."""

import shutil
import threading
from pathlib import Path

import pytest
import yaml

import snn
from snn.cli import main
from snn.config.defaults import current_defaults
from snn.config.objects import read_given
from snn.config.resolve import given_sources
from snn.config.schema import Request, Source
from snn.runs.folder import write_config
from snn.runs.sweep import Cell
from snn.train.start import configure
from tests.release.stored import FIRST


@pytest.fixture
def cells(tmp_path, monkeypatch):
    """Run a command, and return the folder of each of its cells."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.train.start.validate_config", lambda config: None)
    names = []

    def begin(config):
        folder = Path(config.run_dir)
        folder.mkdir(parents=True, exist_ok=True)
        write_config(folder, config.values)
        names.append(folder.name)

    monkeypatch.setattr("snn.cli.train._run", begin)
    monkeypatch.setattr("snn.cli.train._free_memory", lambda config: None)

    def run(command):
        names.clear()
        main(["train", "sweep_dir=sweep", *command.split()])
        return list(names)

    return run


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """The folder of one cell, without the time that Hydra takes for each. It gets the swept keys, then overrides."""
    monkeypatch.setattr("snn.train.start.validate_config", lambda config: None)
    defaults = current_defaults().compose({}) | {"sweep_dir": str(tmp_path)}

    def begin(*swept, **overrides):
        config = configure(Request(defaults | overrides, given_sources(overrides), overrides=overrides, swept=swept))
        Path(config.run_dir).mkdir(exist_ok=True)
        write_config(Path(config.run_dir), config.values)
        return Path(config.run_dir).name

    return begin


def test_a_sweep_that_grows_finds_its_cells_and_names_new_ones_by_all_that_varies(cells):
    assert cells("-m model=mlp neuron=lif seed=range(2)") == ["seed-0", "seed-1"]
    assert cells("-m seed=1 neuron=glob([lif,plif]) model=mlp") == ["seed-1", "neuron-plif+seed-1"]
    # The default of timesteps is 4, and the neuron, which is fixed again, still tells cells apart.
    new = "neuron-lif+seed-0+timesteps-2"
    assert cells("-m model=mlp neuron=lif seed=0 timesteps=choice(2,4)") == [new, "seed-0"]
    assert cells("model=mlp neuron=plif seed=1") == ["neuron-plif+seed-1"]


def test_a_changed_or_dropped_fixed_value_gets_a_cell_of_its_own(cell):
    assert cell("seed", timesteps=2, seed=0) == "seed-0"
    assert cell("seed", timesteps=3, seed=0) == "seed-0+timesteps-3"
    assert cell("seed", seed=0) == "seed-0+timesteps-4"
    assert cell(seed=0, timesteps=3) == "seed-0+timesteps-3"


def test_long_names_find_short_cells_and_take_no_other_cells_folder(cell):
    assert cell("seed", timesteps=2, seed=0) == "seed-0"
    assert [cell(timesteps=2, seed=seed, cell_names="long") for seed in (0, 1)] == ["seed-0", "seed-1+timesteps-2"]
    other = cell(seed=0, cell_names="long")  # Its long name is the first cell's short one.
    assert other.startswith("seed-0-")
    assert cell(seed=0) == other


def test_a_config_file_can_give_the_sweep(cells):
    Path("conf/experiment").mkdir(parents=True)
    grid = {"hydra": {"sweeper": {"params": {"model.hidden": "[8],[8,4]", "seed": 3}}}}
    Path("conf/experiment/grid.yaml").write_text(f"# @package _global_\n{yaml.safe_dump(grid)}")
    assert cells("-m --config-dir conf experiment=grid model=mlp") == ["model.hidden-8", "model.hidden-8_4"]


def test_an_edited_config_file_gives_a_new_cell(tmp_path):
    def name(timesteps):
        values = current_defaults().compose({"model": "mlp"}) | {"sweep_dir": str(tmp_path), "timesteps": timesteps}
        config = configure(Request(values, {"timesteps": Source.FILE}, overrides={"seed": 0}))
        write_config(folder := Path(config.run_dir), config.values)
        (folder / "results.json").write_text('{"test_accuracy": 1, "test_samples": 1, "val_accuracy": 1}')
        return folder.name

    assert [name(timesteps) for timesteps in (2, 3, 2, 3)] == ["seed-0", "seed-0+v2"] * 2


def test_values_that_are_spelt_alike_get_a_folder_each(cell):
    first = [cell("teacher", teacher=path) for path in ("runs/a", "runs_a")]
    assert first[0] == "teacher-runs_a"
    assert first[1].startswith("teacher-runs_a-")
    assert [cell("teacher", teacher=path) for path in ("runs_a", "runs/a")] == first[::-1]


def test_cells_that_start_together_share_a_folder_only_if_they_are_one(tmp_path, monkeypatch):
    values, found = {"sweep_dir": str(tmp_path), "cell_names": "short"}, {}
    together, rename = threading.Barrier(6), Path.rename

    def at_once(draft, folder):
        if folder.name == "seed-0":  # Each has seen an empty sweep, and wants this name.
            together.wait(5)
        return rename(draft, folder)

    def start(number):
        found[number] = Cell(values, {"seed": 0, "timesteps": number % 3}, ["seed"], short=True).for_refusal()

    monkeypatch.setattr(Path, "rename", at_once)
    threads = [threading.Thread(target=start, args=(number,)) for number in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [found[number] for number in range(3)] == [found[number] for number in range(3, 6)]
    assert set(found.values()) == set(tmp_path.iterdir())
    assert len(set(found.values())) == 3


def test_a_refused_cell_keeps_its_folder_and_a_refused_run_or_key_makes_none(cells, refusal):
    assert "short" in refusal(cells, "-m cell_names=shrot seed=0,1")
    assert "timesteps" in refusal(cells, "timesteps=0")
    assert not Path("sweep").exists()
    refusal(cells, "-m model=mlp timesteps=0,0")
    assert [path.parent.name for path in Path("sweep").glob("*/error.txt")] == ["timesteps-0"]


def test_a_passing_refusal_does_not_hide_an_old_cell(cells):
    first = cells("model=mlp seed=0")
    overrides = {"model": "mlp", "seed": 0, "timesteps": 4}
    assert Cell({"sweep_dir": "sweep", "data": {}}, overrides, ["timesteps"], short=True).for_refusal().is_dir()
    assert cells("model=mlp seed=0 timesteps=4") == first


def test_the_cells_of_a_loop_are_named_alike_from_the_first_on(tmp_path):
    def name(neuron, seed):
        keys = {"trainer.epochs": 1, "model": "mlp", "neuron": neuron, "seed": seed, "sweep_dir": tmp_path}
        return Path(configure(read_given(keys | {"data.train_limit": 20}).request(trust=False)).run_dir).name

    grid = [("lif", 0), ("relu", 0), ("lif", 1)]
    assert [name(*cell) for cell in grid] == [f"model-mlp+neuron-{neuron}+seed-{seed}" for neuron, seed in grid]


def test_a_released_sweep_names_new_cells_as_it_did(cells, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIRST / "half_done", "copy"))
    command = [
        word for word in Path("command.txt").read_text().split()[2:] if not word.startswith(("-m", "seed", "sw"))
    ]
    assert cells(" ".join([*command, "seed=2"])) == Path("cells.txt").read_text().split()[2:]


def test_a_released_sweep_goes_on_with_short_names_and_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIRST / "half_done", tmp_path / "copy"))
    finished, unfinished, _ = Path("cells.txt").read_text().split()
    main([*Path("command.txt").read_text().split()[1:], "cell_names=short"])
    assert {path.parent.name for path in Path("sweep").glob("*/results.json")} == {finished, unfinished, "seed-2"}
    assert "at step 4" in Path("sweep", unfinished, "train.log").read_text("utf-8")
    keys = {"model": "mlp", "model.width": 0.01, "data": {"train_limit": 100, "test_limit": 20}, "precision": "fp32"}
    run = snn.fit(keys | {"sweep_dir": "sweep", "cell_names": "short", "device": "cpu"})  # with no seed given
    assert run.folder.name == finished
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    snn.write_report("sweep")
    assert "3 finished runs in 1 group" in Path("sweep/report.md").read_text("utf-8")
