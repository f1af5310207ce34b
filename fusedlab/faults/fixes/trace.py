"""All that a run shows of its tensors, moment by moment. Two runs that agree here are the same."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedlab.faults.fixes.digest import Digest, digest
from fusedlab.faults.fixes.history import Histories
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, Op, tensors_in

# The calls through which values leave PyTorch, for a print, an `if` or NumPy.
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("array", "bool", "float", "format", "index", "int", "repr")
}
_SAVES = {"untyped_storage", "__reduce_ex__"}  # as `torch.save` reads a tensor


class Seen(StrEnum):
    VALUE = "a value that the program reads"
    LOSS = "a loss"
    GRADIENTS = "a gradient"
    STEP = "a parameter or buffer after a step"
    CUT = "a tensor that the program would go on with"
    END = "a tensor at the end"


class Moment(NamedTuple):
    seen: Seen
    digests: list[Digest]

    def is_close(self, other: "Moment") -> bool:
        is_alike = (self.seen, len(self.digests)) == (other.seen, len(other.digests))
        return is_alike and all(map(Digest.is_close, self.digests, other.digests))


class Tracer(Observer):
    """Hands each moment to `note` as it comes."""

    def __init__(self, note: Callable[[Moment], None]) -> None:
        self._note = note
        self._histories = Histories()
        self._leaves: list[dict[int, Tensor]] = []  # of each backward pass that is running
        self._modules: dict[int, nn.Module] = {}

    def before(self, call: Call) -> None:
        call.notes = [internals.version(tensor) for tensor in call.tensors]
        if call.kind == "backward":
            roots = tensors_in(call.args[0])
            if not self._leaves:
                self.see(Seen.LOSS, roots)
            nodes = graph.unvisited(graph.nodes_of(roots), object())
            leaves = [node.variable for node in nodes if hasattr(node, "variable")]
            self._leaves.append({})
            self._leaves[0].update((id(leaf), leaf) for leaf in leaves)

    def after(self, call: Call, result: Any) -> None:
        if call.kind == "backward":
            leaves = self._leaves.pop().values()
            if not self._leaves:
                gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
                self.see(Seen.GRADIENTS, tensors_in(result) or gradients)
        elif self._leaves or call.kind == "function":
            return  # a reference's backward reads snapshots, which have no history
        elif call.name in _READS or call.name in _SAVES:
            self.see(Seen.VALUE, filter(internals.has_values, call.tensors))
        elif call.name != Op.SET_DATA:
            versions = zip(call.tensors, call.notes, strict=True)
            written = [each for each, version in versions if internals.version(each) != version]
            self._histories.book(call, written, tensors_in(result))

    def failed(self, call: Call, error: BaseException) -> None:
        if call.kind == "backward":
            self._leaves.pop()

    def module_ran(self, module: nn.Module) -> None:
        if _own_tensors(module):
            self._modules[id(module)] = module

    def stepped(self, optimizer: Optimizer) -> None:
        held = {id(each) for module in self._modules.values() for each in _own_tensors(module)}
        weights = (each for group in optimizer.param_groups for each in group["params"])
        self.see_state(Seen.STEP, [each for each in weights if id(each) not in held])

    def see_state(self, seen: Seen, others: Iterable[Tensor]) -> None:
        held = [tensor for module in self._modules.values() for tensor in _own_tensors(module)]
        self.see(seen, [*held, *others])

    def see(self, seen: Seen, tensors: Iterable[Tensor]) -> None:
        with torch.no_grad():
            digests = [digest(tensor, self._histories.of(tensor)) for tensor in tensors]
        self._note(Moment(seen, sorted(digests)))


def _own_tensors(module: nn.Module) -> list[Tensor]:
    """Its parameters, its buffers, and the tensors among its attributes."""
    return tensors_in(vars(module), depth=2)
