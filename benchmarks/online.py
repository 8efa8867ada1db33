"""The time of one step at batch 1 through two layers of 128 LIF neurons, as in a control loop, on one thread."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from torch import Tensor, nn

import snn
from benchmarks import tables
from benchmarks.race import paired_ratio, take_turns

INPUTS, WIDTH, OUTPUTS, LEAK = 40, 128, 10, 0.9
Stream = Callable[[Sequence[Tensor]], list]
"""From the frames ``[1, INPUTS]`` of one sequence to each step's output."""


def network() -> snn.models.Network:
    layers = {"fc1": nn.Linear(INPUTS, WIDTH), "neuron1": snn.LIF(leak=LEAK), "fc2": nn.Linear(WIDTH, WIDTH)}
    layers |= {"neuron2": snn.LIF(leak=LEAK), "fc3": nn.Linear(WIDTH, OUTPUTS)}
    model = snn.models.Network(layers, (INPUTS,), timesteps=8).eval().requires_grad_(False)
    for layer in (model.fc1, model.fc2):
        layer.weight.mul_(3)  # About one neuron in five then fires at a step.
    return model


def native(model: snn.models.Network, folder: Path) -> Stream:
    engine = snn.Native(snn.export(model, folder / "net.c", input="sequence").path)

    def stream(frames: Sequence[Tensor]) -> list:
        engine.reset()
        return [engine.step(frame) for frame in frames]

    return stream


def onnx(model: snn.models.Network, folder: Path) -> Stream:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    path = snn.export(model, folder / "step.onnx", step=True, input="sequence").path
    session = onnxruntime.InferenceSession(path, options)
    zeros = {
        port.name: np.zeros((), np.int64) if port.name == "step" else np.zeros((1, WIDTH), np.float32)
        for port in session.get_inputs()[1:]
    }

    def stream(frames: Sequence[Tensor]) -> list:
        state, outputs = zeros, []
        for frame in frames:
            scores, *after = session.run(None, {"input": frame.numpy(), **state})
            state = dict(zip(state, after, strict=True))
            outputs.append(scores)
        return outputs

    return stream


@torch.inference_mode()
def loop(model: snn.models.Network, frames: Sequence[Tensor]) -> list:
    synapses, readout, membranes, outputs = (model.fc1, model.fc2), model.fc3, [0.0, 0.0], []
    for x in frames:
        for index, synapse in enumerate(synapses):
            charge = LEAK * membranes[index] + synapse(x)
            x = (charge > 1).float()
            membranes[index] = charge - x
        outputs.append(readout(x))
    return outputs


def seconds(stream: Stream, frames: Sequence[Tensor]) -> float:
    start = time.perf_counter()
    stream(frames)
    return (time.perf_counter() - start) / len(frames)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.online", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="the turns of each contender, of 1,000 steps each")
    if (rounds := parser.parse_args(arguments).rounds) < 2:
        parser.error("an interval takes two rounds or more")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, frames = network(), torch.randn(1000, 1, INPUTS).unbind()
    with tempfile.TemporaryDirectory() as folder:
        streams = {"`snn.Native`": native(model, Path(folder)), "ONNX Runtime": onnx(model, Path(folder))}
    streams["A plain PyTorch loop"] = partial(loop, model)
    for stream in streams.values():  # Only the first steps, since a rounding may flip a later spike.
        np.testing.assert_allclose(np.stack(stream(frames)[:20]), model(torch.stack(frames[:20]), True), atol=1e-4)
    times = take_turns([partial(seconds, stream, frames) for stream in streams.values()], rounds)
    rows = [
        [name, f"{geometric_mean(each) * 1e6:.1f}", str(paired_ratio(each, times[0]))]
        for name, each in zip(streams, times, strict=True)
    ]
    print(tables.table(["One step by", "Microseconds", "Multiple of `snn.Native`"], rows))
    with snn.record(model) as trace:
        model(torch.stack(frames))
    print("Firing rates:", ", ".join(f"{spikes.mean():.1%}" for spikes in trace.spikes.values()))


if __name__ == "__main__":
    main()
