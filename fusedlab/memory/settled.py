"""`measure` for one step in the middle of a run: the second, when the optimizer has its state."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from fusedlab.memory import profiler
from fusedlab.memory.growth import GrowthListener, GrowthRecorder
from fusedlab.memory.measure import MemoryReport, measuring
from fusedlab.memory.sites import Site
from fusedlab.observe.patches import Patches


class SettledStep(GrowthListener):
    """From the end of an optimizer's step to the end of its next.

    With no optimizer, from one call of a model to the next call from that place.
    """

    def __init__(self, recorder: GrowthRecorder, root: FrameType) -> None:
        self.report: MemoryReport | None = None
        self.has_optimizer = False
        self._recorder, self._root = recorder, root
        self._began_with: int | None = None  # by id, which keeps no optimizer alive
        self._is_training = self._is_due = self._is_complete = self._has_profiler = False
        self._is_starting = False
        self._running: ExitStack | None = None
        self._reports: list[MemoryReport] = []
        self.patches = Patches(
            [
                ("torch.optim:Optimizer", "__init__", self._optimizer_is_made, None),
                ("torch.autograd.profiler:profile", "__init__", self._profiler_is_made, None),
            ]
        )

    def step_ended(self, risen: list[Site], by: Optimizer | Site | None) -> None:
        is_training = isinstance(by, Optimizer)
        if by is None:
            return
        if (is_training and not self._is_training) or not (self._began_with or self.has_optimizer):
            self._began_with, self._is_training, self._is_due = id(by), is_training, True
            self._is_complete = False
        elif id(by) == self._began_with:
            self._is_complete = True

    def between_calls(self) -> None:
        if self._is_due or self._is_complete:
            self.stop()
        if self._is_due and not (self._has_profiler or profiler.is_running()):
            with ExitStack() as stack:
                held = [(each, live.is_saved) for each, live in self._recorder.storages.items()]
                self._is_starting = True
                self._reports = stack.enter_context(measuring(self._root, held))
                self._running = stack.pop_all()
        self._is_due = self._is_starting = False

    def stop(self) -> None:
        if self._running:
            profiler.ignoring_open_ranges(self._stop)

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running and self._is_complete:
            with suppress(profiler.NothingAllocated):
                running.close()
                (self.report,) = self._reports
        elif running:  # a part of a step is no step
            running.__exit__(GeneratorExit, GeneratorExit(), None)

    def _optimizer_is_made(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.has_optimizer = True
        original(*args, **kwargs)

    def _profiler_is_made(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Only one can run, and the program's own comes first."""
        if not self._is_starting:  # or it is ours
            self._has_profiler = True
            self.stop()
        original(*args, **kwargs)
