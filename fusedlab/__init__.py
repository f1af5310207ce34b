"""Learn, debug and fuse in-place operations in PyTorch autograd."""

from fusedlab import functional, nn
from fusedlab.ops.backends import backend_for, use_backend

__all__ = ["backend_for", "functional", "nn", "use_backend"]
