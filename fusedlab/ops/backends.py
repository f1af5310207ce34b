"""Which back end runs for a tensor."""

import contextlib
import functools
import importlib
import warnings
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
_NATIVE = {"cpu": "numba", "cuda": "triton"}
_warned: set[torch.device] = set()
forced: ContextVar[str | None] = ContextVar("fusedlab_backend", default=None)


def backend_for(tensor: Tensor) -> str:
    """Name the back end that the fused ops use for a tensor: "numba", "triton" or "reference"."""
    return choose(tensor.device, tensor.dtype, forced.get())


def lacks_kernel(tensor: Tensor) -> bool:
    """Whether the ops would fall back on the reference, which is slower than PyTorch's own ops."""
    if torch.compiler.is_compiling():  # it cannot trace the choice
        return tensor.device.type not in ("cpu", "cuda")
    return forced.get() is None and backend_for(tensor) == "reference"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end in this thread. Calls made inside the block also use it in backward."""
    if name not in _MODULES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(_MODULES)}")
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)


@functools.cache
def load(name: str) -> ModuleType:
    """Import a back end on first use, since Numba and Triton are slow to load."""
    return importlib.import_module(_MODULES[name])


def warn_of_no_kernel(tensor: Tensor) -> None:
    """Say, once a device, that the reference is slow. Not to a user who asked for it."""
    device, dtype = tensor.device, tensor.dtype
    if forced.get() is None and device not in _warned:
        native = _NATIVE.get(device.type)
        cause = f" ({_obstacle(native, device, dtype)})" if native else ""
        _warn_once(
            device,
            f"fusedlab has no kernel for {dtype} on {device}{cause}. The fused ops are slow there: "
            "PyTorch's own activation and dropout are faster, and need less memory at their peak.",
        )


@functools.cache
def choose(device: torch.device, dtype: torch.dtype, wanted: str | None) -> str:
    if wanted is not None:
        if obstacle := _obstacle(wanted, device, dtype):
            raise RuntimeError(f"the {wanted} back end cannot run {dtype} on {device}: {obstacle}")
        return wanted
    native = _NATIVE.get(device.type, "reference")
    if _obstacle(native, device, dtype):
        return "reference"
    if native == "triton" and (failure := load(native).first_use_failure(device, dtype)):
        _warn_once(
            device,
            f"fusedlab's Triton kernels failed their check with {dtype} on {device}, "
            f"so it falls back to plain PyTorch operations. {failure}",
        )
        return "reference"
    return native


def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "reference":
        return None
    try:
        return load(name).obstacle(device, dtype)
    except ImportError as error:
        return f"{name} cannot be imported: {error}"


def _warn_once(device: torch.device, message: str) -> None:
    if device not in _warned:
        _warned.add(device)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
