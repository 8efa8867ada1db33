"""A run from start to end, and what it leaves in its folder."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
import snn.train.loop
from snn.cli import main
from snn.data import DATASETS
from snn.train.evaluation import Score


def test_the_first_command_learns_and_says_what_comes_next(train, folder, capsys):
    train("model.width=0.25", "data.train_limit=1000", "data.test_limit=null", "data.batch_size=32", run_dir=None)
    (path,) = Path("checkpoints").iterdir()
    results, printed = json.loads((path / "results.json").read_text()), capsys.readouterr().out
    assert results["test_accuracy"] > 0.65
    assert (results["test_samples"], results["backend"]) == (1000, "cpu")
    assert {"versions", "hardware", "git_commit"} <= results.keys()
    for text in ("is a sample", f"{results['test_accuracy']:.2%}", f"--logdir {path}", "train data=fashion_mnist"):
        assert text in printed
        assert text in (path / "train.log").read_text()
    assert "\r" not in printed

    saved = folder(path).weights("best.pt")
    assert results["thresholds"] == {name: saved[f"{name}.threshold"].item() for name in ("neuron1", "neuron2")}
    assert all(value != 1 for value in results["thresholds"].values())

    model, test = snn.load(path), DATASETS["fashion_sample"](Path()).test
    assert not model.training
    assert model.classes[9] == "Ankle boot"
    with snn.record(model) as trace:
        logits = torch.cat([model(model.preprocess(batch)) for batch in test.inputs.split(32)])
        model(model.preprocess(test.inputs))
    assert (logits.argmax(1) == test.labels).sum().item() / 1000 == results["test_accuracy"]
    assert F.cross_entropy(logits, test.labels).item() == pytest.approx(results["test_loss"], rel=1e-5)
    rate = torch.cat([spikes.flatten() for spikes in trace.spikes.values()]).mean().item()
    assert results["firing_rate"] == pytest.approx(rate, rel=1e-4)
    # 784 pixels into 128 neurons, once; then each spike into the 128 neurons or the 10 classes after it.
    first, second = (spikes.sum().item() / 1000 for spikes in trace.spikes.values())
    assert results["energy_pj"] == pytest.approx(4.6 * 784 * 128 + 0.9 * (first * 128 + second * 10), rel=1e-4)


def test_tensorboard_and_the_csv_follow_every_layer(train, folder):
    results = train("trainer.log_every=2")
    curves, (_, last) = folder("run").curves(), folder("run").epochs()
    tags = [f"train/{name}" for name in ("loss", "accuracy", "learning_rate", "images_per_second")]
    tags += [f"{kind}/neuron{i}" for kind in ("threshold", "firing_rate", "gradient_norm") for i in (1, 2)]
    for tag in [*tags, "gradient_norm/fc1", "gradient_norm/fc3"]:
        assert [step for step, _ in curves[tag]] == [1, 2, 4, 5, 6, 8, 10], tag
        assert all(0 <= value < math.inf for _, value in curves[tag])
    assert curves["val/accuracy"][-1] == (10, pytest.approx(last["val_accuracy"]))
    assert curves["final/test_accuracy"] == [(10, pytest.approx(results["test_accuracy"]))]
    assert last["threshold/neuron2"] == folder("run").weights()["neuron2.threshold"].item()
    assert 0 < last["firing_rate/neuron1"] < 1
    for tag in ("raster/neuron1", "membrane/neuron2"):
        assert [step for step, value in folder("run").summaries() if value.tag == tag] == [5, 10]
    (start,) = (value for _, value in folder("run").summaries() if value.tag == "_hparams_/session_start_info")
    assert b"neuron.leak" in start.metadata.plugin_data.content


def test_the_best_epoch_is_chosen_on_validation_data(train, folder, monkeypatch):
    scores = iter([0.2, 0.9, 0.5])
    seen = []

    def validate(model, task, batches, *args):
        seen.append(batches.samples)
        return Score({"loss": 1.0, "accuracy": next(scores)}, batches.samples, 0.1, {})

    monkeypatch.setattr(snn.train.loop, "evaluate", validate)
    results = train("trainer.epochs=3")
    assert seen == [20, 20, 20]
    assert (results["best_epoch"], results["val_accuracy"], results["test_samples"]) == (2, 0.9, 50)
    assert folder("run").checkpoint("best.pt")["step"] == 10
    main(["eval", "run", "--json", "best.json"])
    main(["eval", "run/last.pt", "--json", "last.json"])
    best, last = (json.loads(Path(f"{name}.json").read_text())["test_loss"] for name in ("best", "last"))
    assert results["test_loss"] == best != last


def test_without_validation_the_last_epoch_is_scored_and_odd_sizes_lose_no_test_sample(train):
    results = train("data.val_fraction=0", "data.train_limit=33", "data.test_limit=17")
    assert (results["best_epoch"], results["val_accuracy"], results["test_samples"]) == (2, None, 17)


def test_two_runs_in_one_second_get_two_folders(train, monkeypatch):
    monkeypatch.setattr("snn.runs.folder.time.strftime", lambda *_: "now")
    for _ in range(2):
        train("trainer.epochs=1", run_dir=None)
    assert len(list(Path("checkpoints").glob("now-*/results.json"))) == 2


def test_seeds_pair_across_cells(train, folder):
    frozen = ("optimizer.lr=0", "trainer.epochs=1")
    cells = {"a": "seed=0", "b": "encoder=poisson", "c": "seed=1"}
    for name, override in cells.items():
        train(*frozen, override, run_dir=name)
    a, b, c = (folder(name).checkpoint() for name in cells)
    assert torch.equal(a["state_dict"]["fc1.0.weight"], b["state_dict"]["fc1.0.weight"])
    assert not torch.equal(a["state_dict"]["fc1.0.weight"], c["state_dict"]["fc1.0.weight"])
    assert a["setup"]["data"] == c["setup"]["data"]


def test_accumulation_equals_one_large_batch(train, folder):
    plain = ("norm=none", "neuron=relu", "optimizer=sgd")
    train(*plain, "data.batch_size=40", run_dir="whole")
    train(*plain, "data.batch_size=10", "trainer.accumulate=4", run_dir="parts")
    torch.testing.assert_close(folder("parts").weights(), folder("whole").weights())


def test_clipping_bounds_the_update(train, folder):
    one_step = ("optimizer=sgd", "scheduler=constant", "optimizer.weight_decay=0", "data.batch_size=80")
    train(*one_step, "trainer.epochs=1", "optimizer.lr=0", run_dir="start")
    train(*one_step, "trainer.epochs=1", "optimizer.lr=1", "trainer.clip_grad_norm=0.01", run_dir="clipped")
    start, clipped = folder("start").weights(), folder("clipped").weights()
    changes = [(clipped[key] - start[key]).flatten() for key in start if "running" not in key]
    assert torch.cat(changes).norm() == pytest.approx(0.01, rel=1e-3)


def test_train_only_moves_only_those_parameters(train, folder):
    train("optimizer.lr=0", run_dir="start")
    train("trainer.train_only=[threshold]")
    start, end = folder("start").weights(), folder("run").weights()
    moved = {key for key in start if "running" not in key and not torch.equal(start[key], end[key])}
    assert moved == {"neuron1.threshold", "neuron2.threshold"}


def test_a_threshold_for_each_layer_and_channel(train):
    results = train("neuron.threshold=[0.5,2]", "neuron.per_channel=true", "optimizer.threshold_lr=0")
    assert results["thresholds"] == {"neuron1": [0.5] * 26, "neuron2": [2.0] * 26}


def test_a_baseline_trains_its_slope(train, folder):
    train("neuron=leaky_relu")
    assert folder("run").weights()["neuron1.function.slope"] != torch.tensor(0.01)


def test_a_silent_layer_is_named_in_a_warning(train, capsys):
    results = train("neuron.threshold=[1,1000]")
    (warning,) = results["warnings"]
    assert warning.startswith("neuron2 never fires. Try a lower neuron.threshold")
    assert capsys.readouterr().err.count(warning) == 1


def test_so_is_one_that_always_fires(train, before_step):
    before_step(1, lambda training: nn.init.constant_(training.model.neuron1.norm.bias, 100))
    assert train("norm=tdbn")["warnings"][0].startswith("neuron1 always fires")


def poison_a_weight(training):
    training.model.fc2[0].weight.data[0, 0] = math.nan


def poison_a_gradient(training):
    training.model.fc2[0].weight.register_hook(lambda grad: grad * math.inf)


def poison_a_statistic(training):
    training.model.neuron1.norm.running_var[0, 0] = math.inf


@pytest.mark.parametrize(
    ("poison", "place"),
    [
        (poison_a_weight, "in neuron2."),
        (poison_a_gradient, "in the gradient of fc2.0.weight."),
        (poison_a_statistic, "in neuron1.norm.running_var."),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run_and_is_traced(train, folder, before_step, refusal, poison, place):
    before_step(7, poison)  # Three more steps spread it over every layer before the flags are read.
    assert place in refusal(train, status=1)
    assert folder("run").checkpoint()["step"] == 5
    assert all(tensor.isfinite().all() for tensor in folder("run").weights().values())
    assert place in Path("run/error.txt").read_text()
    train()
    assert not Path("run/error.txt").exists()


def test_a_step_that_the_loss_scaler_skips_is_no_failure(train, folder, before_step):
    def overflow_once(training):
        handle = training.model.fc1[0].weight.register_hook(lambda grad: (handle.remove(), grad * math.inf)[1])

    before_step(3, overflow_once)
    train("precision=fp16")
    assert folder("run").checkpoint()["training"]["scaler"]["scale"] < 2**16


def test_but_a_gradient_that_no_scale_cures_is(train, before_step, refusal):
    before_step(1, poison_a_gradient)
    assert "the gradient of fc2.0.weight" in refusal(train, "precision=fp16", "trainer.epochs=5", status=1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_trains_on_the_triton_kernels_and_repeats_itself(train, folder, precision):
    cuda = ("device=cuda", f"precision={precision}", "model=vgg9_bntt", "encoder=poisson", "deterministic=true")
    assert train(*cuda)["backend"] == "triton"
    train(*cuda, run_dir="again")
    folder("run").assert_same_as("again")
    moments = folder("run").checkpoint()["training"]["optimizer"]["state"][0]
    assert all(tensor.is_cpu for tensor in moments.values())  # It opens on a machine with no GPU.


def test_the_rate_penalty_is_added_to_the_loss_and_lowers_the_rate(train, trained, folder):
    plain, penalised = trained(run_dir="plain"), train("loss.rate_penalty=10", "optimizer.threshold_lr=0.05")
    first, rates = folder("run").curves(), folder("plain").curves()
    rate = (rates["firing_rate/neuron1"][0][1] + rates["firing_rate/neuron2"][0][1]) / 2
    assert first["train/loss"][0][1] == pytest.approx(rates["train/loss"][0][1] + 10 * rate)
    assert penalised["firing_rate"] < 0.9 * plain["firing_rate"]


def test_the_average_of_the_weights_is_what_is_scored_and_saved(train, folder, before_step):
    seen = []
    for step in range(1, 11):
        before_step(step, lambda training: seen.append(training.model.fc1[0].weight.detach().clone()))
    results = train("trainer.ema_decay=0.4", "data.val_fraction=0", "data.train_limit=80")
    average = seen[0]
    for step, weight in enumerate([*seen[1:], folder("run").checkpoint()["training"]["weights"]["fc1.0.weight"]], 1):
        decay = min(0.4, step / (step + 9))
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(snn.load("run").fc1[0].weight, average)
    main(["eval", "run", "--json", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["test_loss"] == results["test_loss"]


def test_the_surrogate_sharpens_by_epoch(train, before_step):
    slopes = []
    for step in (1, 6, 11):
        before_step(
            step, lambda training: slopes.append(training.model.neuron2.surrogate.derivative(torch.tensor(0.2)))
        )
    assert train("surrogate.sharpness=[1,4]", "trainer.epochs=3")["backend"] == "cpu"
    assert slopes == pytest.approx([0.3 * 0.8, 0.6 * 0.6, 1.2 * 0.2])


def test_the_log_gives_the_classes(train, trained):
    trained("trainer.epochs=1")
    assert "10 classes: T-shirt/top, Trouser," in Path("run/train.log").read_text()
