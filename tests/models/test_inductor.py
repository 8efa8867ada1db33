"""``torch.compile`` with its real back end. The other tests stop before Inductor, which is slow to start."""

import copy
import os
import shutil
import sys

import pytest
import torch
from torch._inductor import config, metrics

COMPILER = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))


def training_step(model, run, x):
    logits = run(x)
    return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters())), model.state_dict()


@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"Inductor needs a C++ compiler, and {COMPILER} is not found")
@pytest.mark.slow
def test_a_convolutional_model_trains_as_it_does_eagerly(build, images, monkeypatch):
    # Vectorising is Inductor's own affair. Its headers, and a trial of each instruction set, take most of the time.
    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)
    # In float64, since a rounding of float32 could flip a spike.
    eager = build("plif_net", "cpu", stages=[2], dropout=0.0, hidden=256, channels=128, init_gain=3.0).double()
    model = copy.deepcopy(eager)
    torch.compiler.reset()
    metrics.reset()
    run = torch.compile(model, fullgraph=True, backend="inductor")
    for x in (images.double(), images.double() + 1):
        expected = training_step(eager, eager, x)
        assert all(gradient.any() for gradient in expected[1])
        torch.testing.assert_close(training_step(model, run, x), expected, rtol=1e-9, atol=1e-9)
    assert metrics.generated_kernel_count > 0
