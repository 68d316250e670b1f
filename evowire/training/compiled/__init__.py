"""The compiled engine and its Numba kernels."""
