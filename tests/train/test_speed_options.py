"""Recomputing, compiling, steps that never wait for the device, and running out of memory."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode

from snn.cli import main
from snn.optim import optimizers
from snn.registry import PARTS
from snn.train import checks
from snn.train.step import TrainingStep
from tests.marks import with_slow

VGG = ("model=vgg9_bntt", "model.width=0.1")
FEW = ("data.train_limit=25", "data.batch_size=4", "data.test_limit=4", "timesteps=2")  # 5 steps an epoch


def test_a_run_may_go_on_with_recomputing_and_ends_the_same(train, folder, before_step, refusal):
    def fail(training):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")

    train(*VGG, *FEW, "trainer.log_every=1", run_dir="plain")
    before_step(8, fail)
    message = refusal(train, *VGG, *FEW, "trainer.log_every=1")
    assert "Tried to allocate 2.00 GiB). Try recompute=true" in message
    assert "data.batch_size=2 trainer.accumulate=2" in message
    seen = []
    before_step(1, lambda training: seen.append(training.model.recompute))
    train(*VGG, *FEW, "trainer.log_every=1", "recompute=true")
    assert seen == [True]
    folder("run").assert_same_as("plain")


def test_the_hosts_refusal_to_allocate_gets_the_same_advice(train, before_step, refusal):
    before_step(1, lambda training: torch.empty(1 << 60, dtype=torch.uint8))
    message = refusal(train, "recompute=true")
    assert "Out of memory" in message
    assert "Try a smaller batch" in message


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
    ids=["cuBLAS", "cuDNN"],
)
def test_so_does_a_cuda_librarys_and_the_advice_can_be_followed(train, before_step, refusal, text):
    def fail(training):
        raise RuntimeError(text)

    before_step(1, fail)
    message = refusal(train)
    assert "data.batch_size=8 trainer.accumulate=2" in message
    assert "All but recompute=true need another run_dir" in message


def test_eval_has_advice_of_its_own(trained, refusal, monkeypatch):
    trained("trainer.epochs=1")
    monkeypatch.setattr("snn.cli.eval.evaluate", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    assert refusal(main, ["eval", "run"]).endswith("Try a data.batch_size under 16.\n")


def test_a_step_that_cannot_fit_a_container_is_refused_before_it_is_killed(train, refusal, tmp_path, monkeypatch):
    # Layers 2 to 8 have 6·28² + 2·13·14² + 3·26·7² + 102 = 13,724 neurons: 3,513,344 bytes at T=4 and batch 16.
    monkeypatch.setattr(checks, "_GROUP_LIMITS", [limit := tmp_path / "memory.max"])
    limit.write_text("3513343\n")
    assert "a step needs at least" in refusal(train, *VGG)
    one_step = ("trainer.epochs=1", "data.train_limit=20", "data.test_limit=4")
    assert train(*VGG, *one_step, "recompute=true")["epochs"] == 1
    limit.write_text("3513344\n")
    assert train(*VGG, *one_step, run_dir="fits")["epochs"] == 1
    # Calibration joins 3 batches, whose 6·28² inputs to layer 2 take 3,612,672 bytes.
    assert "Try fewer trainer.calibration_batches" in refusal(train, *VGG, "trainer.calibration_batches=3", run_dir="c")


def test_that_refusal_does_not_itself_run_all_steps(train, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_GROUP_LIMITS", [limit := tmp_path / "memory.max"])
    limit.write_text("100000000\n")
    lengths, watch = [], checks.watch

    def noting(model, readings):
        model.register_forward_pre_hook(lambda _, args: lengths.append(len(args[0])))
        return watch(model, readings)

    monkeypatch.setattr(checks, "watch", noting)
    assert "a step needs at least 0.9 GB" in refusal(train, *VGG, "timesteps=1000")  # 250 times the above
    assert max(lengths) < 100


def test_weights_that_cannot_fit_are_refused_before_they_are_made(train, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_GROUP_LIMITS", [limit := tmp_path / "memory.max"])
    limit.write_text("1000000000\n")
    monkeypatch.setattr("snn.train.fit.build_model", None)
    # BNTT has a weight, a mean and a variance for each of 900,000 steps and 100 channels: 1.08 GB, held twice.
    message = refusal(train, "model.width=1", "model.hidden=[100]", "norm=bntt", "timesteps=900000")
    assert "the model needs at least 2.2 GB, and this machine has 1.0 GB. Try fewer timesteps" in message
    # A tenth of those fit, but not the 16 samples' 100 inputs to the second layer, and their gradients, at each step.
    message = refusal(train, "model.width=1", "model.hidden=[10,100]", "norm=bntt", "timesteps=90000")
    assert "a step needs at least 1.2 GB" in message
    assert "a step needs at least 1.2 GB" in refusal(train, "model.width=1", "model.hidden=[100]", "timesteps=90000")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the trainer compiles. They run without Inductor, which would need a C++ compiler."""
    found, compile_it = [], torch.compile

    def backend(graph, inputs):
        function = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        found.append(graph)
        return function

    monkeypatch.setattr(
        torch, "compile", lambda model, dynamic, options: compile_it(model, backend=backend, dynamic=dynamic)
    )
    return found


