"""What autograd really does with a module: which backwards run, and which tensors get no gradient."""

from snn.analysis.backward_check.check import check_backward

__all__ = ["check_backward"]
