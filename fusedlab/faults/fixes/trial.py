"""One more run of the program, in a process that is thrown away afterwards."""

import os
import random
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer

from fusedlab.faults.data import Finding
from fusedlab.faults.fixes.snapshots import save_snapshots
from fusedlab.faults.fixes.source import Change
from fusedlab.faults.fixes.trace import Moment, Seen, Tracer
from fusedlab.faults.programs import Program
from fusedlab.faults.recorder import Recorder
from fusedlab.observe.calls import Interceptor, tensors_in
from fusedlab.observe.internals import never_compiled
from fusedlab.observe.patches import observing
from fusedlab.observe.places import Locator, Place
from fusedlab.observe.steps import after_each_step

_BUILT_AT = "fusedlab_built_at"  # an attribute, so that a deep copy of the module has it too


@dataclass(frozen=True)
class Plan:
    """With `snapshots` no save can be spoiled. Without, the run is recorded and ends at a fault."""

    changes: list[Change]
    snapshots: bool
    expected: list[Moment] | None  # the run ends where it differs from these, or where they do
    steps: int | None  # if nothing is expected, it ends after these steps,
    seconds: float  # or else at the first backward after this time
    patience: int  # the seconds that it may go without a backward


@dataclass
class Result:
    moments: list[Moment] = field(default_factory=list)
    differs_in: Seen | None = None
    finding: Finding | None = None
    writer_built_at: Place | None = None
    trouble: str | None = None  # why the run says nothing, such as an error of its own

    @property
    def passed(self) -> bool:
        return not (self.differs_in or self.finding or self.trouble)


class Trial:
    """It changes the process for good, and ends it through `leave`."""

    def __init__(self, program: Program, plan: Plan, leave: Callable[[Result], NoReturn]) -> None:
        self._program, self._plan, self._leave = program, plan, leave
        self._result = Result()
        self._tracer = Tracer(self._note)
        self._interceptor = Interceptor(self._tracer)
        self._blind_spots = [self._interceptor.blind_spots]
        self._locator = Locator()
        self._built_at: dict[object, Place | None] = {}
        self._steps, self._deadline, self._pid = 0, float("inf"), os.getpid()

    def run(self) -> NoReturn:
        _seed()
        signal.alarm(self._plan.patience)
        register_module_forward_hook(self._module_ran)
        self._note_where_modules_are_built()
        exit_now = os._exit
        os._exit = lambda status: self._end() if self._is_ours() else exit_now(status)
        with ExitStack() as stack:
            if self._plan.snapshots:
                save_snapshots()
            else:
                recorder = Recorder(sys._getframe())
                recorder.findings.on_new = self._found
                self._blind_spots.append(recorder.interceptor.blind_spots)
                stack.enter_context(recorder.recording())
            stack.enter_context(observing(self._interceptor))
            stack.enter_context(after_each_step(self._stepped))
            self._program.run({change.old.file: change.tree() for change in self._plan.changes})
            self._end()

    def _is_ours(self) -> bool:
        return os.getpid() == self._pid  # and not a DataLoader's worker

    def _end(self, seen: Seen = Seen.END) -> NoReturn:
        goes_on = seen is Seen.CUT or self._program.outlives_its_run
        names = tensors_in(self._program.namespace()) if goes_on else []
        self._interceptor.tell(self._tracer.see_state, seen, names)
        if unseen := [what for each in self._blind_spots for what in each]:
            self._result.trouble = f"could not see {unseen[0]}"
        self._leave(self._result)

    def _note(self, moment: Moment) -> None:
        moments, expected = self._result.moments, self._plan.expected
        if expected is not None and not moment.is_close(expected[len(moments)]):
            self._leave(Result(differs_in=expected[len(moments)].seen))
        moments.append(moment)
        if moment.seen is Seen.GRADIENTS:
            signal.alarm(self._plan.patience)
            self._deadline = min(self._deadline, time.monotonic() + self._plan.seconds)
        if self._is_over(moment.seen):
            self._end(Seen.CUT)

    def _is_over(self, seen: Seen) -> bool:
        if seen not in (Seen.GRADIENTS, Seen.STEP):
            return False
        if self._plan.expected is not None:
            return self._plan.expected[len(self._result.moments)].seen is Seen.CUT
        if self._plan.steps is not None and self._steps:  # it may have no optimizer
            return self._steps == self._plan.steps
        return time.monotonic() > self._deadline

    def _stepped(self, optimizer: Optimizer) -> None:
        self._steps += 1
        self._interceptor.tell(self._tracer.stepped, optimizer)

    def _found(self, finding: Finding) -> None:
        built_at = self._built_at.get(_call_site(finding.written_at))
        self._leave(Result(finding=finding, writer_built_at=built_at))

    @never_compiled(nor_callees=False)
    def _module_ran(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._interceptor.tell(self._tracer.module_ran, module)
        if getattr(module, "inplace", False):
            self._built_at[_call_site(self._locator.here())] = getattr(module, _BUILT_AT, None)

    def _note_where_modules_are_built(self) -> None:
        set_attribute = nn.Module.__setattr__

        def noting(module: nn.Module, name: str, value: Any) -> None:
            if name == "inplace":
                vars(module)[_BUILT_AT] = self._locator.here()
            set_attribute(module, name, value)

        nn.Module.__setattr__ = noting  # type: ignore[assignment]


def _call_site(place: Place | None) -> object:
    return place and (place.file, place.span, place.module)


def _seed() -> None:
    """The program's own seeds come later, and win."""
    random.seed(0)
    numpy.random.seed(0)
    numpy.random.bit_generator.randbits = random.Random(0).getrandbits  # type: ignore[attr-defined]
    torch.manual_seed(0)
