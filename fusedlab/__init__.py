"""Learn, debug and fuse in-place operations in PyTorch autograd."""
