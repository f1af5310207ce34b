"""Show the program's own errors as Python would, without this package's frames."""

import contextlib
import os
import traceback
from itertools import dropwhile
from pathlib import Path
from types import TracebackType

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_OBSERVING = _PACKAGE + "observe"


def without_our_frames(error: BaseException) -> str:
    """The traceback that Python would have printed if nobody had been observing."""
    shown = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = shown
    while link is not None:
        inner = dropwhile(
            lambda f: f.filename.startswith((_PACKAGE, contextlib.__file__)), link.stack
        )
        link.stack[:] = [frame for frame in inner if not frame.filename.startswith(_OBSERVING)]
        link = link.__cause__ or link.__context__
    return "".join(shown.format())


def from_file(trace: TracebackType | None, file: str) -> TracebackType | None:
    """The part of a traceback that starts in this file. All of it, if it never gets there."""
    part = trace
    while part is not None and part.tb_frame.f_code.co_filename != file:
        part = part.tb_next
    return part or trace


def first_line(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"sys.exit({error.code!r})"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def summary(error: BaseException) -> str:
    name, line = type(error).__name__, first_line(error)
    return line if isinstance(error, SystemExit) or line == name else f"{name}: {line}"
