"""Keep a further run from leaving any mark: no output, no input, and no change to a file."""

import contextlib
import ctypes
import logging
import os
import signal
import struct
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from fusedlab.faults.fixes.overlay import WRITING, Overlay
from fusedlab.observe.places import Owner, owner_of

_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446  # system calls
_CHANGES = 0b111_1111_1111_0010  # Landlock's rights to write, make, remove, move and truncate
_NO_NEW_PRIVILEGES = 38
_STARTS_A_PROGRAM = {"os.system", "os.exec", "os.forkpty", "subprocess.Popen"}  # audit events
_CHANGES_A_FILE = {"os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"}


def cut_off(keep: int) -> None:
    """Point all that this process has inherited at the null device, except one descriptor."""
    nothing = os.open(os.devnull, os.O_RDWR)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    for descriptor in {0, 1, 2, *map(int, os.listdir("/dev/fd"))} - {keep, nothing}:
        os.dup2(nothing, descriptor)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    logging.disable()  # a notebook's handlers have a way of their own back to it
    os.environ["MPLBACKEND"] = "agg"  # or `plt.show()` would wait for someone


def confine(folder: Path) -> None:
    """Send what the program writes into the folder, and refuse what cannot be sent there."""
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    free = [str(folder), "/proc", *([os.path.realpath(compiled)] if compiled else [])]
    sys.dont_write_bytecode = True
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    overlay = Overlay(str(folder / "files"), free)
    if not _lock_files([*free, "/dev"]):
        sys.addaudithook(partial(_refuse_changes, overlay))
    overlay.install()


def _lock_files(free: list[str]) -> bool:
    """Have Linux refuse any change outside these folders, by C code or another program too."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    rules = libc.syscall(_LANDLOCK_CREATE, struct.pack("Q", _CHANGES), 8, 0)
    if rules < 0:
        return False
    for folder in free:
        with contextlib.suppress(FileNotFoundError):
            rule = struct.pack("=Qi", _CHANGES, os.open(folder, os.O_PATH))
            libc.syscall(_LANDLOCK_ADD_RULE, rules, 1, rule, 0)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    return libc.syscall(_LANDLOCK_RESTRICT, rules, 0) == 0


def _refuse_changes(overlay: Overlay, event: str, arguments: Any) -> None:
    """Python's audit hook, for what gets past the overlay through a name that was bound earlier."""
    if event in ("os.remove", "os.rmdir") and arguments[1] != -1:
        return  # inside a folder that is open, as in an `rmtree` that has been let through
    if event in _CHANGES_A_FILE or (event == "open" and arguments[2] & WRITING):
        for path in arguments[: 2 if event == "os.rename" else 1]:
            if not isinstance(path, int) and not overlay.is_free(os.fsdecode(path)):
                raise PermissionError(f"it would change {path}")
    elif event in _STARTS_A_PROGRAM:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("subprocess", "os"):
            frame = frame.f_back
        if event != "subprocess.Popen" or owner_of(frame.f_code.co_filename) is Owner.USER:
            raise PermissionError("it starts another program, which might change your files")
