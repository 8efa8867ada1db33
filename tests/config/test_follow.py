"""The keys that nobody sets follow the data and the model."""

from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.cli import main
from snn.config.build import build_model
from snn.config.defaults import current_defaults
from snn.config.follow import UPDATES
from snn.config.modules import check_same
from snn.config.objects import read_given
from snn.errors import InputError
from snn.registry import PARTS
from snn.runs import migrate
from snn.runs.folder import read_config
from snn.train.start import configure
from tests.data.conftest import refused_hosts  # noqa: F401
from tests.data.sources import test_audio, test_nmnist
from tests.test_options import write_data

QUICK = ("data=arrays", "data.root=x.npz", "data.layout=NTF", "model.hidden=[4]", "backend=reference", "device=cpu")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def configured(keys=None, defaults=None, **given):
    return configure(read_given(keys or {}, **given).request(trust=False), defaults)


def network(config):
    return config.model.name, config.norm.name, config.timesteps


def arrays(*shape, count=24, path="x.npz"):
    x, y = np.random.default_rng(shape).normal(size=(count + 4, *shape)).astype("f4"), np.arange(count + 4) % 2
    np.savez(path, x_train=x[4:], y_train=y[4:], x_test=x[:4], y_test=y[:4])
    return (x[4:], y[4:]), (x[:4], y[:4])


@pytest.mark.parametrize(
    ("layout", "shape", "spiking", "activations"),
    [
        ("NF", (5,), ("mlp", "bntt", 4), ("mlp", "bntt", 1)),
        ("NTF", (7, 5), ("rsnn", "bn", 7), ("mlp", "bn", 7)),
        ("NCHW", (1, 3, 9), ("mlp", "bntt", 4), ("mlp", "bntt", 1)),
        ("NCHW", (1, 8, 8), ("vgg9_bntt", "bntt", 4), ("vgg9_bntt", "bntt", 1)),
        ("NCHW", (1, 100, 100), ("vgg11_bntt", "bntt", 4), ("vgg11_bntt", "bntt", 1)),
        ("NTCHW", (3, 2, 8, 8), ("vgg9_bntt", "bntt", 3), ("vgg9_bntt", "bntt", 3)),
    ],
)
def test_the_network_follows_the_samples_in_a_file_and_in_python(layout, shape, spiking, activations):
    data = arrays(*shape, count=8)
    for neuron, expected in (("lif", spiking), ("relu", activations)):
        keys = {"neuron": neuron, "data.layout": layout}
        assert network(configured(keys | {"data": "arrays", "data.root": "x.npz"})) == expected
        assert network(configured(keys, data=data)) == expected


def test_the_user_and_an_experiment_win_and_keys_reach_the_chosen_model():
    arrays(7, 5)
    keys = {"data": "arrays", "data.root": "x.npz", "data.layout": "NTF"}
    assert network(configured(keys | {"model": "mlp", "norm": "bntt"})) == ("mlp", "bntt", 7)
    assert configured(keys | {"model.hidden": [3]}).model.options["hidden"] == [3]
    for more, expected in (
        ({}, ("plif", 0, 0.3)),
        ({"model.readout_unit_gain": True}, ("lif", 0.9, 0)),
        ({"task": "classification"}, ("lif", 0.9, 0)),
    ):
        config = configured(keys | {"task": "regression"} | more)
        assert (config.neuron.name, config.model.options["readout_leak"], config.model.options["dropout"]) == expected
        assert config.neuron.options["detach_reset"] is False
    recipe = configured(keys | {"experiment": "spoken_digits"})
    assert (*network(recipe), recipe.neuron.options["reset"]) == ("delay_mlp", "bn", 7, "soft")
    with pytest.raises(InputError, match="has 7 steps, but timesteps=9"):
        configured(keys | {"timesteps": 9})
    with pytest.raises(InputError, match=r"model\.depth is not a key of the chosen options"):
        configured(keys | {"model.depth": 2})


