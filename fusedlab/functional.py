"""The fused ops as functions, shaped like `torch.nn.functional`."""

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from fusedlab.ops.dispatch import apply
from fusedlab.ops.spec import check_tensor, make_spec
from fusedlab.ops.zonotope import relax

__all__ = ["act_dropout", "partial_activation", "relu_dropout", "zonotope_relu"]


def relu_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """ReLU, then dropout, in one pass that saves one bit an element for backward."""
    return act_dropout(input, "relu", p, training, inplace)


def act_dropout(
    input: Tensor,
    activation: str | nn.Module,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    channelwise: bool = False,
    save: str = "auto",
) -> Tensor:
    """An activation, then dropout, in one pass.

    Args:
        input: A floating point tensor with any shape and strides.
        activation: A name such as "leaky_relu", or a module such as `nn.LeakyReLU(0.2)`.
        p: The probability that an element is dropped.
        training: If false, apply the activation alone.
        inplace: Overwrite `input` and return it. GELU, SiLU and Hardswish need their input in
            backward, so for them this costs a copy.
        channelwise: Drop whole channels of an (N, C, ...) tensor, as `nn.Dropout2d` does.
        save: With "output", ReLU and leaky ReLU save their output in place of one bit an element.
            That is free where the next layer saves it too, but it may not be overwritten later.
    """
    if has_torch_function_unary(input):  # lets torch.fx and subclasses see one op
        arguments = (input, activation, p, training, inplace)
        return handle_torch_function(
            act_dropout, (input,), *arguments, channelwise=channelwise, save=save
        )
    check_tensor(input)
    spec = make_spec(activation, p, save, inplace, channelwise)
    if channelwise and input.dim() < 2:
        raise ValueError(
            f"channelwise dropout needs an (N, C, ...) input, but got shape {tuple(input.shape)}"
        )
    if not training:
        spec = make_spec(activation, 0.0, save, inplace, channelwise)
    return apply(input, spec)


def partial_activation(
    input: Tensor,
    activation: str | nn.Module,
    length: int,
    *,
    start: int = 0,
    dim: int = 1,
    inplace: bool = False,
) -> Tensor:
    """Activate `input.narrow(dim, start, length)` and pass the rest through unchanged."""
    if has_torch_function_unary(input):
        arguments = (input, activation, length)
        return handle_torch_function(
            partial_activation, (input,), *arguments, start=start, dim=dim, inplace=inplace
        )
    check_tensor(input)
    size = input.size(dim)
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise ValueError(
            f"start {start} and length {length} do not fit dimension {dim}, whose size is {size}"
        )
    return apply(input, make_spec(activation, 0.0, inplace=inplace, window=(dim, first, length)))


def zonotope_relu(zonotope: Tensor, slopes: Tensor) -> Tensor:
    """Bound ReLU over a zonotope, with one differentiable slope a row.

    A row of the (..., n, m) input is a centre and its error terms. A row that is never positive
    becomes zero, and one that is never negative stays. Any other row i is multiplied by
    `slopes[i]` and gains an error term in column m + i, so the result is (..., n, m + n).
    """
    if has_torch_function_unary(zonotope):
        return handle_torch_function(zonotope_relu, (zonotope,), zonotope, slopes)
    check_tensor(zonotope)
    check_tensor(slopes)
    if zonotope.dim() < 2 or zonotope.size(-1) == 0:
        raise ValueError(
            f"a zonotope has shape (..., rows, 1 + error terms), but got {tuple(zonotope.shape)}"
        )
    if slopes.shape not in (zonotope.shape[-2:-1], zonotope.shape[:-1]):
        raise ValueError(
            f"need one slope for each of {zonotope.size(-2)} rows, "
            f"but slopes has shape {tuple(slopes.shape)}"
        )
    return relax(zonotope, slopes.to(zonotope.dtype))
