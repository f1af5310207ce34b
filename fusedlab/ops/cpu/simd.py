"""SIMD vectors with Python's operators. Using one emits LLVM code; it computes nothing yet.

LLVM's auto-vectoriser gives up on Philox, bit packing and bfloat16. Explicit vectors keep a whole
step in registers, and LLVM still splits them to fit the processor: AVX-512, AVX2 or NEON.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

LANES = 64  # elements in one step of a kernel
BIT, I16, I32, I64 = (ir.IntType(width) for width in (1, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def _arithmetic(on_floats: str, on_ints: str, swap: bool = False) -> Callable[..., "Vector"]:
    def operator(self: "Vector", other: Any) -> "Vector":
        left, right = self.value, self.like(other).value
        if swap:
            left, right = right, left
        if self.is_float:  # "contract" allows fused multiply-adds, and nothing that harms NaN
            return self.wrap(getattr(self.builder, on_floats)(left, right, flags=["contract"]))
        return self.wrap(getattr(self.builder, on_ints)(left, right))

    return operator


def _comparison(symbol: str) -> Callable[..., "Vector"]:
    def operator(self: "Vector", other: Any) -> "Vector":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_unsigned
        return self.wrap(compare(symbol, self.value, self.like(other).value))

    return operator


@dataclass(eq=False)
class Vector:
    """Floats, unsigned integers or flags, in as many lanes as its LLVM type says."""

    builder: Any
    value: Any

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__ = _comparison("==")  # type: ignore[assignment]

    def __invert__(self) -> "Vector":
        return self ^ -1

    def __neg__(self) -> "Vector":
        return self * -1.0

    @property
    def kind(self) -> Any:
        return self.value.type.element

    @property
    def lanes(self) -> int:
        return self.value.type.count

    @property
    def is_float(self) -> bool:
        return not isinstance(self.kind, ir.IntType)

    def wrap(self, value: Any) -> "Vector":
        return Vector(self.builder, value)

    def like(self, other: Any) -> "Vector":
        """`other` as a vector of this type, if it is a Python number."""
        if isinstance(other, Vector):
            return other
        return self.wrap(ir.Constant(self.value.type, [self.kind(other)] * self.lanes))

    def convert(self, instruction: str, kind: Any) -> "Vector":
        """Change each lane's type with an LLVM cast such as "zext" or "fptrunc"."""
        cast = getattr(self.builder, instruction)
        return self.wrap(cast(self.value, ir.VectorType(kind, self.lanes)))

    def reinterpret(self, kind: Any, lanes: int | None = None) -> "Vector":
        return self.wrap(self.builder.bitcast(self.value, ir.VectorType(kind, lanes or self.lanes)))

    def shuffle(self, other: "Vector", picks: Sequence[int]) -> "Vector":
        """Pick lanes from this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self.wrap(self.builder.shuffle_vector(self.value, other.value, mask))

    def store(self, address: Any) -> None:
        pointer = self.builder.inttoptr(address, self.value.type.as_pointer())
        self.builder.store(self.value, pointer, align=1)


def constant(builder: Any, kind: Any, numbers: list[int]) -> Vector:
    return Vector(builder, ir.Constant(ir.VectorType(kind, len(numbers)), numbers))


def load(builder: Any, address: Any, kind: Any, lanes: int) -> Vector:
    pointer = builder.inttoptr(address, ir.VectorType(kind, lanes).as_pointer())
    return Vector(builder, builder.load(pointer, align=1))


def prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. The address need not be valid."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    intrinsic = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
    builder.call(intrinsic, [pointer, I32(0), I32(3), I32(1)])


def splat(builder: Any, scalar: Any, lanes: int) -> Vector:
    single = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
    vector = Vector(builder, builder.insert_element(single, scalar, I32(0)))
    return vector.shuffle(vector, [0] * lanes)
