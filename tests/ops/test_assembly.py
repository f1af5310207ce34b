"""A CPU kernel's code for each processor: right, and never one element at a time."""

import functools
import itertools
import re

import pytest
import torch

from fusedlab.ops.cpu import build, launch
from fusedlab.ops.cpu.kernels import SimdStep
from fusedlab.ops.cpu.simd import I64, LANES
from fusedlab.ops.spec import RULES
from tests.ops.assembly import PROCESSORS, loop_of, scalar_work
from tests.ops.oracle import MODULES, fused, mask_like, stock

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
    keep = SimdStep.keep

    def with_a_flag_spread_over_the_lanes(step):
        flag = step._builder.icmp_unsigned("<", step._arguments["threshold"], I64(65536))
        return keep(step) & step._splat(flag)

    monkeypatch.setattr(SimdStep, "keep", with_a_flag_spread_over_the_lanes)
    loop = loop_of("avx2", "forward", "relu_output", "float32", "element")
    assert len(scalar_work("avx2", loop)) > LIMIT


def test_spilled_registers_are_aligned():
    """Or some would straddle cache lines, according to where the stack happens to lie."""
    loop = loop_of("avx2", "forward", "leaky_relu", "float32", "element")
    on_the_stack = [line for line in loop if re.match(r"vmov.*ymm.*", line) and "(%rsp)" in line]
    assert on_the_stack
    assert all(line.startswith(("vmovaps", "vmovapd", "vmovdqa")) for line in on_the_stack)


@pytest.mark.parametrize("features", ["+avx2", "+avx2,+avx512f"])
@pytest.mark.parametrize("channelwise", [False, True])
def test_code_tuned_for_another_processor_gives_the_same_result(monkeypatch, features, channelwise):
    monkeypatch.setattr(build, "features", lambda: features)
    # Nothing may come from a cache, or be left in one.
    monkeypatch.setattr(build, "cached", lambda decorator, function, _: decorator()(function))
    monkeypatch.setattr(launch, "kernel", functools.cache(build.kernel.__wrapped__))
    monkeypatch.setattr(launch, "_contiguous_job", launch._contiguous_job.__wrapped__)
    x, grad = torch.randn(3, 7, 19, requires_grad=True), torch.randn(3, 7, 19)
    activation = MODULES["leaky_relu"]
    y = fused(x, activation, 0.3, channelwise=channelwise)
    keep = mask_like(x, 0.3, channelwise=channelwise)
    expected = [value.float() for value in stock(x, activation, 0.3, keep, grad)]
    torch.testing.assert_close([y, *torch.autograd.grad(y, x, grad)], expected)
