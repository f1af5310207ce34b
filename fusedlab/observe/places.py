"""Where in the user's code something happens."""

import linecache
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path
from types import CodeType, FrameType

import torch
from torch import Tensor, nn

from fusedlab.observe.internals import MODULE_CALL, own_tensors, running_node
from fusedlab.observe.notebook import cell_number
from fusedlab.observe.objects import attributes

MAX_CALLERS = 8
_SITES = frozenset({"site-packages", "dist-packages"})


@dataclass(frozen=True)
class SourceLine:
    """A line of source. `columns` is the span of the expression at work, if it fits the line."""

    file: str
    line: int
    function: str
    source: str
    columns: tuple[int, int] | None
    span: tuple[int, int, int, int] | None  # line, byte, end line, end byte, as `ast` counts
    cell: int | None = field(default=None, kw_only=True)  # the count that Jupyter shows beside it


@dataclass(frozen=True, eq=False)  # a Locator makes each place once, so identity is equality
class Place(SourceLine):
    """The innermost line of the user's code, and how the program came to be there."""

    module: str | None
    callers: tuple[SourceLine, ...]
    library: SourceLine | None  # the innermost line of an installed package other than PyTorch
    in_optimizer: bool

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @classmethod
    def of(cls, line: SourceLine) -> "Place":
        """A place for this line alone, with no callers and no module."""
        facts = {each.name: getattr(line, each.name) for each in fields(SourceLine)}
        return cls(**facts, module=None, callers=(), library=None, in_optimizer=False)

    @property
    def innermost(self) -> SourceLine:
        """The line that made the call, which is the one to blame."""
        return self.library or self


def lines_to(place: Place | None) -> tuple[SourceLine, ...]:
    """The place and its callers, the innermost first."""
    return (place, *place.callers) if place else ()


def where(line: SourceLine) -> str:
    if line.cell is not None:
        return f"line {line.line} of {short_name(line)}"
    if owner_of(line.file) is Owner.LIBRARY:
        return f"{short_name(line)}:{line.line}"
    return f"{line.file.removeprefix(os.getcwd() + os.sep)}:{line.line}"


def short_name(line: SourceLine) -> str:
    """A file's or cell's name, the same on every machine: "cell [7]", "timm/layers/mlp.py"."""
    if line.cell is not None:
        return f"cell [{line.cell}]"
    parts = Path(line.file).parts
    start = max((at + 1 for at, part in enumerate(parts) if part in _SITES), default=-1)
    return "/".join(parts[start:])


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    OPTIMIZER = auto()
    PLUMBING = auto()  # Python, PyTorch and this package


