"""Record a rerun's tensors at each moment that matters, so that two runs can be compared.

1. The reference run takes a snapshot of each saved tensor. Every write happens as written, so
   forward computes what the program says, and backward differentiates just that.
2. A moment holds a sketch of each tensor's values, and its history: a hash of the calls and writes
   behind them. `t = t.clamp(-9, 9)` in a helper loses the caller's write. On most data no value
   shows that, but the caller's tensor has one call fewer behind it.
3. NumPy reads memory unseen. So memory that it can reach is compared at each write by PyTorch,
   and at the next backward after any use.
"""

import weakref
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, Op
from fusedlab.observe.fingerprints import Sketch, sketch_of
from fusedlab.observe.objects import tensors_in
from fusedlab.observe.storages import StorageTable, is_shared_with_outside, snapshot_of

ROUNDING = 1e-5  # relative to a tensor's norm
# The calls through which values leave PyTorch: for a print, an `if`, NumPy or `torch.save`.
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "untyped_storage"} | {
    f"__{name}__"
    for name in ("array", "bool", "float", "format", "index", "int", "repr", "reduce_ex")
}
# Whether these copy depends on the layout, which a clone may change.
_COPIES = {"clone", "contiguous", "reshape", "reshape_as", "flatten", "ravel"}


class Snapshots(Observer):
    """Gives backward a copy of each saved tensor (rule 1). It can also retain every graph."""

    def __init__(self, retains_graphs: bool) -> None:
        self._retains_graphs = retains_graphs

    def before(self, call: Call) -> None:
        if call.kind == "backward" and self._retains_graphs:
            call.args = (*call.args[:2], True, *call.args[3:])

    def packed(self, tensor: Tensor) -> Tensor:
        return snapshot_of(tensor)

    def unpacked(self, token: Tensor, tensor: Tensor) -> Tensor:
        return snapshot_of(token)  # a custom backward may write to what it gets


class Seen(StrEnum):
    """The kinds of moment at which tensors are compared, each worded for a message."""

    VALUE = "a value that the program reads"
    SHARED = "memory that NumPy shares"
    LOSS = "a loss"
    GRADIENTS = "a gradient"
    STEP = "a parameter or buffer after a step"
    CUT = "a tensor that the program would go on with"
    END = "a tensor at the end"


class Digest(NamedTuple):
    """What is compared of a tensor: a hash of its history, and a sketch of its values (rule 2)."""

    history: int
    sketch: Sketch

    def is_close(self, other: "Digest") -> bool:
        return self.history == other.history and is_within_rounding(self.sketch, other.sketch)


def is_within_rounding(one: Sketch, other: Sketch) -> bool:
    is_rounded = "float" in one.dtype or "complex" in one.dtype
    return one.is_close(other, ROUNDING**2 if "float64" in one.dtype else ROUNDING * is_rounded)


class Moment(NamedTuple):
    seen: Seen
    digests: list[Digest | None]  # None for memory that nobody can read any more

    def is_close(self, other: "Moment") -> bool:
        if (self.seen, len(self.digests)) != (other.seen, len(other.digests)):
            return False
        pairs = zip(self.digests, other.digests, strict=True)
        return all(one.is_close(two) for one, two in pairs if one and two)


