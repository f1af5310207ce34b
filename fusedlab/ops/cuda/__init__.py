"""The CUDA back end, in Triton.

1. `launch` turns a call into one launch of a kernel from `kernels`. Channelwise dropout needs one
   more, which draws each channel's mask first.
2. A kernel works on rows of 8 elements: one Philox counter and one saved byte a row.
3. `addressing` finds each element in memory, whatever the strides, with no division.
"""
