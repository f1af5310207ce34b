"""Which calls and writes led to a tensor's values, as one number.

Equal values are not enough. `t = t.clamp(-9, 9)` in a helper loses the caller's write, and on most
data no value shows it. The history does, since the caller's tensor has one call fewer behind it.
"""

import weakref

from torch import Tensor, UntypedStorage

from fusedlab.observe import internals
from fusedlab.observe.calls import Call

# Whether these copy depends on the layout, which a clone may change.
_COPIES = {"clone", "contiguous", "reshape", "reshape_as", "flatten", "ravel"}


class Histories:
    """A call counts the same whether it writes in place or makes a new tensor."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()

    def of(self, tensor: Tensor) -> int:
        storage = internals.storage_of(tensor)
        return 0 if storage is None else self._known.get(storage, 0)

    def book(self, call: Call, written: list[Tensor], outputs: list[Tensor]) -> None:
        inputs = tuple(map(self.of, call.tensors))
        history = inputs[0] if call.name in _COPIES else hash(inputs)
        shared = {id(internals.storage_of(tensor)) for tensor in call.tensors}
        made = [each for each in outputs if id(internals.storage_of(each)) not in shared]
        for tensor in written + made:
            if (storage := internals.storage_of(tensor)) is not None:
                self._known[storage] = history
