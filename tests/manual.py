"""The manual's code, as it stands today and as it stood in each release."""

import ast
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


@dataclass
class Page:
    name: str
    edition: str
    text: str

    def blocks(self, language="python"):
        return re.findall(rf"```(?:{language})\n(.*?)```", self.text, re.DOTALL)

    def commands(self, name):
        """The arguments of each ``snn NAME``, however it is started."""
        lines = "".join(self.blocks("bash|sh|console")).replace("\\\n", " ")
        start = rf"^(?:snn |python scripts/|torchrun .* (?:snn |scripts/)){name}(?:\.py)?"
        return [tuple(shlex.split(line, comments=True)) for line in re.findall(rf"{start}(.*?)&?$", lines, re.M)]

    def run(self, *blocks, **names):
        """Run these blocks, or else all of the page's Python, as a script. Returns its names."""
        torch.manual_seed(0)
        names["__name__"] = "__main__"
        exec(compile("\n".join(blocks or self.blocks()), f"{self.name} ({self.edition})", "exec"), names)
        return names


# Where a page has several examples that run apart: the heading at which each begins, and its name in the tests and in
# the releases. A part runs to the next such heading. Parts of one name are joined.
PARTS = {
    "index": {"Concepts": "concepts"},
    "tutorial-time-series": {
        "Labelling each time step of an electrocardiogram": "tutorial-ecg",
        "Forecasting a time series": "tutorial-forecasting",
    },
    "python": {"Using PyTorch's tools": "pytorch-tools"},
    "models": {"Spiking transformers": "transformers"},
    "extending": {"Checking a custom backward pass": "custom-backward"},
    "sweeps": {"Reports": "reports"},
    "tensorboard": {"Plot spikes, membrane potentials and thresholds": "plotting"},
    "conversion": {
        "A matched ANN baseline": "ann-baseline",
        "ANN-to-SNN conversion": "conversion",
        "Integer training, spiking inference": "integer-spikes",
    },
    "export": {"Quantisation": "quantization"},
}


def read_today():
    texts = defaultdict(str)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        name, headings = path.stem, dict(PARTS.get(path.stem, {}))
        for line in path.read_text("utf-8").splitlines(keepends=True):
            if line.startswith("##"):
                name = headings.pop(line.lstrip("#").strip(), name)
            texts[name] += line
        assert not headings, f"{path.name} lacks these headings"
    return {name: Page(name, "today", text) for name, text in texts.items()}


TODAY = read_today()
RELEASED = [
    Page(path.stem, path.parents[1].name, path.read_text("utf-8"))
    for path in sorted(ROOT.glob("tests/release/*/examples/*.txt"), reverse=True)
]
PAGES = [*TODAY.values(), *RELEASED]
TESTED = set()


def editions(name, *commands, slow=()):
    """Give a test each ``page`` of this name whose Python or ``commands`` are not all in a later one."""
    TESTED.add(name)
    pages, seen = [], []
    for page in (page for page in PAGES if page.name == name):
        code = {ast.unparse(ast.parse(block)) for block in page.blocks()}  # without comments
        code |= {arguments for command in commands for arguments in page.commands(command)}
        if page.blocks() and not any(code <= later for later in seen):
            pages.append(page)
            seen.append(code)
    assert pages, name
    cases = [pytest.param(page, marks=pytest.mark.slow) if page.edition in slow else page for page in pages]
    return pytest.mark.parametrize("page", cases, ids=[page.edition for page in pages])
