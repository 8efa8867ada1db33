"""The built-in options of each config group. A checkpoint names them by these keys, so a key never changes."""

from collections.abc import Callable
from typing import Any

from torch import nn

from snn import activations, losses, models, surrogate
from snn.layers.batch_norms import TAB, TEBN, BatchNorm
from snn.layers.encoders import DeltaEncoder, DirectEncoder, LatencyEncoder, PoissonEncoder
from snn.layers.norms import BNTT, Norm, TdBN
from snn.neurons.alif import ALIF
from snn.neurons.cuba_lif import CubaLIF
from snn.neurons.lif import LIF
from snn.neurons.lif_variants import IF, PLIF
from snn.neurons.psn import PSN
from snn.neurons.recurrent import recurrent_lif
from snn.optim import optimizers, schedules

PARTS: dict[str, dict[str, Callable[..., Any]]] = {
    "model": {
        "vgg9_bntt": models.vgg9_bntt,
        "vgg11_bntt": models.vgg11_bntt,
        "vgg16": models.vgg16,
        "plif_net": models.plif_net,
        "sew_resnet18": models.sew_resnet18,
        "ms_resnet18": models.ms_resnet18,
        "mlp": models.mlp,
        "rsnn": models.rsnn,
    },
    "neuron": {
        "lif": LIF,
        "if": IF,
        "plif": PLIF,
        "alif": ALIF,
        "cuba_lif": CubaLIF,
        "rlif": recurrent_lif,
        "psn": PSN,
        "relu": nn.ReLU,
        "leaky_relu": activations.LeakyReLU,
        "step": activations.Step,
        "quantized_relu": activations.QuantizedReLU,
        "topk_tanh": activations.TopKTanh,
    },
    "surrogate": {
        "triangle": surrogate.Triangle,
        "arctan": surrogate.ArcTan,
        "sigmoid": surrogate.Sigmoid,
        "fast_sigmoid": surrogate.FastSigmoid,
        "rectangle": surrogate.Rectangle,
        "gaussian": surrogate.Gaussian,
        "multi_gaussian": surrogate.MultiGaussian,
        "superspike": surrogate.SuperSpike,
        "piecewise_exp": surrogate.PiecewiseExp,
        "straight_through": surrogate.StraightThrough,
    },
    "norm": {"bntt": BNTT, "tdbn": TdBN, "tebn": TEBN, "tab": TAB, "bn": BatchNorm, "none": Norm},
    "encoder": {"direct": DirectEncoder, "poisson": PoissonEncoder, "latency": LatencyEncoder, "delta": DeltaEncoder},
    "loss": {
        "cross_entropy": losses.CrossEntropy,
        "max_cross_entropy": losses.MaxCrossEntropy,
        "tet": losses.TET,
        "mse": losses.RateMSE,
    },
    "optimizer": {"adamw": optimizers.adamw, "muon": optimizers.muon, "sgd": optimizers.sgd},
    "scheduler": {
        "onecycle": schedules.OneCycle,
        "cosine": schedules.Cosine,
        "step": schedules.Step,
        "constant": schedules.Constant,
    },
}

SUPPLIED: dict[str, tuple[str, ...]] = {
    "model": ("in_channels", "image_size", "input_shape", "num_classes", "timesteps", "neuron", "norm", "encoder"),
    "neuron": ("norm", "channels", "timesteps", "surrogate", "backend"),
    "norm": ("channels", "timesteps"),
    "optimizer": ("model", "precision"),
}
"""The arguments that the trainer passes to a group's function where it takes them. They are no config keys."""
