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
    LANES,
    Vector,
    constant,
    load,
    prefetch,
    splat,
)

AHEAD = 2048  # bytes. A step is too long for the processor to reach the next ones' loads itself.

_STORED = {"float16": (F16, 2), "bfloat16": (I16, 2), "float32": (F32, 4), "float64": (F64, 8)}


class Step:
    """Elements `at` to `at + LANES` of a kernel's operands, as float32 or float64 vectors."""

    def __init__(self, builder: Any, arguments: dict[str, Any], at: Any, dtype: str, draws: Any):
        self._builder, self._arguments, self._at = builder, arguments, at
        self._dtype, self._draws = dtype, draws  # an address, or None to keep everything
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
        if self._draws is None:
            return splat(builder, BIT(1), LANES)
        # A threshold lies in 1 to 65536, so one less fits in 16 bits.
        highest_dropped = builder.trunc(builder.sub(self._arguments["threshold"], I64(1)), I16)
        return load(builder, self._draws, I16, LANES) > splat(builder, highest_dropped, LANES)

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
