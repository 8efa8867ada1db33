"""What goes into an export, and what comes out."""

import torch
from torch import Tensor

from snn.models import Network


def input_shape(model: Network, sequence: bool, batch: int) -> tuple[int, ...]:
    return (model.timesteps, batch, *model.input_shape) if sequence else (batch, *model.input_shape)


def takes_lengths(model: Network, sequence: bool) -> bool:
    """Whether a file of all steps has each sample's length as a second input."""
    return sequence and model.padded


def example(model: Network, sequence: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """An input to trace a file of all steps with, and the model's keyword arguments."""
    lengths = {"lengths": torch.tensor([model.timesteps, 1])} if takes_lengths(model, sequence) else {}
    return torch.zeros(input_shape(model, sequence, 2)), lengths


def output_name(model: Network, one_step: bool = False) -> str:
    return "predictions" if model.targets.mean else "scores" if one_step else "logits"


def from_steps(model: Network, steps: Tensor) -> Tensor:
    """The model's output, from those of a file of one step."""
    return steps if model.targets.each_step else steps.mean(0)
