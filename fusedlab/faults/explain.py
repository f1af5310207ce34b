"""`explain` and `watch`: run code under the recorder, and report what it found."""

import dataclasses
import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.html import page_html, preformatted_html, verdict_html
from fusedlab.faults.data import Event, EventKind, Finding, Timeline
from fusedlab.faults.display.graph import draw_graph
from fusedlab.faults.display.text import finding_html, finding_text, headline
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.faults.recorder import Recorder
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.tracebacks import first_line, summary, without_our_frames

FORMAT_VERSION = 1
SHOWN = 5  # findings in full; the rest get a headline each
_NOT_IN_JSON = ("events", "graph", "span", "suggestion")


class PatchResult(Protocol):
    """What a report shows of the work of `fusedlab.autofix`."""

    @property
    def verdict(self) -> str: ...
    @property
    def diff(self) -> str: ...
    @property
    def shown(self) -> str: ...


@dataclass(repr=False)
class Explanation:
    """What a run did wrong with in-place writes. It prints as text, and draws itself in Jupyter.

    Attributes:
        error: The exception that ended the run, or None.
        findings: A `Finding` for each fault. The one that raised comes first.
        timeline: The saves, writes and backward passes, in order.
        blind_spots: What could not be checked. A fault may hide there, even with no findings.
        patch: The result of `--diff` or `--fix`, or None.
        verdict: The outcome in one sentence.

    Example:
        >>> import torch, fusedlab
        >>> x = torch.ones(2, requires_grad=True)
        >>> report = fusedlab.explain(lambda: x.exp().sum().backward())
        >>> report.verdict
        'No in-place fault found.'
    """

    error: BaseException | None = None
    findings: list[Finding] = field(default_factory=list)
    timeline: Timeline = field(default_factory=lambda: Timeline(()))
    blind_spots: list[str] = field(default_factory=list)
    _error_is_explained: bool = False
    patch: PatchResult | None = None

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        if self.findings:
            return headline(self.findings[0])
        if self.error is not None:
            return f"No in-place fault was found before the run ended with {summary(self.error)}"
        if self.blind_spots:
            return "Incomplete: no fault was found, but some of the run could not be seen."
        if not any(event.kind is EventKind.BACKWARD for event in self.timeline.events):
            return "No in-place fault found, but backward did not run."
        return "No in-place fault found."

    def to_json(self) -> str:
        """The whole report as JSON.

        Returns:
            Text in the format that docs/explain.md describes.

        Example:
            >>> import json, fusedlab
            >>> json.loads(fusedlab.explain(lambda: None).to_json())["format_version"]
            1
        """
        report = {
            "format_version": FORMAT_VERSION,
            "error": None if self.error is None else first_line(self.error),
            "findings": [_finding_json(finding) for finding in self.findings],
            "blind_spots": self.blind_spots,
            "patch": self.patch and {"verdict": self.patch.verdict, "diff": self.patch.diff},
            "timeline": {
                "dropped": self.timeline.dropped,
                "events": [_event_json(event) for event in self.timeline.events],
            },
        }
        return json.dumps(report, indent=1) + "\n"

    def to_html(self, title: str = "fusedlab explain") -> str:
        """The whole report as a web page, with its pictures.

        Args:
            title: The page's title and heading.

        Returns:
            HTML that needs no other file.

        Example:
            >>> import fusedlab
            >>> "<title>Run 7</title>" in fusedlab.explain(lambda: None).to_html("Run 7")
            True
        """
        return page_html(title, self._html(Drawing.svg))

    def __repr__(self) -> str:
        unrelated = self._unrelated_error()
        return f"{unrelated}\n{self._findings_text()}" if unrelated else self._findings_text()

    def _repr_html_(self) -> str:
        return self._html(Drawing.img)

    def _html(self, embed: Callable[[Drawing], str]) -> str:
        blocks = [preformatted_html(text) for text in [self._unrelated_error()] if text]
        for at, finding in enumerate(self.findings):
            blocks.append(verdict_html(headline(finding), False))
            if at < SHOWN:
                blocks += [embed(draw_timeline(self.timeline, finding)), finding_html(finding)]
                blocks += [embed(draw_graph(finding.graph))] if finding.graph else []
        if not self.findings:
            is_clean = self.error is None and not self.blind_spots
            blocks.append(verdict_html(self.verdict, True if is_clean else None))
            blocks += [embed(draw_timeline(self.timeline))] if self.timeline.events else []
        blocks += [verdict_html(text, None) for text in self._unseen()]
        if self.patch:
            blocks.append(verdict_html(self.patch.verdict, True if self.patch.diff else None))
            blocks += [preformatted_html(self.patch.shown)] if self.patch.diff else []
        return f'<div class="tex2jax_ignore">{"".join(blocks)}</div>'

    def _findings_text(self) -> str:
        blocks = [finding_text(finding) for finding in self.findings[:SHOWN]]
        blocks += map(headline, self.findings[SHOWN:])
        patch = [self.patch.verdict, self.patch.shown.rstrip()] if self.patch else []
        return "\n\n".join(filter(None, [*(blocks or [self.verdict]), *self._unseen(), *patch]))

    def _unseen(self) -> list[str]:
        return [f"Could not see {what}." for what in self.blind_spots]

    def _unrelated_error(self) -> str:
        if self.error is None or self._error_is_explained or isinstance(self.error, SystemExit):
            return ""
        return without_our_frames(self.error)


