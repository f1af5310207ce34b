"""Learn, debug and fuse in-place operations in PyTorch autograd."""

from typing import Any

from fusedlab import functional, nn
from fusedlab.diagnose import explain, watch
from fusedlab.footprint import compare, estimate, estimate_for_cuda, measure
from fusedlab.fusion import fuse
from fusedlab.ops.backends import backend_for, use_backend

__all__ = [
    "backend_for",
    "compare",
    "estimate",
    "estimate_for_cuda",
    "explain",
    "functional",
    "fuse",
    "measure",
    "nn",
    "use_backend",
    "watch",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fusedlab` adds the `%%explain` cell magic."""
    from fusedlab.magic import register

    register(shell)
