"""Whatever a program writes, it ends under `lean` as it does in stock: same error, or same bits."""

from collections import Counter
from contextlib import nullcontext

import pytest

import fusedlab
from tests.recompute.oracle import assert_same
from tests.recompute.programs import outcome

PROGRAMS = 300


@pytest.mark.parametrize("first", [0, PROGRAMS])
def test_random_programs_with_writes_end_as_in_stock(first):
    seen = Counter()
    for seed in range(first, first + PROGRAMS):
        expected, _ = outcome(seed, nullcontext)
        got, report = outcome(seed, fusedlab.lean)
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
    assert seen["version errors"] > PROGRAMS / 20
    assert seen["ran with something freed"] > PROGRAMS / 3
