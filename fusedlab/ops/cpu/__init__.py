"""The CPU back end: explicit SIMD, which Numba compiles, caches and runs on threads.

1. `launch` describes a call as a job: one record of addresses and numbers.
2. `threads` gives each thread a range of the elements.
3. `walk` cuts that range into contiguous blocks, whatever the strides, and calls a kernel on each.
4. `build` compiles the kernel on first use. It is a loop over one step from `kernels`.
5. A step is written with the vectors of `simd`, and gets its random numbers from `draws`.
"""
