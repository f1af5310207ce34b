"""The formulas' primitives on SIMD vectors.

libm works on one number at a time, so these are polynomials, accurate to a few units in the last
place.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from fusedlab.ops.cpu.simd import F64, I32, I64, Vector

_LN2_HIGH = 0.693145751953125  # so few bits that a whole multiple of it is exact
_LN2_LOW = 1.4286068203094173e-06


def where(condition: Vector, chosen: Vector | float, otherwise: Vector | float) -> Vector:
    model = chosen if isinstance(chosen, Vector) else otherwise
    if not isinstance(model, Vector):
        raise TypeError("one branch of where() must be a value, to give the result its type")
    values = (model.like(chosen).value, model.like(otherwise).value)
    return model.wrap(model.builder.select(condition.value, *values))


def absolute(x: Vector) -> Vector:
    return (_bits(x) << 1 >> 1).reinterpret(x.kind)


def signbit(x: Vector) -> Vector:
    return _bits(x) >= 1 << (_bits(x).kind.width - 1)


def exp(x: Vector) -> Vector:
    power, rest = _split_exp(x)
    return power * rest + power


def expm1(x: Vector) -> Vector:
    power, rest = _split_exp(x)
    return power * rest + (power - 1.0)


def sigmoid(x: Vector) -> Vector:
    # The smaller tail, so that exp cannot overflow.
    small = exp(-absolute(x))
    return where(x < 0.0, small, 1.0) / (1.0 + small)


def tanh(x: Vector) -> Vector:
    shrink = expm1(absolute(x) * -2.0)
    ratio = shrink / (shrink + 2.0)
    return where(x < 0.0, ratio, 0.0 - ratio)


def normal_cdf(x: Vector) -> Vector:
    degree, reach = (19, 9.0) if x.kind == F64 else (8, 6.0)
    size = absolute(x)
    t = 1.0 / (where(size > reach, reach, size) * 0.25 + 1.0)
    lowest = 1.0 / (reach * 0.25 + 1.0)
    centred = t * (2.0 / (1.0 - lowest)) - (1.0 + lowest) / (1.0 - lowest)
    tail = _horner(centred, _tail_factor(degree, lowest)) * exp(x * x * -0.5)
    return where(x < 0.0, tail, 1.0 - tail)


@functools.cache
def _tail_factor(degree: int, lowest: float) -> list[float]:
    """Fit P(X > x) * exp(x**2 / 2), which is smooth in t = 1 / (1 + x / 4)."""

    def factor(t: float) -> float:
        x = 4.0 / t - 4.0
        return 0.5 * math.erfc(x / math.sqrt(2.0)) * math.exp(x * x / 2.0)

    fit = Chebyshev.interpolate(np.vectorize(factor), degree, domain=[lowest, 1.0])
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(fit.coef)]


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """Return 2**k and e**r - 1, where x = k ln 2 + r. 2**k is 0 or inf beyond the normal range."""
    mantissa, bias, terms = (52, 1023, 13) if x.kind == F64 else (23, 127, 7)
    low, high = -bias * math.log(2.0), (bias + 1) * math.log(2.0)
    x = where(x < low, low, x)
    x = where(x > high, high, x)
    # Adding this constant rounds to a whole number, and leaves k + bias in the lowest bits.
    shifter = 1.5 * 2.0**mantissa + bias
    shifted = x * math.log2(math.e) + shifter
    k = shifted - shifter
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    rest = _horner(r, [1.0 / math.factorial(n) for n in range(1, terms + 1)]) * r
    return (_bits(shifted) << mantissa).reinterpret(x.kind), rest


def _horner(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _bits(x: Vector) -> Vector:
    return x.reinterpret(I64 if x.kind == F64 else I32)
