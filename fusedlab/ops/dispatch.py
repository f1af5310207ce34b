"""The door to the kernels. Only real memory of the right shape, dtype and device gets through.

A kernel works on raw memory, where PyTorch cannot see it. Whenever something has to see it (a
compiler, fake tensors, a tensor subclass), the call goes through a registered operator. So does a
tensor whose values are not in memory yet, such as a ZeroTensor: the dispatcher makes it real.
Only `shortcut.py` passes this door by. It asks `is_memory` too, and comes here if in any doubt.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from fusedlab.ops import internals
from fusedlab.ops.backends import backend_for, load
from fusedlab.ops.operands import check_fit, is_memory
from fusedlab.ops.recipe import Recipe

_OPERATOR = "operator"
_REST = "Tensor? seed, SymInt[]? channels, str activation, str rule, float a, float b, float p"
_library = torch.library.Library("fusedlab", "DEF")


def route(x: Tensor, backend: str | None = None) -> str:
    """The word that sends a call through the dispatcher, or else the given back end or x's own."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or internals.is_intercepted():
        return _OPERATOR
    return backend or backend_for(x)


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
    """Run the "forward" or the "backward" kernel. `reference.py` states their contract.

    The seed, and what is to be written, are the caller's own fresh tensors, or `source` itself.
    """
    backward = direction == "backward"
    direct = via != _OPERATOR and is_memory(source, is_gradient=backward)
    if backward and saved is not None:
        check_fit(saved, source, bits=recipe.rule.saves == "bit")
        direct = direct and type(saved) is Tensor and is_memory(saved, is_gradient=False)
    if not direct:
        listed = [] if saved is None else [saved]
        getattr(torch.ops.fusedlab, direction)(source, target, listed, seed, channels, *recipe)
    elif source.numel():
        load(via).run(direction, source, target, saved, seed, channels, recipe)


def _implementation(direction: str, source: Tensor, *rest: Any) -> None:
    """Behind the dispatcher, which has made real all that it can. Here nothing is our own."""
    target, listed, seed, channels, *fields = rest
    recipe, saved = Recipe(*fields), listed[0] if listed or direction == "backward" else None
    check_fit(target, source, bits=False)
    if saved is not None:
        check_fit(saved, source, bits=recipe.rule.saves == "bit")
    if seed is not None:
        check_fit(seed, source.new_empty((), dtype=torch.int64), bits=False)
    if not source.numel():
        return
    tensors = [x for x in (source, target, saved, seed) if x is not None]
    if not all(is_memory(x, is_gradient=direction == "backward") for x in tensors):
        raise RuntimeError(
            "the fused op got a tensor with less memory than its shape needs. "
            "Was its storage freed or resized, or did a saved-tensor hook return a sparse tensor?"
        )
    load(backend_for(source)).run(direction, source, target, saved, seed, channels, recipe)


# A list of one tensor or none. `allow_mutation_on_saved_tensors` fails on a None that is written.
for _direction, _saved in (("forward", "Tensor(b!)[] bits"), ("backward", "Tensor[] saved")):
    _library.define(f"{_direction}(Tensor source, Tensor(a!) target, {_saved}, {_REST}) -> ()")
    _library.impl(_direction, partial(_implementation, _direction), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedlab::{_direction}", lambda *_: None, lib=_library)

# The operator returns nothing, so a selective checkpoint that cached it would just skip its writes.
if hasattr(checkpoint, "SAC_IGNORED_OPS"):
    checkpoint.SAC_IGNORED_OPS.add(torch.ops.fusedlab.forward.default)
