"""Spiking neural networks in PyTorch, on fused kernels."""

import lazy_loader

__version__ = "0.3.0"

# The stub beside this file lists the names. Each is imported at its first use, so that starting is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
