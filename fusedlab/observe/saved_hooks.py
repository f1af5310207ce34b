"""Helpers for a tool's saved-tensor hooks, so that pushing them changes nothing for the program.

A hook sees every save at its true version, even behind CopySlices. But it has side effects:

1. It switches PyTorch's version check off. `SavedTensor` makes that check again.
2. A node holds an input itself, and an output detached, or the output would keep its own node
   alive. `SavedTensor` does the same, so `x.data = ...` has the effect that it has without hooks.
3. Only the innermost pair of hooks runs. `observed` passes each tensor on to the user's pair.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.calls import Interceptor
from fusedlab.observe.internals import never_compiled


class Hooks(NamedTuple):
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


class SavedTensor:
    """A tensor as a node would hold it without hooks (rules 1 and 2)."""

    def __init__(self, tensor: Tensor, is_input: bool = False) -> None:
        node = tensor.grad_fn
        self.is_original = is_input or node is None  # it is the very tensor that the program has
        self.tensor: Any = tensor if self.is_original else tensor.detach()
        self.version = internals.plain_version(tensor)
        self.made_by = node and (tensor.output_nr, node.name())

    @property
    def is_overwritten(self) -> bool:
        return internals.plain_version(self.tensor) != self.version

    def unpack(self) -> Tensor:
        tensor = self.tensor
        if self.is_overwritten:
            made_by = ", which is output {} of {},".format(*self.made_by) if self.made_by else ""
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{tensor.type()} {list(tensor.shape)}]{made_by} is at "
                f"version {internals.version(tensor)}; expected version {self.version} instead. "
                "Hint: fusedlab.explain names the line."
            )
        return tensor


@never_compiled(nor_callees=True)
def unpack(saved: SavedTensor) -> Tensor:
    with internals.no_function_modes():
        return saved.unpack()


def checked(inputs: Sequence[Tensor]) -> Hooks:
    """Hooks that do what PyTorch does without any, for one call with these inputs."""
    # No tensors in here: autograd keeps the hooks for as long as anything that they packed.
    versions = {id(tensor): internals.version(tensor) for tensor in inputs}

    @never_compiled(nor_callees=True)
    def pack(tensor: Tensor) -> SavedTensor:
        with internals.no_function_modes():
            # An input that the call has written is its output now.
            return SavedTensor(tensor, versions.get(id(tensor), -1) == internals.version(tensor))

    return Hooks(pack, unpack)


@dataclass(slots=True)
class Packed:
    """What a pack hook made of a tensor, with each observer's token beside it."""

    content: Any
    tokens: dict[Interceptor, Any]


def content_of(packed: object) -> Any:
    """What the innermost hook returned."""
    while isinstance(packed, Packed):
        packed = packed.content
    return packed


def observed(hooks: Hooks, interceptors: Sequence[Interceptor]) -> Hooks:
    """Wrap hooks so that each observer is told what goes in and what comes out (rule 3)."""

    @never_compiled(nor_callees=False)
    def observed_pack(tensor: Tensor) -> Packed:
        # The observers come first, since a checkpoint stops its second run by raising in its hook.
        tokens = {each: each.tell(each.observer.packed, tensor) for each in interceptors}
        content = hooks.pack(tensor)
        for interceptor, token in tokens.items():
            if token is not None:
                interceptor.tell(interceptor.observer.hook_returned, token, content)
        return Packed(content, tokens)

    @never_compiled(nor_callees=False)
    def observed_unpack(packed: Packed) -> Tensor:
        tensor = hooks.unpack(packed.content)
        for interceptor, token in packed.tokens.items():
            if token is not None and isinstance(tensor, Tensor):
                other = interceptor.tell(interceptor.observer.unpacked, token, tensor)
                tensor = tensor if other is None else other
        return tensor

    vars(observed_unpack)["interceptors"] = (*interceptors, *_observers_of(hooks))
    return Hooks(internals.in_place_of(hooks.pack, observed_pack), observed_unpack)


def push_observed(interceptor: Interceptor, default: Hooks) -> bool:
    """Show the observer every save from here on. `default` packs if the user has no hooks.

    True if hooks were pushed. The caller then has to `pop` them.
    """
    hooks = Hooks(*(internals.saved_tensor_hooks() or default))
    return interceptor not in _observers_of(hooks) and push(observed(hooks, [interceptor]))


def push(hooks: Hooks) -> bool:
    """Push the hooks and return True, or return False under `torch.func`, which forbids hooks."""
    if is_allowed := internals.allows_saved_tensor_hooks():
        internals.push_saved_tensor_hooks(*hooks)
    return is_allowed


def pop() -> None:
    internals.pop_saved_tensor_hooks()


def _observers_of(hooks: Hooks) -> tuple[Interceptor, ...]:
    return getattr(hooks.unpack, "interceptors", ())
