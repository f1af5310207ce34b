"""One rerun of the program, in a process that is thrown away afterwards."""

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
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer

from fusedlab.autofix.compare import Moment, Seen, Snapshots, Tracer
from fusedlab.autofix.programs import Program
from fusedlab.autofix.repairs import StaleGraph, stale_graph_of
from fusedlab.autofix.source import Change
from fusedlab.autofix.training import Term, Training, TrainingObserver
from fusedlab.faults.causes import row_of
from fusedlab.faults.data import Finding
from fusedlab.faults.recorder import Recorder
from fusedlab.observe import saved_hooks
from fusedlab.observe.calls import Interceptor, Observer
from fusedlab.observe.internals import never_compiled
from fusedlab.observe.objects import tensors_inside
from fusedlab.observe.patches import observing
from fusedlab.observe.places import Locator, Place
from fusedlab.observe.steps import after_each_step
from fusedlab.observe.variables import user_frames, variables_of

_BUILT_AT = "fusedlab_built_at"  # an attribute, so that a deep copy of the module has it too


@dataclass(frozen=True)
class Plan:
    """What a rerun does, and when it ends.

    It ends with the program, at its first fault, or at the first limit that it reaches. With
    `expected`, it ends where it differs from those moments or where they end, and `seconds`,
    `steps` and `passes` do not apply.
    """

    changes: list[Change]
    patience: int  # it is killed after so many seconds with no backward pass
    seconds: float  # a limit on its time, counted from its first backward pass
    steps: int | None = (
        None  # a limit on optimizer steps; from the first step, it replaces `seconds`
    )
    passes: int | None = None  # a limit on backward passes
    expected: list[Moment] | None = None  # the reference run's moments, to compare with
    snapshots: bool = False  # backward gets copies of the saved tensors, and no fault is sought
    retains_graphs: bool = False  # with `snapshots`: every backward keeps its graph
    is_observed: bool = True  # if not, the program just runs, and the result has its `value`
    known_terms: frozenset[Term] | None = None  # if given, it measures what each loss term trains


@dataclass
class Result:
    moments: list[Moment] = field(default_factory=list)
    differs_in: Seen | None = None
    finding: Finding | None = None
    writer_built_at: Place | None = None
    stale_graph: StaleGraph | None = None
    training: Training | None = None
    trouble: str | None = None  # why the run says nothing, such as an error of its own
    passes: int = 0  # how many backward passes ran, without those of a notebook's earlier cells
    value: Any = None  # what the program returned, if the run was not observed

    @property
    def passed(self) -> bool:
        return not (self.differs_in or self.finding or self.trouble)

    @property
    def extent(self) -> str:
        count = f"{self.passes} backward pass{'es' * (self.passes != 1)}"
        is_cut = self.moments[-1].seen is Seen.CUT
        return f"up to the end of its first {count}" if is_cut else f"to its end ({count})"


