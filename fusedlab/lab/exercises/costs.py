"""What an answer spends: the calls that it makes, and the memory that it keeps.

1. A tensor is new if the answer was not given its storage, whoever made it: PyTorch or NumPy.
   A sequence of indices is a new tensor too. One constant number is not.
2. A call does not count if its result is only looked at, as by `print`.
3. All that is still alive after forward is held, whoever holds it: a node, NumPy or a list.
"""

import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fusedlab.draw.charts import bars
from fusedlab.lab.exercises.grading import CannotTell, require
from fusedlab.lab.exercises.rules import Layer, writable
from fusedlab.memory.measure import measure
from fusedlab.observe import internals
from fusedlab.observe.calls import Call, Interceptor, Observer
from fusedlab.observe.objects import tensors_in
from fusedlab.observe.patches import observing

_SHAPE = (512, 1024)
_SLACK = 0.25  # bits per element: 16 KiB for seeds, scalars and Python's own objects


class LoggedCall(NamedTuple):
    name: str
    reads: set[UntypedStorage | None]
    gives: set[UntypedStorage | None]  # what it returns or writes
    writes: bool
    new_sizes: list[int]


class CallLog(Observer):
    """Runs a function, and lists its calls into PyTorch."""

    def __init__(self, function: Layer, *arguments: object) -> None:
        self.calls: list[LoggedCall] = []
        self._known = _storages(tensors_in(arguments))
        self._needed = set(self._known)
        with observing(Interceptor(self)):
            self.result = function(*arguments)
        self._needed |= _storages(tensors_in([self.result]))

    def before(self, call: Call) -> None:
        call.notes = [internals.version(tensor) for tensor in call.tensors]

    def after(self, call: Call, result: Any) -> None:
        versions = zip(call.tensors, call.notes, strict=True)
        written = [tensor for tensor, before in versions if internals.version(tensor) != before]
        results, reads, sizes = tensors_in([result]), _storages(call.tensors), []
        for tensor in (*call.tensors, *results):
            if (storage := internals.storage_of(tensor)) not in self._known:
                self._known.add(storage)
                sizes += [tensor.numel()] if tensor.dim() or tensor.requires_grad else []
        if call.name in ("__getitem__", "__setitem__"):
            index = call.args[1] if isinstance(call.args[1], tuple) else [call.args[1]]
            sizes += [len(part) for part in index if isinstance(part, (Sequence, np.ndarray))]
        if call.kind == "backward":
            self._needed |= reads
        gives = _storages([*results, *written])
        self.calls.append(LoggedCall(call.name, reads, gives, bool(written), sizes))

    def counted(self) -> list[LoggedCall]:
        """Rule 2, from the last call back to the first."""
        needed, looked_at, counted = set(self._needed), _storages([]), []
        for call in reversed(self.calls):
            if call.gives & needed:
                needed |= call.reads
            elif not call.gives or call.gives & looked_at:
                looked_at |= call.reads
                continue
            counted.append(call)
        return counted


def _storages(tensors: Sequence[Tensor]) -> set[UntypedStorage | None]:
    return set(map(internals.storage_of, tensors))


def calls_of(layer: Layer, shape: Sequence[int]) -> list[LoggedCall]:
    return CallLog(layer, writable(torch.randn(tuple(shape)))[1]).counted()


def ops_of(layer: Layer, shape: Sequence[int]) -> set[str]:
    """The names of the calls, in place or not."""
    return {call.name.removesuffix("_") for call in calls_of(layer, shape)}


def makes_at_most(layer: Layer, shape: Sequence[int], elements: int, hint: str) -> None:
    made = sum(sum(call.new_sizes) for call in calls_of(layer, shape))
    chart = bars({"yours": made, "allowed": elements}, "new elements")
    require(made <= elements, f"It is right, but {hint}", f"For x of shape {tuple(shape)}:", chart)


def holds_at_most(layer: Layer, bits: int, hint: str) -> None:
    """Rule 3: besides its output, in bits for each element of a float32 input."""
    leaf, outputs = torch.randn(_SHAPE, requires_grad=True), []

    def forward() -> None:
        outputs.append(layer(leaf.clone()))

    forward()  # kernels and caches of the first call are not the answer's
    try:
        in_tensors = measure(forward).over_time[-1].live_bytes
    except RuntimeError as error:  # `forward` has just run, so the failure is measure's
        raise CannotTell(f"The check could not count the memory: {error}") from error
    held = 8 * max(in_tensors + _python_bytes_kept(forward) - outputs[0].nbytes, 0) / leaf.numel()
    chart = bars({"yours": round(held), "allowed": bits}, "bits per element")
    too_much = f"It is right, but besides its output it holds {held:.0f} bits per element."
    require(held <= bits + _SLACK, f"{too_much} {hint}", chart)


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
