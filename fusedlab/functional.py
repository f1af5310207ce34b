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
    """ReLU, then dropout, in one pass that saves one bit an element for backward.

    Args:
        input: A floating point tensor with any shape and strides.
        p: The probability that an element is dropped.
        training: If false, apply ReLU alone.
        inplace: Overwrite `input` and return it.

    Returns:
        A tensor like `input`, whose kept elements are scaled by 1 / (1 - p). It may be overwritten
        later, since backward does not need it.

    Raises:
        TypeError: If `input` is not a dense floating point tensor, or `p` is not a number.
        ValueError: If `p` is not between 0 and 1.
        RuntimeError: If `inplace` is set and `input` may not be written, as for a leaf that
            requires grad. Nothing has been written then.

    Example:
        >>> import torch
        >>> from fusedlab.functional import relu_dropout
        >>> relu_dropout(torch.ones(1000), p=0.5).unique()
        tensor([0., 2.])
        >>> relu_dropout(torch.tensor([-1.0, 3.0]), training=False)
        tensor([0., 3.])
    """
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

    Returns:
        A tensor like `input`, whose kept elements are scaled by 1 / (1 - p).

    Raises:
        TypeError: If `input` is not a dense floating point tensor, or `activation` or `p` has the
            wrong type.
        ValueError: If the activation is unknown or cannot save what `save` asks for, if `p` is not
            between 0 and 1, or if `channelwise` is set and `input` has no channel dimension.
        RuntimeError: If `inplace` is set and `input` may not be written, as for a leaf that
            requires grad. Nothing has been written then.

    Example:
        >>> import torch
        >>> from fusedlab.functional import act_dropout
        >>> x = torch.full((1000,), -1.0)
        >>> y = act_dropout(x, torch.nn.LeakyReLU(0.25), p=0.5, inplace=True)
        >>> y is x, y.unique().tolist()
        (True, [-0.5, 0.0])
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
    """Activate `input.narrow(dim, start, length)` and pass the rest through unchanged.

    Args:
        input: A floating point tensor with any strides.
        activation: A name such as "tanh", or a module such as `nn.LeakyReLU(0.2)`.
        length: How many indices of `dim` to activate.
        start: The first of them. A negative one counts from the end.
        dim: The dimension to slice.
        inplace: Overwrite that slice of `input`, and return `input`.

    Returns:
        A tensor like `input`.

    Raises:
        TypeError: If `input` is not a dense floating point tensor, or `activation` is neither a
            name nor a module.
        ValueError: If the activation is unknown, or the slice does not fit.
        IndexError: If `input` has no dimension `dim`.
        RuntimeError: If `inplace` is set and `input` may not be written.

    Example:
        >>> import torch
        >>> from fusedlab.functional import partial_activation
        >>> partial_activation(-torch.ones(1, 4), "relu", 2, start=1)
        tensor([[-1.,  0.,  0., -1.]])
    """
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

    A row that is never positive becomes zero, and one that is never negative stays. Any other row
    i is multiplied by `slopes[i]`, and gains an error term in column m + i.

    Args:
        zonotope: A (..., n, m) tensor. Each row is a centre, followed by its error terms.
        slopes: An (n,) or (..., n) tensor. The bound is sound for any slopes.

    Returns:
        A (..., n, m + n) zonotope that contains the ReLU of every point of the input.

    Raises:
        TypeError: If an argument is not a floating point tensor.
        ValueError: If either argument has another shape, or m is 0.

    Example:
        >>> import torch
        >>> from fusedlab.functional import zonotope_relu
        >>> from_minus_one_to_one = torch.tensor([[0.0, 1.0]])
        >>> zonotope_relu(from_minus_one_to_one, torch.tensor([0.5])).tolist()
        [[0.25, 0.5, 0.25]]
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
