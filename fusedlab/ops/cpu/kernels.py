"""The two CPU kernels. A step handles 64 elements: 8 Philox counters and 8 saved bytes."""

from collections.abc import Callable

from fusedlab.ops import primitives
from fusedlab.ops.activations import Rule
from fusedlab.ops.cpu import maths
from fusedlab.ops.cpu.maths import where
from fusedlab.ops.cpu.simd import Vector
from fusedlab.ops.cpu.step import Step


def forward(step: Step, rule: Rule) -> None:
    x = step.read("source")
    keep = step.keep()
    if rule.bit is not None:
        bit = _on_vectors(rule.bit)(x, step.a, step.b)
        bit = bit if rule.redraws else bit & keep
        step.write_bits(bit)
    if rule.is_gate:
        step.write("target", where(bit, x * step.scale, 0.0))
    else:
        y = _on_vectors(rule.value)(x, step.a, step.b) * step.scale
        step.write("target", where(keep, y, 0.0))


def backward(step: Step, rule: Rule) -> None:
    g = step.read("source") * step.scale
    kept = step.read_bits() if rule.saves == "bit" else step.read("saved") * step.unscale
    result = _on_vectors(rule.gradient)(g, kept, step.a, step.b)
    step.write("target", where(step.keep(), result, 0.0))


def _on_vectors(formula: Callable[..., Vector]) -> Callable[..., Vector]:
    return primitives.rebind(formula, {name: getattr(maths, name) for name in primitives.NAMES})
