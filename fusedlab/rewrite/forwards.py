"""The `forward` that `fuse` gives each module of a pair. Pickles name these, so they must not move.

Each computes what its module did before, and writes where it did. Only what it saves is less.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.functional import act_dropout
from fusedlab.ops.backends import lacks_kernel
from fusedlab.ops.checks import DTYPES, write_refusal
from fusedlab.ops.recipe import make_recipe


def dropout(module: Any, input: Tensor) -> Tensor:
    """Saves one bit an element, where PyTorch saves a byte or a whole float."""
    if module.training and 0 < module.p < 1 and _suits_kernel(input, module.inplace):
        return act_dropout(input, "identity", module.p, inplace=module.inplace)
    return nn.Dropout.forward(module, input)


def activation(module: Any, is_overwritten: bool, input: Tensor) -> Tensor:
    """Saves one bit an element if that will do. An in-place dropout makes `is_overwritten`."""
    stock, inplace = type(module).forward, getattr(module, "inplace", False)
    # A trace is checked with gradients off, and has to come out the same.
    if not (torch.jit.is_tracing() or (torch.is_grad_enabled() and input.requires_grad)):
        return stock(module, input)
    if needs_one_bit(module) and _suits_kernel(input, inplace):
        return act_dropout(input, module, 0.0, inplace=inplace)
    if not is_overwritten:
        return stock(module, input)
    # Backward may need the output, so the dropout gets a copy of it.
    return input.copy_(stock(module, input.clone())) if inplace else stock(module, input).clone()


def needs_one_bit(activation: nn.Module) -> bool:
    return make_recipe(activation, 0.0).rule.saves == "bit"


def _suits_kernel(x: Tensor, inplace: bool) -> bool:
    """Whatever does not goes to PyTorch's own op, to get its result or its error."""
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    if not is_dense or x.dtype not in DTYPES or hasattr(x, "__tensor_flatten__"):  # as DTensor has
        return False
    if torch.jit.is_tracing():  # a trace with a Python op in it cannot be saved
        return False
    return not lacks_kernel(x) and not (inplace and write_refusal(x))
