"""The error analysis, and what holds for every analysis."""

import copy
import json
from functools import partial

import matplotlib
import pytest
import torch
from torch import nn

import snn
from snn.analysis import measure_activity, measure_cost, measure_errors, measure_latency, measure_robustness
from snn.errors import InputError
from snn.layers.introspection import has_hooks
from snn.models import Network

ANALYSES = [measure_activity, measure_cost, measure_errors, measure_latency, measure_robustness]


def identity():
    return Network({"same": nn.Identity()}, (3,), 1)


def test_the_confusion_matrix_has_the_true_class_in_its_rows(tmp_path):
    model = identity()
    model.classes = ("cat", r"$\nonsense_$", "absent")
    errors = measure_errors(
        model, [(torch.eye(3)[[0, 1, 1]], torch.tensor([0, 0, 1])), (torch.eye(3)[1:2], torch.tensor([0]))]
    )
    assert errors.confusion == [[1, 2, 0], [0, 1, 0], [0, 0, 0]]
    assert (errors.accuracy, errors.accuracy_by_class) == (0.5, [1 / 3, 1, None])
    assert str(errors).splitlines()[2].split() == ["cat", "33.33%", "3", r"$\nonsense_$", "(2)"]

    errors.save(tmp_path / "new" / "v1.2")  # Read as mathematics, the second name would raise here.
    assert matplotlib.rcParams["text.parse_math"]
    assert json.loads((tmp_path / "new" / "v1.2.json").read_text())["classes"] == list(model.classes)
    assert (tmp_path / "new" / "v1.2.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "new" / "v1.2.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("measure", ANALYSES)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6, 1, 4, 4), {"neuron": partial(snn.LIF, backend="reference")}),
        ((2, 6, 1, 4, 4), {"neuron": partial(snn.Activation, nn.ReLU()), "norm": snn.TdBN}),
    ],
    ids=["spikes from images", "no spikes from sequences"],
)
def test_an_analysis_leaves_the_model_as_it_was(measure, shape, options):
    torch.manual_seed(0)
    model = snn.models.mlp(1, 4, 3, timesteps=2, hidden=[8], **options)
    model.fc1.eval()
    before = copy.deepcopy(model)
    result = measure(model, iter([(torch.rand(shape), torch.arange(6) % 3)]))

    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    assert not any(map(has_hooks, model.modules()))
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["samples"] == 6
    assert all(axes.get_title() and axes.get_xlabel() for axes in result.figure().axes)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "batches is empty"),
        ((torch.ones(2, 3), torch.zeros(2)), r"write \[\(inputs, labels\)\]"),
        ([(torch.ones(2, 3), torch.zeros(2, 1))], r"labels of shape \[2\]"),
        ([(torch.ones(1, 3), torch.tensor([3]))], "labels from 0 to 2"),
        ([(torch.full((1, 3), torch.nan), torch.tensor([0]))], "not finite"),
    ],
)
def test_bad_batches(batches, message):
    with pytest.raises(InputError, match=message):
        measure_errors(identity(), batches)
