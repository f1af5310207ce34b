"""Learn, debug and fuse in-place operations in PyTorch autograd."""

from typing import Any

from fusedlab import functional, nn
from fusedlab.faults.data import Finding
from fusedlab.faults.explain import Explanation, explain, watch
from fusedlab.memory.measure import MemoryReport, compare, estimate, estimate_for_cuda, measure
from fusedlab.ops.backends import backend_for, use_backend
from fusedlab.recompute.lean import lean
from fusedlab.recompute.report import LeanReport
from fusedlab.rewrite.fuse import FuseReport, fuse

__all__ = [
    "Explanation",
    "Finding",
    "FuseReport",
    "LeanReport",
    "MemoryReport",
    "backend_for",
    "compare",
    "estimate",
    "estimate_for_cuda",
    "explain",
    "functional",
    "fuse",
    "lean",
    "measure",
    "nn",
    "use_backend",
    "watch",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fusedlab` adds the `%%explain` cell magic."""
    from fusedlab.faults.magic import register

    register(shell)
