"""An error that is not ours to explain, shown as itself."""

import contextlib
import os
import traceback
from itertools import dropwhile
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_OBSERVING = _PACKAGE + "observe"


def without_our_frames(error: BaseException) -> str:
    """The traceback that Python would have printed if nobody had been observing."""
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        inner = dropwhile(
            lambda f: f.filename.startswith((_PACKAGE, contextlib.__file__)), link.stack
        )
        link.stack[:] = [frame for frame in inner if not frame.filename.startswith(_OBSERVING)]
        link = link.__cause__ or link.__context__
    return "".join(summary.format())
