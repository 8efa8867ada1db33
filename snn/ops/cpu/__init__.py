"""The CPU back end: kernels that LLVM compiles, on PyTorch's threads."""
