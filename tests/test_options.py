"""Every option of every config group trains, and ten mixtures of them learn. A new option is found by its file."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import snn
from snn.config.defaults import CONFIGS, current_defaults
from snn.registry import PARTS
from tests.data.conftest import refused_hosts  # noqa: F401
from tests.data.sources import (
    test_audio,
    test_cifar,
    test_csv,
    test_fashion,
    test_folder,
    test_nmnist,
    test_qtdb,
    test_spoken_digits,
    test_tonic,
)
from tests.marks import with_slow

WITHOUT_GRADIENTS = {"experiment=stdp_mnist", "model=diehl_cook", "rule=competitive"}  # in tests/learning
OPTIONS = sorted({f"{path.parent.name}={path.stem}" for path in CONFIGS.glob("*/*.yaml")} - WITHOUT_GRADIENTS)
ON_IMAGES = [
    "model=vgg9_bntt neuron=lif norm=bntt surrogate=triangle optimizer=muon scheduler=onecycle loss=cross_entropy",
    "model=sew_resnet18 neuron=if norm=tab surrogate=arctan loss=tet scheduler=cosine",
    "model=spikformer neuron=lif rule=bptt task=classification encoder=direct optimizer=adamw optimizer.lr=0.01",
    "model=delay_mlp neuron=adlif norm=tebn surrogate=multi_gaussian loss=max_cross_entropy",
    "model=mlp rule=sltt neuron=alif norm=tdbn surrogate=gaussian optimizer=sgd scheduler=step",
    "rule=ottt norm=none loss=mse encoder=poisson scheduler=constant",
    "rule=rate norm=bn optimizer=sgd_bntt",
    "model=rsnn rule=truncated neuron=cuba_lif surrogate=fast_sigmoid",
    "model=rsnn rule=eprop",
    "model=mlp rule=stdp",
]
ON_SEQUENCES = ["task=per_step", "task=regression loss=squared_error"]
BRIEFLY = [  # Each pair of a neuron and a surrogate is a kernel to compile.
    "neuron=plif surrogate=sigmoid",
    "neuron=se_adlif surrogate=superspike",
    "neuron=rlif surrogate=piecewise_exp",
    "neuron=izhikevich surrogate=rectangle",
    "neuron=brf surrogate=straight_through",
]
OF_OTHER_TARGETS = ["task=multilabel loss=binary_cross_entropy", "task=segmentation model=unet"]  # in tests/tasks
WITH_FILES = [option for option in OPTIONS if option.startswith(("data=", "experiment="))]
ALONE = sorted(set(OPTIONS) - set(" ".join(ON_IMAGES + ON_SEQUENCES + OF_OTHER_TARGETS + BRIEFLY + WITH_FILES).split()))
OF_SIGNALS = ["experiment=ecg", "experiment=spoken_digits"]
RECIPES = [option for option in OPTIONS if option.startswith("experiment=") and option not in OF_SIGNALS]
OTHERS = [*" ".join(BRIEFLY).split(), *ALONE, *RECIPES]
"""With ``-m slow``, each of these learns too."""
SHORT = "trainer.epochs=1 data.train_limit=36 data.test_limit=4 data.val_fraction=0 data.batch_size=12"
LEARN = "trainer.epochs=5 data.val_fraction=0 data.batch_size=12"
SHALLOW = {
    "spikformer": "model.depth=1 timesteps=2",
    "qkformer": "model.depth=3 timesteps=2 model.attention_scale=1",  # It sums over only four tokens here.
    "spike_driven_transformer": "model.depth=1 timesteps=2",
}
"""What keeps the transformers quick."""
FUSED = ("lif", "if", "plif", "rlif", "alif", "cuba_lif", "adlif", "se_adlif", "brf", "izhikevich", "ilif")
FUSED += ("qcfs", "converted", "precharged_if")


def write_arrays(path, *shape):
    x, y = np.random.default_rng(0).normal(size=(12, *shape)), np.arange(12) % 3
    np.savez(path, x_train=x, y_train=y, x_test=x[:4], y_test=y[:4])
    return f"data.root={path}"


def write_stripes(path, side):
    """Noisy images of three classes: stripes across, stripes down, and none. Crops and flips keep the class."""
    rng, y = np.random.default_rng(0), np.arange(51) % 3
    stripes = np.tile(np.arange(side) // 2 % 2 * 2.0 - 1, (side, 1))
    x = np.stack([stripes, stripes.T, 0 * stripes])[y, None] + 0.3 * rng.normal(size=(len(y), 1, side, side))
    np.savez(path, x_train=x[:48], y_train=y[:48], x_test=x[48:], y_test=y[48:])
    return f"data.root={path}"


def write_data(data, root, monkeypatch):
    """A few samples where the reader of the config node ``data`` looks for them. Returns the overrides."""
    name = data["dataset"] if data["name"] == "tonic" else data["name"]
    if data["name"] == "tonic":
        monkeypatch.setattr(getattr(pytest.importorskip("tonic").datasets, name), "_check_exists", lambda self: True)
    if name == "arrays":
        return [write_arrays(root / "x.npz", 7)]
    if name == "csv":
        return [f"data.root={test_csv.write(root)}", "data.sequence=id", "data.target=label"]
    if name == "qtdb":
        test_qtdb.write(root, 40)
        return [f"data.root={root}"]
    if name in ("audio", "spoken_digits"):
        (test_audio if name == "audio" else test_spoken_digits).write(root)
        return [f"data.root={root}"]
    if name == "torchvision":
        test_fashion.write(root / data["dataset"] / "raw")
    else:
        writers = {
            "fashion_sample": lambda: None,
            "fashion_mnist": lambda: test_fashion.write(root),
            "mnist": lambda: test_fashion.write(root),
            "cifar10": lambda: test_cifar.write(root, "cifar-10-binary"),
            "cifar100": lambda: test_cifar.write(root, "cifar-100-binary"),
            "folder": lambda: test_folder.write(root),
            "nmnist": lambda: test_nmnist.write(root),
            "NMNIST": lambda: test_nmnist.write(root / "NMNIST"),
            "DVSGesture": lambda: test_tonic.write_dvs_gesture(root),
            "SHD": lambda: test_tonic.write_shd(root),
            "CIFAR10DVS": lambda: test_tonic.write_cifar10_dvs(root, monkeypatch),
        }
        assert name in writers, f"Add a writer of a few samples of {name} here."
        writers[name]()
    return [f"data.root={root}"]


def composed(*overrides):
    """The config of these options. ``tests/runs/test_defaults.py`` shows that Hydra composes the same."""
    return current_defaults().compose(dict(override.split("=") for override in overrides))


@pytest.fixture
def train_everything(train, before_step, folder):
    """Train, and check the back end and that a gradient reached every parameter. Returns the results."""

    def run(*overrides):
        start = {}
        before_step(1, lambda now: start.update({k: v.clone() for k, v in now.model.named_parameters()}))
        results = train(*overrides, "optimizer.weight_decay=0")  # Decay would move a weight that has no gradient.
        neuron = yaml.safe_load(Path("run/config.yaml").read_text())["neuron"]["name"]
        assert results["backend"] == ("cpu" if neuron in FUSED else "reference")
        end, trainable = folder("run").weights(), [key for key, value in start.items() if value.requires_grad]
        assert trainable
        assert [key for key in trainable if not end[key].isfinite().all() or torch.equal(end[key], start[key])] == []
        return results

    return run


@pytest.fixture
def on_stripes(tmp_path):
    """Overrides for a narrow network with these options, on the least images that it takes."""

    def overrides(options):
        model, side = dict(option.split("=") for option in options.split()).get("model", "mlp"), 8
        settings = "" if "optimizer=" in options else "optimizer=adamw optimizer.lr=0.01"
        if options.startswith("experiment="):  # A recipe's rate is for larger batches and longer runs.
            model, side, settings = composed(options)["model"]["name"], 16, "optimizer.lr=0.04 timesteps=4"
        data = write_stripes(tmp_path / "x.npz", 32 if model in ("vgg16", "vgg11_bntt") else side)
        network = f"model={model} model.width={0.125 if 'resnet' in model else 0.0625}"
        return f"data=arrays {data} {network} {settings} {SHALLOW.get(model, '')} {options}".split()

    return overrides


@pytest.mark.parametrize("options", BRIEFLY + ALONE)
def test_the_first_steps_reach_every_parameter(options, train_everything, on_stripes):
    train_everything(*SHORT.split(), *on_stripes(options))


@pytest.mark.parametrize("options", with_slow(ON_IMAGES + OTHERS, *OTHERS))
def test_they_learn(options, train_everything, on_stripes, folder):
    # Their papers' neurons halve each input, and fire too little in so narrow and short a run.
    longer = ["trainer.epochs=12", "timesteps=8", "model.width=0.125", "optimizer.lr=0.003"] * (
        options in ("model=plif_net", "model=qkformer")
    )
    train_everything(*LEARN.split(), *on_stripes(options), *longer)
    first, *_, last = folder("run").epochs()
    # Over several seeds, the slowest options keep 0.7 of their loss and get 0.6 right. Guessing gets a third.
    assert last["train_loss"] < 0.8 * first["train_loss"]
    assert last["train_accuracy"] > 0.5


@pytest.mark.parametrize("options", with_slow(ON_SEQUENCES + OF_SIGNALS, *OF_SIGNALS))
def test_they_learn_from_sequences(options, train_everything, folder, tmp_path):
    """The class, or the target, is whether the first feature is above 0: at each step, or in a whole sequence."""
    config = composed(*options.split())
    rng, task = np.random.default_rng(0), config["task"]["name"]
    stretches = 1 if task == "classification" else 3
    y = rng.integers(2, size=(48, stretches)).repeat(24 // stretches, 1)
    x = np.stack([2.0 * y - 1, rng.normal(size=y.shape)], 2)
    np.savez(tmp_path / "x.npz", x_train=x, y_train=y, x_test=x[:4], y_test=y[:4])
    data = f"data=arrays data.root={tmp_path / 'x.npz'} data.layout=NTF timesteps=24 model.width=0.25"
    recipe = f"model={config['model']['name']} optimizer.lr=0.04"
    network = recipe if options in OF_SIGNALS else "neuron.leak=0.3 norm=bn optimizer.lr=0.005"
    train_everything(*f"{LEARN} {data} {network} task={task} {options}".split())
    first, *_, last = folder("run").epochs()
    assert last["train_loss"] < 0.8 * first["train_loss"]
    assert last["train_r2" if task == "regression" else "train_accuracy"] > 0.7


@pytest.mark.parametrize("option", WITH_FILES)
def test_it_trains_on_its_own_files(option, train_everything, tmp_path, monkeypatch):
    """A reader's few samples hold nothing to learn, but they must reach every parameter."""
    (root := tmp_path / "data").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # For frames. The other tests share the compiled kernels.
    config = composed(option)
    overrides = [*SHORT.split(), *write_data(config["data"], root, monkeypatch), option]
    if option.startswith("experiment="):  # With its own model, which the fixture's would replace.
        overrides += [f"model={config['model']['name']}", *["timesteps=2"] * (option not in OF_SIGNALS)]
        overrides += SHALLOW.get(config["model"]["name"], "").split()
    assert train_everything(*overrides, "model.init_gain=3", "neuron.threshold=0.3")["test_samples"] > 0


