"""Saved-tensor hooks see every save, even behind CopySlices. Ours are on only inside a call.

Where the program has hooks of its own, ours pass the tensor on, and count what comes back.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fusedlab.memory.books import Block, Hold, Save
from fusedlab.memory.owners import Owners
from fusedlab.memory.packed import is_checkpoints, tensors_inside
from fusedlab.observe import internals
from fusedlab.observe.interrupts import holds_interrupts
from fusedlab.observe.places import Locator


@dataclass(slots=True, weakref_slot=True, eq=False)
class Saved:
    """What a node gets in place of its tensor. Its holds end when autograd lets go of this."""

    content: Any = None  # the tensor, or what the program's own hook made of it
    version: int | None = None
    save: Save | None = None


@dataclass(slots=True, eq=False)
class _Theirs(Saved):
    """Its content may change, so it has to be looked at once more before it goes."""

    last_look: Callable[[Saved], object] | None = None

    @internals.never_compiled(nor_callees=True)
    @holds_interrupts
    def __del__(self) -> None:
        if self.last_look:
            self.last_look(self)


class Hooks:
    def __init__(self, owners: Owners, locator: Locator, tell: Callable[..., Any]) -> None:
        self.saves: list[Save] = []
        self._books, self._owners, self._locator, self._tell = owners.books, owners, locator, tell
        self._packed = weakref.WeakSet[_Theirs]()  # by the program's hooks
        self._handed_over: dict[Block, int] = {}  # to such a hook, and when
        self._lost: dict[Save, Block] = {}  # taken by a hook that shows nothing for it

    @property
    def lost_bytes(self) -> int:
        return sum(block.bytes for block in set(self._lost.values()))

    def push(self) -> bool:
        """Whether they went on, and so have to come off."""
        theirs = internals.saved_tensor_hooks()
        if theirs is None:
            return internals.push_over_saved_tensor_hooks(self._pack, _unpack)
        pack, unpack = theirs
        if getattr(pack, "func", pack) in (self._pack, self._pack_theirs):
            return False  # an outer call has put ours on
        ours = internals.in_place_of(pack, partial(self._pack_theirs, pack))
        return internals.push_over_saved_tensor_hooks(ours, partial(self._unpack_theirs, unpack))

    def keep(self, tensor: Tensor, holder: object, node: str = "") -> Save:
        """Book a save that lasts as long as its holder."""
        save = self._new_save(tensor, node)
        self._hold(tensor, save, holder)
        return save

    def look_again(self) -> None:
        """A hook may have swapped what it keeps since, as `lean` does."""
        for saved in list(self._packed):
            saved.last_look = None
            self._hold_content(saved, self._books.tick())

    @internals.never_compiled(nor_callees=True)
    def _pack(self, tensor: Tensor) -> Saved:
        with internals.no_function_modes():
            # Detached, or a saved output would keep its own node alive.
            saved = Saved(tensor.detach(), internals.version(tensor))
        saved.save = self._tell(self.keep, tensor, saved)
        return saved

    @internals.never_compiled(nor_callees=True)
    def _pack_theirs(self, their_pack: Callable[[Tensor], Any], tensor: Tensor) -> Saved:
        save = self._tell(self._hand_over, tensor)  # first: a checkpoint's hook stops by raising
        saved = _Theirs(their_pack(tensor), save=save)
        self._tell(self._take_back, tensor, saved)
        return saved

    @internals.never_compiled(nor_callees=True)
    def _unpack_theirs(self, their_unpack: Callable[[Any], Tensor], saved: Saved) -> Tensor:
        tensor = their_unpack(saved.content)
        self._tell(self._hand_back, tensor, saved)
        return tensor

    def _new_save(self, tensor: Tensor, node: str = "") -> Save:
        self._owners.see(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self.saves.append(save := Save(shape, tensor.dtype, self._locator.here(), node))
        return save

    def _hold(
        self, tensor: Tensor, save: Save, holder: object, packed_at: int | None = None
    ) -> None:
        if block := self._books.block(tensor):
            start = self._books.tick() if packed_at is None else packed_at
            self._books.hold(Hold(block, save, start, is_packed=packed_at is not None), holder)
        else:
            self._books.cannot_count("sparse tensors that are held for backward")

    def _hold_content(self, saved: Saved, since: int) -> bool:
        assert saved.save
        tensors = tensors_inside(saved.content)
        for tensor in tensors:
            self._hold(tensor, saved.save, saved, since)
        return bool(tensors)

    def _hand_over(self, tensor: Tensor) -> Save:
        if block := self._books.block(tensor):
            self._handed_over[block] = self._books.tick()
        return self._new_save(tensor)

    def _take_back(self, tensor: Tensor, saved: _Theirs) -> None:
        if self._hold_content(saved, now := self._books.tick()):
            self._packed.add(saved)
            saved.last_look = partial(self._tell, partial(self._hold_content, since=now))
        elif saved.save and not is_checkpoints(saved.content):
            block = self._books.block(tensor)
            if block and not block.is_parameter:
                self._lost[saved.save] = block

    def _hand_back(self, tensor: Tensor, saved: Saved) -> None:
        """Memory that went into a hook and comes out of one was held in between, wherever."""
        block = self._books.block(tensor)
        if saved.save and block and block in self._handed_over and saved not in self._packed:
            self._books.hold(Hold(block, saved.save, self._handed_over[block]), saved)
            self._lost.pop(saved.save, None)


@internals.never_compiled(nor_callees=True)
def _unpack(saved: Saved) -> Tensor:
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
