"""Recurrence inside the kernels."""

import pytest
import torch
from torch import nn

import snn


def recurrent(channels, **options):
    layer = snn.Recurrent(snn.ALIF(0.5, leak=torch.rand(channels), learn_leak=True, **options), channels)
    layer.feedback.weight.data *= 2
    return layer


def test_a_trace_worked_by_hand(kernels):
    # Neuron 0 fires from its input. A step later that fires neuron 1, which then cancels neuron 0's next input.
    layer = snn.Recurrent(kernels.lif(1.0, 0.0), 2).to(kernels.device)
    layer.feedback.weight.data.copy_(torch.tensor([[0, -2], [1.5, 0]]))
    x = torch.tensor([[2.0, 0], [0, 0], [2, 0], [2, 0]], device=kernels.device)
    assert layer(x[:, None])[:, 0].tolist() == [[1, 0], [0, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    "shape", [(4, 3, 1), (3, 9, 37), (3, 2, 5, 2, 3), (35, 2, 3), (2, 2, 65), (2, 5, 203)], ids=str
)
@pytest.mark.parametrize("cut", [None, 1])
def test_it_equals_the_loop(kernels, shape, cut):
    if kernels.interpreted and (shape[2] > 65 or (cut and len(shape) == 3)):
        pytest.skip("too slow in the interpreter")
    kernels.assert_exact(recurrent(shape[2], norm=snn.TdBN(shape[2])), torch.randn(shape) + 0.3, cut=cut)


@pytest.mark.parametrize("way", ["argument", "attribute", "hooked"])
def test_any_module_feeds_back_on_the_axes_of_a_step(way):
    conv, x = nn.Conv2d(3, 3, 3, padding=1), torch.randn(4, 2, 3, 3, 3) + 0.5  # Any axis could pass for the channels.
    layer = snn.Recurrent(snn.LIF(leak=0.5), 3, **({"feedback": conv} if way == "argument" else {}))
    if way != "argument":
        layer.feedback = conv
    if way == "hooked":
        layer.neuron.register_forward_hook(lambda *_: None)
    u, steps = 0, [torch.zeros_like(x[0])]
    for current in x:
        h = 0.5 * u + (current + conv(steps[-1]))
        steps.append(snn.spike(h - 1))
        u = h - steps[-1].detach()
    first, state = layer.scan(x[:1])
    expected = torch.stack(steps[1:])
    for spikes in (layer(x), torch.cat([first, layer.scan(x[1:], state)[0]])):
        assert torch.equal(spikes, expected)
        grads = (torch.autograd.grad(each.sum(), conv.weight, retain_graph=True) for each in (spikes, expected))
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("feedback", "reason"),
    [(nn.Conv2d(2, 2, 3), "must keep their shape"), (snn.OverTime(), "takes sequences"), (torch.tanh, "is no module")],
)
def test_a_feedback_that_does_not_fit_a_step_is_refused(feedback, reason):
    with pytest.raises(ValueError, match=f"^feedback.*{reason}"):
        snn.Recurrent(snn.LIF(), 2, feedback=feedback)(torch.ones(1, 1, 2, 3, 3))


def test_two_thousand_steps(kernels):
    if kernels.interpreted:
        pytest.skip("too slow in the interpreter")
    kernels.assert_exact(recurrent(19), torch.randn(2000, 3, 19))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_lower_precision(kernels, dtype):
    layer = snn.Recurrent(snn.LIF(leak=0.5), 20).to(kernels.device)
    layer.feedback.weight.data = (layer.feedback.weight.data * 32).round() / 16  # Sums of these are exact.
    x = (torch.randint(-8, 20, (6, 5, 20)) / 16).to(kernels.device, dtype).requires_grad_()

    def results(backend):
        layer.backend = backend
        spikes = layer(x)
        return spikes, *torch.autograd.grad(spikes, [x, layer.feedback.weight, layer.neuron.threshold], x.detach())

    torch.testing.assert_close(results(kernels.backend), results("reference"))


def test_one_kernel_runs_whatever_the_length():
    layer, counts = recurrent(8), []
    for steps in (3, 3, 30):
        with torch.profiler.profile() as profile:
            layer(torch.randn(steps, 2, 8)).sum().backward()
        counts.append(len(profile.events()))
    assert counts[1] == counts[2]


def test_a_hook_on_the_feedback_is_called_at_each_step():
    layer, calls, x = recurrent(4), [], torch.randn(5, 2, 4)
    expected = layer(x)
    layer.feedback.register_forward_hook(lambda *_: calls.append(None))
    assert torch.equal(layer(x), expected)
    assert len(calls) == 5
    assert layer.backend_for(x) == "cpu"
