"""Philox on SIMD vectors: 16 random bits for each element of a step.

1. A batch of 16 counters is computed at once, with one counter in each lane.
2. The lanes are reordered wherever that saves instructions. The numbers that are stored are still
   those of `philox.py`, in the elements' order.
3. Each batch is drawn one batch early, so that a step need not wait for Philox's multiplications.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fusedlab.ops.cpu.simd import I16, I32, I64, LANES, Vector, constant, splat
from fusedlab.ops.philox import LOW_32, ROUNDS, Words, one_round

# The counters of so many elements share their upper word. A kernel's call stays in one segment.
SEGMENT = 1 << 35
BATCH = 2 * LANES  # elements drawn together. With fewer, the processor waits on each multiply.
_COUNTERS = BATCH // 8
# `_multiply` swaps lanes in each round. From this order, the counters end up as `_rows` needs them.
_FOURS = (0, 8, 4, 12) if ROUNDS % 2 else (0, 4, 8, 12)
_COUNTER_IN_LANE = [four + one for one in range(4) for four in _FOURS]


def draw(builder: Any, arguments: dict[str, Any], at: Any, address: Any) -> None:
    """Store the numbers of the batch that begins `at` elements into the call."""
    first, upper = _words(builder, builder.lshr(arguments["first"], I64(3)))
    since, _ = _words(builder, builder.lshr(at, I64(3)))
    low = first + constant(builder, I32, _COUNTER_IN_LANE) + since
    # As three words are constant, LLVM takes part of the first three rounds out of the loop.
    words: Words = (low, upper, low.like(0), low.like(0))
    key = _words(builder, arguments["seed"])
    for index in range(ROUNDS):
        words = one_round(words, key, index, partial(_multiply, is_last=index == ROUNDS - 1))
    for index, row in enumerate(_rows(*words)):
        row.store(builder.add(address, I64(index * 4 * _COUNTERS)))


def _words(builder: Any, number: Any) -> tuple[Vector, Vector]:
    low, high = (builder.trunc(x, I32) for x in (number, builder.lshr(number, I64(32))))
    return splat(builder, low, _COUNTERS), splat(builder, high, _COUNTERS)


def _multiply(word: Vector, factor: int, *, is_last: bool) -> tuple[Vector, Vector]:
    """Return the products' high and low words.

    In the high words, the middle two of each four lanes are swapped, which is cheaper. They still
    meet the right lanes: Philox mixes them only with the previous round's low words, which are two
    swaps behind, and two swaps cancel. The last round swaps its low words too, so all four agree.
    """
    pairs = word.reinterpret(I64, _COUNTERS // 2)
    even, odd = ((x * factor).reinterpret(I32, _COUNTERS) for x in (pairs & LOW_32, pairs >> 32))
    low = _two_of_each(even, odd, (0, 2)) if is_last else word * factor
    return _two_of_each(even, odd, (1, 3)), low


def _rows(w0: Vector, w1: Vector, w2: Vector, w3: Vector) -> Iterator[Vector]:
    """Transpose. Row i has the four words of lane i, then of lanes i + 4, i + 8 and i + 12."""
    for half in ((0, 1), (2, 3)):
        front, back = _two_of_each(w0, w1, half), _two_of_each(w2, w3, half)
        yield _two_of_each(front, back, (0, 2))
        yield _two_of_each(front, back, (1, 3))


def _two_of_each(a: Vector, b: Vector, two: tuple[int, int]) -> Vector:
    """From each four lanes, pick these two of a's and then of b's. That is one instruction."""
    picks = [*two, *(_COUNTERS + lane for lane in two)]
    return a.shuffle(b, [start + pick for start in range(0, _COUNTERS, 4) for pick in picks])


class DrawsAhead:
    """Two batches on the stack: one that is being read, and the next one (rule 3)."""

    def __init__(self, builder: Any, arguments: dict[str, Any]) -> None:
        self._builder, self._arguments = builder, arguments
        space = builder.alloca(I16, 2 * BATCH)
        space.align = 64  # which aligns the frame, and with it the registers that are spilled
        self._two_batches = builder.ptrtoint(space, I64)
        self._draw(I64(0))

    def address(self, at: Any) -> Any:
        """Where this step's numbers are. Call it once for each step, in order."""
        builder = self._builder
        with builder.if_then(builder.icmp_unsigned("==", builder.urem(at, I64(BATCH)), I64(0))):
            self._draw(builder.add(at, I64(BATCH)))
        return self._slot(at)

    def _draw(self, at: Any) -> None:
        draw(self._builder, self._arguments, at, self._slot(at))

    def _slot(self, at: Any) -> Any:
        builder = self._builder
        return builder.add(self._two_batches, builder.mul(builder.urem(at, I64(2 * BATCH)), I64(2)))
