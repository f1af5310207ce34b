"""Which back end runs for a tensor."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType

import torch
from torch import Tensor

_MODULES = {
    "reference": "fusedlab.ops.reference",
    "numba": "fusedlab.ops.cpu.launch",
    "triton": "fusedlab.ops.cuda.launch",
}
_forced: ContextVar[str | None] = ContextVar("fusedlab_backend", default=None)


def backend_for(tensor: Tensor) -> str:
    """Name the back end that the fused ops use for a tensor: "numba", "triton" or "reference"."""
    return _choose(tensor.device, tensor.dtype, _forced.get())


def lacks_kernel(tensor: Tensor) -> bool:
    """Whether the ops would fall back on the reference, which is slower than PyTorch's own ops."""
    if torch.compiler.is_compiling():  # it cannot trace the choice
        return tensor.device.type not in ("cpu", "cuda")
    return _forced.get() is None and backend_for(tensor) == "reference"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end in this thread. Calls made inside the block also use it in backward."""
    if name not in _MODULES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(_MODULES)}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


@functools.cache
def load(name: str) -> ModuleType:
    """Import a back end on first use, since Numba and Triton are slow to load."""
    return importlib.import_module(_MODULES[name])


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, forced: str | None) -> str:
    if forced is None:
        native = {"cpu": "numba", "cuda": "triton"}.get(device.type, "reference")
        return "reference" if _obstacle(native, device, dtype) else native
    if obstacle := _obstacle(forced, device, dtype):
        raise RuntimeError(f"the {forced} back end cannot run {dtype} on {device}: {obstacle}")
    return forced


def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "reference":
        return None
    if importlib.util.find_spec(name) is None:
        return f"{name} is not installed"
    return load(name).obstacle(device, dtype)