def test_every_built_in_part_has_a_config_file():
    assert {f"{group}={name}" for group, table in PARTS.items() for name in table} <= {*OPTIONS, *WITHOUT_GRADIENTS}


@pytest.mark.parametrize(
    "overrides",
    [
        "model=rsnn neuron=alif norm=tab encoder=delta neuron.per_channel=true loss.rate_penalty=0.1",
        "model=rsnn neuron=rlif norm=tebn model.hidden=[80,80] neuron.threshold=[0.5,1] surrogate.sharpness=[1,2]",
        "model=mlp neuron=plif norm=bn model.readout_leak=0.5 model.dropout=0.1 trainer.ema_decay=0.9"
        " neuron.threshold=0.3",
    ],
)
def test_options_combine_on_sequences(train, tmp_path, overrides):
    sequences = write_arrays(tmp_path / "x.npz", 4, 7)
    results = train(
        *SHORT.split(), "data=arrays", sequences, "data.layout=NTF", "data.batch_size=4", *overrides.split()
    )
    assert results["firing_rate"] > 0
    assert snn.load("run")(torch.randn(4, 2, 7)).shape == (2, 3)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("model=rsnn neuron=psn", "cannot be recurrent"),
        ("model=rsnn neuron=relu", "cannot be recurrent"),
        ("neuron=psn backend=cpu", "has no kernel for neuron=psn"),
        ("neuron=brf +neuron.per_channel_leak=true", "does not go with neuron=brf, which takes no leak"),
        ("neuron=psn +neuron.per_step_threshold=true", "does not go with neuron=psn"),
        ("neuron=ilif +neuron.inclusive=true", "does not go with neuron=ilif"),
        ("+neuron.threshold_steps=4", "neuron.threshold_steps cannot be set here"),
        ("neuron=adlif +neuron.features=4", "neuron.features cannot be set here"),
        ("neuron=adlif neuron.a_range=[1,0]", "neuron.a_range=[1.0, 0.0] is the wrong way round"),
        ("neuron=se_adlif neuron.tau_u_range=[0,5]", "neuron.tau_u_range=0.0 is out of range"),
        ("neuron=brf neuron.dt=0.5", "neuron.omega_range=[5.0, 10.0] is too fast for dt=0.5"),
        ("neuron=ilif neuron.max_spikes=0", "neuron.max_spikes=0 is out of range"),
        ("neuron.per_channel_leak=true neuron.leak=2", "neuron.leak=2.0 is out of range"),
        ("optimizer.neuron_lr=-1", "optimizer.neuron_lr=-1.0 is out of range"),
        ("neuron=psn +neuron.per_channel=true", "does not go with neuron=psn"),
        ("neuron=if +neuron.leak=0.5", "neuron.leak is not a key"),
        ("neuron=plif neuron.tau=1", "neuron.tau=1.0 is out of range"),
        ("model.dropout=1", "model.dropout=1.0 would drop everything"),
        ("model.readout_leak=2", "model.readout_leak=2.0 is out of range"),
    ],
)
def test_what_cannot_go_together_is_refused_before_data_loads(train, refusal, monkeypatch, overrides, reason):
    monkeypatch.setattr("snn.train.fit.load_splits", lambda config: pytest.fail("data was loaded"))
    assert reason in refusal(train, *overrides.split(), run_dir=None)
    assert not list(Path().glob("checkpoints/*"))


@pytest.mark.parametrize(("option", "reason"), [("model=vgg16", "model=mlp"), ("encoder=latency", "encoder=delta")])
def test_what_does_not_suit_the_data_is_refused(train, refusal, tmp_path, option, reason):
    sequences = write_arrays(tmp_path / "x.npz", 4, 7)
    assert reason in refusal(train, *SHORT.split(), "data=arrays", sequences, "data.layout=NTF", option)


def test_a_neuron_that_takes_no_norm_is_refused(train, refusal, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("no_norm.py").write_text("import snn\nclass Mine(snn.ALIF):\n  def __init__(self):\n    super().__init__()\n")
    assert "takes no norm" in refusal(train, "neuron=relu", "+neuron._target_=no_norm.Mine")
