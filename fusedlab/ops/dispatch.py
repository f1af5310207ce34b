"""The door to the kernels.

A kernel works on raw memory, where PyTorch cannot see it. Whenever something has to see it (a
compiler, fake tensors, a tensor subclass), the call goes through a registered operator.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlab.ops import internals
from fusedlab.ops.backends import backend_for, load
from fusedlab.ops.recipe import Recipe

_OPERATOR = "operator"
_REST = "Tensor? seed, SymInt[]? channels, str activation, str rule, float a, float b, float p"
_library = torch.library.Library("fusedlab", "DEF")


def route(x: Tensor) -> str:
    """The back end for x, or the word that sends the call through the dispatcher."""
    return _OPERATOR if _is_opaque(x) else backend_for(x)


def run(
    direction: str,
    via: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    recipe: Recipe,
) -> None:
    """Run the "forward" or the "backward" kernel. `reference.py` states their contract."""
    if via == _OPERATOR or (direction == "backward" and _is_opaque(source)):
        getattr(torch.ops.fusedlab, direction)(source, target, saved, seed, channels, *recipe)
    elif source.numel():
        getattr(load(via), direction)(source, target, saved, seed, channels, recipe)


def _is_opaque(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or x.is_neg()  # a lazy negation, which the dispatcher resolves
        or internals.is_intercepted()
    )


def _implementation(direction: str, source: Tensor, *rest: Any) -> None:
    target, saved, seed, channels, *recipe = rest
    if source.numel():
        kernel = getattr(load(backend_for(source)), direction)
        kernel(source, target, saved, seed, channels, Recipe(*recipe))


for _direction, _saved in (("forward", "Tensor(b!)? bits"), ("backward", "Tensor saved")):
    _library.define(f"{_direction}(Tensor source, Tensor(a!) target, {_saved}, {_REST}) -> ()")
    _library.impl(_direction, partial(_implementation, _direction), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedlab::{_direction}", lambda *_: None, lib=_library)
