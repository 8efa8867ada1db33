"""What a pass asks of its layers holds for that pass alone, and again when a checkpoint repeats it in backward."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn
from snn.layers.padding import valid_steps
from snn.layers.passes import Pass, this_pass

LENGTHS = torch.tensor([8, 2, 3, 5])


class Block(nn.Module):
    reentrant = ()
    """For each of the checkpoints around its layers, from the outside in."""

    def __init__(self, norm=snn.BatchNorm):
        super().__init__()
        self.synapse, self.neuron = nn.Linear(6, 6), snn.LIF(norm=norm(6))

    def forward(self, x, depth=0):
        if depth == len(self.reentrant):
            return self.neuron(self.synapse(x))
        return checkpoint(partial(self.forward, depth=depth + 1), x.tanh(), use_reentrant=self.reentrant[depth])


class Centred(snn.Norm):
    def scale_and_shift(self, x, steps):
        weights = torch.ones_like(x) if self.valid_steps is None else self.valid_steps[..., None]
        return x.new_ones(()), -(x * weights).sum((0, 1)) / weights.sum((0, 1))


def twins(reentrant, norm=snn.BatchNorm):
    """A network with these checkpoints, and the same one with none."""
    net = snn.Sequential(nn.Linear(6, 6), Block(norm), nn.Linear(6, 3)).double()
    plain = copy.deepcopy(net)
    net[1].reentrant = reentrant
    return net, snn.Sequential(plain[0], *[nn.Tanh()] * len(reentrant), *plain[1:])


def norm_alone(reentrant):
    """The same with no neuron, which would take the compiler most of its time."""
    both = twins(reentrant)
    for net in both:
        net[-2].neuron = Centred(6)
    return both


def gradients(net):
    return [parameter.grad for parameter in net.parameters()]


@pytest.fixture
def x():
    return torch.randn(8, 4, 6, dtype=torch.float64)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("norm", [snn.BatchNorm, Centred])
@pytest.mark.parametrize("reentrant", [(True,), (False,), (True, True), (True, False), (False, False)], ids=str)
def test_a_checkpoint_changes_no_gradient_of_padded_sequences(x, reentrant, norm):
    for net in (both := twins(reentrant, norm)):
        passes = [net(x), net(x, lengths=LENGTHS), net(x + 1, lengths=LENGTHS.flip(0)), net(x - 1)]
        sum(steps.square().sum() for steps in passes).backward()
    torch.testing.assert_close(*map(gradients, both))
    assert this_pass() == Pass()


def test_the_padding_is_not_written_into_an_earlier_pass(x):
    for net in (both := twins((False,))):
        snn.Sequential(nn.Tanh())(net(x), lengths=LENGTHS).sum().backward()
    torch.testing.assert_close(*map(gradients, both))


@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_changes_no_gradient_of_recorded_membranes(x, inside):
    for net in (both := twins((False,))):
        with snn.record(net, membrane=True) as trace:
            loss = net(x, lengths=LENGTHS).square().sum()
            (membranes,) = trace.membranes.values()
            loss = loss + membranes.sin().sum()
            if inside:
                loss.backward()
        if not inside:
            loss.backward()
            assert next(iter(trace.membranes.values())) is membranes
    torch.testing.assert_close(*map(gradients, both))


def test_a_record_of_membranes_is_freed(x):
    with snn.record(net := twins(())[0], membrane=True) as trace:
        net(x)
    kept = weakref.ref(trace)
    del trace
    gc.collect()
    assert kept() is None


def test_a_users_norm_sees_the_mask_in_its_own_pass_alone(x):
    def look(norm, args):
        with ThreadPoolExecutor(1) as other:
            seen.extend([norm.valid_steps, other.submit(lambda: norm.valid_steps).result()])
        raise ZeroDivisionError

    norm, seen = Centred(6), []
    norm.register_forward_pre_hook(look)
    with pytest.raises(ZeroDivisionError):
        snn.Sequential(norm)(x, lengths=LENGTHS)
    assert torch.equal(seen[0], valid_steps(LENGTHS, 8))
    assert seen[1] is norm.valid_steps is None


def test_a_compiled_checkpoint_leaves_the_padding_out(x):
    net, plain = norm_alone((False,))
    torch.compile(net, backend="aot_eager", fullgraph=True)(x, lengths=LENGTHS).square().sum().backward()
    plain(x, lengths=LENGTHS).square().sum().backward()
    torch.testing.assert_close(gradients(net), gradients(plain))


def test_the_padding_reaches_across_a_graph_break(x):
    torch.compiler.reset()
    net, plain = norm_alone((True,))
    net[1].synapse.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    for run in (torch.compile(net, backend="eager"), plain):
        run(x, lengths=LENGTHS).square().sum().backward()
    torch.testing.assert_close(gradients(net), gradients(plain))
    assert this_pass() == Pass()


@pytest.mark.parametrize("norm", [snn.BatchNorm, Centred])
def test_a_norm_that_a_forward_runs_on_another_thread_is_refused(x, norm):
    class Threaded(Block):
        def forward(self, x):
            with ThreadPoolExecutor(1) as other:
                return other.submit(super().forward, x).result()

    net = snn.Sequential(Threaded(norm)).double()
    net(x)
    with pytest.raises(ValueError, match=r"^0\.neuron\.norm ran on another thread"):
        net(x, lengths=LENGTHS)
    assert not net.eval()(x, lengths=LENGTHS)[2:, 1].any()


def test_norms_on_the_threads_of_data_parallel_are_refused(x):
    wrapper = nn.DataParallel(nn.Identity())
    wrapper.module, wrapper.device_ids = Block(), [0, 1]
    with pytest.raises(ValueError, match="other threads, which would count the padding"):
        snn.Sequential(wrapper)(x, lengths=LENGTHS)


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_on_another_thread_finds_the_padding(x, reentrant):
    """On a card it always runs there."""
    for net in (both := twins((reentrant,))):
        with ThreadPoolExecutor(1) as other:
            other.submit(net(x, lengths=LENGTHS).square().sum().backward).result()
    torch.testing.assert_close(*map(gradients, both))
