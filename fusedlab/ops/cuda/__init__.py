"""The CUDA back end, in Triton."""
