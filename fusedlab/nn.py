"""The fused ops as modules, shaped like `torch.nn`."""

import torch
from torch import Tensor, nn

from fusedlab import functional
from fusedlab.ops.spec import make_spec

__all__ = ["ActDropout", "HalfReLU", "PartialActivation", "ReLUDropout", "ZonotopeReLU"]


class ActDropout(nn.Module):
    """An activation, then dropout, in one pass. See `functional.act_dropout`.

    A call returns a tensor like its input. In evaluation mode it applies the activation alone.

    Args:
        activation: One of "identity", "relu", "relu6", "hardtanh", "leaky_relu", "elu", "selu",
            "sigmoid", "tanh", "gelu", "gelu_tanh", "silu" and "hardswish". Or PyTorch's module for
            one of them, such as `nn.LeakyReLU(0.2)`.
        p: The probability that an element is dropped.
        inplace: Overwrite the input and return it.
        channelwise: Drop whole channels of an (N, C, ...) input, as `nn.Dropout2d` does.
        save: With "output", ReLU and leaky ReLU save their output in place of one bit an element.

    Raises:
        TypeError: If `activation` or `p` has the wrong type.
        ValueError: If the activation is unknown or cannot save what `save` asks for, or if `p` is
            not between 0 and 1.

    Example:
        >>> import torch
        >>> from fusedlab.nn import ActDropout
        >>> layer = ActDropout("relu6", p=0.5)
        >>> layer(torch.full((1000,), 9.0)).unique().tolist()
        [0.0, 12.0]
    """

    def __init__(
        self,
        activation: str | nn.Module,
        p: float = 0.5,
        inplace: bool = False,
        *,
        channelwise: bool = False,
        save: str = "auto",
    ) -> None:
        super().__init__()
        make_spec(activation, p, save)  # fail here, not at the first batch
        self.activation = activation
        self.p = p
        self.inplace = inplace
        self.channelwise = channelwise
        self.save = save

    def forward(self, input: Tensor) -> Tensor:
        return functional.act_dropout(
            input,
            self.activation,
            self.p,
            self.training,
            self.inplace,
            channelwise=self.channelwise,
            save=self.save,
        )

    def extra_repr(self) -> str:
        settings = f"{_name(self.activation)}p={self.p}, inplace={self.inplace}"
        settings += ", channelwise=True" if self.channelwise else ""
        return settings + (f", save={self.save!r}" if self.save != "auto" else "")


class ReLUDropout(ActDropout):
    """ReLU, then dropout, in one pass that saves one bit an element for backward.

    A call returns a tensor like its input. In evaluation mode it applies ReLU alone.

    Args:
        p: The probability that an element is dropped.
        inplace: Overwrite the input and return it.

    Raises:
        TypeError: If `p` is not a number.
        ValueError: If `p` is not between 0 and 1.

    Example:
        >>> import torch
        >>> from fusedlab.nn import ReLUDropout
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), ReLUDropout(0.1, inplace=True))
        >>> output = model(torch.randn(4, 8))
        >>> output.grad_fn.saved_tensors[0].nbytes  # for 64 elements
        8
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__("relu", p, inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


class PartialActivation(nn.Module):
    """An activation on one slice of the input. See `functional.partial_activation`.

    A call returns a tensor like its input, which is unchanged outside the slice.

    Args:
        activation: A name such as "tanh", or a module such as `nn.LeakyReLU(0.2)`.
        length: How many indices of `dim` to activate.
        start: The first of them. A negative one counts from the end.
        dim: The dimension to slice.
        inplace: Overwrite that slice of the input, and return the input.

    Raises:
        TypeError: If `activation` is neither a name nor a module.
        ValueError: If the activation is unknown, or `length` is negative.

    Example:
        >>> import torch
        >>> from fusedlab.nn import PartialActivation
        >>> PartialActivation("relu", 1, start=-1)(-torch.ones(1, 3))
        tensor([[-1., -1.,  0.]])
    """

    def __init__(
        self,
        activation: str | nn.Module,
        length: int,
        *,
        start: int = 0,
        dim: int = 1,
        inplace: bool = False,
    ) -> None:
        super().__init__()
        make_spec(activation, 0.0)
        if length < 0:
            raise ValueError(f"length must not be negative, but got {length}")
        self.activation = activation
        self.length = length
        self.start = start
        self.dim = dim
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return functional.partial_activation(
            input,
            self.activation,
            self.length,
            start=self.start,
            dim=self.dim,
            inplace=self.inplace,
        )

    def extra_repr(self) -> str:
        window = f"length={self.length}, start={self.start}, dim={self.dim}"
        return f"{_name(self.activation)}{window}, inplace={self.inplace}"


class HalfReLU(nn.Module):
    """ReLU on the first C // 2 channels of an (N, C, ...) input.

    A call returns a tensor like its input, whose other channels are unchanged.

    Args:
        inplace: Overwrite those channels of the input, and return the input.

    Example:
        >>> import torch
        >>> from fusedlab.nn import HalfReLU
        >>> HalfReLU()(-torch.ones(1, 4))
        tensor([[ 0.,  0., -1., -1.]])
    """

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        half = input.size(1) // 2
        return functional.partial_activation(input, "relu", half, inplace=self.inplace)

    def extra_repr(self) -> str:
        return f"inplace={self.inplace}"


class ZonotopeReLU(nn.Module):
    """ReLU on a zonotope, with learnable `slopes`. See `functional.zonotope_relu`.

    A call takes a (..., rows, m) zonotope, and returns a (..., rows, m + rows) one.

    Args:
        rows: The zonotope's number of rows. Each has its own slope, which starts at 0.5.

    Example:
        >>> import torch
        >>> from fusedlab.nn import ZonotopeReLU
        >>> ZonotopeReLU(5)(torch.randn(5, 3)).shape
        torch.Size([5, 8])
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.empty(rows))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.slopes, 0.5)

    def forward(self, zonotope: Tensor) -> Tensor:
        return functional.zonotope_relu(zonotope, self.slopes)

    def extra_repr(self) -> str:
        return f"rows={len(self.slopes)}"


def _name(activation: str | nn.Module) -> str:
    return f"{activation!r}, " if isinstance(activation, str) else ""  # a module prints as a child
