"""What `--diff` and `--fix` end with: a proved patch, choices, or the reason why there are none."""

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fusedlab.autofix.source import Change, Source, diff


@dataclass(frozen=True)
class Patch:
    verdict: str
    changes: list[Change] = field(default_factory=list)  # empty unless proved or chosen
    choices: list[list[Change]] = field(default_factory=list)  # each includes `changes`
    is_complete: bool = False  # no fault is left
    is_written: bool = False
    as_cells: str | None = None  # what a notebook shows in place of the diff

    @property
    def diff(self) -> str:
        return diff_of(self.changes)

    @property
    def shown(self) -> str:
        return self.diff if self.as_cells is None else self.as_cells

    @property
    def encoded_diff(self) -> bytes:
        """The diff as bytes, with each file's lines in its own encoding, as `patch` needs them."""
        parts = []
        for change in self.changes:
            header, start, hunks = diff(change.old, change.new).partition("\n@@")
            encoding = change.old.encoding.removesuffix("-sig")
            parts += [os.fsencode(header + start), hunks.encode(encoding)]
        return b"".join(parts)

    def choosing(self, number: int | None) -> "Patch":
        """The patch for `--choice N`, or this one if no number is given."""
        if number is None:
            return self
        if number > len(self.choices):
            there_are = f"the last is {len(self.choices)}" if self.choices else "none was found"
            return Patch(f"No patch: there is no choice {number}, as {there_are}. {self.verdict}")
        verdict = f"With choice {number} the program ran clean. Only you can say that it is right."
        return Patch(verdict, self.choices[number - 1], is_complete=True)

    def applied(self) -> "Patch":
        """Write all the changed files or none, and return the patch with a verdict that says so."""
        if not (files := [change for change in self.changes if change.old.cell is None]):
            return self
        try:
            _write(files)
        except OSError as error:
            return replace(self, verdict=f"{self.verdict} Nothing was written: {error}.")
        names = ", ".join(change.old.name for change in files)
        return replace(self, verdict=f"{self.verdict} Wrote {names}.", is_written=True)


def diff_of(changes: list[Change]) -> str:
    return "".join(diff(change.old, change.new) for change in changes)


def _write(changes: list[Change]) -> None:
    """Write each new file beside the old one, and rename them once all are on the disk."""
    with ExitStack() as cleanup:
        copies = [_written_beside(change.old, change.new, cleanup) for change in changes]
        for copy, change in zip(copies, changes, strict=True):
            copy.replace(change.old.file)


def _written_beside(old: Source, new: Source, cleanup: ExitStack) -> Path:
    path = Path(old.file)
    if not path.exists() or path.read_bytes() != old.encoded:
        raise OSError(f"{old.name} has changed since the run")
    if not os.access(path, os.W_OK):
        raise OSError(f"{old.name} is read-only")
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".fusedlab-")
    cleanup.callback(Path(name).unlink, missing_ok=True)
    with open(descriptor, "wb") as file:
        file.write(new.encoded)
        file.flush()
        os.fsync(descriptor)
    with suppress(PermissionError):  # only root may give a file away
        os.chown(name, path.stat().st_uid, path.stat().st_gid)
    shutil.copymode(path, name)
    return Path(name)
