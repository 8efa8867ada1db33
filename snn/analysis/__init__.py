"""Firing rates, synaptic operations (SynOps) and energy, latency, robustness, and the confusion matrix of a model."""

from snn.analysis.activity import measure_activity
from snn.analysis.confusion import measure_errors
from snn.analysis.cost import measure_cost
from snn.analysis.latency import early_exit, measure_latency
from snn.analysis.robustness import measure_robustness

__all__ = ["early_exit", "measure_activity", "measure_cost", "measure_errors", "measure_latency", "measure_robustness"]
