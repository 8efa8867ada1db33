"""The neuron compiler's front end: from a step in PyTorch to a program that each back end turns into kernels."""
