"""The release's checkpoints load, and compute what they did."""

import json

import pytest
import torch

import snn
from tests.release.interface import RELEASE

EXPECTED = torch.load(RELEASE / "logits.pt")


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_checkpoint_gives_its_logits(name, backend):
    model, expected = snn.load(RELEASE / "checkpoints" / f"{name}.pt"), EXPECTED[name]
    assert list(model.classes) == expected["classes"]
    torch.testing.assert_close(model.preprocess(expected["raw"]), expected["input"])
    if backend == "reference":
        model.use_reference()
    torch.manual_seed(0)  # for the Poisson encoder
    with torch.no_grad():  # In float32, another processor's rounding could flip a spike.
        logits = model.double()(expected["input"].double())
    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("group", ["model", "neuron", "norm", "encoder"])
def test_the_checkpoints_cover_every_released_option(group):
    options = json.loads((RELEASE / "config.json").read_text())["options"]
    saved = [torch.load(RELEASE / "checkpoints" / f"{name}.pt") for name in EXPECTED]
    assert {contents["format"] for contents in saved} == {1}
    covered = {f"{group}={contents['config'][group]['name']}" for contents in saved}
    assert covered == {option for option in options if option.startswith(f"{group}=")}
