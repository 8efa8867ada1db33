"""The CPU back end: kernels from LLVM and Numba, on Numba's threads."""
