"""Check a caller's arguments, and turn them into the plain values that describe the call."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedlab.ops.activations import ACTIVATIONS, Rule
from fusedlab.ops.layout import Window

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
RULES = {name: row.rule for name, row in ACTIVATIONS.items()} | {
    f"{name}_output": row.output_rule for name, row in ACTIVATIONS.items() if row.output_rule
}


class Spec(NamedTuple):
    """One activation followed by one dropout."""

    activation: str  # a key of ACTIVATIONS
    rule_name: str  # a key of RULES
    a: float  # the activation's two arguments
    b: float
    p: float
    inplace: bool = False
    channelwise: bool = False
    window: Window = None

    @property
    def rule(self) -> Rule:
        return RULES[self.rule_name]

    @property
    def scale(self) -> float:
        return 1.0 / (1.0 - self.p) if self.p < 1.0 else 0.0

    @property
    def unscale(self) -> float:
        """Turns a saved output back into the activation's value."""
        rule = self.rule
        # A rule that reads the mask off the output needs its sign alone, and must not underflow.
        return 1.0 - self.p if rule.saves == "output" and rule.redraws else 1.0

    @property
    def threshold(self) -> int:
        """An element is kept when its 16 random bits are at least this."""
        return round(self.p * 65536)

    def out_of_place(self) -> "Spec":
        fields = (self.activation, self.rule_name, self.a, self.b, self.p)
        return Spec(*fields, False, self.channelwise, self.window)

    def stock_activation(self, x: Tensor, inplace: bool = False) -> Tensor:
        y = ACTIVATIONS[self.activation].stock(x, self.a, self.b, inplace)
        return x.copy_(y) if inplace and y is not x else y


def check_tensor(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, but got {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(
            "input must be a floating point tensor (float16, bfloat16, float32 or float64), "
            f"but got {x.dtype}"
        )


def make_spec(
    activation: str | nn.Module,
    p: float,
    save: str = "auto",
    inplace: bool = False,
    channelwise: bool = False,
    window: Window = None,
) -> Spec:
    """Raise TypeError or ValueError unless the arguments describe an op that we have."""
    # The cache needs constants: a module can change, and a window may have symbolic sizes.
    is_constant = type(activation) is str and type(p) is float and type(save) is str
    can_cache = is_constant and window is None and not torch.compiler.is_compiling()
    make = _make_spec_cached if can_cache else _make_spec
    return make(activation, p, save, bool(inplace), bool(channelwise), window)


def _make_spec(
    activation: str | nn.Module,
    p: float,
    save: str,
    inplace: bool,
    channelwise: bool,
    window: Window,
) -> Spec:
    if isinstance(p, (bool, str)) or p is None:
        raise TypeError(f"dropout probability p must be a number, but got {p!r}")
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"dropout probability p has to be between 0 and 1, but got {p}")
    name, a, b = _resolve(activation)
    row = ACTIVATIONS[name]
    if save not in ("auto", "output"):
        raise ValueError(f"save must be 'auto' or 'output', but got {save!r}")
    rule_name = name
    if save == "output" and row.rule.saves != "output":
        if row.output_rule is None:
            raise ValueError(f"save='output' is not available for {name}; use save='auto'")
        rule_name = f"{name}_output"
    if a < 0 and RULES[rule_name].saves == "output":
        raise ValueError(
            f"{name} with the negative argument {a} hides the input's sign, "
            "so its gradient cannot be computed from its output"
        )
    if torch.compiler.is_compiling():
        # dynamic=True makes floats symbolic, which a Function cannot take.
        a, b, p = (
            torch.fx.experimental.symbolic_shapes.guard_scalar(number) for number in (a, b, p)
        )
    return Spec(name, rule_name, a, b, float(p), inplace, channelwise, window)


_make_spec_cached = functools.lru_cache(maxsize=256)(_make_spec)


def _resolve(activation: str | nn.Module) -> tuple[str, float, float]:
    if not isinstance(activation, (str, nn.Module)):
        raise TypeError(
            "activation must be a name such as 'relu' or a module such as nn.ReLU(), "
            f"but got {activation!r}"
        )
    name = activation if isinstance(activation, str) else _name_of(activation)
    if name is None or name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
    row = ACTIVATIONS[name]
    if isinstance(activation, str) or row.arguments is None:
        return name, row.defaults[0], row.defaults[1]
    a, b = row.arguments(activation)
    return name, float(a), float(b)


def _name_of(module: nn.Module) -> str | None:
    """The table's name for a module. A subclass has none, as it may compute anything."""
    for name, row in ACTIVATIONS.items():
        if type(module) is row.module and (row.matches is None or row.matches(module)):
            return name
    return None
