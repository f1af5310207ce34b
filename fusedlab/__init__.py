"""Learn, debug and fuse in-place operations in PyTorch autograd.

Start with one of these. `help()` on each has an example.

    explain(step)          name the lines behind an in-place error, or a silently wrong gradient
    measure(step)          show what holds the memory of a training step
    find_leaks(train)      find what grows from step to step in a training loop
    with lean():           use less activation memory in the forward pass under it
    fuse(model, example)   make a model's activations and dropouts save less
    nn.ActDropout          an activation and a dropout as one layer, which can work in place

A tool is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedlab import functional, nn
    from fusedlab.faults.data import Finding
    from fusedlab.faults.explain import Explanation, explain, watch
    from fusedlab.memory.batch import largest_batch
    from fusedlab.memory.find_leaks import LeakReport, find_leaks
    from fusedlab.memory.leaks import Leak
    from fusedlab.memory.measure import MemoryReport, compare, estimate, estimate_for_cuda, measure
    from fusedlab.ops.backends import backend_for, use_backend
    from fusedlab.recompute.lean import lean
    from fusedlab.recompute.report import LeanReport
    from fusedlab.rewrite.fuse import FuseReport, fuse

__all__ = [
    "Explanation",
    "Finding",
    "FuseReport",
    "Leak",
    "LeakReport",
    "LeanReport",
    "MemoryReport",
    "backend_for",
    "compare",
    "estimate",
    "estimate_for_cuda",
    "explain",
    "find_leaks",
    "functional",
    "fuse",
    "largest_batch",
    "lean",
    "measure",
    "nn",
    "use_backend",
    "watch",
]
_DEFINED_IN = {
    "faults.data": ("Finding",),
    "faults.explain": ("Explanation", "explain", "watch"),
    "memory.batch": ("largest_batch",),
    "memory.find_leaks": ("LeakReport", "find_leaks"),
    "memory.leaks": ("Leak",),
    "memory.measure": ("MemoryReport", "compare", "estimate", "estimate_for_cuda", "measure"),
    "ops.backends": ("backend_for", "use_backend"),
    "recompute.lean": ("lean",),
    "recompute.report": ("LeanReport",),
    "rewrite.fuse": ("FuseReport", "fuse"),
}


def __getattr__(name: str) -> Any:
    if name in ("functional", "nn"):
        return import_module(f"fusedlab.{name}")
    for module, names in _DEFINED_IN.items():
        if name in names:
            globals()[name] = getattr(import_module(f"fusedlab.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'fusedlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fusedlab` adds the `%%explain` and `%%measure` cell magics."""
    from fusedlab.magic import register

    register(shell)
