"""`with lean():` round a forward pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from fusedlab.observe import internals
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.patches import fast_paths_kept
from fusedlab.recompute.mode import LeanMode
from fusedlab.recompute.report import LeanReport


def lean() -> AbstractContextManager[LeanReport]:
    """Hold less for backward, with the same outputs and gradients, dropout's masks apart.

    Put it round the forward pass, like autocast. Backward may run inside or outside. The report is
    filled when the block ends, or when a backward inside it begins.
    """
    return _Idle() if torch.compiler.is_compiling() else _leaning()


class _Idle:
    """The compiler crashes on a graph break inside `nullcontext(report)`."""

    def __enter__(self) -> LeanReport:
        return LeanReport()

    def __exit__(self, *_: object) -> None:
        return None


@interrupt_safe
def _leaning() -> Iterator[LeanReport]:
    report = LeanReport()
    mode = LeanMode(report)
    with fast_paths_kept:
        internals.swap_mode_stack(lambda modes: [*modes, mode])
        try:
            yield report
        finally:
            internals.swap_mode_stack(lambda modes: [each for each in modes if each is not mode])
            mode.finish()
