"""The CPU back end: explicit SIMD, compiled, cached and threaded by Numba."""
