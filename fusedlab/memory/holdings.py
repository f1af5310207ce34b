"""Who holds each storage for backward, and for how long."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from fusedlab.draw.tables import size
from fusedlab.memory.books import Block, Books, Save
from fusedlab.memory.owners import Owners
from fusedlab.memory.packed import is_checkpoints, tensors_inside
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, tensors_in
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Locator


@dataclass(slots=True, weakref_slot=True, eq=False)
class _Saved:
    """What a node gets in place of its tensor. Its holds end when autograd lets go of this."""

    content: Any  # the tensor, or what the program's own hook made of it
    version: int | None = None
    save: Save | None = None


class Holdings(Observer):
    """Saved-tensor hooks see every save, even behind CopySlices. They are on only inside a call.

    Where the program has hooks of its own, ours pass the tensor on, and count what comes back.
    """

    def __init__(self, root: FrameType, books: Books) -> None:
        self.interceptor = Interceptor(self)
        self.books, self.owners = books, Owners(books)
        self.backward_depth = 0
        self._locator = Locator(root)
        self._thread = threading.get_ident()
        self._saves: list[Save] = []
        self._packed = weakref.WeakSet[_Saved]()  # by the program's hooks
        self._handed_over: dict[Block, int] = {}  # to such a hook, and when
        self._lost: dict[Save, Block] = {}  # taken by a hook that shows nothing for it
        self._unseen: dict[str, None] = {}
        self._mark = object()

    def before(self, call: Call) -> None:
        for tensor in call.tensors:
            self.owners.see(tensor)
        if call.kind == "backward":
            self.backward_depth += 1
            self._read_graph(call.tensors, is_new=False)
            self.look_again()
        elif threading.get_ident() != self._thread and not self.backward_depth:
            self.cannot_count("what other threads allocated")
        call.notes = (len(self._saves), self._push_hooks())

    def after(self, call: Call, result: Any) -> None:
        self._end(call)
        if call.kind == "backward":
            self.owners.after_backward(result)
        written = map(internals.base_of, call.tensors[:1])
        is_new = call.kind == "function" or not internals.allows_saved_tensor_hooks()
        if is_new or len(self._saves) > call.notes[0]:
            self._read_graph([*tensors_in(result), *written], is_new)
        for save in self._saves[call.notes[0] :]:
            save.node = save.node or f"{call.name} (on a view)"

    def failed(self, call: Call, error: BaseException) -> None:
        self._end(call)

    def unseen_function(self, ctx: Any) -> None:
        """No hooks are on for its saves, so count them as it makes them, until its backward."""
        node: Any = weakref.proxy(ctx)
        name, holders = graph.node_name(ctx), []

        def save_for_backward(*tensors: Tensor | None) -> None:
            node.to_save = tensors
            for tensor in tensors_in(tensors):
                holders.append(holder := _Saved(None))
                self.interceptor.tell(self._keep, tensor, holder, name)

        ctx.save_for_backward = save_for_backward
        ctx.register_hook(lambda *_: holders.clear())

    def kept(self, tensor: Tensor, holder: object) -> None:
        self._keep(tensor, holder, "checkpoint").slot = "input"

    def look_again(self) -> None:
        """A hook may have swapped what it keeps since, as `lean` does."""
        for saved in list(self._packed):
            self._hold_content(saved)

    def cannot_count(self, what: str) -> None:
        self._unseen[what] = None

    def unseen(self) -> tuple[str, ...]:
        if blind_spots := self.interceptor.blind_spots:
            raise RuntimeError(f"the saved bytes would be too low: could not see {blind_spots[0]}")
        if lost := sum(block.bytes for block in set(self._lost.values())):
            self.cannot_count(f"whatever saved-tensor hooks keep in place of {size(lost)}")
        return tuple(self._unseen)

    def _push_hooks(self) -> bool:
        theirs = internals.saved_tensor_hooks()
        if theirs is None:
            return internals.push_over_saved_tensor_hooks(self._pack, _unpack)
        if self._pack in (theirs[0], getattr(theirs[0], "func", None)):
            return False  # an outer call has put ours on
        pack, unpack = theirs
        return internals.push_over_saved_tensor_hooks(
            partial(self._pack, their_pack=pack), partial(self._unpack_theirs, unpack)
        )

    def _end(self, call: Call) -> None:
        self.backward_depth -= call.kind == "backward"
        if call.notes and call.notes[1]:
            internals.pop_saved_tensor_hooks()

    def _read_graph(self, tensors: list[Tensor], is_new: bool) -> None:
        """Name the saves of each new node, and count those that got past our hooks."""
        for node in graph.unvisited(graph.nodes_of(tensors), self._mark):
            for slot, saved in graph.saved_by(node):
                if isinstance(saved, _Saved) and saved.save and not saved.save.node:
                    saved.save.node, saved.save.slot = graph.node_name(node), slot
                else:
                    self._hold_for(node, slot, saved, is_new)

    def _hold_for(self, node: Node, slot: str, content: object, is_new: bool) -> None:
        holder = node.metadata[self._mark] = node.metadata[self._mark] or _Saved(None)
        for tensor in tensors_inside(content.content if isinstance(content, _Saved) else content):
            save = self._keep(tensor, holder, graph.node_name(node))
            save.slot, save.place = slot, save.place if is_new else None

    @internals.never_compiled(nor_callees=True)
    def _pack(self, tensor: Tensor, their_pack: Callable[[Tensor], Any] | None = None) -> _Saved:
        tell = self.interceptor.tell
        if their_pack is None:
            with internals.no_function_modes():
                # Detached, or a saved output would keep its own node alive.
                saved = _Saved(tensor.detach(), internals.version(tensor))
            saved.save = tell(self._keep, tensor, saved, "")
        else:
            save = tell(self._hand_over, tensor)  # first: a checkpoint's hook stops by raising
            saved = _Saved(their_pack(tensor), save=save)
            tell(self._take_back, tensor, saved)
        return saved

    @internals.never_compiled(nor_callees=True)
    def _unpack_theirs(self, their_unpack: Callable[[Any], Tensor], saved: _Saved) -> Tensor:
        tensor = their_unpack(saved.content)
        self.interceptor.tell(self._hand_back, tensor, saved)
        return tensor

    def _new_save(self, tensor: Tensor, node: str = "") -> Save:
        self.owners.see(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self._saves.append(save := Save(shape, tensor.dtype, self._locator.here(), node))
        return save

    def _keep(self, tensor: Tensor, holder: object, node: str) -> Save:
        self._hold(tensor, save := self._new_save(tensor, node), holder)
        return save

    def _hold(self, tensor: Tensor, save: Save, holder: object) -> None:
        if block := self.books.block(tensor):
            self.books.hold(block, save, holder)
        else:
            self.cannot_count("sparse tensors that are held for backward")

    def _hold_content(self, saved: _Saved) -> bool:
        tensors = tensors_inside(saved.content)
        for tensor in tensors:
            assert saved.save
            self._hold(tensor, saved.save, saved)
        return bool(tensors)

    def _hand_over(self, tensor: Tensor) -> Save:
        if block := self.books.block(tensor):
            self._handed_over[block] = self.books.tick()
        return self._new_save(tensor)

    def _take_back(self, tensor: Tensor, saved: _Saved) -> None:
        if self._hold_content(saved):
            self._packed.add(saved)
        elif saved.save and not is_checkpoints(saved.content):
            block = self.books.block(tensor)
            if block and not block.is_parameter:
                self._lost[saved.save] = block

    def _hand_back(self, tensor: Tensor, saved: _Saved) -> None:
        """Memory that went into a hook and comes out of one was held in between, wherever."""
        block = self.books.block(tensor)
        if saved.save and block and block in self._handed_over and saved not in self._packed:
            self.books.hold(block, saved.save, saved, since=self._handed_over[block])
            self._lost.pop(saved.save, None)


@internals.never_compiled(nor_callees=True)
def _unpack(saved: _Saved) -> Tensor:
    """Hooks switch PyTorch's version check off, so make it here."""
    with internals.no_function_modes():
        version = internals.version(saved.content)
    if version != saved.version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(saved.content.shape)} is at version {version}; "
            f"expected version {saved.version} instead. fusedlab.explain names the line."
        )
    return saved.content
