"""CUDA graphs against plain steps."""

import itertools
import signal

import numpy as np
import pytest
import torch

import snn
from tests.marks import with_slow
from tests.tasks import signals

pytestmark = pytest.mark.gpu

SMALL = "timesteps=2 model.width=0.02 data.train_limit=20 data.batch_size=4 data.test_limit=4 data.val_fraction=0"
CUDA = (
    "device=cuda",
    "deterministic=true",
    "trainer.epochs=1",
    "trainer.log_every=2",
    *SMALL.split(),
    "backend=reference",
)
# Two cases take the Triton kernels, which are slow on the stand-in.
CASES = {
    "noise": "backend=triton encoder=poisson model.dropout=0.3 optimizer=adamw trainer.ema_decay=0.9 data.flip=true",
    "accumulating": "optimizer=sgd trainer.accumulate=2 trainer.clip_grad_norm=1 loss.rate_penalty=0.1",
    "two epochs": "optimizer=sgd trainer.epochs=2 data.train_limit=12 surrogate.sharpness=[1,2]",
    "muon": "backend=triton model=vgg9_bntt model.width=0.03 data.train_limit=16",
    "cycled momentum": "optimizer=sgd scheduler=OneCycleLR trainer.epochs=2",
    "plateau": "optimizer=sgd scheduler=plateau scheduler.patience=0 trainer.epochs=3 data.train_limit=12",
    "fp16": "precision=fp16 data.train_limit=32",
}


@pytest.fixture
def replays(monkeypatch):
    original, calls = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (calls.append(graph), original(graph))[1])
    return calls


@pytest.mark.parametrize("case", with_slow(CASES, "muon", "cycled momentum", "plateau", "two epochs"))
def test_they_train_as_plain_steps_do(train, folder, replays, case):
    train(*CUDA, *CASES[case].split(), run_dir="plain")
    assert not replays
    train(*CUDA, *CASES[case].split(), "cuda_graphs=true")
    assert len(replays) > len(set(replays)) >= 2
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)
    ours, expected = folder("run").curves(), folder("plain").curves()
    assert ours.keys() == expected.keys()
    for tag in expected.keys() - {"train/images_per_second"}:
        assert dict(ours[tag]) == pytest.approx(dict(expected[tag]), rel=1e-3, abs=1e-5), tag


def with_spikes(steps, labels, inputs, spikes):
    rates = sum(layer.float().mean() for layer in spikes.values())
    return torch.nn.functional.cross_entropy(steps.mean(0), labels) + rates * inputs.abs().mean()


@pytest.mark.slow
def test_a_teacher_runs_outside_the_graph_and_a_loss_gets_spikes_inside(train, folder, replays):
    train(*CUDA, "device=cpu", "encoder=poisson", "image_shape=[3,8,8]", run_dir="teacher")
    options = (*CUDA, "encoder=poisson", "teacher=teacher", "loss=mse", f"+loss._target_={__name__}.with_spikes")
    options += ("optimizer=sgd",)  # Adam would blow a gradient that is only rounding up to a whole step.
    train(*options, "~loss.label_smoothing", run_dir="plain")
    train(*options, "~loss.label_smoothing", "cuda_graphs=true")
    assert replays
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)


def test_a_resumed_run_ends_the_same(train, folder, before_step):
    options = (*CUDA, "encoder=poisson", "cuda_graphs=true")
    train(*options, run_dir="whole")
    before_step(3, lambda training: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*options)
    train(*options)
    folder("run").assert_same_as("whole")


def counts_in_python():
    calls = itertools.count(1)
    return lambda layer, args, output: output * (1 + 0.01 * next(calls))


def reads_from_the_device():
    return lambda layer, args, output: output / (1 + output.detach().abs().max().item())


@pytest.mark.parametrize(
    ("hook", "reason"),
    [(counts_in_python, "first replay differs from a plain step"), (reads_from_the_device, "must not read from")],
)
def test_a_step_that_a_graph_cannot_repeat_is_refused(train, before_step, refusal, hook, reason):
    before_step(1, lambda training: training.model.fc1[0].register_forward_hook(hook()))
    message = refusal(train, *CUDA, "cuda_graphs=true", "precision=bf16")
    assert reason in message
    assert "Leave it out" in message


TEN_BATCHES = (*CUDA, "data.train_limit=20", "data.batch_size=2", "optimizer=sgd", "encoder=poisson")


def test_they_are_the_default(train, folder, replays):
    train(*TEN_BATCHES, "cuda_graphs=false", run_dir="plain")
    assert not replays
    train(*TEN_BATCHES)
    assert len(replays) == 2 * 9  # two graphs, from the second step on
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)


