"""Launch the Winograd kernels on contiguous images ``[N, H, W, C]``."""

import math
from types import ModuleType

import torch
from torch import Tensor

from snn.ops.codegen.specialize import specialize
from snn.ops.cpu.threads import count_parts, launch
from snn.ops.memory import allocate

_GROUP = 128  # outputs, for which it pays to transform the input once more


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    kernels, (outputs, inputs) = _kernels(), weight.shape[:2]
    taps = weight.float().reshape(outputs // kernels.PANEL, kernels.PANEL, inputs, 9).permute(3, 0, 2, 1)
    planes = torch.mm(_to_planes(kernels), taps.reshape(9, -1), out=allocate(taps, (36, outputs * inputs)))
    out = allocate(x, (*x.shape[:3], outputs))
    _launch(kernels, "convolve", _parts(kernels, x), x, outputs, planes.view(-1), out.view(-1))
    return out


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    kernels, inputs, outputs = _kernels(), x.shape[3], grad.shape[3]
    parts, transform = _parts(kernels, x), _to_planes(kernels)
    # Each worker has sums of its own, so those of a wide layer share out the outputs, and not only the tiles.
    groups = math.gcd(parts, outputs // _GROUP) if outputs % _GROUP == 0 else 1
    width = outputs // groups
    sums = allocate(transform, (parts, 36, width * inputs)).zero_()
    _launch(kernels, "weight_gradient", parts, x, width, grad.view(-1), sums.flatten(1), groups)
    taps = torch.matmul(transform.T, sums).view(-1, groups, 9, width // kernels.PANEL, inputs, kernels.PANEL)
    del sums
    return taps.sum(0).permute(0, 2, 4, 3, 1).reshape(outputs, inputs, 3, 3).to(x.dtype)


def _kernels() -> ModuleType:
    return specialize("winograd")


def _to_planes(kernels: ModuleType) -> Tensor:
    """``[36, 9]``: a filter's polynomial at each point, over the product of that point's distances to the others."""
    points = torch.tensor([0, kernels.A, -kernels.A, kernels.B, -kernels.B], dtype=torch.float64, device="cpu")
    distances = (points[:, None] - points).fill_diagonal_(1).prod(1, keepdim=True)
    rows = torch.cat([torch.vander(points, 3, increasing=True) / distances, points.new_tensor([[0, 0, 1]])])
    return torch.kron(rows, rows).float()


def _parts(kernels: ModuleType, x: Tensor) -> int:
    images, height, width, _ = x.shape
    return count_parts(images * -(-height // 4) * -(-width // 4), kernels.BLOCK)


def _launch(kernels: ModuleType, name: str, parts: int, x: Tensor, outputs: int, *arrays: Tensor | int) -> None:
    inputs = x.shape[3]
    sizes = (kernels.BLOCK * inputs + kernels.GAP, kernels.BLOCK * outputs + kernels.GAP, max(inputs, outputs))
    scratch = (x.new_empty(parts, 36 * size, dtype=torch.float32) for size in sizes)
    launch(kernels, name, parts, x.view(-1), *arrays, *scratch, *x.shape, outputs)
