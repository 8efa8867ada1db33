"""Draw the pictures of docs/index.md: ``python scripts/draw_concepts.py [DATA_ROOT]``, where CIFAR-10 is kept."""

import io
import sys
from pathlib import Path

import matplotlib as mpl
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import snn

ROOT = Path(__file__).parents[1]
STYLE = {"font.size": 9, "axes.titlesize": 10, "axes.spines.top": False, "axes.spines.right": False}


def new_figure(height: float = 2.7) -> Figure:
    return Figure((8, height), layout="constrained")


def neuron() -> Figure:
    current = torch.tensor([0.0] * 3 + [0.25] * 17 + [0.0] * 12 + [0.7] * 10 + [0.0] * 8)
    lif = snn.LIF(leak=0.9, learn_threshold=False, backend="reference")
    with snn.record(lif, membrane=True) as trace:
        spikes = lif(current.view(-1, 1, 1))
    figure = new_figure(3.3)
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=[2, 5, 1])
    top.bar(range(len(current)), current, color="0.6")
    top.set(ylabel="Input\ncurrent x")
    middle.plot(trace.membranes[""].flatten(), ".-")
    middle.axhline(1, color="C3", linestyle="--")
    middle.text(0, 1.05, "threshold θ", color="C3")
    middle.set(ylabel="Membrane\npotential h")
    bottom.vlines(spikes.flatten().nonzero(), 0, 1, color="black")
    bottom.set(ylabel="Spikes s", yticks=[], xlabel="Time step")
    figure.align_ylabels()
    return figure


def surrogate() -> Figure:
    x = torch.linspace(-2, 2, 801, requires_grad=True)
    figure = new_figure()
    forward, backward = figure.subplots(1, 2)
    for shape in (snn.surrogate.Triangle(), snn.surrogate.ArcTan(), snn.surrogate.Rectangle()):
        spikes = snn.spike(x, shape)
        backward.plot(x.detach(), *torch.autograd.grad(spikes.sum(), x), label=type(shape).__name__)
    forward.plot(x.detach(), spikes.detach(), color="black")
    forward.set(title="Forward: a step function", xlabel="Distance from the threshold", ylabel="Spike")
    backward.set(title="Backward: the surrogate gradient", xlabel="Distance from the threshold", ylabel="Derivative")
    backward.legend(frameon=False)
    return figure


def bptt() -> Figure:
    figure = new_figure()
    axes = figure.subplots()
    for leak in (0.95, 0.8, 0.5):
        x = torch.tensor([0.0] * 19 + [1.1]).view(-1, 1, 1).requires_grad_()
        snn.LIF(leak=leak, backend="reference")(x)[-1].sum().backward()
        axes.plot(range(1, 21), x.grad.flatten(), ".-", label=f"leak = {leak}")
    axes.set(title="Gradient of a spike at step 20 with respect to the input at each step")
    axes.set(xlabel="Time step t of the input", ylabel="∂s[20] / ∂x[t]", xticks=[1, 5, 10, 15, 20])
    axes.legend(frameon=False)
    return figure


def bntt() -> Figure:
    drift = torch.arange(1.0, 5).view(4, 1, 1)
    x = drift + 0.5 * drift * torch.randn(4, 2000, 1)
    figure = new_figure()
    panels = {"Input": x, "Batch norm: all steps together": snn.BatchNorm(1)(x), "BNTT: each step": snn.BNTT(1, 4)(x)}
    for axes, (title, values) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        axes.axhline(0, color="0.8", zorder=0)
        axes.violinplot(values.detach()[..., 0].T.numpy(), showmeans=True, showextrema=False)
        axes.set(title=title, xlabel="Time step", xticks=[1, 2, 3, 4])
    figure.axes[0].set(ylabel="Input current of one channel")
    return figure


def threshold() -> Figure:
    x = 0.5 + torch.randn(8, 256, 1)
    figure = new_figure()
    left, right = figure.subplots(1, 2)
    for learn, label in ((True, "nn.Parameter"), (False, "buffer")):
        lif, history = snn.LIF(learn_threshold=learn, backend="reference"), []
        optimizer = torch.optim.SGD([lif.threshold], lr=5)
        for _ in range(60):
            rate = lif(x).mean()
            history.append((lif.threshold.item(), rate.item()))
            if rate.requires_grad:
                optimizer.zero_grad()
                (rate - 0.2).square().backward()
                optimizer.step()
        for axes, values in zip((left, right), zip(*history, strict=True), strict=True):
            axes.plot(values, label=label)
    right.axhline(0.2, color="0.5", linestyle="--", label="target")
    left.set(xlabel="Optimiser step", ylabel="Threshold θ")
    right.set(xlabel="Optimiser step", ylabel="Firing rate")
    right.legend(frameon=False)
    return figure


def autograd_cost(backend: str, steps: int) -> tuple[int, float]:
    """The nodes in the graph of BNTT and LIF, and the megabytes that they save for backward."""
    x, saved = torch.randn(steps, 64, 64, requires_grad=True), {}

    def keep(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        spikes = snn.LIF(norm=snn.BNTT(64, steps), backend=backend)(x)
    nodes, waiting = set(), [spikes.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(nodes), sum(saved.values()) / 1e6


def fusion() -> Figure:
    figure, lengths = new_figure(), [4, 8, 16, 32, 64]
    left, right = figure.subplots(1, 2)
    for backend, label in (("reference", "Python loop (reference)"), ("cpu", "Fused kernel (cpu)")):
        nodes, megabytes = zip(*(autograd_cost(backend, steps) for steps in lengths), strict=True)
        left.plot(lengths, nodes, ".-", label=label)
        right.plot(lengths, megabytes, ".-")
    left.set(xlabel="Time steps T", ylabel="Nodes in the autograd graph", xticks=lengths)
    right.set(xlabel="Time steps T", ylabel="Saved for backward (MB)", xticks=lengths)
    left.legend(frameon=False)
    return figure


def synops() -> Figure:
    model = snn.load(ROOT / "checkpoints" / "cifar10.pt")
    test = snn.data.read_from(sys.argv[1] if sys.argv[1:] else "data", snn.data.DATASETS["cifar10"]).test
    cost = snn.analysis.measure_cost(model, [(model.preprocess(test.inputs[:64]), test.labels[:64])])
    print(cost)
    return cost.figure()


def main() -> None:
    for draw in (neuron, surrogate, bptt, bntt, threshold, fusion, synops):
        torch.manual_seed(0)
        with mpl.rc_context(STYLE):
            draw().savefig(png := io.BytesIO(), format="png", dpi=130)
        # A palette makes the file smaller.
        small = Image.open(png).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
        small.save(ROOT / "docs" / "images" / f"concepts-{draw.__name__}.png", optimize=True)


if __name__ == "__main__":
    main()
