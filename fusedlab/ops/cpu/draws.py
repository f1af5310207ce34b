"""Where a step finds its random numbers: 16 bits for each of its elements."""

from typing import Any

from fusedlab.ops.cpu.simd import I16, I32, I64, LANES, Vector, constant, splat
from fusedlab.ops.philox import philox

ERA = 1 << 35  # elements whose counters share their upper word. A kernel's call stays within one.
_COUNTERS = LANES // 8
# x86 shuffles are cheap within 128 bits. With the counters in this order, they need no other kind.
_COUNTER_IN_LANE = [0, 2, 1, 3, 4, 6, 5, 7]


def draws(builder: Any, arguments: dict[str, Any], at: Any) -> Vector:
    """Those of the step that begins `at` elements into the call."""
    first, since = (
        splat(builder, builder.lshr(element, I64(3)), _COUNTERS)
        for element in (arguments["first"], at)
    )
    low = first + constant(builder, I64, _COUNTER_IN_LANE) + since
    seed = splat(builder, arguments["seed"], _COUNTERS)
    # As the upper word is constant, LLVM takes part of the first three rounds out of the loop.
    words = philox((low, first >> 32, 0, 0), (seed, seed >> 32))
    w0, w1, w2, w3 = (word.convert("trunc", I32) for word in words)
    # Shuffled together. LLVM would fold a shift into Philox's multiply, which NEON then lacks.
    both = range(2 * _COUNTERS)
    lanes = [_COUNTER_IN_LANE.index(counter) for counter in range(_COUNTERS)]
    picks = [lane + word * _COUNTERS for lane in lanes for word in range(4)]
    return w0.shuffle(w1, both).shuffle(w2.shuffle(w3, both), picks).reinterpret(I16, LANES)


class DrawsAhead:
    """Draws a step early, so that a step's arithmetic need not wait for Philox's long chain."""

    def __init__(self, builder: Any, arguments: dict[str, Any]) -> None:
        self._builder, self._arguments = builder, arguments
        space = builder.alloca(I16, 2 * LANES)
        space.align = 64  # which aligns the frame, and with it the registers that are spilled
        self._two_steps = builder.ptrtoint(space, I64)
        self._draw(I64(0))

    def address(self, at: Any) -> Any:
        """Of this step's numbers. Ask once for each step, in order."""
        self._draw(self._builder.add(at, I64(LANES)))
        return self._slot(at)

    def _draw(self, at: Any) -> None:
        draws(self._builder, self._arguments, at).store(self._slot(at))

    def _slot(self, at: Any) -> Any:
        builder = self._builder
        return builder.add(self._two_steps, builder.mul(builder.and_(at, I64(LANES)), I64(2)))
