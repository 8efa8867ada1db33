"""The authors' Spikformer and QKFormer.

``authors_outputs`` holds what ZK-Zhou/spikformer (6212689) and zhouchenlin2096/QKFormer (c2a00e8) computed in float64
from the tensors that ``recorded`` draws. In QKFormer, the last stage's attention neuron was made to run over the steps
alone, and not over the samples too.
"""

import functools
import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import snn
from snn.errors import InputError
from snn.interop.foreign import from_qkformer, from_spikformer
from snn.neurons.base import backend_in_use

LOADERS = {"spikformer": from_spikformer, "qkformer": from_qkformer}


def interval(key, shape):
    if key.endswith("running_var"):
        return 0.2, 0.7
    if key.endswith("weight"):
        limit = math.sqrt(3 / math.prod(shape[1:]))
        return (-limit, limit) if shape[1:] else (1.0, 2.0)
    return (0.3, 0.9) if key.endswith("bias") and "_bn" in key else (-0.2, 0.2)


@functools.cache
def recorded(name):
    """The authors' outputs, with the weights, the images and the labels that gave them."""
    outputs = json.loads(Path(__file__).with_name("authors_outputs").joinpath(f"{name}.json").read_text())

    def generator(key):
        return np.random.RandomState(zlib.crc32(f"0:{key}".encode()))

    weights = {
        key: torch.tensor(generator(key).uniform(*interval(key, shape), shape) if shape else 7)
        for key, shape in outputs["shapes"].items()
    }
    images = torch.tensor(generator("images").uniform(-2, 2, (2, 3, 32, 32)))
    return outputs, weights, images, torch.tensor(generator("labels").permutation(10)[:2])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, torch.tensor(theirs, dtype=torch.float64), rtol=0, atol=1e-9)


@pytest.fixture
def weights():
    return dict(recorded("spikformer")[1])


@pytest.mark.parametrize("name", LOADERS)
def test_every_number_of_the_authors(name, backend):
    theirs, weights, images, labels = recorded(name)
    model = LOADERS[name](weights, theirs["case"]["heads"], timesteps=2, backend=backend)
    assert backend_in_use(model, images.device) == backend
    # Every tensor has values of its own, so the first tells whose it is.
    keys = {tensor.flatten()[0].item(): key for key, tensor in weights.items()}
    parameters = {keys[parameter.flatten()[0].item()]: parameter for parameter in model.parameters()}

    for mode in ("eval", "train"):
        with snn.record(model) as trace:
            logits = model.train(mode == "train")(images)
        assert_same(logits, theirs[f"{mode}_logits"])
        assert_same(torch.stack([*trace.firing_rates().values()]), [*theirs[f"{mode}_rates"].values()])
    assert_same(model.eval()(images), theirs["eval_logits_after"])

    loss = F.cross_entropy(model.train()(images), labels)  # With no hook, so that every fusion is on.
    loss.backward()
    assert_same(loss, theirs["loss"])
    norms = {key: norm for key, norm in theirs["grad_norms"].items() if norm is not None}
    assert parameters.keys() == norms.keys()
    assert_same(torch.stack([parameters[key].grad.norm() for key in norms]), [*norms.values()])


def test_it_keeps_the_type_and_takes_any_size_also_once_saved(weights, tmp_path):
    before = torch.get_rng_state()
    model = from_spikformer({key: tensor.float() for key, tensor in weights.items()}, heads=4, timesteps=2)
    assert torch.equal(before, torch.get_rng_state())
    assert not model.training
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32}
    snn.save(model, tmp_path / "theirs.pt", preprocess=(0, 1))
    loaded = snn.load(tmp_path / "theirs.pt")
    for size in ((32, 32), (13, 22), (1, 1)):
        images = torch.randn(2, 3, *size)
        assert torch.equal(model(images), loaded(images))
    with pytest.raises(InputError, match=r"expects \[B, 3, H, W\]"):
        model(torch.zeros(2, 1, 32, 32))


@pytest.mark.parametrize("holder", ["state_dict", "model"])
def test_a_whole_checkpoint_of_many_processes(weights, holder):
    checkpoint = {"epoch": 3, holder: {f"module.{key}": tensor for key, tensor in weights.items()}}
    ours, plain = (from_spikformer(source, heads=4).state_dict() for source in (checkpoint, weights))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"block.1.attn.k_bn.bias": None}, "lacks block.1.attn.k_bn.bias"),
        ({"pos_embed": torch.zeros(1, 64, 32)}, "has no pos_embed"),
        ({"block.0.mlp.fc2_linear.weight": torch.zeros(128, 32)}, r"fc2_linear.weight is \[128, 32\]"),
        ({"head.weight": [1.0]}, "head.weight is no floating-point tensor"),
    ],
)
def test_another_layout_is_refused(weights, changes, reason):
    changed = {key: value for key, value in (weights | changes).items() if value is not None}
    with pytest.raises(InputError, match=f"not in the layout of the Spikformer authors' CIFAR model: .*{reason}"):
        from_spikformer(changed, heads=4)


def test_other_mistakes_are_refused(weights):
    with pytest.raises(InputError, match=r"heads=12 does not divide attention's 32 channels\. These do: 1, 2, 4, 8"):
        from_spikformer(weights)
    with pytest.raises(InputError, match=r"QKFormer authors' CIFAR model: it lacks patch_embed1\."):
        from_qkformer(weights)
    with pytest.raises(InputError, match="state_dict is a str"):
        from_spikformer("model_best.pth.tar")
