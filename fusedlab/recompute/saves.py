"""What autograd holds in place of a tensor, and how backward gets the tensor back."""

import copy
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.recompute.report import Entry
from fusedlab.recompute.steps import Step, View, copy_of


class Save:
    """One claim on a tensor, by a backward node or by a recipe. It holds the tensor or a recipe."""

    def __init__(self, tensor: Tensor) -> None:
        node = tensor.grad_fn
        # A leaf stays itself, as in stock. A saved output would keep its own node alive.
        self.tensor = tensor if node is None else tensor.detach()
        self.version = internals.version(tensor)
        self.origin = None if node is None else (tensor.output_nr, node.name())
        self.is_of_a_weight = isinstance(internals.base_of(tensor), nn.Parameter)
        self.is_spare = False  # no one needs it yet, but a recipe may
        self.entry: Entry | None = None
        self.recipe: Recipe | None = None
        self.ready: Tensor | None = None  # computed already, when another claim asked

    @property
    def is_stale(self) -> bool:
        return internals.version(self.tensor) != self.version

    def another(self) -> "Save":
        """A second claim on the same memory, which can outlive this one."""
        claim = copy.copy(self)
        claim.is_spare = False
        if self.recipe is None:
            claim.tensor = self.tensor.detach()
            claim.version = internals.version(self.tensor)
        return claim

    def let_go(self, recipe: "Recipe") -> None:
        self.view = View.of(self.tensor)
        self.recipe = recipe
        del self.tensor

    def get(self) -> Tensor:
        if self.recipe is None:
            if self.is_stale:  # hooks switch PyTorch's own check off
                raise RuntimeError(self._version_error())
            return self.tensor
        memory = self.ready
        if memory is None:
            memory = self.recipe.serve()
        self.ready = None
        return self.view.on(memory)

    def _version_error(self) -> str:
        tensor = self.tensor
        origin = ", which is output {} of {},".format(*self.origin) if self.origin else ""
        return (
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: [{tensor.type()} {list(tensor.shape)}]{origin} is at version "
            f"{internals.version(tensor)}; expected version {self.version} instead. "
            "Hint: fusedlab.explain names the line."
        )


class Formula(NamedTuple):
    """A step, and what fills each slot: a snapshot, a claim on a save, or another formula."""

    step: Step
    sources: list["Tensor | Save | Formula"]

    def compute(self) -> Tensor:
        memories = [_memory(source) for source in self.sources]
        if self.step.writes and not isinstance(self.sources[0], Formula):
            memories[0] = copy_of(memories[0])
        return self.step.run(memories)


def _memory(source: Tensor | Save | Formula) -> Tensor:
    if isinstance(source, Formula):
        return source.compute()
    return source.get() if isinstance(source, Save) else source


class Recipe:
    """How to compute a storage again. It runs once a backward pass, for all who claim it."""

    __slots__ = ("claims", "formula")

    def __init__(self, formula: Formula, claims: list[weakref.ref[Save]]) -> None:
        self.formula = formula
        self.claims = claims

    def serve(self) -> Tensor:
        with torch.no_grad():
            memory = self.formula.compute()
        for claim in living(self.claims):
            claim.ready = memory
        return memory


def living(claims: list[weakref.ref[Save]]) -> list[Save]:
    return [save for claim in claims if (save := claim()) is not None]


@internals.never_compiled(nor_callees=True)
def unpack(save: Save) -> Tensor:
    with internals.no_function_modes():
        return save.get()
