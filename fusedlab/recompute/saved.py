"""What a node holds under `lean`, and how backward gets a freed tensor back."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.saved_hooks import SavedTensor
from fusedlab.ops.internals import is_transformed
from fusedlab.recompute.report import ReportRow
from fusedlab.recompute.steps import RecomputeStep, View, view_of, whole_storage


class FreeableTensor(SavedTensor):
    """A tensor that a node or a recomputation needs. Once it is freed, `tensor` is None."""

    # Most never get values of their own.
    recomputation: "Recomputation | None" = None
    view: View
    ready: Tensor | None = None  # recomputed already, for another user of the storage
    row: ReportRow | None = None  # its storage's, if that is tracked
    inside: str | None = None  # the call that made the tensor for its own use
    output: int | None = None  # which one it wants, where a call is run again for several

    @classmethod
    def holding(cls, tensor: Tensor | None) -> Self:
        """For `lean`'s own use. It shares the tensor's storage, and nothing else."""
        saved = cls.__new__(cls)
        saved.tensor, saved.is_original, saved.made_by = None, False, None
        if tensor is not None:
            saved.tensor, saved.version = tensor.detach(), internals.plain_version(tensor)
        return saved

    def another(self) -> Self:
        """A second user of the same storage, which can outlive this one."""
        other = self.holding(self.tensor)
        other.recomputation, other.row = self.recomputation, self.row
        return other

    def free(self, recomputation: "Recomputation") -> None:
        self.recomputation, self.view = recomputation, view_of(self.tensor)
        self.tensor = None

    def compute(self) -> Tensor:
        """Some tensor on the storage."""
        if self.recomputation is None:
            return super().unpack()
        tensor = self.recomputation.run() if self.ready is None else self.ready
        self.ready = None
        return tensor

    def unpack(self) -> Tensor:
        tensor = self.compute()
        return tensor if self.recomputation is None else tensor.as_strided(*self.view)


class ForecastTensor(FreeableTensor):
    """For `measure`, which asks what `lean` would free, and must itself free and hold nothing."""

    @classmethod
    def holding(cls, tensor: Tensor | None) -> Self:
        return super().holding(None)

    def free(self, recomputation: "Recomputation") -> None:
        self.recomputation = recomputation

    def unpack(self) -> Tensor:
        return SavedTensor.unpack(self)


class Users(set[weakref.ref[FreeableTensor]]):
    """The saves of one storage. A WeakSet would do, but its length is slow."""

    def join(self, saved: FreeableTensor) -> None:
        self.add(weakref.ref(saved, self.discard))

    def alive(self) -> list[FreeableTensor]:
        return [saved for reference in self.copy() if (saved := reference()) is not None]


class Formula(NamedTuple):
    """A step, and the source of each placeholder: a private copy, a saved tensor or a formula."""

    step: RecomputeStep
    sources: list["Tensor | FreeableTensor | Formula"]

    def compute(self) -> Tensor:
        tensors = [each if isinstance(each, Tensor) else each.compute() for each in self.sources]
        if self.step.writes and not _is_only_user(self.sources[0]):
            tensors[0] = whole_storage(tensors[0]).clone()
        return self.step.run(tensors)


def _is_only_user(source: Tensor | FreeableTensor | Formula) -> bool:
    if isinstance(source, FreeableTensor):
        return source.recomputation is not None and len(source.recomputation.users) == 1
    return isinstance(source, Formula)


@dataclass(slots=True, eq=False)
class Recomputation:
    """It runs once in a backward pass, for all the users of a storage."""

    formula: Formula
    users: Users

    def run(self) -> Tensor:
        # No source requires a gradient, so this makes no graph. Backward may run under vmap, as
        # for a Jacobian, but the forward pass did not.
        if is_transformed():
            with internals.no_transforms():
                return Recomputation.run(self)
        result: Any = self.formula.compute()
        for saved in self.users.alive():
            saved.ready = result if saved.output is None else result[saved.output]
        return result

    def tensors_held(self, followed: set["Recomputation"]) -> Iterator[Tensor]:
        """Its own, and those of the recomputations that it waits on, but for the `followed`."""
        stack: list[Tensor | FreeableTensor | Formula | Recomputation | None] = [self.formula]
        while stack:
            each = stack.pop()
            if isinstance(each, Formula):
                stack += each.sources
            elif isinstance(each, FreeableTensor):
                stack.append(each.recomputation or each.tensor)
            elif isinstance(each, Tensor):
                yield each
            elif each is not None and each not in followed:
                followed.add(each)
                stack.append(each.formula)


class DeepRecomputation(Recomputation):
    """One that may wait on hundreds of others. A loop runs them, as recursion has a limit."""

    __slots__ = ()

    def run(self) -> Tensor:
        stack: list[Recomputation] = [self]
        while True:
            if (missing := _first_missing(stack[-1].formula)) is not None:
                stack.append(missing)
            elif len(stack) > 1:
                Recomputation.run(stack.pop())
            else:
                return Recomputation.run(self)


def _first_missing(formula: Formula) -> Recomputation | None:
    for source in formula.sources:
        if isinstance(source, Formula):
            if (missing := _first_missing(source)) is not None:
                return missing
        elif isinstance(source, FreeableTensor) and source.recomputation and source.ready is None:
            return source.recomputation
    return None
