"""Whatever a program writes, it ends under `lean` as it does in stock: same error, or same bits."""

import random
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest

import fusedlab
from tests.recompute.oracle import assert_same
from tests.recompute.programs import outcome

PROGRAMS = 300


@pytest.mark.parametrize("first", [0, PROGRAMS])
@pytest.mark.parametrize("has_budget", [False, True])
def test_random_programs_with_writes_end_as_in_stock(first, has_budget):
    seen = Counter()
    for seed in range(first, first + PROGRAMS):
        budget = max(random.Random(seed).randint(-4000, 6000), 0) if has_budget else None
        costly = 0.45 if has_budget else 0.2
        expected, _ = outcome(seed, nullcontext, costly)
        got, report = outcome(seed, partial(fusedlab.lean, budget), costly)
        if isinstance(expected, str) or isinstance(got, str):
            assert got == expected, f"seed {seed}"
            seen["version errors"] += expected.startswith("one of the variables")
        else:
            try:
                assert_same(got, expected)
            except AssertionError as error:
                error.add_note(f"seed {seed}")
                raise
            seen["ran with something freed"] += report.freed_bytes > 0
            seen["ran a matmul again"] += "linear" in report.freed
    assert seen["version errors"] > PROGRAMS / 20
    assert seen["ran with something freed"] > PROGRAMS / 3
    assert (seen["ran a matmul again"] > PROGRAMS / 8) == has_budget
