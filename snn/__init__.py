"""Spiking neural networks in PyTorch, on fused kernels."""

from snn import activations, analysis, data, losses, models, plot, surrogate
from snn.analysis.backward_check import check_backward
from snn.api.convert import convert
from snn.api.export import export
from snn.api.fit import Run, fit
from snn.api.load import load
from snn.api.report import write_report
from snn.api.save import save
from snn.conversion.binary import to_binary
from snn.interop.authors import from_bntt, from_qkformer, from_spikformer
from snn.layers.batch_norms import BNTT, TAB, TEBN, BatchNorm, TdBN
from snn.layers.encoders import DeltaEncoder, DirectEncoder, LatencyEncoder, PoissonEncoder
from snn.layers.integrator import LeakyIntegrator
from snn.layers.norms import Norm
from snn.layers.over_time import Dropout, OverTime
from snn.layers.state import Stateful, scan
from snn.layers.statistics import recalibrate_norms, synchronize_norms
from snn.layers.synapses import DelayedLinear, narrow_delays
from snn.models.container import Sequential
from snn.neurons.adaptive import ALIF, AdLIF, SEAdLIF
from snn.neurons.base import Activation
from snn.neurons.lif import IF, ILIF, LIF, PLIF, CubaLIF
from snn.neurons.oscillating import BRF, Izhikevich
from snn.neurons.psn import PSN
from snn.neurons.recording import record
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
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
    "DelayedLinear",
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
    "Run",
    "SEAdLIF",
    "Sequential",
    "Stateful",
    "StepNeuron",
    "TdBN",
    "activations",
    "analysis",
    "check_backward",
    "convert",
    "data",
    "export",
    "fit",
    "from_bntt",
    "from_qkformer",
    "from_spikformer",
    "load",
    "losses",
    "models",
    "narrow_delays",
    "plot",
    "recalibrate_norms",
    "record",
    "save",
    "scan",
    "spike",
    "surrogate",
    "synchronize_norms",
    "to_binary",
    "write_report",
]
