import copy
import cProfile
import dataclasses
import math
import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import snn
from snn.activations import LeakyReLU, QuantizedReLU, Step, TopKTanh
from snn.analysis.backward_check import check_backward
from snn.analysis.backward_pass import FunctionWatcher, _without_tf32, unregistered
from snn.errors import InputError
from snn.layers.batch_norms import BNTT
from snn.neurons.lif import LIF


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return 3 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


@torch.library.custom_op("snn_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_autograd(lambda ctx, grad: grad / 2)


class Net(nn.Module):
    """Runs ``function(self, *inputs)``, and holds the given attributes."""

    def __init__(self, function=lambda self, x: 2 * x, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 4)


def weight():
    return nn.Parameter(torch.ones(4))


def counts(report):
    return {custom.name: (custom.forward_calls, custom.backward_calls) for custom in report.backwards}


def test_counts_functions_and_operators(x):
    report = check_backward(Net(lambda _, x: halve(Triple.apply(Double.apply(Double.apply(x))))), x, device="cpu")
    assert counts(report) == {"Double": (2, 2), "Triple": (1, 1), "operator snn_tests_halve": (1, 1)}
    assert "Double: 2 forward, 2 backward on MainThread" in str(report)
    assert report.ok


@pytest.mark.parametrize("function", [Double.apply, Triple.apply, halve])
def test_a_detached_result_never_runs_its_backward(x, function):
    report = check_backward(Net(lambda _, x: x + function(x).detach()), x)
    assert list(counts(report).values()) == [(1, 0)]
    assert "never ran" in str(report)
    assert not report.ok


def test_a_function_of_constants_needs_no_backward(x):
    report = check_backward(Net(lambda _, x: x + Double.apply(torch.ones(4))), x)
    assert "Double: 1 forward, 0 backward (never ran: no input needs it)" in str(report)
    assert report.ok


def test_an_output_without_a_gradient_is_a_problem(x):
    report = check_backward(Net(lambda _, x: Double.apply(x.detach())), x)
    assert (report.differentiable, report.ok) == (False, False)


@pytest.mark.parametrize("learn_threshold", [False, True])
def test_a_lif_layer_is_sound(x, learn_threshold):
    lif = LIF(learn_threshold=learn_threshold, norm=BNTT(4, timesteps=2), backend="reference")
    report = check_backward(lif, x.view(2, 4, 4))
    assert report.ok, str(report)


def test_names_the_thread_that_ran_the_backward(x):
    trace = FunctionWatcher()
    with trace.watching():
        y = Double.apply(x.requires_grad_())
    worker = threading.Thread(target=trace.backward, args=([y], [torch.ones_like(y)]), name="worker")
    worker.start()
    worker.join()
    assert trace.counts()[0].threads == ("worker",)


def test_sees_a_function_in_place_on_a_view(x):
    report = check_backward(Net(lambda self, x: self.act(x[:2]), act=QuantizedReLU(inplace=True)), x)
    assert counts(report) == {"_QuantizedReLU": (1, 1)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_sees_into_a_checkpoint(x, reentrant):
    net = Net(lambda self, x: checkpoint(self.act, x, use_reentrant=reentrant), act=LeakyReLU())
    report = check_backward(net, x)
    assert counts(report)["_LeakyReLU"][1] == 1
    assert report.ok


def test_sees_into_a_compiled_module(x):
    assert counts(check_backward(torch.compile(LeakyReLU(), backend="aot_eager"), x)) == {"_LeakyReLU": (1, 1)}


@pytest.mark.parametrize(
    ("function", "name"), [(lambda _, x: Double.forward(None, x), "Double"), (lambda _, x: Triple.forward(x), "Triple")]
)
def test_calling_forward_directly(x, function, name):
    report = check_backward(Net(function), x)
    assert list(report.bypassed) == [name]
    assert not report.ok


def test_backward_on_a_module(x):
    class Mistaken(nn.ReLU):
        def backward(self, grad):
            return grad

    assert list(check_backward(nn.Sequential(Mistaken()), x).bypassed) == ["Mistaken"]


@pytest.mark.parametrize(
    ("function", "field"),
    [
        (lambda self, x: x * self.w.detach(), "no_gradient"),
        (lambda self, x: (x > self.w).float(), "no_gradient"),
        (lambda self, x: x * self.w.round(), "zero_gradient"),
        (lambda self, x: x + (self.w - 1).sqrt(), "nonfinite_gradient"),
    ],
)
def test_bad_gradients(x, function, field):
    report = check_backward(Net(function, w=weight()), x)
    for name in ("no_gradient", "zero_gradient", "nonfinite_gradient"):
        assert getattr(report, name) == (("w",) if name == field else ())
    assert not report.ok


def test_a_frozen_parameter_is_only_noted(x):
    report = check_backward(nn.Linear(4, 4).requires_grad_(False), x)
    assert report.ok
    assert "Frozen, so not checked: weight, bias." in report.notes


def test_gradients_survive_a_norm(x):
    assert check_backward(Net(lambda self, x: (x * self.w) - (x * self.w).mean(0), w=weight()), torch.eye(4)).ok


def test_structured_inputs_and_outputs(x):
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    def function(self, pair, index, *, extra):
        return {"a": (pair[0].mul_(self.a), None, index), "b": Result(extra * self.b)}

    net = Net(function, a=weight(), b=weight())
    report = check_backward(net, [x, "text"], torch.arange(3), kwargs={"extra": x + 1}, device="cpu")
    assert set(report.differences) == {"a", "b", "inputs[0][0]", "kwargs['extra']"}
    assert report.ok


def test_finds_what_the_state_dict_misses(x):
    net = Net(
        plain=torch.ones(4),
        scaled=weight() * 2,
        moved=weight().to(torch.float64),
        listed=[weight()],
        layers={"first": nn.Linear(4, 4, bias=False)},
        inner=Net(v_th=1, tau_mem=2.0, leaks=[0.9, 0.8]),
    )
    report = check_backward(net, x, device="cpu")
    reasons = {
        "plain": "plain tensor",
        "scaled": "computed",
        "moved": "computed",
        "listed[0]": "container",
        "layers['first'].weight": "container",
        "inner.v_th": "plain Python",
        "inner.tau_mem": "plain Python",
        "inner.leaks": "plain Python",
    }
    assert report.unregistered.keys() == reasons.keys()
    assert all(reason in report.unregistered[path] for path, reason in reasons.items())
    assert not report.ok


def test_finds_a_class_attribute_unless_it_is_declared_constant(x):
    class Neuron(nn.Identity):
        __constants__ = ("alpha",)
        threshold, alpha = 0.5, 2.0

    assert list(check_backward(Neuron(), x).unregistered) == ["threshold"]


def test_no_false_alarms(x):
    class Mine(nn.LeakyReLU):
        pass

    def remember(self, x):
        self.last = 2 * x
        return self.last

    settings = Net(remember, min_threshold=0.01, eps=1e-5, width=3, learn_threshold=True, index=torch.arange(3))
    settings.register_buffer("table", torch.ones(3), persistent=False)
    net = nn.Sequential(
        prune.random_unstructured(nn.Linear(4, 4), "weight", 0.25),
        parametrizations.weight_norm(nn.Linear(4, 4)),
        *(nn.BatchNorm1d(4), nn.ELU(), nn.Softplus(), nn.Threshold(-1, 0), Mine(), settings),
        *(nn.Linear(4, 4), QuantizedReLU(), Step(0.1), nn.Linear(4, 4), LeakyReLU(), TopKTanh(0.5), nn.LSTM(4, 4)),
    )
    net(x)
    report = check_backward(net, x, device="cpu")
    assert report.ok, str(report)


def test_leaves_everything_as_it_was(x):
    outside = weight()
    net = Net(body=nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))
    net.function = lambda _, x: net.body(x) * outside * random.random() * np.random.rand()  # closes over the original
    net.body[1].weight.grad = torch.ones(4, 4)
    before = copy.deepcopy((net.state_dict(), x, torch.get_rng_state(), np.random.get_state()[1:3]))
    python_state = random.getstate()

    report = check_backward(net, x, device="cpu")

    assert report.ok, str(report)
    torch.testing.assert_close((net.state_dict(), x, torch.get_rng_state(), np.random.get_state()[1:3]), before)
    assert random.getstate() == python_state
    assert net.body[1].weight.grad.eq(1).all()
    assert (net.body[1].bias.grad, outside.grad, x.requires_grad) == (None, None, False)


def test_an_error_in_forward_surfaces_and_leaves_nothing_behind(x):
    state, profile = torch.get_rng_state(), sys.getprofile()
    with pytest.raises(RuntimeError, match="shapes"):
        check_backward(Net(lambda _, x: x @ x), x)
    assert torch.equal(torch.get_rng_state(), state)
    assert sys.getprofile() is profile


def test_a_running_profiler_goes_on(x):
    with cProfile.Profile() as profiler:
        check_backward(Step(), x)
        math.factorial(3)
    assert any("factorial" in str(entry.code) for entry in profiler.getstats())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_off(x, mode):
    leaky = LeakyReLU()
    with mode():
        assert counts(check_backward(leaky, x + 1)) == {"_LeakyReLU": (1, 1)}


def test_without_a_gpu_no_comparison_is_claimed(x, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    report = check_backward(nn.Linear(4, 4), x)
    assert report.differences is None
    assert "No comparison" in str(report)
    assert "against" not in str(report)


def two_passes(first, second):
    """A module that acts one way on the device, and another on the CPU."""
    functions = iter([first, second])
    return Net(lambda self, x: next(functions)(x, self.w), w=weight())


def test_measures_the_difference_by_tensor(x):
    def net():
        return two_passes(lambda x, w: x + 1.25 * w, torch.add)

    report = check_backward(net(), x, device="cpu")
    assert report.differences["w"].relative == pytest.approx(0.25)
    assert report.differences["inputs[0]"].absolute == 0
    assert not report.ok
    assert check_backward(net(), x, device="cpu", tolerance=0.3).ok


@pytest.mark.parametrize("on_cpu", [lambda x, w: x + w.detach(), lambda x, w: x + w * math.nan])
def test_a_gradient_on_one_side_only_is_infinitely_far(x, on_cpu):
    report = check_backward(two_passes(torch.add, on_cpu), x, device="cpu")
    assert report.differences["w"].absolute == math.inf
    assert not report.ok


def test_rounding_noise_is_not_a_difference(x):
    def centre(y):
        return y - y.mean(0)

    net = two_passes(lambda x, w: centre(x + w), lambda x, w: centre((x + w).double()).float())
    difference = check_backward(net, x, device="cpu").differences["w"]
    assert difference.relative > 0.1
    assert difference.close


def test_a_module_that_cannot_run_on_the_cpu_still_gets_a_report(x):
    report = check_backward(two_passes(torch.add, lambda x, w: x @ x), x, device="cpu")
    assert report.differences is None
    assert "the pass on the CPU raised RuntimeError" in str(report)


@pytest.mark.parametrize("training", [False, True])
def test_says_when_the_module_draws_random_numbers(x, training):
    report = check_backward(nn.Dropout().train(training), x, device="cpu")
    assert ("draws random numbers" in str(report)) == training
    assert report.differences["inputs[0]"].absolute == 0


def test_different_draws_are_not_blamed_on_the_backward(x):
    net = two_passes(lambda x, w: x * w * torch.rand(4), lambda x, w: x * w * torch.rand(4).flip(0))
    report = check_backward(net, x, device="cpu")
    assert report.differences is None
    assert "No comparison is possible: the module draws" in str(report)
    assert report.ok


def test_tf32_is_turned_off_and_back_on():
    with _without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_missing_device_is_refused(x, device):
    with pytest.raises(InputError, match=f"^device={device}"):
        check_backward(Step(), x, device=device)


@pytest.mark.parametrize("module", [Double, Net(lock=threading.Lock())])
def test_what_is_no_module_or_cannot_be_copied_is_refused(x, module):
    with pytest.raises(InputError, match=r"^module"):
        check_backward(module, x)


@pytest.mark.gpu
def test_cuda_runs_backward_on_another_thread_and_agrees_with_the_cpu(x):
    net = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), LeakyReLU())
    state = torch.cuda.get_rng_state()
    report = check_backward(net, x.expand(2, 8, 4) + torch.randn(2, 8, 4))
    assert report.device.startswith("cuda")
    assert report.backwards[0].threads[0].startswith("autograd thread")
    assert all(difference.close for difference in report.differences.values())
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.gpu
def test_cuda_gradients_that_differ_are_caught_despite_a_loose_tensor(x):
    report = check_backward(Net(lambda self, x: x * self.loose * (2 if x.is_cuda else 1), loose=torch.ones(4)), x)
    assert report.differences["inputs[0]"].relative == pytest.approx(1)


@pytest.mark.parametrize("base", [snn.ALIF, snn.CubaLIF, snn.LeakyIntegrator, snn.DeltaEncoder])
def test_a_subclass_is_not_blamed_for_its_bases_constants(base):
    assert not unregistered(type("Mine", (base,), {})())
