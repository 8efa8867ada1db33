"""Every public name has a docstring with an example, and the examples run."""

import ast
import importlib
import inspect
import re
import textwrap
from functools import reduce

import pytest
import torch
from torch import nn

import snn

MODULES = ("snn", "snn.activations", "snn.analysis", "snn.losses", "snn.models", "snn.plot", "snn.surrogate")
METHODS = ("step", "initial_state", "declare", "fire", "discharge", "backend_for")
NAMES = [
    *(f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__),
    *(f"snn.StepNeuron.{name}" for name in METHODS),
    "snn.data.from_arrays",
    "snn.data.from_events",
    "snn.data.from_samples",
]
SHOWN_ELSEWHERE = {"snn.Run", "snn.StepNeuron.step"}  # by the examples of snn.fit and of the class
NEED_A_RUN = ("snn.fit", "snn.load", "snn.export", "snn.write_report")  # The first trains it.
NEED_OTHERS = (
    "snn.from_bntt",
    "snn.from_nir",
    "snn.from_qkformer",
    "snn.from_spikformer",
    "snn.synchronize_norms",
)  # files, processes
NEED_OTHERS += ("snn.from_snntorch", "snn.from_spikingjelly")


def find(name):
    return reduce(getattr, name.split(".")[1:], snn)


def docstring(name):
    """Its own, and not an inherited one."""
    return inspect.cleandoc(find(name).__doc__ or "")


def example(name):
    return "\n".join(map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", docstring(name), re.DOTALL)))


def run(name):
    """A comment that is just a shape, after an assignment, is checked too."""
    shaped = re.compile(r"^( *)(\w+) = .*  # (\[[\d, ]+\])$", re.MULTILINE)
    source = shaped.sub(r"\g<0>\n\1assert [*\2.shape] == \3", example(name))
    exec(compile(source, name, "exec"), {"__name__": __name__, "snn": snn, "torch": torch, "nn": nn})


CALLABLES = [name for name in NAMES if callable(find(name))]
RUNNABLE = {example(name): name for name in CALLABLES if name not in (*NEED_A_RUN, *NEED_OTHERS) and example(name)}


@pytest.fixture
def _sandbox(tmp_path, monkeypatch):
    """An empty folder, and the reference back end, since compiling each example's kernel would take minutes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.ops.backend._is_reference", lambda requested, x: True)
    yield
    importlib.import_module("matplotlib.pyplot").close("all")


def test_every_public_name_has_a_docstring_and_an_example():
    assert [name for name in NAMES if not docstring(name)] == []
    assert [name for name in CALLABLES if name not in SHOWN_ELSEWHERE and not example(name)] == []


def test_the_arguments_in_a_docstring_exist():
    for name in CALLABLES:
        section = re.search(r"^Args:\n((?: .*\n?)+)", docstring(name), re.MULTILINE)
        described = set(re.findall(r"^    \**(\w+):", section[1] if section else "", re.MULTILINE))
        assert described <= inspect.signature(find(name)).parameters.keys(), name


@pytest.mark.usefixtures("_sandbox")
@pytest.mark.parametrize("name", RUNNABLE.values())
def test_an_example_runs(name):
    run(name)


@pytest.mark.parametrize("name", [*NEED_A_RUN, *NEED_OTHERS])
def test_an_example_that_needs_more_fits_the_signatures(name):
    calls = [node for node in ast.walk(ast.parse(example(name))) if isinstance(node, ast.Call)]
    ours = [(called, call) for call in calls if re.fullmatch(r"snn(\.\w+)+", called := ast.unparse(call.func))]
    assert name in dict(ours)
    for called, call in ours:
        inspect.signature(find(called)).bind(*call.args, **{keyword.arg: keyword for keyword in call.keywords})


@pytest.mark.slow
@pytest.mark.usefixtures("_sandbox")
def test_the_examples_that_need_a_run():
    for name in NEED_A_RUN:
        run(name)
