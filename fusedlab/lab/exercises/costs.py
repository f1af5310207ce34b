"""What an answer spends: the calls that it makes, and the memory that it keeps."""

import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedlab.draw.charts import bars
from fusedlab.lab.exercises.checking import Layer, writable
from fusedlab.lab.exercises.grading import CannotTell, require
from fusedlab.memory.measure import MemoryReport, measure
from fusedlab.observe.calls import op_name, tensors_in

_SHAPE = (512, 1024)
_SLACK = 0.25  # bits an element: 16 KiB for seeds, scalars and Python's own objects


class Calls(TorchFunctionMode):
    """The names of a block's calls into PyTorch, and the sizes of the tensors that they make."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.new_sizes: list[int] = []

    def include(self, name: str) -> bool:
        """In place or not."""
        return name in self.names or f"{name}_" in self.names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if name := op_name(func):
            self.names.append(name)
            given = set(map(_address, tensors_in((args, kwargs))))
            new = (t for t in tensors_in(result) if _address(t) not in given)
            self.new_sizes += [t.numel() for t in new if t.dim()]
            if func in (Tensor.__getitem__, Tensor.__setitem__):  # it turns lists into tensors
                parts = args[1] if isinstance(args[1], tuple) else [args[1]]
                self.new_sizes += [len(p) for p in parts if isinstance(p, (list, range, ndarray))]
        return result


def calls_of(layer: Layer, shape: Sequence[int]) -> Calls:
    _, x = writable(torch.randn(tuple(shape)))
    with Calls() as calls:
        layer(x)
    return calls


def makes_at_most(layer: Layer, shape: Sequence[int], elements: int, hint: str) -> None:
    made = sum(calls_of(layer, shape).new_sizes)
    chart = bars({"yours": made, "allowed": elements}, "new elements")
    require(made <= elements, f"It is right, but {hint}", f"For x of shape {tuple(shape)}:", chart)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def holds_at_most(layer: Layer, bits: int, hint: str) -> None:
    """Besides its output, in bits for each element of a float32 input."""
    held = bits_held(layer)
    chart = bars({"yours": round(held), "allowed": bits}, "bits an element")
    too_much = f"It is right, but besides its output it holds {held:.0f} bits an element."
    require(held <= bits + _SLACK, f"{too_much} {hint}", chart)


def bits_held(layer: Layer) -> float:
    """All that is still alive after forward counts, whoever holds it: a node, NumPy or a list."""
    leaf, outputs = torch.randn(_SHAPE, requires_grad=True), []

    def forward() -> None:
        outputs.append(layer(leaf.clone()))

    in_tensors = measured(forward).over_time[-1].live_bytes - outputs[0].nbytes
    return 8 * (max(in_tensors, 0) + _python_bytes_kept(forward)) / leaf.numel()


def measured(run: Callable[[], object]) -> MemoryReport:
    """`run` has passed other rules already, so a failure here is measure's and not its own."""
    run()  # kernels and caches of the first call are not the answer's
    try:
        return measure(run)
    except RuntimeError as error:
        raise CannotTell(f"The check could not count the memory: {error}") from error


def _python_bytes_kept(run: Callable[[], object]) -> int:
    """Python and NumPy report to tracemalloc, and PyTorch does not."""
    if tracemalloc.is_tracing():
        raise CannotTell("The check needs tracemalloc, which is in use. Call tracemalloc.stop().")
    try:
        tracemalloc.start()
        run()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