def test_t_is_that_of_the_longest_recording_or_table():
    test_nmnist.write(Path("events"))  # Its last events come 299,995 µs after the first.
    events = {"data": "nmnist", "data.root": "events"}
    assert network(configured(events | {"data.bin_ms": 10})) == ("vgg9_bntt", "bn", 30)
    assert configured(events | {"neuron": "relu"}).timesteps == configured(events).timesteps == 10
    test_audio.write(Path("sounds"), 4)  # The longest lasts 80 ms.
    sounds = {"data": "audio", "data.root": "sounds", "data.hop_ms": 0.125, "neuron": "relu"}
    assert network(configured(sounds)) == ("mlp", "bn", 640)
    rows = [f"{s},{(s * 7 + t * t) % 11},{s % 2}" for s in range(8) for t in range(100 + s)]
    Path("t.csv").write_text("\n".join(["s,x,y", *rows]))
    assert configured({"data": "csv", "data.root": "t.csv", "data.sequence": "s", "data.target": "y"}).timesteps == 107


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qtdb", ("rsnn", "bn", 40, "per_step")),
        ("spoken_digits", ("rsnn", "bn", 25, "classification")),
        ("shd", ("rsnn", "bn", 100, "classification")),
        ("dvs_gesture", ("vgg11_bntt", "bntt", 16, "classification")),
        ("cifar10_dvs", ("vgg11_bntt", "bntt", 10, "classification")),
    ],
)
def test_a_dataset_brings_its_network_and_task(name, expected, tmp_path, monkeypatch):
    write_data(read_given({"data": name}).request(trust=False).values["data"], tmp_path, monkeypatch)
    config = configured({"data": name, "data.root": tmp_path})
    assert (*network(config), config.task.name) == expected


@pytest.mark.parametrize(
    ("count", "keys", "epochs"),
    [
        (330, {}, 50),  # 10 updates an epoch
        (330, {"trainer.accumulate": 2}, 100),
        (330, {"trainer.epochs": 3}, 3),
        (20, {}, 200),
        (1000, {}, 20),
    ],
)
def test_a_small_dataset_gets_500_updates_in_at_most_200_epochs(count, keys, epochs, monkeypatch):
    monkeypatch.setattr("snn.config.follow.UPDATES", UPDATES)
    x, y = torch.randn(count, 3), torch.arange(count) % 2
    assert configured(keys | {"data.val_fraction": 0}, data=((x, y), (-x, y))).trainer.epochs == epochs


@pytest.mark.parametrize("name", PARTS["model"])
def test_a_model_is_the_same_in_a_command_and_in_python(name):
    key, size = ("neurons", 5) if name == "diehl_cook" else ("width", 0.02)
    recipe = {"experiment": "stdp_mnist"} if name == "diehl_cook" else {}
    ours = build_model(configured(recipe | {"model": name, f"model.{key}": size}), (1, 8, 8), 2)
    theirs = getattr(snn.models, name)(1, 8, 2, **{key: size})
    check_same(ours, theirs)
    assert repr(ours) == repr(theirs)


def test_a_models_parts_give_way_to_the_users():
    def parts(keys):
        config = configured({"model": "spikformer", "model.depth": 1} | keys)
        return config.neuron.name, config.neuron.options.get("learn_threshold"), config.surrogate.name, config.norm.name

    assert parts({}) == ("plif", False, "sigmoid", "bn")
    assert parts({"neuron.learn_threshold": True, "surrogate": "arctan"}) == ("plif", True, "arctan", "bn")
    assert parts({"neuron": "plif", "norm": "tdbn"}) == ("plif", True, "triangle", "tdbn")


class Mine(snn.LIF):
    pass


@pytest.mark.parametrize(
    "keys", [{"model": "rsnn"}, {"model": "rsnn", "neuron": Mine}, {"model": "mlp", "neuron": "rlif"}]
)
def test_a_recurrent_layers_gradient_stays_small_over_a_long_sequence(keys):
    """Spikes that excite each other, as training makes them."""

    def largest_gradient(keys):
        torch.manual_seed(0)
        small = {"model.hidden": [8], "norm": "none", "backend": "reference"}
        model = build_model(configured(keys | small), (4,), 2)
        torch.nn.init.constant_(model.neuron1.feedback.weight, 0.11)
        torch.nn.init.constant_(model.fc1[0].weight, 0.05)
        model(torch.rand(200, 2, 4)).sum().backward()
        return model.fc1[0].weight.grad.abs().max()

    assert largest_gradient(keys) < 100
    assert largest_gradient(keys | {"neuron.detach_reset": True}) > 1e10


