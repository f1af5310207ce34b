"""Philox4x32, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011).

Its output is a pure function of a counter and a seed. Any thread can therefore draw any part of a
mask, and backward can draw it again. Element 8i + j gets the j-th 16 bits of counter i.
"""

from fusedlab.ops.primitives import Value

ROUNDS = 7  # the fewest with which its authors saw it pass TestU01's BigCrush
LOW_32 = 0xFFFFFFFF


def philox(
    counter: tuple[Value, ...], key: tuple[Value, Value], rounds: int = ROUNDS
) -> list[Value]:
    """Return four 32-bit words. Works on Python ints and on 64-bit tensors or SIMD vectors."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(rounds):
        # Upper halves hold leftovers. Only the multiplies would notice, so only they mask them.
        left, right = (c0 & LOW_32) * 0xD2511F53, (c2 & LOW_32) * 0xCD9E8D57
        c0, c1, c2, c3 = (right >> 32) ^ c1 ^ k0, right, (left >> 32) ^ c3 ^ k1, left
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [word & LOW_32 for word in (c0, c1, c2, c3)]


def random_words(counter: Value, seed: Value) -> list[Value]:
    """The four words of a 64-bit counter under a 64-bit seed."""
    return philox((counter, counter >> 32, 0, 0), (seed, seed >> 32))