class Trial:
    """Runs a program as its `Plan` says. It changes the process for good, and exits by `leave`."""

    def __init__(self, program: Program, plan: Plan, leave: Callable[[Result], NoReturn]) -> None:
        self._program, self._plan, self._leave = program, plan, leave
        self._result, self._stack = Result(), ExitStack()
        self._tracer = Tracer(self._note)
        self._interceptor = Interceptor(self._tracer)
        self._blind_spots = [self._interceptor.blind_spots]
        self._training: tuple[Interceptor, TrainingObserver] | None = None
        self._locator = Locator()
        self._built_at: dict[object, Place | None] = {}
        self._steps, self._passes, self._deadline, self._pid = 0, 0, float("inf"), os.getpid()

    def run(self) -> NoReturn:
        plan = self._plan
        _make_repeatable()
        signal.alarm(plan.patience)
        if not plan.is_observed:
            self._leave(Result(value=self._program.run({})))
        register_module_forward_hook(self._module_ran)
        self._note_where_modules_are_built()
        exit_now = os._exit
        os._exit = lambda status: self._end() if self._is_ours() else exit_now(status)
        trees = {change.old.file: change.tree() for change in plan.changes}
        with self._stack:
            if plan.snapshots:
                snapshots = self._observe(Snapshots(plan.retains_graphs))
                nothing = torch.empty(0)
                keep_nothing = saved_hooks.Hooks(lambda _: None, lambda _: nothing)
                saved_hooks.push_observed(snapshots, keep_nothing)
                self._blind_spots.append(snapshots.blind_spots)
            elif plan.known_terms is None:
                recorder = Recorder(sys._getframe())
                recorder.checker.on_finding.append(lambda found: self._found(found, recorder))
                self._blind_spots.append(recorder.interceptor.blind_spots)
                self._stack.enter_context(recorder.recording())
            if plan.known_terms is not None:
                observer = TrainingObserver(trees, plan.known_terms)
                self._training = self._observe(observer), observer
            self._stack.enter_context(observing(self._interceptor))
            self._stack.enter_context(after_each_step(self._stepped))
            self._program.run(trees)
            self._end()

    def _observe(self, observer: Observer) -> Interceptor:
        self._stack.enter_context(observing(interceptor := Interceptor(observer)))
        return interceptor

    def _is_ours(self) -> bool:
        return os.getpid() == self._pid  # and not a DataLoader's worker

    def _end(self, seen: Seen = Seen.END) -> NoReturn:
        goes_on = seen is Seen.CUT or self._program.outlives_its_run
        self._interceptor.tell(lambda: self._tracer.ended(seen, _variables() if goes_on else []))
        if self._training:
            interceptor, observer = self._training
            training = interceptor.tell(observer.finish)
            self._result.training = None if interceptor.blind_spots else training
        if unseen := [what for each in self._blind_spots for what in each]:
            self._result.trouble = f"could not see {unseen[0]}"
        self._leave(self._result)

    def _note(self, moment: Moment) -> None:
        moments, expected = self._result.moments, self._plan.expected
        if expected is not None and not moment.is_close(expected[len(moments)]):
            self._leave(Result(differs_in=expected[len(moments)].seen))
        moments.append(moment)
        if moment.seen is Seen.GRADIENTS:
            self._passes += 1
            if not self._program.is_starting:
                self._result.passes += 1
                signal.alarm(self._plan.patience)
                self._deadline = min(self._deadline, time.monotonic() + self._plan.seconds)
        if moment.seen in (Seen.GRADIENTS, Seen.STEP) and self._is_over():
            self._end(Seen.CUT)

    def _is_over(self) -> bool:
        plan = self._plan
        if plan.expected is not None:
            return plan.expected[len(self._result.moments)].seen is Seen.CUT
        if self._passes == plan.passes or self._steps == plan.steps:
            return True
        return time.monotonic() > self._deadline and not (plan.steps and self._steps)

    def _stepped(self, optimizer: Optimizer) -> None:
        self._steps += 1
        if self._training:
            self._training[0].tell(self._training[1].stepped, optimizer)
        self._interceptor.tell(self._tracer.stepped, optimizer)

    def _found(self, finding: Finding, recorder: Recorder) -> None:
        if self._program.is_starting:  # a silent fault of an earlier cell
            return
        result = Result(finding=finding)
        result.writer_built_at = self._built_at.get(_call_site(finding.written_at))
        if row_of(finding).has_choices:
            result.stale_graph = stale_graph_of(finding, recorder.trace, self._passes)
        self._leave(result)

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


def _variables() -> list[Tensor]:
    """The tensors in the program's variables, once for each variable even if names share one."""
    scopes = [vars(sys.modules["__main__"]), *map(variables_of, user_frames())]
    values = {name: each for scope in scopes for name, each in scope.items() if name[0] != "_"}
    return [tensor for value in values.values() for tensor in tensors_inside(value)]


def _make_repeatable() -> None:
    """Fix the seeds, and ask for deterministic kernels. The program's own settings still win."""
    random.seed(0)
    numpy.random.seed(0)
    numpy.random.bit_generator.randbits = random.Random(0).getrandbits  # type: ignore[attr-defined]
    torch.manual_seed(0)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Only a warning where there is no such kernel. The public call would import the compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
