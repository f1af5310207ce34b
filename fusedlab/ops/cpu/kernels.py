"""The two CPU kernels, each as one step of a loop over the elements.

1. A step handles 64 elements: 8 Philox counters and 8 bytes of saved bits.
2. This code runs once, when the kernel is compiled. Each operation on a `Vector` emits LLVM code.
3. Half precision is widened to float32 when it is read, and rounded once when it is written.
"""

from typing import Any

from llvmlite import ir

from fusedlab.ops.activations import Rule
from fusedlab.ops.cpu import primitives
from fusedlab.ops.cpu.primitives import where
from fusedlab.ops.cpu.simd import (
    BIT,
    F16,
    F32,
    F64,
    I16,
    I32,
    I64,
    LANES,
    Vector,
    constant,
    load,
    prefetch,
    splat,
)
from fusedlab.ops.primitives import rebind

CACHE_LINE = 64
# A step has so many instructions that the processor does not load the next steps' data by itself.
# The target is fetched furthest ahead, since a new tensor is seldom in any cache.
PREFETCH_BYTES = {"source": 2048, "saved": 2048, "target": 8192}

_STORED = {"float16": (F16, 2), "bfloat16": (I16, 2), "float32": (F32, 4), "float64": (F64, 8)}


def forward(step: "SimdStep", rule: Rule) -> None:
    x = step.read("source")
    keep = step.keep()
    if rule.bit is not None:
        bit = rebind(rule.bit, primitives)(x, step.a, step.b)
        bit = bit if rule.redraws else bit & keep
        step.write_bits(bit)
    if rule.is_gate:
        step.write("target", where(bit, x * step.scale, 0.0))
    else:
        y = rebind(rule.value, primitives)(x, step.a, step.b) * step.scale
        step.write("target", where(keep, y, 0.0))


def backward(step: "SimdStep", rule: Rule) -> None:
    g = step.read("source") * step.scale
    saved = step.read_bits() if rule.saves == "bit" else step.read("saved") * step.unscale
    result = rebind(rule.gradient, primitives)(g, saved, step.a, step.b)
    step.write("target", where(step.keep(), result, 0.0))


class SimdStep:
    """Reads and writes the `lanes` of the step that begins at element `at`."""

    def __init__(
        self, builder: Any, arguments: dict[str, Any], at: Any, lanes: range, dtype: str, draws: Any
    ) -> None:
        self._builder, self._arguments, self._at, self._lanes = builder, arguments, at, lanes
        self._dtype, self._draws = dtype, draws  # an address, or None to keep everything
        numbers = [self._splat(arguments[name]) for name in ("scale", "unscale", "a", "b")]
        if dtype != "float64":
            numbers = [number.convert("fptrunc", F32) for number in numbers]
        self.scale, self.unscale, self.a, self.b = numbers

    def read(self, operand: str) -> Vector:
        x = load(self._builder, self._elements(operand), _STORED[self._dtype][0], len(self._lanes))
        if self._dtype == "bfloat16":  # the upper half of a float32
            return (x.convert("zext", I32) << 16).reinterpret(F32)
        return x.convert("fpext", F32) if self._dtype == "float16" else x

    def write(self, operand: str, x: Vector) -> None:
        if self._dtype == "bfloat16":
            bits = x.reinterpret(I32)
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            x = where(x == x, nearest_even, 0x7FC0).convert("trunc", I16)
        elif self._dtype == "float16":
            x = x.convert("fptrunc", F16)
        x.store(self._elements(operand))

    def read_bits(self) -> Vector:
        # Not a cast from bits to flags, which LLVM does one bit at a time for NEON.
        words = load(self._builder, self._address("saved", 1), I32, LANES // 32)
        own_word = words.shuffle(words, [lane // 32 for lane in self._lanes])
        own_bit = constant(self._builder, I32, [1 << lane % 32 for lane in self._lanes])
        return (own_word & own_bit) == own_bit

    def write_bits(self, flags: Vector) -> None:
        builder, arguments = self._builder, self._arguments
        # Without an address, backward will not run, and the bits go to a scratch word.
        is_wanted = builder.icmp_unsigned("!=", arguments["saved"], I64(0))
        address = builder.select(is_wanted, self._address("saved", 1), arguments["scratch_bits"])
        flags.reinterpret(ir.IntType(flags.lanes), 1).store(self._first_lane(address, 1))

    def keep(self) -> Vector:
        """True where dropout keeps the element."""
        builder = self._builder
        if self._draws is None:
            return self._splat(BIT(1))
        draws = load(builder, self._first_lane(self._draws, 16), I16, len(self._lanes))
        # A threshold lies in 1 to 65536, so one less fits in 16 bits.
        highest_dropped = builder.sub(self._arguments["threshold"], I64(1))
        if draws.lanes == LANES:
            return draws > self._splat(builder.trunc(highest_dropped, I16))
        # AVX2 widens as it loads, and compares in one instruction if it sees no sign bit.
        positive = builder.and_(builder.trunc(highest_dropped, I32), I32(2**31 - 1))
        return draws.convert("zext", I32) > self._splat(positive)

    def _splat(self, scalar: Any) -> Vector:
        return splat(self._builder, scalar, len(self._lanes))

    def _elements(self, operand: str) -> Any:
        size = _STORED[self._dtype][1]
        address = self._address(operand, 8 * size)
        for lane in self._lanes:
            if lane * size % CACHE_LINE == 0:
                ahead = I64(PREFETCH_BYTES[operand] + lane * size)
                prefetch(self._builder, self._builder.add(address, ahead))
        return self._first_lane(address, 8 * size)

    def _first_lane(self, address: Any, bits_per_element: int) -> Any:
        return self._builder.add(address, I64(self._lanes.start * bits_per_element // 8))

    def _address(self, operand: str, bits_per_element: int) -> Any:
        builder = self._builder
        offset = builder.mul(builder.lshr(self._at, I64(3)), I64(bits_per_element))
        return builder.add(self._arguments[operand], offset)
