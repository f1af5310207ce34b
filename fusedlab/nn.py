"""The fused ops as modules, shaped like `torch.nn`."""

import torch
from torch import Tensor, nn

from fusedlab import functional
from fusedlab.ops.spec import make_spec

__all__ = ["ActDropout", "HalfReLU", "PartialActivation", "ReLUDropout", "ZonotopeReLU"]


class ActDropout(nn.Module):
    """An activation, then dropout, in one pass. See `functional.act_dropout`."""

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
    """ReLU, then dropout, in one pass that saves one bit an element for backward."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__("relu", p, inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


class PartialActivation(nn.Module):
    """An activation on one slice of the input. See `functional.partial_activation`."""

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
    """ReLU on the first C // 2 channels of an (N, C, ...) input."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        half = input.size(1) // 2
        return functional.partial_activation(input, "relu", half, inplace=self.inplace)

    def extra_repr(self) -> str:
        return f"inplace={self.inplace}"


class ZonotopeReLU(nn.Module):
    """ReLU on a zonotope, with learnable `slopes`. See `functional.zonotope_relu`."""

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
