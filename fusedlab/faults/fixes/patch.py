"""What `--diff` and `--fix` end with: a proved patch, or the reason why there is none."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fusedlab.faults.fixes.source import Change, write


@dataclass(frozen=True)
class Patch:
    verdict: str
    changes: list[Change] = field(default_factory=list)  # none unless they are proved
    mended_cells: str = ""
    is_written: bool = False

    @property
    def diff(self) -> str:
        return "".join(change.diff() for change in self.changes)

    @property
    def shown(self) -> str:
        return self.mended_cells or self.diff

    def applied(self, as_typed: Callable[[str], str] = str) -> "Patch":
        """Write the files. A cell is shown instead, for its author to paste."""
        try:
            write(self.changes)
        except OSError as error:
            return replace(self, verdict=f"{self.verdict} Nothing was written: {error}.")
        files = [change for change in self.changes if change.old.cell is None]
        cells = [change.new for change in self.changes if change not in files]
        texts = [f"# {cell.name}, mended\n{as_typed(cell.text).strip()}\n" for cell in cells]
        texts += [change.diff() for change in files if cells]
        names = ", ".join(change.old.name for change in files)
        verdict = f"{self.verdict} Wrote {names}." if files else self.verdict
        return replace(self, verdict=verdict, mended_cells="\n".join(texts), is_written=bool(files))