def test_a_compiled_run_is_one_graph_and_logs_the_same(train, folder, graphs):
    options = ("optimizer=sgd", "loss.rate_penalty=0.1", "trainer.log_every=2", "trainer.accumulate=2")
    train(*options, run_dir="plain")
    train(*options, "compile=true")
    assert len(graphs) == 1
    torch.testing.assert_close(folder("run").weights(), folder("plain").weights(), rtol=1e-3, atol=1e-4)
    ours, expected = (dict(folder(name).curves()["firing_rate/neuron2"]) for name in ("run", "plain"))
    assert ours == pytest.approx(expected, abs=1e-3)


# These are slow to trace. Their only layers that no other model has are attention's, which tests/models compiles.
DEEP = ("spikformer", "qkformer", "spike_driven_transformer", "resnet19")
FOR_MAPS = ("unet",)  # It cannot classify.
EAGER = ("diehl_cook",)  # Its rule refuses compile=true.
TRACED = [
    *(f"model={name}" for name in PARTS["model"] if name not in DEEP + FOR_MAPS + EAGER),
    "neuron=plif norm=tab encoder=poisson",
]
LARGE = [f"model={name}" for name in ("vgg11_bntt", "vgg16", "plif_net", "fast_cnn", "sew_resnet18", "ms_resnet18")]


@pytest.mark.parametrize("option", with_slow(TRACED, *LARGE))
def test_no_shipped_model_breaks_the_graph(train, monkeypatch, before_step, option):
    def stop(graph, inputs):
        nodes = (node for part in graph.modules() for node in part.graph.nodes)  # An autograd Function is a part.
        raise SystemExit(sum(node.target is torch.ops.snn.scan.default for node in nodes))

    compile_it = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_it(model, backend=stop, fullgraph=True))
    with pytest.raises(SystemExit) as kernels:
        train(*option.split(), "timesteps=2", "compile=true")
    assert kernels.value.code >= 1
    assert kernels.traceback[-1].name == "stop"


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("cuda_graphs=true", "needs a CUDA device"),
        ("compile=true cuda_graphs=true", "needs a CUDA device"),
        ("compile=true recompute=true", "Choose one"),
        ("compile=true surrogate.sharpness=[1,2]", "compile anew"),
    ],
)
def test_what_cannot_be_compiled_is_refused(train, refusal, overrides, reason):
    assert reason in refusal(train, *overrides.split())


@pytest.mark.skipif(not hasattr(torch._inductor.config, "deterministic"), reason="this PyTorch has no such mode")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_deterministic_run_lets_no_timing_choose_the_compilers_kernels(train, monkeypatch, deterministic):
    given = {}
    monkeypatch.setattr(torch, "compile", lambda model, dynamic, options: given.update(options) or model)
    train("compile=true", f"deterministic={deterministic}", "trainer.epochs=1")
    assert given.get("deterministic", False) is deterministic


class NoReading(TorchDispatchMode):
    """Fails at the operations whose result the host would have to wait for."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation is torch.ops.aten.index.Tensor:  # only with a mask
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, f"{operation} waits for the device"
        return operation(*args, **(kwargs or {}))


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options", ["precision=bf16 data.mixup=0.2", "precision=fp16", "precision=fp16 optimizer=sgd data.cutmix=1"]
)
def test_a_step_reads_nothing_from_the_device(train, monkeypatch, device, options):
    original, guarded = TrainingStep.run, []

    def step(self, batches, count, number, *args):
        if number == 1:  # An epoch's first batch moves that epoch's draws to the device.
            return original(self, batches, count, number, *args)
        with NoReading() if device == "cpu" else no_waiting():
            guarded.append(number)
            return original(self, batches, count, number, *args)

    monkeypatch.setattr(TrainingStep, "run", step)
    extras = "trainer.clip_grad_norm=1 trainer.ema_decay=0.9 loss.rate_penalty=0.1 data.crop_padding=2 data.flip=true"
    brief = ("model.width=0.03", "trainer.epochs=1", "trainer.log_every=2")  # Most CPUs are slow in 16 bits.
    train(*VGG, *FEW, *options.split(), *extras.split(), *brief, f"device={device}")
    assert guarded == [2, 3, 4, 5]
    with NoReading(), pytest.raises(AssertionError, match="waits"):
        torch.ones(()).item()


def test_fused_sgd_is_plain_sgd_also_when_the_scaler_skips_its_first_step():
    ours = torch.nn.Linear(50, 3, bias=False)
    plain, scaler = copy.deepcopy(ours), torch.amp.GradScaler("cpu")
    fused, expected = optimizers.sgd(ours), torch.optim.SGD(plain.parameters(), 0.1, 0.9, weight_decay=1e-4)
    for value in (torch.inf, 1.0, 2.0):
        fused.zero_grad()
        scaler.scale(ours(torch.full((50,), value)).sum()).backward()
        scaler.step(fused)
        scaler.update()
    for value in (1.0, 2.0):
        plain.weight.grad = torch.full((3, 50), value)
        expected.step()
    torch.testing.assert_close(ours.weight, plain.weight)


@pytest.mark.gpu
@pytest.mark.parametrize("accumulate", [1, 2])
def test_cuda_graphs_train_as_the_compiled_model_does(train, folder, accumulate):
    options = ("device=cuda", "optimizer=sgd", "compile=true", f"trainer.accumulate={accumulate}")
    train(*options, run_dir="compiled")
    torch._dynamo.utils.counters.clear()
    train(*options, "cuda_graphs=true")
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.testing.assert_close(folder("run").weights(), folder("compiled").weights(), rtol=1e-3, atol=1e-4)
