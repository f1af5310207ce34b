"""Puzzles about how little a backward needs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlab.lab.blocks import values
from fusedlab.lab.exercises.checking import (
    Layer,
    require_close,
    require_tensor,
    same_function,
    same_function_in_place,
    weights_like,
    works_in_place,
    writable,
)
from fusedlab.lab.exercises.costs import holds_at_most
from fusedlab.lab.exercises.functions import (
    CHANCE,
    SHAPE,
    apply_of,
    behaves_like_a_builtin,
    draws_anew,
    on_transposed_input,
    share,
)
from fusedlab.lab.exercises.grading import require

_WRONG_GRADIENT = "The values are right, but backward gives a wrong gradient."


def only_the_output(answer: Any) -> None:
    _in_place_function(answer, F.elu, 0, "Write the slope with the output.")


def one_bit(answer: Any) -> None:
    _in_place_function(answer, torch.abs, 1, "A bool takes a whole byte. Pack eight into one.")


def no_bit(answer: Any) -> None:
    layer, inputs = apply_of(answer), torch.randn(SHAPE)
    _flips_half(layer, inputs)
    on_transposed_input(lambda x: _flips_half(layer, x))
    works_in_place(layer, inputs, "The result is a copy. Write into x, and return x.")
    draws_anew(layer, 0.5)
    behaves_like_a_builtin(layer)
    holds_at_most(layer, 0, "What would let backward draw the same signs again?")


def _flips_half(layer: Layer, inputs: Tensor) -> None:
    leaf, x = writable(inputs)
    y = layer(x)
    require_tensor(y, inputs.shape)
    signs = (y.detach() * inputs).sign()
    require_close(y, inputs * signs, "Each value must come out as x or as −x.")
    flipped = share(signs < 0)
    hint = f"It flips about {flipped:.0%} of the signs, and should flip half."
    require(abs(flipped - 0.5) < CHANCE, hint, values({"x": inputs, "yours": y}))
    torch.rand(1)  # as a later layer would
    stream = torch.get_rng_state()
    x.backward(weights_like(x))
    hint = "Backward must flip the same signs as forward. Is x written, and marked dirty?"
    require_close(leaf.grad, weights_like(x) * signs, hint)
    hint = "Backward moved PyTorch's random stream. Use a `torch.Generator` of your own."
    require_close(torch.rand(8), torch.rand(8, generator=torch.Generator().set_state(stream)), hint)


def eight_sines(answer: Any) -> None:
    def reference(x: Tensor) -> Tensor:
        for _ in range(8):
            x = x.sin()
        return x

    same_function(answer, reference, wrong_gradient=_WRONG_GRADIENT)
    behaves_like_a_builtin(answer)
    holds_at_most(answer, 32, "One tensor is enough to compute all the others again.")


def run_it_backwards(answer: Any) -> None:
    def reference(x: Tensor) -> Tensor:
        a, b = x.chunk(2)
        a = a + b.sin()
        return torch.cat([a, b + a.sin()])

    _in_place_function(answer, reference, 0, "Undo the two lines, last one first.")


def _in_place_function(answer: Any, reference: Layer, bits: int, hint: str) -> None:
    layer = apply_of(answer)
    same_function_in_place(layer, reference, [(6,), (10, 3), (4, 8, 2)], _WRONG_GRADIENT)
    behaves_like_a_builtin(layer)
    holds_at_most(layer, bits, hint)