def test_a_run_records_what_it_chose_reads_once_and_needs_no_data_when_finished(capsys, monkeypatch, before_step):
    arrays(7, 5)
    reads, reader = [], snn.config.build.read_from
    monkeypatch.setattr("snn.config.build.read_from", lambda *given: reads.append(1) or reader(*given))
    command = ["train", *QUICK, "trainer.epochs=2", "run_dir=run"]

    def stop(_):
        raise KeyboardInterrupt

    before_step(2, stop)
    with pytest.raises(SystemExit):
        main(command)
    first = capsys.readouterr().out.partition("epoch 1/2")[0]
    assert len(reads) == 1
    assert "direct coding; cross_entropy, label smoothing 0.1; muon at 0.002, onecycle schedule, 2 updates" in first
    assert "Chosen for this data: model=rsnn timesteps=7\n" in first
    values = read_config(Path("run"))
    assert (values["model"]["name"], values["timesteps"], values["neuron"]["detach_reset"]) == ("rsnn", 7, False)
    main(command)
    assert "Resuming run at step 1" in capsys.readouterr().out

    arrays(9, 5, path="longer.npz")
    main(["eval", "run", "data.root=longer.npz"])
    tuned = configured({"finetune": "run", "data.root": "longer.npz"})
    assert (*network(tuned), tuned.model.options["hidden"]) == ("rsnn", "bn", 9, [4])
    Path("x.npz").unlink()
    main(command)
    assert "already finished" in capsys.readouterr().out


def test_each_cell_follows_its_own_data_and_is_found_again(capsys):
    arrays(3, 5), arrays(4, 5, path="y.npz")
    command = ["train", "-m", QUICK[0], "data.root=x.npz,y.npz", *QUICK[2:], "trainer.epochs=1", "sweep_dir=sweep"]

    def steps():
        main(command)
        cells = [path.parent for path in Path("sweep").glob("*/results.json")]
        return sorted(read_config(cell)["timesteps"] for cell in cells)

    assert steps() == [3, 4]
    arrays(6, 5, path="y.npz")
    assert steps() == [3, 4, 6]
    assert capsys.readouterr().out.count("already finished") == 1


def test_a_sweep_compares_its_neurons_in_one_model():
    arrays(3, 5)
    main(["train", "-m", *QUICK, "neuron=lif,relu", "trainer.epochs=1", "sweep_dir=sweep"])
    assert [read_config(path.parent)["model"]["name"] for path in Path("sweep").glob("*/results.json")] == ["mlp"] * 2


def test_nothing_follows_in_a_run_or_sweep_of_format_1():
    old = migrate.old_defaults().over(snn.config.defaults.current_defaults())
    assert network(configured({"data": "nmnist"}, old)) == ("vgg9_bntt", "bntt", 4)
    assert network(configured({"data": "csv", "model": "mlp", "neuron": "relu"}, old)) == ("mlp", "bn", 1)
    config = configured({"model": "spikformer"}, old)
    assert (config.neuron.name, config.norm.name, config.surrogate.name) == ("lif", "bntt", "triangle")
    config = configured({"data": "qtdb"}, old)
    assert (config.task.name, config.neuron.options["detach_reset"]) == ("classification", True)


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, (2e-3, 0.1)),
        ({"optimizer": "adamw"}, (2e-3, 0.1)),
        ({"optimizer": "sgd"}, (0.1, 1e-4)),
        ({"optimizer": "sgd", "optimizer.weight_decay": 0.1}, (0.1, 0.1)),
        ({"optimizer": torch.optim.Adamax}, (2e-3, 0)),
        ({"experiment": "spoken_digits", "optimizer": "sgd", "data": "fashion_sample"}, (0.1, 1e-4)),
        ({"experiment": "spoken_digits", "optimizer": "muon", "data": "fashion_sample"}, (5e-3, 0.05)),
    ],
)
def test_an_experiments_rate_and_decay_reach_only_the_like_of_its_optimiser(keys, wanted):
    keys = {"experiment": "cifar10"} | keys
    config = configured(keys)
    assert (config.optimizer.options["lr"], config.optimizer.options["weight_decay"]) == wanted
    assert configured(keys, current_defaults().following(config.request.followed)).values == config.values


def test_a_released_run_keeps_its_experiments_decay():
    config = configured({"experiment": "cifar10", "optimizer": "sgd"}, migrate.old_defaults().over(current_defaults()))
    assert config.optimizer.options["weight_decay"] == 0.1