class Tracer(Observer):
    """The observer that makes a run's moments, and hands each to `note` as it comes."""

    def __init__(self, note: Callable[[Moment], None]) -> None:
        self._note = note
        self._histories = StorageTable[int]()
        self._arrays = StorageTable[list[weakref.ref[np.ndarray]]]()  # the results of `.numpy()`
        self._shared: dict[int, Tensor] = {}  # NumPy's memory used since the last backward
        self._leaves: list[dict[int, Tensor]] = []  # the leaves of each running backward pass
        self._modules: dict[int, nn.Module] = {}

    def before(self, call: Call) -> None:
        call.notes = [internals.version(tensor) for tensor in call.tensors]
        if call.kind == "backward":
            if not self._leaves:
                self._see_shared_memory()
                self._see(Seen.LOSS, tensors_in(call.args[0]))
            nodes = graph.unvisited(graph.roots_of(call.args[0]), object())
            self._leaves.append({})
            self._leaves[0].update(graph.leaves_among(nodes))

    def after(self, call: Call, result: Any) -> None:
        if call.kind == "backward":
            leaves = self._leaves.pop().values()
            if not self._leaves:
                gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
                self._see(Seen.GRADIENTS, tensors_in(result) or gradients)
        elif self._leaves or call.kind == "function":
            return  # a reference's backward reads snapshots, which have no history
        elif call.name in _READS:
            self._see(Seen.VALUE, filter(internals.has_values, call.tensors))
            self._note_shared_memory(call, [], result)
        elif call.name != Op.SET_DATA:
            versions = zip(call.tensors, call.notes, strict=True)
            written = [each for each, version in versions if internals.version(each) != version]
            self._note_histories(call, written, tensors_in(result))
            self._note_shared_memory(call, written, result)

    def failed(self, call: Call, error: BaseException) -> None:
        if call.kind == "backward":
            self._leaves.pop()

    def module_ran(self, module: nn.Module) -> None:
        if _own_tensors(module):
            self._modules[id(module)] = module

    def stepped(self, optimizer: Optimizer) -> None:
        held = self._held_by_modules()
        weights = (each for group in optimizer.param_groups for each in group["params"])
        known = set(map(id, held))
        self._see(Seen.STEP, [*held, *(each for each in weights if id(each) not in known)])

    def ended(self, seen: Seen, others: Iterable[Tensor]) -> None:
        self._see(seen, [*self._held_by_modules(), *others], self._take_shared_memory())

    def _held_by_modules(self) -> list[Tensor]:
        return [tensor for module in self._modules.values() for tensor in _own_tensors(module)]

    def _see(self, seen: Seen, tensors: Iterable[Tensor], more: Iterable[Any] = ()) -> None:
        self._note(Moment(seen, [*sorted(map(self._digest, tensors)), *more]))

    def _digest(self, tensor: Tensor) -> Digest:
        with torch.no_grad():
            return Digest(self._history(tensor), sketch_of(tensor))

    def _history(self, tensor: Tensor) -> int:
        return self._histories.get(internals.storage_of(tensor)) or 0

    def _note_histories(self, call: Call, written: list[Tensor], outputs: list[Tensor]) -> None:
        """Extend the history of each result. A call counts the same in place and out of place."""
        inputs = tuple(map(self._history, call.tensors))
        history = inputs[0] if call.name in _COPIES else hash(inputs)
        shared = {id(internals.storage_of(tensor)) for tensor in call.tensors}
        made = [each for each in outputs if id(internals.storage_of(each)) not in shared]
        for tensor in written + made:
            if (storage := internals.storage_of(tensor)) is not None:
                self._histories[storage] = history

    def _note_shared_memory(self, call: Call, written: list[Tensor], result: Any) -> None:
        """Note the arguments that NumPy shares, and make a moment if one was written (rule 3)."""
        for tensor in filter(internals.has_values, call.tensors):
            if is_shared_with_outside(storage := tensor.untyped_storage()):
                self._shared.setdefault(id(storage), tensor.detach())
                if isinstance(result, np.ndarray):
                    alive = [each for each in self._arrays.get(storage) or () if each() is not None]
                    self._arrays[storage] = [*alive, weakref.ref(result)]
        if reachable := list(filter(self._is_in_reach_of_numpy, written)):
            self._see(Seen.SHARED, reachable)

    def _is_in_reach_of_numpy(self, tensor: Tensor) -> bool:
        if not internals.has_values(tensor):
            return False
        if (arrays := self._arrays.get(storage := tensor.untyped_storage())) is not None:
            return any(each() is not None for each in arrays)
        return is_shared_with_outside(storage)

    def _see_shared_memory(self) -> None:
        if digests := self._take_shared_memory():
            self._see(Seen.SHARED, [], digests)

    def _take_shared_memory(self) -> list[Digest | None]:
        tensors, self._shared = self._shared.values(), {}
        return [self._digest(t) if self._is_in_reach_of_numpy(t) else None for t in tensors]


def _own_tensors(module: nn.Module) -> list[Tensor]:
    """A module's parameters, its buffers, and the tensors among its attributes."""
    return tensors_in(vars(module), depth=2)
