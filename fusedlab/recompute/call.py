"""One call under `lean`, and what it saves."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.recompute.internals import version
from fusedlab.recompute.saves import Save
from fusedlab.recompute.values import Value

_COPY_NODES = ("ToCopyBackward0", "CloneBackward0")
# A matmul folds a strided argument by a reshape, which copies. Its nodes, last first:
_FOLD, _COPY_TO_FOLD = "UnsafeViewBackward0", "CloneBackward0"
_BEFORE_FOLD = ("ExpandBackward0", "ToCopyBackward0")
Known = dict[int, Value]  # by the id of an argument


class SavingCall:
    """Made just before the call runs."""

    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> None:
        self.name, self.func, self.args, self.kwargs = name, func, args, kwargs
        self.tensors = tensors
        self.storages = list(map(Tensor.untyped_storage, tensors))
        self.versions = list(map(version, tensors))
        self.known: Known = {}
        # A weight or other leaf comes with None, as it stays in memory anyway.
        self.saved: list[tuple[Tensor, Save | None]] = []
        self.copies: list[tuple[Tensor, Tensor]] = []  # (argument, saved copy)

    def save(self, tensor: Tensor) -> Save:
        if type(tensor) is nn.Parameter and tensor.is_leaf:
            self.saved.append((tensor, None))
            return Save(tensor, version(tensor))
        node, base = tensor.grad_fn, internals.base_of(tensor)
        if node is None:  # a leaf stays itself, as in stock
            save = Save(tensor, version(tensor))
        else:  # a saved output would keep its own node alive
            origin = (tensor.output_nr, node.name())
            save = Save(tensor.detach(), version(tensor), origin)
            if base is not tensor or origin[1] in _COPY_NODES or origin[1] == _FOLD:
                self._look_for_copy(base)
        is_weight = type(base) is not Tensor and isinstance(base, nn.Parameter)  # which is slow
        stays = is_weight or (node is None and tensor.requires_grad)
        self.saved.append((tensor, None if stays else save))
        return save

    def _look_for_copy(self, saved: Tensor) -> None:
        """Autocast, matmuls and in-place activations save a copy of an argument. Its nodes tell."""
        node = saved.grad_fn
        name = node and node.name()
        if name in _COPY_NODES and (argument := self._argument_of(node)) is not None:
            self.copies.append((argument, saved))
        elif name == _FOLD and (node := _before(node)).name() == _COPY_TO_FOLD:
            for step in _BEFORE_FOLD:
                if self._argument_of(node) is None and _before(node).name() == step:
                    node = _before(node)
            argument = self._argument_of(node)
            if argument is not None and argument.numel() == saved.numel():
                self.copies.append((argument, saved.detach().view(argument.shape)))

    def _argument_of(self, node: Any) -> Tensor | None:
        """The call's argument that went straight into this node."""
        earlier, output_nr = node.next_functions[0]
        for argument in self.tensors:
            if argument.grad_fn is earlier and argument.output_nr == output_nr:
                return argument
        return None


def _before(node: Any) -> Any:
    return node.next_functions[0][0]


class Packer:
    """The pack hook. Autograd keeps it as long as any save, so it must not keep the call."""

    call: SavingCall | None = None

    @internals.never_compiled(nor_callees=True)
    def __call__(self, tensor: Tensor) -> Save:
        if self.call is not None:  # every function mode has passed the call on by now
            return self.call.save(tensor)
        with internals.no_function_modes():  # on a thread that has inherited the hooks
            return Save(tensor.detach(), version(tensor))