def explain(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run `fn(*args, **kwargs)`, catch its error, and name the lines behind each in-place fault.

    Outputs, gradients, errors and random numbers stay as they would be without it.

    Args:
        fn: Code that runs both the forward pass and the backward pass.
        *args: Passed on to `fn`.
        **kwargs: Passed on to `fn`.

    Returns:
        The `Explanation`. An exception from `fn` is its `error`, and is not raised.

    Raises:
        TypeError: If `fn` is not callable.

    Example:
        >>> import torch, fusedlab
        >>> def step():
        ...     y = torch.ones(2, requires_grad=True).tanh()
        ...     y.mul_(2)
        ...     y.sum().backward()
        >>> finding = fusedlab.explain(step).findings[0]
        >>> print(finding.kind, finding.node, finding.written_by)
        overwritten TanhBackward0 mul_
    """
    if not callable(fn):
        raise TypeError(f"explain needs a function to run, but got {type(fn).__name__}")
    report = Explanation()
    try:
        with recording(report, sys._getframe()):
            fn(*args, **kwargs)
    except Exception as error:
        if report.error is not error:
            raise
        traceback.clear_frames(error.__traceback__)  # or the report would keep their tensors
    finally:
        del fn, args, kwargs  # the error's traceback holds this frame too
    return report


def watch() -> AbstractContextManager[Explanation]:
    """`explain` for a `with` block.

    Findings with no error go to the "fusedlab" logger, which prints them unless it is configured.

    Returns:
        A context manager. It gives an `Explanation`, which is filled in when the block ends.

    Raises:
        Exception: Whatever the block raises, with the findings added as a note.

    Example:
        >>> import torch, fusedlab
        >>> with fusedlab.watch() as report:
        ...     torch.ones(2, requires_grad=True).tanh().sum().backward()
        >>> report.findings
        []
    """
    return _watching(sys._getframe(1))


@interrupt_safe
def _watching(root: FrameType) -> Iterator[Explanation]:
    report = Explanation()
    try:
        with recording(report, root):
            yield report
    except Exception as error:
        if report.findings or report.blind_spots:
            error.add_note(f"\n{report._findings_text()}")
        raise
    if report.findings or report.blind_spots:
        logging.getLogger("fusedlab").warning("%s", report)


@interrupt_safe
def recording(report: Explanation, root: FrameType) -> Iterator[Recorder]:
    """Record a block, and fill in the report however it ends. Places stop at the frame `root`."""
    recorder = Recorder(root)
    try:
        with recorder.recording():
            yield recorder
    except BaseException as error:
        report.error = error
        raise
    finally:
        fill_in(report, recorder)


def fill_in(report: Explanation, recorder: Recorder) -> None:
    """Copy the recorder's findings, timeline and blind spots into the report."""
    report.findings = recorder.checker.findings(report.error)
    report.timeline = recorder.trace.timeline()
    report.blind_spots = recorder.interceptor.blind_spots
    report._error_is_explained = bool(report.error and recorder.checker.finding_for(report.error))


def _finding_json(finding: Finding) -> dict[str, Any]:
    def released(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in items if name not in _NOT_IN_JSON}

    fields = dataclasses.asdict(
        dataclasses.replace(finding, events=(), graph=None), dict_factory=released
    )
    return {**fields, "summary": headline(finding)}


def _event_json(event: Event) -> dict[str, Any]:
    place = event.place and {"file": event.place.file, "line": event.place.line}
    return {**event._asdict(), "place": place}
