"""Which back end runs for a tensor.

1. The one that `use_backend` names. If it cannot run the tensor, that is an error.
2. Otherwise the device's own: Numba on a CPU, and Triton on a GPU.
3. On their first use with a device and a dtype, Triton's kernels must give the reference's result.
4. Where the device's own is missing or fails that check, the reference runs, with one warning.
"""

import _thread
import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from queue import SimpleQueue
from types import ModuleType

import torch
from torch import Tensor

from fusedlab.ops.layout import bytes_for_bits, channel_strides
from fusedlab.ops.spec import Spec, make_spec

_MODULES = {
    "reference": "fusedlab.ops.reference",
    "numba": "fusedlab.ops.cpu.launch",
    "triton": "fusedlab.ops.cuda.launch",
}
_NATIVE = {"cpu": "numba", "cuda": "triton"}
_SAMPLE_SIZE = 4112  # two whole Triton blocks, and a part of one
_warned: set[torch.device] = set()
_forced: ContextVar[str | None] = ContextVar("fusedlab_backend", default=None)


def backend_for(tensor: Tensor) -> str:
    """Name the back end that the fused ops use for a tensor.

    Args:
        tensor: Any tensor. Only its device and dtype matter.

    Returns:
        "numba", "triton" or "reference".

    Raises:
        RuntimeError: If `use_backend` has forced a back end that cannot run this tensor.

    Example:
        >>> import torch, fusedlab
        >>> fusedlab.backend_for(torch.ones(3))
        'numba'
    """
    return choose(tensor.device, tensor.dtype, _forced.get())


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end in this thread. Calls made inside the block also use it in backward.

    Args:
        name: "numba", "triton" or "reference".

    Returns:
        A context manager.

    Raises:
        ValueError: If no back end has that name.

    Example:
        >>> import torch, fusedlab
        >>> with fusedlab.use_backend("reference"):
        ...     fusedlab.backend_for(torch.ones(3))
        'reference'
    """
    if name not in _MODULES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(_MODULES)}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def lacks_kernel(tensor: Tensor) -> bool:
    """Whether the ops would fall back on the reference, which is slower than PyTorch's own ops."""
    if torch.compiler.is_compiling():  # the compiler cannot trace `choose`
        return tensor.device.type not in ("cpu", "cuda")
    return _forced.get() is None and backend_for(tensor) == "reference"


def run(
    backend: str,
    direction: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    spec: Spec,
) -> None:
    """Run a back end's "forward" or "backward" kernel. `reference.py` states their contract."""
    if not source.numel():
        return
    if backend == "reference" and direction == "forward" and _forced.get() is None:
        _warn_of_no_kernel(source.device, source.dtype)
    load(backend).run(direction, source, target, saved, seed, channels, spec)


@functools.cache
def load(name: str) -> ModuleType:
    """Import a back end on first use, since Numba and Triton are slow to load."""
    return importlib.import_module(_MODULES[name])


@functools.cache
def choose(device: torch.device, dtype: torch.dtype, forced: str | None) -> str:
    if forced is not None:
        if reason := _why_unavailable(forced, device, dtype):
            raise RuntimeError(f"the {forced} back end cannot run {dtype} on {device}: {reason}")
        return forced
    native = _NATIVE.get(device.type, "reference")
    if _why_unavailable(native, device, dtype):
        return "reference"
    if native == "triton" and (failure := _first_use_failure(native, device, dtype)):
        _warn_once(
            device,
            f"fusedlab's Triton kernels failed their check with {dtype} on {device}, "
            f"so it falls back to plain PyTorch operations. {failure}",
        )
        return "reference"
    return native


def _why_unavailable(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "reference":
        return None
    try:
        return load(name).why_unavailable(device, dtype)
    except ImportError as error:
        return f"{name} cannot be imported: {error}"


def _first_use_failure(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels fail rule 3, or None. A missing C compiler shows up here too."""
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        return None  # the check waits for the device, which would break a CUDA graph's capture
    failure = SimpleQueue[str | None]()

    def compare() -> None:
        try:
            got, want = (_sample_results(load(each), device, dtype) for each in (name, "reference"))
            torch.testing.assert_close(got, want, msg="their result differs from the reference's")
        except BaseException as error:
            failure.put(f"{type(error).__name__}: {error}")
        else:
            failure.put(None)

    # PyTorch's modes belong to a thread, so a new one is free of the caller's tracers and hooks.
    # Not a `threading.Thread`, which inherits the modes of `estimate` and `explain`.
    _thread.start_new_thread(compare, ())
    return failure.get()


def _sample_results(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Run a contiguous tensor, and then one that is strided, channelwise and written in place."""
    spec = make_spec("leaky_relu", 0.5)  # it saves bits, and draws the mask in both directions
    line = torch.linspace(-3, 3, _SAMPLE_SIZE, device=device).to(dtype)
    crop = line.view(4, 4, -1)[..., 2:]
    seed = torch.tensor(2**62 + 1, device=device)
    results = []
    for x, channels in ((line, None), (crop, channel_strides(crop.shape, None))):
        y, gradient = x if x is crop else torch.zeros_like(x), torch.zeros_like(x)
        bits = x.new_zeros(bytes_for_bits(x.numel()), dtype=torch.uint8)
        backend.run("forward", x, y, bits, seed, channels, spec)
        backend.run("backward", x, gradient, bits, seed, channels, spec)
        results += [y, bits, gradient]
    return results


def _warn_of_no_kernel(device: torch.device, dtype: torch.dtype) -> None:
    if device not in _warned:
        native = _NATIVE.get(device.type)
        cause = f" ({_why_unavailable(native, device, dtype)})" if native else ""
        _warn_once(
            device,
            f"fusedlab has no kernel for {dtype} on {device}{cause}. The fused ops are slow there: "
            "PyTorch's own activation and dropout are faster, and need less memory at their peak.",
        )


def _warn_once(device: torch.device, message: str) -> None:
    if device not in _warned:
        _warned.add(device)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
