"""What a kernel can reach during one step: its elements, its bits and its random numbers."""

from typing import Any

from fusedlab.ops.cpu.maths import where
from fusedlab.ops.cpu.simd import (
    BIT,
    F16,
    F32,
    F64,
    I16,
    I32,
    I64,
    Vector,
    constant,
    load,
    prefetch,
    splat,
)
from fusedlab.ops.philox import philox

LANES = 64
COUNTERS = LANES // 8
# x86 shuffles are cheap within 128 bits. With the counters in this order, they need no other kind.
_COUNTER_IN_LANE = [0, 2, 1, 3, 4, 6, 5, 7]
AHEAD = 2048  # bytes. A step is too long for the processor to reach the next ones' loads itself.

_STORED = {"float16": (F16, 2), "bfloat16": (I16, 2), "float32": (F32, 4), "float64": (F64, 8)}


class Step:
    """Elements `at` to `at + LANES` of a kernel's operands, as float32 or float64 vectors."""

    def __init__(self, builder: Any, arguments: dict[str, Any], at: Any, dtype: str, noise: str):
        self._builder, self._arguments, self._at = builder, arguments, at
        self._dtype, self._noise = dtype, noise
        numbers = [
            splat(builder, arguments[name], LANES) for name in ("scale", "unscale", "a", "b")
        ]
        if dtype != "float64":
            numbers = [number.convert("fptrunc", F32) for number in numbers]
        self.scale, self.unscale, self.a, self.b = numbers

    def read(self, operand: str) -> Vector:
        x = load(self._builder, self._elements(operand), _STORED[self._dtype][0], LANES)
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
        # Not a cast from 64 bits to 64 flags, which LLVM does one bit at a time for NEON.
        words = load(self._builder, self._address("saved", 1), I32, LANES // 32)
        own_word = words.shuffle(words, [lane // 32 for lane in range(LANES)])
        own_bit = constant(self._builder, I32, [1 << lane % 32 for lane in range(LANES)])
        return (own_word & own_bit) == own_bit

    def write_bits(self, flags: Vector) -> None:
        # With no address, nobody will run backward.
        with self._builder.if_then(
            self._builder.icmp_unsigned("!=", self._arguments["saved"], I64(0))
        ):
            flags.reinterpret(I64, 1).store(self._address("saved", 1))

    def keep(self) -> Vector:
        """True where dropout keeps the element."""
        builder = self._builder
        if self._noise == "none":
            return splat(builder, BIT(1), LANES)
        if self._noise == "channel":
            draws = load(builder, self._address("draws", 16), I16, LANES)
        else:
            draws = self.draws()
        # A threshold lies in 1 to 65536, so one less fits in 16 bits.
        highest_dropped = builder.trunc(builder.sub(self._arguments["threshold"], I64(1)), I16)
        return draws > splat(builder, highest_dropped, LANES)

    def draws(self) -> Vector:
        """16 random bits an element."""
        builder = self._builder
        first = builder.lshr(builder.add(self._arguments["first"], self._at), I64(3))
        low = splat(builder, first, COUNTERS) + constant(builder, I64, _COUNTER_IN_LANE)
        high = splat(builder, builder.lshr(first, I64(32)), COUNTERS)  # a step never carries
        seed = splat(builder, self._arguments["seed"], COUNTERS)
        w0, w1, w2, w3 = (
            w.convert("trunc", I32) for w in philox((low, high, 0, 0), (seed, seed >> 32))
        )
        # Shuffled together. LLVM would fold a shift into Philox's multiply, which NEON then lacks.
        both = range(2 * COUNTERS)
        lanes = [_COUNTER_IN_LANE.index(counter) for counter in range(COUNTERS)]
        picks = [lane + word * COUNTERS for lane in lanes for word in range(4)]
        return w0.shuffle(w1, both).shuffle(w2.shuffle(w3, both), picks).reinterpret(I16, LANES)

    def write_draws(self) -> None:
        self.draws().store(self._address("target", 16))

    def _elements(self, operand: str) -> Any:
        size = _STORED[self._dtype][1]
        address = self._address(operand, 8 * size)
        for line in range(AHEAD, AHEAD + LANES * size, 64):
            prefetch(self._builder, self._builder.add(address, I64(line)))
        return address

    def _address(self, operand: str, bits_per_element: int) -> Any:
        builder = self._builder
        offset = builder.mul(builder.lshr(self._at, I64(3)), I64(bits_per_element))
        return builder.add(self._arguments[operand], offset)
