"""Philox4x32, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011).

Its output is a pure function of a counter and a seed. Any thread can therefore draw any part of a
mask, and backward can draw it again. Element 8i + j gets the j-th 16 bits of counter i.
"""

from collections.abc import Callable

from fusedlab.ops.primitives import Value

ROUNDS = 7  # the fewest with which its authors saw it pass TestU01's BigCrush
LOW_32 = 0xFFFFFFFF

Words = tuple[Value, ...]
Multiply = Callable[[Value, int], tuple[Value, Value]]  # gives the product's high and low word


def philox(counter: Words, key: Words, rounds: int = ROUNDS) -> list[Value]:
    """Return four 32-bit words. Works on Python ints and on 64-bit tensors."""
    for index in range(rounds):
        counter = one_round(counter, key, index, _multiply)
    return [word & LOW_32 for word in counter]


def one_round(words: Words, key: Words, index: int, multiply: Multiply) -> Words:
    c0, c1, c2, c3 = words
    k0, k1 = key[0] + (index * 0x9E3779B9 & LOW_32), key[1] + (index * 0xBB67AE85 & LOW_32)
    (high0, low0), (high2, low2) = multiply(c0, 0xD2511F53), multiply(c2, 0xCD9E8D57)
    return high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0


def _multiply(word: Value, factor: int) -> tuple[Value, Value]:
    product = (word & LOW_32) * factor  # only here do the bits above the low 32 matter
    return product >> 32, product


def random_words(counter: Value, seed: Value) -> list[Value]:
    """The four words of a 64-bit counter under a 64-bit seed."""
    return philox((counter, counter >> 32, 0, 0), (seed, seed >> 32))