class Own(snn.LIF):
    pass


PLAIN = (f"+neuron._target_={__name__}.Own", "data.train_limit=18", "trainer.measure_memory=true")


@pytest.mark.parametrize("override", with_slow(PLAIN, *PLAIN[1:]))
def test_the_default_takes_plain_steps_where_a_graph_may_not_pay_or_be_right(train, replays, override):
    train(*TEN_BATCHES, override)
    assert not replays


@pytest.mark.slow
def test_the_default_leaves_a_card_that_is_half_full_to_plain_steps(train, replays, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: torch.cuda.mem_get_info(device)[1] // 2)
    train(*TEN_BATCHES)
    assert not replays
    assert "too little of the card's memory" in "".join(capsys.readouterr())


def runs_out_of_memory():
    def hook(layer, args, output):
        if torch.cuda.is_current_stream_capturing():
            if torch.cuda.get_device_name() == "Stand-in":
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4 TiB.")
            output.new_empty(1 << 40)

    return hook


@pytest.mark.parametrize("hook", [reads_from_the_device, runs_out_of_memory])
@pytest.mark.slow
def test_the_default_goes_on_with_plain_steps_where_a_graph_fails(train, folder, before_step, capsys, hook):
    for name, graphs in (("plain", "false"), ("run", "auto")):
        before_step(1, lambda training: training.model.fc2[0].register_forward_hook(hook()))
        train(*TEN_BATCHES, "trainer.epochs=2", f"cuda_graphs={graphs}", run_dir=name)
    assert "".join(capsys.readouterr()).count("From now on the model's step runs without a CUDA graph") == 1
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_the_loss_scaler_goes_on_where_the_graph_of_the_update_fails(train, folder, before_step, capsys):
    def fail(training):
        hook, weight = runs_out_of_memory(), next(training.model.parameters())
        training.update.optimizer.register_step_pre_hook(lambda *call: hook(None, None, weight))

    for name, graphs in (("plain", "false"), ("run", "auto")):
        before_step(1, fail)
        train(*TEN_BATCHES, "precision=fp16", f"cuda_graphs={graphs}", run_dir=name)
    assert "From now on the update runs without a CUDA graph" in "".join(capsys.readouterr())
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_later_epoch_that_a_graph_cannot_repeat_takes_plain_steps(train, folder, before_step, capsys):
    def count_unless_captured(training):
        hook = counts_in_python()
        plain = lambda *args: None if torch.cuda.is_current_stream_capturing() else hook(*args)  # noqa: E731
        training.model.fc2[0].register_forward_hook(plain)

    options = (*CUDA, *CASES["two epochs"].split())
    before_step(4, count_unless_captured)
    train(*options, run_dir="plain")
    before_step(4, count_unless_captured)
    train(*options, "cuda_graphs=true")
    assert "In this epoch the model's step runs without a CUDA graph" in capsys.readouterr().err
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("task", "kind"), [("classification", "class"), ("per_step", "classes"), ("regression", "numbers")]
)
def test_they_serve_padded_sequences_and_each_task(train, folder, replays, task, kind):
    given = (*signals.OPTIONS, *CUDA, "timesteps=9", f"task={task}", f"+data.kind={kind}", "loss.rate_penalty=0.1")
    expected = train(*given, "device=cpu", run_dir="plain")
    results = train(*given, "cuda_graphs=true")
    assert len(replays) > len(set(replays)) >= 2
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)
    for key in ("test_loss", "firing_rate", "energy_pj"):
        assert results[key] == pytest.approx(expected[key], rel=1e-3)


@pytest.mark.parametrize("task", with_slow(["multilabel", "segmentation"], "segmentation"))
def test_they_serve_tallies_that_are_arrays_and_class_weights(train, folder, replays, task):
    x = np.random.default_rng(0).integers(256, size=(24, 1, 6, 6), dtype=np.uint8)
    np.savez("data.npz", x=x, y=x[:, 0] // 100 if task == "segmentation" else x[:, 0, 0] > 100)
    given = (*CUDA, "data=arrays", "data.root=data.npz", f"task={task}", "loss.class_weights=balanced", "optimizer=sgd")
    given += ("model=unet", "model.depth=1") * (task == "segmentation")
    train(*given, run_dir="plain")
    train(*given, "cuda_graphs=true")
    assert len(replays) > len(set(replays)) >= 2
    (ours,), (expected,) = folder("run").epochs(), folder("plain").epochs()
    for key in ("train_loss", "train_f1", "train_accuracy"):
        assert ours[key] == pytest.approx(expected[key], rel=1e-3)
