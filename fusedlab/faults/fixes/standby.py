"""A copy of this process from before the program ran, from which each further run is forked.

So every run starts from the same state, imports nothing again, and cannot touch ours.
"""

import contextlib
import importlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

import torch

from fusedlab.faults.fixes.confine import confine, cut_off
from fusedlab.faults.fixes.trial import Plan, Result, Trial
from fusedlab.faults.programs import Program
from fusedlab.observe.tracebacks import summary

Runner = Callable[[Plan], Result]
_exit = os._exit  # the command and each trial replace it


@contextlib.contextmanager
def standby(program: Program) -> Iterator[Runner]:
    if not hasattr(os, "fork"):
        yield lambda plan: Result(trouble="needs `fork`, which this system does not have")
        return
    with tempfile.TemporaryDirectory(prefix="fusedlab-") as folder:
        ours, theirs = Pipe()
        server = _fork(lambda: _serve(program, theirs, Path(folder).resolve()))
        os.setpgid(server, server)  # out of reach of Ctrl-C, and one target for our signal
        theirs.close()

        def run(plan: Plan) -> Result:
            try:
                ours.send((plan, [name for name in list(sys.modules) if name.startswith("torch.")]))
                return ours.recv()
            except (EOFError, OSError):
                return Result(trouble="could not be started")

        try:
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.killpg(server, signal.SIGKILL)
                os.waitpid(server, 0)
            ours.close()


def _fork(work: Callable[[], object]) -> int:
    with warnings.catch_warnings(action="ignore"):  # of other threads; the child needs none
        child = os.fork()
    if child == 0:
        try:
            work()
        finally:
            _exit(0)
    return child


def _serve(program: Program, connection: Connection, folder: Path) -> None:
    cut_off(keep=connection.fileno())
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    obstacle = program.prepare_to_rerun()
    while True:
        plan, modules = connection.recv()
        for name in modules:  # an optimizer imports the compiler, which takes longer than most runs
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        connection.send(Result(trouble=obstacle) if obstacle else _result(program, plan, folder))


def _result(program: Program, plan: Plan, parent: Path) -> Result:
    folder = Path(tempfile.mkdtemp(dir=parent))
    file = folder / "result"

    def leave(result: Result) -> NoReturn:
        try:
            file.write_bytes(pickle.dumps(result))
        finally:
            _exit(0)

    def work() -> None:
        try:
            confine(folder)
            Trial(program, plan, leave).run()
        except BaseException as error:
            what = summary(error).partition(". ")[0].rstrip(".")  # the rest is advice, often bad
            leave(Result(trouble=f"ended with {what}"))

    _, status = os.waitpid(_fork(work), 0)
    if file.exists():
        result = pickle.loads(file.read_bytes())
    elif os.waitstatus_to_exitcode(status) == -signal.SIGALRM:
        result = Result(trouble=f"went {plan.patience} s without a backward pass")
    else:
        result = Result(trouble="was killed")
    shutil.rmtree(folder, ignore_errors=True)
    return result
