"""What a training step of VGG9-BNTT costs in each way of holding its layers: ``python -m benchmarks.containers``."""

import statistics
import tempfile
from pathlib import Path

import torch
from torch import nn

import snn
from benchmarks.worker import Case, Worker

CASE, ROUNDS = Case("train", 4, 64), 6


class Encoded(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, images):
        return self.body(snn.DirectEncoder()(images, CASE.timesteps)).mean(0)


def _layers(model):
    return [layer for layer in model.children() if layer is not model.encoder]


WAYS = {
    "The shipped model": lambda model: model,
    "`snn.Sequential`": lambda model: Encoded(snn.Sequential(*_layers(model))),
    "`nn.Sequential`, given to the trainer": lambda model: snn.models.Network(
        {"body": nn.Sequential(*_layers(model))}, model.input_shape, CASE.timesteps
    ),
    "A `forward` of your own": lambda model: Encoded(nn.Sequential(*_layers(model))),
}


def main():
    torch.manual_seed(0)
    inputs = {"images": torch.randn(CASE.batch, 3, 32, 32), "labels": torch.randint(10, (CASE.batch,))}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(inputs | {"weights": {"fresh": snn.models.vgg9_bntt().state_dict()}}, path := Path(folder, "inputs"))
        workers = {way: Worker("snn", CASE, "fp32", "cpu", path) for way in WAYS}
    for way, worker in workers.items():
        worker.network = WAYS[way](worker.network)
        worker.take = lambda model: None
    turns = [[worker.seconds("fresh") for worker in workers.values()] for _ in range(ROUNDS)]
    print("| | Time, against the shipped model | Peak MB |\n|---|--:|--:|")
    for index, (way, worker) in enumerate(workers.items()):
        ratio = statistics.median(turn[index] / turn[0] for turn in turns)
        print(f"| {way} | {ratio:.2f} | {worker.peak_bytes() / 1e6:.0f} |")


if __name__ == "__main__":
    main()
