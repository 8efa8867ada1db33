from . import activations, analysis, data, errors, losses, models, plot, surrogate
from .analysis.backward_check import check_backward
from .api.convert import convert
from .api.export import export
from .api.fit import Run, fit
from .api.quantize import quantize
from .api.report import write_report
from .api.save import load, save
from .conversion.binary import to_binary
from .interop.c.native import Native
from .interop.foreign import from_bntt, from_qkformer, from_spikformer
from .interop.nir_import import from_nir
from .interop.porting import from_snntorch, from_spikingjelly
from .layers.batch_norms import BNTT, TAB, TEBN, BatchNorm, TdBN
from .layers.encoders import DeltaEncoder, DirectEncoder, LatencyEncoder, NormalizedPoissonEncoder, PoissonEncoder
from .layers.integrator import LeakyIntegrator
from .layers.norms import Norm
from .layers.over_time import BatchFirst, Dropout, OverTime
from .layers.state import Stateful, scan
from .layers.statistics import recalibrate_norms, synchronize_norms
from .layers.synapses import DelayedLinear, narrow_delays
from .learning.eprop import eprop
from .learning.stdp import STDP
from .models.container import Sequential
from .neurons.adaptive import ALIF, AdLIF, SEAdLIF
from .neurons.base import PSN, Activation
from .neurons.competitive import Competitive
from .neurons.lif import IF, ILIF, LIF, PLIF, CubaLIF, PrechargedIF
from .neurons.oscillating import BRF, Izhikevich
from .neurons.recording import record
from .neurons.recurrent import Recurrent
from .neurons.step import StepNeuron
from .surrogate import spike
from .tasks.base import Metric, Task

__version__: str

__all__ = [
    "ALIF",
    "BNTT",
    "BRF",
    "IF",
    "ILIF",
    "LIF",
    "PLIF",
    "PSN",
    "STDP",
    "TAB",
    "TEBN",
    "Activation",
    "AdLIF",
    "BatchFirst",
    "BatchNorm",
    "Competitive",
    "CubaLIF",
    "DelayedLinear",
    "DeltaEncoder",
    "DirectEncoder",
    "Dropout",
    "Izhikevich",
    "LatencyEncoder",
    "LeakyIntegrator",
    "Metric",
    "Native",
    "Norm",
    "NormalizedPoissonEncoder",
    "OverTime",
    "PoissonEncoder",
    "PrechargedIF",
    "Recurrent",
    "Run",
    "SEAdLIF",
    "Sequential",
    "Stateful",
    "StepNeuron",
    "Task",
    "TdBN",
    "activations",
    "analysis",
    "check_backward",
    "convert",
    "data",
    "eprop",
    "errors",
    "export",
    "fit",
    "from_bntt",
    "from_nir",
    "from_qkformer",
    "from_snntorch",
    "from_spikformer",
    "from_spikingjelly",
    "load",
    "losses",
    "models",
    "narrow_delays",
    "plot",
    "quantize",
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