_PLUMBING = tuple(
    str(Path(file).parents[up]) + os.sep for file, up in [(torch.__file__, 0), (__file__, 1)]
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_NO_FILE = ("<frozen", "<eval_with_key>", "<timed ", "<magic-timeit>")  # the last two are IPython's
_COMMAND = os.path.join(sysconfig.get_path("scripts"), "fusedlab")


@cache
def owner_of(file: str) -> Owner:
    if file == sys.modules["torch.optim.optimizer"].__file__:
        return Owner.OPTIMIZER
    if file.startswith((*_PLUMBING, *_NO_FILE, _COMMAND)) or "torchinductor_" in file:
        return Owner.PLUMBING
    if _SITES.intersection(Path(file).parts):
        return Owner.LIBRARY
    return Owner.PLUMBING if file.startswith(_STANDARD_LIBRARY) else Owner.USER


def is_users_module(module: object) -> bool:
    """Whether the user wrote the module. That includes a notebook's `__main__`, with no file."""
    names = attributes(module)
    file = names.get("__file__")
    return owner_of(file) is Owner.USER if file else names.get("__name__") == "__main__"


class Locator:
    """Reads the call stack, as far out as the frame that started to observe."""

    def __init__(self, root: FrameType | None = None) -> None:
        self._root = id(root)
        # The frame that called backward. A device runs backward on a thread with another stack.
        self.waiting: FrameType | None = None
        self._places: dict[tuple[object, ...], Place] = {}
        self._lines: dict[tuple[object, ...], SourceLine] = {}
        self._names: dict[tuple[int, int], tuple[weakref.ref[nn.Module], str]] = {}

    def here(self, frame: FrameType | None = None, ours: int = 1) -> Place | None:
        """The place in the user's code that is running now, or None if there is none.

        With a `frame`, it is that frame's whole line. `ours` is how many of the innermost frames
        surely belong to this package. Skipping them saves time.
        """
        whole_line, frame = frame is not None, frame or sys._getframe(ours + 1)
        lines: list[tuple[CodeType, int]] = []
        modules: list[nn.Module] = []
        library, in_optimizer, outside = None, False, False
        waiting, innermost, plumbing = self.waiting, frame, Owner.PLUMBING
        while frame is not None and not (outside and lines):
            code = frame.f_code
            if code is MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif (owner := owner_of(code.co_filename)) is plumbing:
                pass
            elif owner is Owner.USER:
                lines.append((code, frame.f_lasti))
            elif owner is Owner.OPTIMIZER:
                is_step = code.co_name != "zero_grad"
                in_optimizer |= is_step and not (lines and _runs_closure(innermost, frame))
            elif not (library or lines or outside):
                library = (code, frame.f_lasti)
            outside = outside or id(frame) == self._root
            frame = frame.f_back
            if frame is None and not outside and waiting and running_node():
                frame, waiting = waiting, None
        if not lines and library:  # the program itself is an installed package
            lines, library = [library], None
        if not lines:
            return None
        del lines[MAX_CALLERS + 1 :]
        module = self._path(modules[::-1]) if modules else None
        # Code objects compare equal across files, so the key names the file too.
        key = (*lines, lines[0][0].co_filename, module, library, in_optimizer, whole_line)
        if (place := self._places.get(key)) is None:
            first, *callers = map(self._line_at, lines)
            place = self._places[key] = Place(
                **{**vars(first), "columns": None if whole_line else first.columns},
                module=module,
                callers=tuple(callers),
                library=self._line_at(library) if library else None,
                in_optimizer=in_optimizer,
            )
        return place

    def _line_at(self, at: tuple[CodeType, int]) -> SourceLine:
        key = (at, at[0].co_filename)
        if key not in self._lines:
            self._lines[key] = _line(*at)
        return self._lines[key]

    def _path(self, modules: list[nn.Module]) -> str:
        """The path of the innermost running module, such as "Net.features.2 (ReLU)"."""
        path = type(modules[0]).__name__
        for parent, child in pairwise(modules):
            known = self._names.get((id(parent), id(child)))
            if known is None or known[0]() is not child:
                members = chain(parent.named_children(), parent.named_modules())
                name = next((name for name, member in members if member is child), None)
                known = weakref.ref(child), name or f"<{type(child).__name__}>"
                self._names[id(parent), id(child)] = known
            path += f".{known[1]}"
        return f"{path} ({type(modules[-1]).__name__})" if len(modules) > 1 else path


def _runs_closure(frame: FrameType | None, step: FrameType) -> bool:
    """Whether the step waits for its closure, whose forward and backward are not part of it."""
    while frame is not None and frame is not step:
        if "closure()" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
            return True
        frame = frame.f_back
    return False


def running_modules() -> Iterator[nn.Module]:
    """The modules whose call is under way, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def attribute_name(tensor: Tensor) -> str | None:
    """The tensor's name in the innermost running module, if it is a parameter or buffer there."""
    if (module := next(running_modules(), None)) is None:
        return None
    return next((name for name, member in own_tensors(module) if member is tensor), None)


def _line(code: CodeType, instruction: int) -> SourceLine:
    first, last, start, end = next(islice(code.co_positions(), max(instruction, 0) // 2, None))
    number = first or code.co_firstlineno
    text = linecache.getline(code.co_filename, number).rstrip()
    source = text.lstrip()
    span = None if last is None or start is None or end is None else (number, start, last, end)
    columns = None
    if source and span and number == last:
        indent, encoded = len(text) - len(source), text.encode()  # Python counts columns in bytes
        start, end = (len(encoded[:at].decode(errors="ignore")) - indent for at in span[1::2])
        columns = (start, end)
    cell = cell_number(code.co_filename)
    return SourceLine(code.co_filename, number, code.co_name, source, columns, span, cell=cell)
