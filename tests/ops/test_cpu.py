import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader

import snn
from snn.cli import doctor
from snn.ops.cpu import launch as cpu
from snn.ops.cpu import native


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_number_of_threads_gives_the_reference_and_stays(cpu_kernels, count):
    x = torch.randn(3, 9, 37, 11, 13)
    with threads(count):
        assert cpu._parts(x) == count
        for view in (lambda x: x, lambda x: x[0].expand_as(x)):
            lif = snn.LIF(channels=37, learn_leak=True, norm=snn.BNTT(37, 3))
            cpu_kernels.assert_equal(lif, x, streaming=True, view=view)
        assert torch.get_num_threads() == count


def test_without_openmp_threads_of_python_give_the_same(monkeypatch):
    lif, x = snn.LIF(norm=snn.BNTT(37, 3)), torch.randn(3, 1000, 37, requires_grad=True)
    with threads(3):
        expected = torch.autograd.grad(lif(x), [x, *lif.parameters()], x)
        monkeypatch.setattr(native, "_openmp", lambda: None)
        torch.testing.assert_close(torch.autograd.grad(lif(x), [x, *lif.parameters()], x), expected, rtol=0, atol=0)


def test_threads_of_python_run_kernels_side_by_side():
    inputs = torch.randn(3, 4, 1, 50_000)
    with threads(2), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: snn.LIF(backend="cpu")(x), inputs))
    torch.testing.assert_close(found, list(map(snn.LIF(backend="reference"), inputs)), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's other builds may have another runtime")
def test_the_kernels_find_pytorchs_threads():
    assert native._openmp() is not None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_data_worker_runs_a_neuron():
    lif, x = snn.LIF(learn_threshold=False, backend="cpu"), torch.randn(4, 50_000)
    with threads(2):
        expected = lif(x)  # The parent has run a parallel kernel before it forks.
        loader = DataLoader([x], None, collate_fn=lif, num_workers=1, multiprocessing_context="fork", timeout=60)
        assert torch.equal(next(iter(loader)), expected)


def test_bfloat16_is_rounded_as_in_pytorch():
    x, incoming = torch.ones(1, 4000, dtype=torch.bfloat16, requires_grad=True), torch.randn(1, 4000).bfloat16()
    lif = snn.LIF(surrogate=snn.surrogate.Triangle(0.75), backend="cpu")  # Times 0.75 gives many ties.
    assert torch.equal(torch.autograd.grad(lif(x), x, incoming)[0], (incoming.float() * 0.75).bfloat16())


@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_operators_pass_opcheck(dtype, state):
    x = torch.randn(2, 5, 3, dtype=dtype)
    traced = snn.LIF(channels=3)._plan(x).traced
    inputs = (x, torch.rand(int(state), 5, 3), torch.empty(0, 0), [torch.ones(3), torch.tensor(0.9)])
    settings = (traced.program, list(traced.numbers), "cpu", [])
    torch.library.opcheck(torch.ops.snn.moments.default, (x.clone().requires_grad_(), "cpu"))
    torch.library.opcheck(torch.ops.snn.scan.default, (*inputs, *settings, int(state)))
    arguments = (x.clone(), inputs[1].clone(), *inputs, *settings, False, [True, False], state)
    torch.library.opcheck(torch.ops.snn.scan_backward.default, arguments)
    torch.library.opcheck(torch.ops.snn.add_moments_gradient.default, (x.clone(), x, *torch.rand(3, 2, 3), "cpu"))


@pytest.mark.parametrize("count", [2, 3])
def test_several_threads_pool_pack_and_recompute_as_the_reference_does(count):
    with threads(count):
        passed, text = doctor._network("cpu", torch.device("cpu"))
    assert passed, text


def test_subnormal_numbers_are_flushed_inside_the_kernel_alone():
    x = torch.zeros(140, 1, 1, requires_grad=True)
    options = {"leak": 0.5, "surrogate": snn.surrogate.StraightThrough()}
    ours, plain = (torch.autograd.grad(snn.LIF(**options, backend=name)(x)[-1], x)[0] for name in ("cpu", "reference"))
    assert plain[0].item() == 2.0**-139  # computed after the kernel, and on its thread
    torch.testing.assert_close(ours, plain, rtol=0, atol=torch.finfo().tiny)
