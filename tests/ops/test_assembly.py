"""No step of a CPU kernel falls back on handling its 64 elements one at a time."""

import itertools
import re

import pytest

from fusedlab.ops.cpu.simd import I64, LANES, splat
from fusedlab.ops.cpu.step import Step
from fusedlab.ops.recipe import RULES
from tests.ops.assembly import PROCESSORS, loop_of, scalar_work

# Every rule, and every pair of a dtype and a kind of noise. All their products would take minutes.
PAIRS = itertools.product(
    ["float32", "bfloat16", "float16", "float64"], ["element", "channel", "none"]
)
VARIANTS = [(rule, *pair) for rule, pair in zip(RULES, itertools.cycle(PAIRS))]
VARIANTS += [("relu", "float32", "element"), ("leaky_relu", "float32", "element")]
LIMIT = LANES // 2  # counting and addressing need less, and any work by the lane needs more


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_no_step_is_scalarised(processor, direction):
    for variant in VARIANTS:
        found = scalar_work(processor, loop_of(processor, direction, *variant))
        assert len(found) < LIMIT, (variant, found)


def test_a_scalarised_step_would_show(monkeypatch):
    keep = Step.keep

    def with_a_flag_spread_over_the_lanes(step):
        flag = step._builder.icmp_unsigned("<", step._arguments["threshold"], I64(65536))
        return keep(step) & splat(step._builder, flag, LANES)

    monkeypatch.setattr(Step, "keep", with_a_flag_spread_over_the_lanes)
    assert (
        len(scalar_work("avx2", loop_of("avx2", "forward", "relu", "float32", "element"))) > LIMIT
    )


def test_spilled_registers_are_aligned():
    """Or some would straddle cache lines, according to where the stack happens to lie."""
    loop = loop_of("avx2", "forward", "leaky_relu", "float32", "element")
    on_the_stack = [line for line in loop if re.match(r"vmov.*ymm.*", line) and "(%rsp)" in line]
    assert on_the_stack
    assert all(line.startswith(("vmovaps", "vmovdqa")) for line in on_the_stack)
