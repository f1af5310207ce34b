"""What autograd holds in place of a tensor, and how backward gets the tensor back."""

import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fusedlab.observe import internals
from fusedlab.ops.internals import is_transformed
from fusedlab.recompute.internals import version
from fusedlab.recompute.report import Entry
from fusedlab.recompute.steps import Step, View, copy_of, view_of


class Freed(NamedTuple):
    recipe: "Recipe"
    view: View


@dataclass(slots=True, eq=False, weakref_slot=True)
class Save:
    """One claim on a tensor, by a backward node or by a recipe."""

    content: Tensor | Freed
    version: int
    origin: tuple[int, str] | None = None  # which output of which node the tensor is
    entry: Entry | None = None  # the report counts the storage as long as this is held
    inside: str | None = None  # the call that made the tensor for its own use
    ready: Tensor | None = None  # computed already, when another claim asked

    @property
    def is_stale(self) -> bool:
        return isinstance(self.content, Tensor) and version(self.content) != self.version

    def another(self) -> "Save":
        """A second claim on the same memory, which can outlive this one."""
        if isinstance(self.content, Freed):
            return Save(self.content, self.version, entry=self.entry)
        return Save(self.content.detach(), version(self.content), entry=self.entry)

    def let_go(self, recipe: "Recipe") -> None:
        assert isinstance(self.content, Tensor)
        self.content = Freed(recipe, view_of(self.content))

    def memory(self) -> Tensor:
        """Some tensor on the storage."""
        content = self.content
        if isinstance(content, Freed):
            memory = self.ready
            if memory is None:
                memory = content.recipe.serve()
            self.ready = None
            return memory
        if (found := version(content)) != self.version:
            # Hooks switch PyTorch's own check off.
            origin = ", which is output {} of {},".format(*self.origin) if self.origin else ""
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{content.type()} {list(content.shape)}]{origin} is at "
                f"version {found}; expected version {self.version} instead. "
                "Hint: fusedlab.explain names the line."
            )
        return content


class Claims(set[weakref.ref[Save]]):
    """The saves of one storage. A WeakSet would do, but `lean` asks for its length at each call."""

    def join(self, save: Save) -> None:
        self.add(weakref.ref(save, self.discard))

    def any(self) -> Save:
        for claim in self.copy():
            if (save := claim()) is not None:
                return save
        raise LookupError("no claim is left")

    def saves(self) -> list[Save]:
        return [save for claim in self.copy() if (save := claim()) is not None]


class Formula(NamedTuple):
    """A step, and what fills each slot: a snapshot, a claim on a save, or another formula."""

    step: Step
    sources: list["Tensor | Save | Formula"]

    def memory(self) -> Tensor:
        memories = [each if isinstance(each, Tensor) else each.memory() for each in self.sources]
        if self.step.writes and not isinstance(self.sources[0], Formula):
            memories[0] = copy_of(memories[0])
        return self.step.run(memories)


class Recipe(NamedTuple):
    """How to compute a storage again. It runs once a backward pass, for all who claim it."""

    formula: Formula
    claims: Claims

    def serve(self) -> Tensor:
        # No source requires a gradient, so this makes no graph. Backward may run under vmap, as
        # for a Jacobian, but the forward pass did not.
        with internals.no_transforms() if is_transformed() else nullcontext():
            memory = self.formula.memory()
        for save in self.claims.saves():
            save.ready = memory
        return memory


@internals.never_compiled(nor_callees=True)
def unpack(save: Save) -> Tensor:
    content = save.content
    if isinstance(content, Freed):
        with internals.no_function_modes():
            return save.memory().as_strided(*content.view)
    return content if version(content) == save.version else save.memory()
