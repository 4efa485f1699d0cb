"""The CUDA backend: launch code for the kernels in ``kernels_cuda``."""
