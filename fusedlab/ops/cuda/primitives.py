"""The formulas' primitives in Triton. They avoid libdevice, which Triton's interpreter lacks."""

import triton
import triton.language as tl


@triton.jit
def where(condition: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, chosen, otherwise)


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True) < 0


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    # Near 0, exp(x) - 1 cancels; there the Taylor series is short.
    terms: tl.constexpr = 12 if x.dtype == tl.float64 else 6
    series = x * (1.0 / terms) + 1.0
    for n in tl.static_range(terms - 1, 1, -1):
        series = series * x * (1.0 / n) + 1.0
    return tl.where(tl.abs(x) < 0.25, series * x, tl.exp(x) - 1.0)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    shrink = expm1(tl.abs(x) * -2.0)
    ratio = shrink / (shrink + 2.0)
    return tl.where(x < 0.0, ratio, -ratio)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return tl.erf(x * 0.7071067811865476) * 0.5 + 0.5
