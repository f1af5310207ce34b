"""The fork server, from which each rerun is forked. So all start from the same state.

1. The server has never run the program, nor any backward: after one, PyTorch lets no forked child
   use an accelerator. The command forks it before the first run. A notebook starts a new Python.
2. A supervisor outlives it. When the command ends, however that happens, the supervisor kills the
   server and its reruns, and removes their folder.
3. A rerun sees the files as they were before the first run, and changes only copies.
4. The server imports what a rerun imported, to save the next ones time. An import can start CUDA,
   so that rerun is repeated, and if it then fails the imports are given up.
"""

import gc
import importlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

import torch

from fusedlab.autofix import isolate
from fusedlab.autofix.programs import Program
from fusedlab.autofix.trial import Plan, Result, Trial
from fusedlab.observe.files import Backup, Overlay
from fusedlab.observe.places import Owner, owner_of
from fusedlab.observe.tracebacks import summary

_exit = os._exit  # the command and each trial replace it
_IN_A_NEW_PYTHON = (
    "import sys; sys.path[:] = sys.argv[4:]; from fusedlab.autofix import rerun; "
    "rerun._supervise(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])"
)


class ForkServer:
    """Record the first run under `backup.installed()`, and then `run` the program again."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.backup = folder, Backup(str(folder / "before"))
        self._connection: Connection | None = None
        self._stop: Callable[[], object] = lambda: None
        self._imports_ahead = True

    def start(self, in_a_new_python: bool) -> None:
        """Start the server and its supervisor, by a fork or in a new Python (rule 1)."""
        if not hasattr(os, "fork"):
            return
        self._connection, theirs = Pipe()
        watched, held = os.pipe()  # the supervisor waits for the end that we hold to close
        descriptors = theirs.fileno(), watched
        wait: Callable[[], object]
        if in_a_new_python:
            arguments = [*map(str, descriptors), str(self._folder), *sys.path]
            command = [sys.executable, "-c", _IN_A_NEW_PYTHON, *arguments]
            wait = subprocess.Popen(command, pass_fds=descriptors, process_group=0).wait
        else:
            child = _fork(lambda: _supervise(*descriptors, str(self._folder)))
            wait = partial(os.waitpid, child, 0)
        theirs.close()
        os.close(watched)

        def stop() -> None:
            with suppress(OSError):
                os.write(held, b".")  # a worker of the first run may hold this end too
                os.close(held)
                wait()

        self._stop = stop

    def run(self, program: Program, plan: Plan) -> Result:
        if self._connection is None:
            return Result(trouble="needs `fork`, which this system does not have")
        request = _Request(program, plan, self.backup.created)
        try:
            self._connection.send(request)
            result, imported = self._connection.recv()
            if imported and self._imports_ahead:  # rule 4
                self._connection.send(imported)
                self._connection.send(replace(request, plan=replace(plan, seconds=0)))
                if self._connection.recv()[0].trouble not in (None, result.trouble):
                    self._connection.send(None)
                    self._imports_ahead = False
        except (EOFError, OSError):
            return Result(trouble="could not be started")
        return result

    def close(self) -> None:
        self._stop()
        if self._connection:
            self._connection.close()


@contextmanager
def fork_server() -> Iterator[ForkServer]:
    with tempfile.TemporaryDirectory(prefix="fusedlab-", ignore_cleanup_errors=True) as folder:
        server = ForkServer(Path(folder).resolve())
        try:
            yield server
        finally:
            server.close()


def release_device_memory() -> None:
    """Free the GPU memory that this process has cached, which a rerun could not use."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@dataclass(frozen=True)
class _Request:
    program: Program
    plan: Plan
    created: list[str]  # the paths that the first run made


def _fork(work: Callable[[], object]) -> int:
    with warnings.catch_warnings(action="ignore"):  # about threads, which the child does not need
        child = os.fork()
    if child == 0:
        try:
            work()
        finally:
            _exit(0)
    return child


def _supervise(connection: int, watched: int, folder: str) -> None:
    """Fork the server, wait for the command to end, then kill it and clean up (rule 2)."""
    os.setpgid(0, 0)  # out of reach of Ctrl-C, and of a signal to the command's group
    isolate.silence(keep=[connection, watched])
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    server = _fork(lambda: _Server(Connection(connection), Path(folder)).serve())
    os.setpgid(server, server)
    os.close(connection)
    os.read(watched, 1)
    with suppress(ProcessLookupError):
        os.killpg(server, signal.SIGKILL)
    os.waitpid(server, 0)
    shutil.rmtree(folder, ignore_errors=True)
    _exit(0)


class _Server:
    def __init__(self, connection: Connection, folder: Path) -> None:
        os.setpgid(0, 0)
        self._connection, self._folder, self._scratch = connection, folder, folder / "run"
        self._is_a_rerun, self._tried = False, set[str]()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        holds_programs = isolate.isolate(folder, self._scratch / "tmp")
        self._overlay = Overlay(
            str(self._scratch / "files"),
            free=[str(folder), "/proc"],
            may_start_programs=holds_programs,
            applies=lambda: self._is_a_rerun,
        )

    def serve(self) -> None:
        with self._overlay.installed(has_open_files=False):  # they all lead to the null device
            self._answer([])

    def _answer(self, imports: list[str]) -> None:
        """Serve requests. A list of modules forks a server that has them (rule 4); None ends it."""
        for name in imports:
            self._tried.add(name)
            with suppress(Exception):
                importlib.import_module(name)
        gc.freeze()  # or each rerun's collector would copy all of this memory
        while (request := self._connection.recv()) is not None:
            if isinstance(request, list):
                os.waitpid(_fork(lambda: self._answer(request)), 0)
            else:
                self._connection.send(self._rerun(request))

    def _rerun(self, request: _Request) -> tuple[Result, list[str]]:
        shutil.rmtree(self._scratch, ignore_errors=True)
        (self._scratch / "tmp").mkdir(parents=True, exist_ok=True)
        file, modules = self._scratch / "result", {*sys.modules, *self._tried}

        def leave(result: Result) -> NoReturn:
            try:
                if result.trouble and isolate.refused_addresses:
                    result.trouble += ", after it had asked for the network, which it may not use"
                imported = [name for name in list(sys.modules) if name not in modules]
                imported = list(filter(_is_installed, imported))
                file.write_bytes(pickle.dumps((result, imported)))
            finally:
                _exit(0)

        def work() -> None:
            try:
                self._overlay.start_from(str(self._folder / "before"), request.created)  # rule 3
                self._is_a_rerun = True
                Trial(request.program, request.plan, leave).run()
            except BaseException as error:
                what = summary(error).partition(". ")[0].rstrip(".")  # the rest is advice
                leave(Result(trouble=f"ended with {what}"))

        _, status = os.waitpid(_fork(work), 0)
        if file.exists():
            return pickle.loads(file.read_bytes())
        if os.waitstatus_to_exitcode(status) == -signal.SIGALRM:
            return Result(trouble=f"went {request.plan.patience} s without a backward pass"), []
        return Result(trouble="was killed"), []


def _is_installed(module: str) -> bool:
    """Whether a module may be imported ahead. The user's may not, as edits have to reach them."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return isinstance(file, str) and os.path.isabs(file) and owner_of(file) is not Owner.USER
