"""The `forward` that `fuse` gives each module of a pair. Pickles name these, so they must not move.

Each computes what its module did before, and writes where it did, but saves less for backward.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.functional import act_dropout
from fusedlab.ops.backends import lacks_kernel
from fusedlab.ops.dispatch import why_not_writable
from fusedlab.ops.layout import is_dense
from fusedlab.ops.spec import DTYPES, make_spec


def dropout(module: Any, input: Tensor) -> Tensor:
    """A dropout's forward that saves one bit an element, where PyTorch saves a byte or a float."""
    if module.training and 0 < module.p < 1 and _suits_kernel(input, module.inplace):
        return act_dropout(input, "identity", module.p, inplace=module.inplace)
    return nn.Dropout.forward(module, input)


def activation(module: Any, is_overwritten: bool, input: Tensor) -> Tensor:
    """An activation's forward that saves one bit an element if it can.

    `is_overwritten` says that an in-place dropout follows.
    """
    stock, inplace = type(module).forward, getattr(module, "inplace", False)
    # A trace is checked with gradients off, and must record the same ops then.
    if not (torch.jit.is_tracing() or (torch.is_grad_enabled() and input.requires_grad)):
        return stock(module, input)
    if needs_one_bit(module) and _suits_kernel(input, inplace):
        return act_dropout(input, module, 0.0, inplace=inplace)
    if not is_overwritten:
        return stock(module, input)
    # Backward may need the output, so the dropout gets a copy of it.
    return input.copy_(stock(module, input.clone())) if inplace else stock(module, input).clone()


def needs_one_bit(activation: nn.Module) -> bool:
    return make_spec(activation, 0.0).rule.saves == "bit"


def _suits_kernel(x: Tensor, inplace: bool) -> bool:
    """Whether our kernel takes x. If not, PyTorch's own op gives the usual result or error."""
    if not (isinstance(x, Tensor) and is_dense(x) and x.dtype in DTYPES):
        return False
    if hasattr(x, "__tensor_flatten__"):  # a subclass that wraps other tensors, such as DTensor
        return False
    if torch.jit.is_tracing():  # a trace with a Python op in it cannot be saved
        return False
    return not lacks_kernel(x) and not (inplace and why_not_writable(x))
