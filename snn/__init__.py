"""Spiking neural networks in PyTorch, on fused kernels."""

from snn import activations, analysis, data, losses, models, surrogate
from snn.analysis.backward_check import check_backward
from snn.interop.bntt import from_bntt
from snn.layers.batch_norms import TAB, TEBN, BatchNorm
from snn.layers.dropout import Dropout
from snn.layers.encoders import DeltaEncoder, DirectEncoder, LatencyEncoder, PoissonEncoder
from snn.layers.integrator import LeakyIntegrator
from snn.layers.norms import BNTT, Norm, TdBN
from snn.layers.over_time import OverTime
from snn.layers.state import Stateful, scan
from snn.layers.statistics import recalibrate_norms, synchronize_norms
from snn.models.container import Sequential
from snn.neurons.base import Activation
from snn.neurons.families.adlif import AdLIF
from snn.neurons.families.alif import ALIF
from snn.neurons.families.brf import BRF
from snn.neurons.families.cuba_lif import CubaLIF
from snn.neurons.families.ilif import ILIF
from snn.neurons.families.izhikevich import Izhikevich
from snn.neurons.families.lif_variants import IF, PLIF
from snn.neurons.families.psn import PSN
from snn.neurons.families.se_adlif import SEAdLIF
from snn.neurons.lif import LIF
from snn.neurons.recording import record
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.runs.checkpoint import load
from snn.surrogate import spike

__version__ = "0.1.0"

__all__ = [
    "ALIF",
    "BNTT",
    "BRF",
    "IF",
    "ILIF",
    "LIF",
    "PLIF",
    "PSN",
    "TAB",
    "TEBN",
    "Activation",
    "AdLIF",
    "BatchNorm",
    "CubaLIF",
    "DeltaEncoder",
    "DirectEncoder",
    "Dropout",
    "Izhikevich",
    "LatencyEncoder",
    "LeakyIntegrator",
    "Norm",
    "OverTime",
    "PoissonEncoder",
    "Recurrent",
    "SEAdLIF",
    "Sequential",
    "Stateful",
    "StepNeuron",
    "TdBN",
    "activations",
    "analysis",
    "check_backward",
    "data",
    "from_bntt",
    "load",
    "losses",
    "models",
    "recalibrate_norms",
    "record",
    "scan",
    "spike",
    "surrogate",
    "synchronize_norms",
]
