"""A model's activations and dropouts, and the pairs that show without running it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedlab.nn import ActDropout, PartialActivation
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.ops.spec import make_spec
from fusedlab.rewrite import forwards
from fusedlab.rewrite.modules import Absorbed

_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ACTIVATIONS: tuple[type[nn.Module], ...] = tuple(
    getattr(nn, name) for name in nn.modules.activation.__all__ if name != "MultiheadAttention"
)
_CANDIDATE_TYPES: tuple[type[nn.Module], ...] = (*_DROPOUTS, *_ACTIVATIONS)
_FUSABLE: tuple[type[nn.Module], ...] = (*_DROPOUTS, *(row.module for row in ACTIVATIONS.values()))


@dataclass(eq=False)
class Candidate:
    """An activation or a dropout module.

    A Transformer layer may have a function as its activation. Then `module` is a new, equivalent
    module, and `layer` is that layer.
    """

    name: str
    module: Any
    layer: nn.Module | None = None

    @property
    def is_dropout(self) -> bool:
        return isinstance(self.module, _DROPOUTS)

    @property
    def is_fused(self) -> bool:
        forward = getattr(vars(self.module).get("forward"), "func", None)
        return forward in (forwards.activation, forwards.dropout)


class ModuleCall(NamedTuple):
    """One call of a candidate in the example's run, whose output required grad."""

    elements: int
    bytes: int
    on_cuda: bool
    lacks_kernel: bool  # then a fused module runs PyTorch's own op
    # Who saves the input's storage, and the output's. None stands for any other op.
    input_savers: set[Candidate | None]
    output_savers: set[Candidate | None]


class CandidatePair(NamedTuple):
    """An activation that feeds a dropout. A side that is a function call is None."""

    activation: Candidate | None
    dropout: Candidate | None
    skip_reason: str | None = None


class DataFlow(NamedTuple):
    """A model's pairs. If it was run, also each candidate's calls."""

    pairs: list[CandidatePair]
    calls: dict[Candidate, list[ModuleCall]] | None = None


def find_candidates(model: nn.Module) -> dict[nn.Module, Candidate]:
    """The model's activations and dropouts, each keyed by its `layer`, or else by its module."""
    candidates: dict[nn.Module, Candidate] = {}
    inside_fused: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, (ActDropout, PartialActivation, Absorbed)) or module in inside_fused:
            inside_fused.update(module.children())
        elif isinstance(module, _CANDIDATE_TYPES):
            candidates[module] = Candidate(name, module)
        elif isinstance(module, _TRANSFORMER_LAYERS) and (activation := _activation_of(module)):
            candidates[module] = Candidate(f"{name}.activation".lstrip("."), activation, module)
    return candidates


def why_not_fusable(candidate: Candidate) -> str | None:
    """Why this module cannot get another forward, whatever its input is."""
    module, kind = candidate.module, type(candidate.module)
    if not isinstance(module, _FUSABLE):
        return f"{kind.__name__} has no fused form"
    if kind not in _FUSABLE:
        return f"{candidate.name} is a subclass ({kind.__name__}), which may compute anything"
    if "forward" in vars(module) and not candidate.is_fused:
        return f"{candidate.name} has been given a forward of its own"
    if not candidate.is_dropout:
        try:
            make_spec(module, 0.0)
        except ValueError as error:
            return str(error)
    return None


def is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def flow_from_order(model: nn.Module, candidates: dict[nn.Module, Candidate]) -> DataFlow:
    """Find the pairs of an nn.Sequential from its order, as each module feeds the next."""
    steps = list(_steps(model))
    neighbours = [(candidates.get(a), candidates.get(b)) for a, b in pairwise(steps)]
    # A layer's function feeds the layer's own dropout, and not what follows the layer.
    neighbours = [(first, second) for first, second in neighbours if first and not first.layer]
    reached = set(steps)
    for layer in steps:
        if type(layer) in _TRANSFORMER_LAYERS:
            activation = candidates.get(layer) or candidates.get(layer.activation)
            neighbours.append((activation, candidates.get(layer.dropout)))
            reached.update(layer.children())
    pairs = [
        CandidatePair(first, second)
        for first, second in neighbours
        if first and second and second.is_dropout and not first.is_dropout
    ]
    reason = "it is inside a module with a forward of its own: pass an example input"
    unreached = [
        candidate
        for module, candidate in candidates.items()
        if candidate.is_dropout and module not in reached
    ]
    return DataFlow(pairs + [CandidatePair(None, candidate, reason) for candidate in unreached])


def _steps(container: Any) -> Iterator[Any]:
    for module in container:
        if module is not None:
            yield from _steps(module) if is_sequential(module) else [module]


def _activation_of(layer: nn.Module) -> nn.Module | None:
    """The module that equals the layer's function, such as F.gelu, or that `fuse` put there."""
    activation = vars(layer).get("activation")
    if isinstance(activation, _ACTIVATIONS):
        return activation
    name = getattr(activation, "__name__", "")
    stock = (getattr(nn.functional, name, None), getattr(torch, name, None))
    return ACTIVATIONS[name].module() if name in ACTIVATIONS and activation in stock else None
