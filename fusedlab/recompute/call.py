"""One call under `lean`, and what it saves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fusedlab.observe import internals
from fusedlab.recompute.saves import Save

_COPY_NODES = ("ToCopyBackward0", "CloneBackward0")


@dataclass(slots=True)
class SavingCall:
    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    saves: list[Save] = field(default_factory=list)
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # (argument, saved copy)

    def save(self, tensor: Tensor) -> Save:
        self.saves.append(save := Save(tensor))
        self._look_for_copy(internals.base_of(tensor))
        return save

    def _look_for_copy(self, saved: Tensor) -> None:
        """Autocast and in-place activations save a copy of an argument, and its node says so."""
        node = saved.grad_fn
        if node is None or node.name() not in _COPY_NODES:
            return
        earlier, output_nr = node.next_functions[0]
        for argument in self.tensors:
            if argument.grad_fn is earlier and argument.output_nr == output_nr:
                self.copies.append((argument, saved))
                return


class Packer:
    """The pack hook. Autograd keeps it as long as any save, so it must not keep the call."""

    call: SavingCall | None = None

    @internals.never_compiled(nor_callees=True)
    def __call__(self, tensor: Tensor) -> Save:
        with internals.no_function_modes():
            return Save(tensor) if self.call is None else self.call.save(tensor)
