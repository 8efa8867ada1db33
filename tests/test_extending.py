"""The text of docs/extending.md, run as it stands."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

import snn
from snn.cli import main
from snn.errors import InputError

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
PARTS, LOADING, NEURON, NORM, _ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
(COMMAND,) = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def write_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield Path("my_parts.py").write_text
    sys.modules.pop("my_parts", None)


def test_the_example_learns_and_loads_only_with_trust(write_parts):
    write_parts(PARTS)
    main([*shlex.split(COMMAND.replace("\\\n", " "))[1:], "device=cpu"])
    assert json.loads(Path("runs/mine/results.json").read_text())["test_accuracy"] > 0.9
    with pytest.raises(InputError, match="trust=True"):
        snn.load("runs/mine")
    exec(LOADING, names := {})
    layer = names["model"].body[1]
    assert (type(layer).__name__, layer.curvature, type(layer.surrogate).__name__) == ("Quadratic", 0.2, "Bump")
    assert names["steps"].shape == (2, 5, 2)
    assert names["trace"].membranes["body.1"].shape == (8, 5, 32)


def test_the_example_neuron_is_fused():
    exec(NEURON, names := {})
    assert {"gain", "offset"} < names["layer"].state_dict().keys()


def test_the_example_norm_runs_inside_the_kernel(monkeypatch):
    exec(NORM, names := {})
    monkeypatch.setattr("snn.ops.reference.normalize", lambda *args: pytest.fail("the norm ran by itself"))
    lif = snn.LIF(leak=0.0, norm=names["Gain"](2, 3), backend="cpu")
    lif.norm.weight.data = torch.tensor([[1.0, 3.0], [3.0, 1.0], [3.0, 3.0]])
    first, state = lif.scan(torch.full((1, 1, 2), 0.5))
    rest, _ = lif.scan(torch.full((2, 1, 2), 0.5), state)
    assert torch.cat([first, rest])[:, 0].tolist() == [[0, 1], [1, 0], [1, 1]]
    rest.sum().backward()
    assert lif.norm.weight.grad[1:].all()


def test_a_neuron_that_takes_no_norm_is_refused(write_parts, train, refusal):
    write_parts("import snn\nclass Mine(snn.ALIF):\n    def __init__(self):\n        super().__init__()\n")
    assert "takes no norm" in refusal(train, "neuron=relu", "+neuron._target_=my_parts.Mine")
