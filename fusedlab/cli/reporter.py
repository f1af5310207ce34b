"""Tell each finding as it comes, so that a run which is killed has lost nothing."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from fusedlab.autofix.patch import Patch
from fusedlab.cli.ranks import Rank
from fusedlab.faults.data import Finding
from fusedlab.faults.display.text import finding_text, headline
from fusedlab.faults.explain import SHOWN, Explanation, fill_in
from fusedlab.faults.recorder import Recorder
from fusedlab.memory.find_leaks import LeakReport


class Output:
    """Where a command's report goes."""

    def __init__(self, title: str, json: Path | None, html: Path | None, rank: Rank) -> None:
        self._title, self._rank = title, rank
        self._json, self._html = rank.own(json), rank.own(html)
        self._stdout, self._stderr = sys.stdout, sys.stderr  # the script may redirect its own

    def write_files(self, report: Explanation | LeakReport) -> None:
        if self._json:
            self._json.write_text(report.to_json(), encoding="utf-8")
        if self._html:
            self._html.write_text(report.to_html(self._title), encoding="utf-8", errors="replace")

    def say(self, text: str) -> None:
        with contextlib.suppress(ValueError, OSError):  # the script may have closed it
            self._stdout.flush()
        self._stderr.write("\n" + self._rank.label(text + "\n"))
        self._stderr.flush()


class Reporter(Output):
    def __init__(self, title: str, json: Path | None, html: Path | None, rank: Rank) -> None:
        super().__init__(title, json, html, rank)
        self.report = Explanation()

    def follow(self, recorder: Recorder) -> None:
        recorder.checker.on_finding.append(partial(self._found, recorder))

    def _found(self, recorder: Recorder, finding: Finding) -> None:
        fill_in(self.report, recorder)
        is_among_first = len(self.report.findings) <= SHOWN
        self.say(finding_text(finding) if is_among_first else headline(finding))
        unseen = [
            *self.report.blind_spots,
            "the run's end, which had not come when this was written",
        ]
        self.write_files(dataclasses.replace(self.report, blind_spots=unseen))

    def ended(self) -> None:
        """The findings stand further up, perhaps far up, so their headlines come again."""
        report = self.report
        self.write_files(report)
        lines = [_with_count(finding) for finding in report.findings] or [report.verdict]
        if report._error_is_explained and len(lines) == 1:
            lines = []  # it was the last thing said
        blocks = [report._unrelated_error(), "\n".join(lines), *report._unseen()]
        if text := "\n\n".join(block.rstrip() for block in blocks if block):
            self.say(text)

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[], None]]:
        """Call it for each rerun. A terminal gets a counter, and a log a line for every tenth."""
        runs, is_terminal = count(1), self._stderr.isatty()

        def count_run() -> None:
            if (run := next(runs)) % 10 == 0 or is_terminal:
                print(
                    f"run {run}", end="\r" if is_terminal else "\n", file=self._stderr, flush=True
                )

        self.say("Trying edits, for which the program runs again.")
        yield count_run

    def show(self, patch: Patch) -> None:
        self.report.patch = patch
        self.write_files(self.report)
        for finding in self.report.findings:
            if any(choice.diff for choice in finding.choices):
                self.say(finding_text(finding))
        self.say(patch.verdict)
        with contextlib.suppress(ValueError, OSError):
            self._stdout.buffer.write(patch.encoded_diff)
            self._stdout.flush()


def _with_count(finding: Finding) -> str:
    return headline(finding) + f" Seen {finding.count} times." * (finding.count > 1)
