"""What `--diff` and `--fix` end with: a proved patch, or the reason why there is none."""

import difflib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from fusedlab.faults.fixes.source import Change, Source


@dataclass(frozen=True)
class Patch:
    verdict: str
    changes: list[Change] = field(default_factory=list)  # none unless they are proved
    shown: str = ""  # in a notebook
    is_written: bool = False

    @property
    def diff(self) -> str:
        return "".join(diff(change.old, change.new) for change in self.changes)

    @property
    def encoded_diff(self) -> bytes:
        """Each file's lines in its own encoding, or `patch` would not find them."""
        parts = []
        for change in self.changes:
            header, start, hunks = diff(change.old, change.new).partition("\n@@")
            encoding = change.old.encoding.removesuffix("-sig")
            parts += [os.fsencode(header + start), hunks.encode(encoding)]
        return b"".join(parts)

    def applied(self) -> "Patch":
        """Write all the files or none. Writing through the path keeps links and permissions."""
        files = [change for change in self.changes if change.old.cell is None]
        if problem := next(filter(None, (_obstacle(change.old) for change in files)), None):
            return replace(self, verdict=f"{self.verdict} Nothing was written: {problem}.")
        for change in files:
            Path(change.new.file).write_bytes(change.new.encoded)
        names = ", ".join(change.old.name for change in files)
        return (
            replace(self, verdict=f"{self.verdict} Wrote {names}.", is_written=True)
            if files
            else self
        )


def diff(old: Source, new: Source) -> str:
    """As `patch -p0` reads it."""
    before, after = ([line.decode() for line in each.lines] for each in (old, new))
    if old.encoding == "utf-8-sig":
        before[0], after[0] = f"\ufeff{before[0]}", f"\ufeff{after[0]}"
    name = old.name
    if old.cell is None and " " in name:
        name += "\t"  # or it would stop at its first space
    lines = difflib.unified_diff(before, after, name, name)
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith(("\n", "\r")) else line + unended for line in lines)


def _obstacle(source: Source) -> str | None:
    path = Path(source.file)
    if not path.exists() or path.read_bytes() != source.encoded:
        return f"{source.name} has changed since the run"
    return None if os.access(path, os.W_OK) else f"{source.name} is read-only"
