"""`find_leaks`: run a loop, and say what grows, who holds it, and why.

1. `growth.py` sees each call, and counts what is alive by the site that made it (`sites.py`).
2. When a site keeps rising, `holders.py` finds who has its tensors, and `keeping.py` the line that
   hands them over.
3. `leaks.py` tells a leak from growth that ends or is needed.
4. `settled.py` runs `measure` on one step.
"""

import dataclasses
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from fusedlab.draw.charts import curves
from fusedlab.draw.drawing import Drawing
from fusedlab.draw.html import page_html, preformatted_html, prose_html, verdict_html
from fusedlab.draw.tables import Rows, html_table, size, text_table, unit_for
from fusedlab.memory.display import line_text
from fusedlab.memory.growth import GrowthRecorder
from fusedlab.memory.leaks import Holding, Leak, LeakFinder, holdings_of
from fusedlab.memory.measure import MemoryReport
from fusedlab.memory.settled import SettledStep
from fusedlab.memory.sites import FEWEST_RISES, StepSample
from fusedlab.observe.internals import naming_what_is_missing
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.places import Owner, Place, owner_of
from fusedlab.observe.tracebacks import first_line, summary, without_our_frames
from fusedlab.observe.variables import user_frames

FORMAT_VERSION = 1
_SHOWN = 5  # leaks in full, and other growth
_HOLDERS = 10
_BARS = "▁▂▃▄▅▆▇█"
_COLUMNS = 40


@dataclass(repr=False)
class LeakReport:
    """How a run's memory grew. It prints as text, and draws itself in Jupyter.

    Attributes:
        leaks: A `Leak` for each holder whose memory grows, the largest first.
        other_growth: What grows too and is no leak, each with the reason.
        steps: How many steps were seen.
        over_steps: The `bytes` of all live tensors on each device, after up to 256 of the steps.
        step: The `MemoryReport` of the second step, or None if there was no whole one.
        error: The exception that ended the run, or None.
        alive: After an error, each `holder` with its `bytes`, the largest first.
        blind_spots: What could not be seen. A leak may hide there.

    Example:
        >>> import torch, fusedlab
        >>> def train(layer=torch.nn.Linear(4, 4)):
        ...     for _ in range(10):
        ...         layer(torch.ones(4)).sum().backward()
        >>> fusedlab.find_leaks(train).verdict
        'No leak found in 10 steps.'
    """

    leaks: list[Leak] = field(default_factory=list)
    other_growth: list[tuple[Leak, str]] = field(default_factory=list)
    steps: int = 0
    over_steps: list[StepSample] = field(default_factory=list)
    step: MemoryReport | None = None
    error: BaseException | None = None
    alive: list[Holding] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        if self.leaks:
            return _headline(self.leaks[0])
        if self.error is not None:
            return f"No leak was found before the run ended with {summary(self.error)}"
        if self.steps < FEWEST_RISES:
            return f"Too few steps to tell: {self.steps} ran, and a leak takes {FEWEST_RISES}."
        if self.blind_spots:
            return "Incomplete: no leak was found, but some of the run could not be seen."
        return f"No leak found in {self.steps} steps."

    def drawing(self) -> Drawing:
        """The bytes of all live tensors over the steps, with a line for each device."""
        unit, scale = unit_for(max((s.bytes.total() for s in self.over_steps), default=0))
        lines = {name: [count / scale for count in line] for name, line in self._lines().items()}
        steps = [sample.step for sample in self.over_steps]
        return curves(steps, lines, "step", f"{unit} alive", y_range=(0, 0))

    def to_json(self) -> str:
        """The whole report as JSON.

        Returns:
            Text in the format that docs/measure.md describes.

        Example:
            >>> import json, fusedlab
            >>> json.loads(fusedlab.find_leaks(lambda: None).to_json())["leaks"]
            []
        """
        figures = ("device", "total_bytes", "peak_bytes", "saved_bytes", "budget", "by_line")
        report = {
            "format_version": FORMAT_VERSION,
            "error": None if self.error is None else first_line(self.error),
            "leaks": [vars(leak) for leak in self.leaks],
            "other_growth": [{**vars(leak), "reason": why} for leak, why in self.other_growth],
            "steps": self.steps,
            "over_steps": [sample._asdict() for sample in self.over_steps],
            "step": self.step and {name: getattr(self.step, name) for name in figures},
            "alive": [holding._asdict() for holding in self.alive],
            "blind_spots": self.blind_spots,
        }
        return json.dumps(report, indent=1, default=_place_json) + "\n"

    def to_html(self, title: str = "fusedlab measure") -> str:
        """The whole report as a web page, with its pictures.

        Args:
            title: The page's title and heading.

        Returns:
            HTML that needs no other file.

        Example:
            >>> import fusedlab
            >>> "<title>Run 7</title>" in fusedlab.find_leaks(lambda: None).to_html("Run 7")
            True
        """
        return page_html(title, self._repr_html_())

    def __repr__(self) -> str:
        """The verdict comes last, where a terminal shows it."""
        blocks = [self._traceback(), f"One step. {self.step}" if self.step else ""]
        blocks += [self._curve_text(), "\n".join(self._remarks())]
        blocks += [text_table(*holdings_table(self.alive))] if self.alive else []
        for leak in self.leaks[:_SHOWN]:
            details = (f"  {label + ':':7}{text}" for label, text in _details(leak))
            blocks.append("\n".join([_headline(leak), *details]))
        blocks += map(_headline, self.leaks[_SHOWN:]) if self.leaks else [self.verdict]
        return "\n\n".join(block.rstrip() for block in blocks if block)

    def _repr_html_(self) -> str:
        blocks = [preformatted_html(text) for text in [self._traceback()] if text]
        for leak in self.leaks:
            blocks.append(verdict_html(_headline(leak), False))
            blocks += [f"<p><b>{k}:</b> {prose_html(text)}</p>" for k, text in _details(leak)]
        if not self.leaks:
            is_clean = self.verdict.startswith("No leak found")
            blocks.append(verdict_html(self.verdict, True if is_clean else None))
        blocks += [html_table(*holdings_table(self.alive))] if self.alive else []
        blocks += [self.drawing().svg()] if self._lines() else []
        blocks += [f"<p>{prose_html(text)}</p>" for text in self._remarks()]
        blocks += ["<h4>One step</h4>", self.step._repr_html_()] if self.step else []
        return f'<div class="tex2jax_ignore">{"".join(blocks)}</div>'

    def _lines(self) -> dict[str, list[int]]:
        devices = sorted({device for sample in self.over_steps for device in sample.bytes})
        return {device: [sample.bytes[device] for sample in self.over_steps] for device in devices}

    def _curve_text(self) -> str:
        rows = []
        for device, line in self._lines().items():
            columns = min(len(line), _COLUMNS)
            parts = (
                line[len(line) * at // columns : len(line) * (at + 1) // columns]
                for at in range(columns)
            )
            bars = "".join(_BARS[(len(_BARS) - 1) * max(part) // max(line)] for part in parts)
            rows.append(f"Alive on {device}, step by step: {size(line[0])} {bars} {size(line[-1])}")
        return "\n".join(rows)

    def _remarks(self) -> list[str]:
        growth = [
            f"{_who(leak)} grew to {size(leak.bytes)}. That is no leak, since {why}."
            for leak, why in self.other_growth[:_SHOWN]
        ]
        return growth + [f"Could not see {what}." for what in self.blind_spots]

    def _traceback(self) -> str:
        is_quiet = self.error is None or isinstance(self.error, SystemExit)
        return "" if is_quiet or not self.error else without_our_frames(self.error)


def find_leaks(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> LeakReport:
    """Run `fn(*args, **kwargs)`, and say what memory grows from step to step, and who holds it.

    Outputs, gradients, random numbers and the lives of tensors stay as they would be without it.

    Args:
        fn: A training, validation or inference loop, of 4 steps or more.
        *args, **kwargs: Passed to `fn`.

    Returns:
        A `LeakReport`. An exception from `fn`, or Ctrl-C, is its `error`, and is not raised.

    Raises:
        TypeError: If `fn` is not callable.

    Example:
        >>> import torch, fusedlab
        >>> def first_rows():
        ...     rows = []
        ...     for _ in range(10):
        ...         rows.append(torch.randn(256, 256)[0])
        >>> fusedlab.find_leaks(first_rows).verdict
        'Leak: `rows` grows by 256.0 KiB a step, and reached 2.25 MiB.'
    """
    if not callable(fn):
        raise TypeError(f"find_leaks needs a function to run, but got {type(fn).__name__}")
    report = LeakReport()
    try:
        with watching_growth(report, sys._getframe()):
            fn(*args, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        if report.error is not error:
            raise
        traceback.clear_frames(error.__traceback__)  # or the report would keep their tensors
    finally:
        del fn, args, kwargs  # the error's traceback holds this frame too
    return report


class GrowthWatch:
    """The parts that watch one run."""

    def __init__(self, report: LeakReport, root: FrameType) -> None:
        self.recorder = GrowthRecorder(root)
        self.finder, self.settled = LeakFinder(self.recorder), SettledStep(self.recorder, root)
        self.recorder.listeners += [self.finder, self.settled]
        self._report, self._is_finished = report, False

    def finish(self, error: BaseException | None) -> None:
        """Fill in the report, while the program's variables are still alive."""
        if self._is_finished:
            return
        self._is_finished = True
        report, recorder, tell = self._report, self.recorder, self.recorder.interceptor.tell
        frames = [*list(user_frames())[::-1], *_frames_of(error)]
        self.finder.follower.stop()
        recorder.listeners.remove(self.finder)
        tell(recorder.end_last_step)
        tell(self.settled.stop)
        tell(self.finder.look, frames)
        if error is not None and not isinstance(error, SystemExit):
            report.alive = tell(holdings_of, recorder, frames) or []
        report.leaks, report.other_growth = self.finder.verdicts()
        report.steps, report.over_steps = recorder.steps, recorder.curve.items()
        report.error, report.step = error, self.settled.report
        report.blind_spots = recorder.interceptor.blind_spots


@interrupt_safe
def watching_growth(report: LeakReport, root: FrameType) -> Iterator[GrowthWatch]:
    """Fill in the report when the block ends, however it ends."""
    watch = GrowthWatch(report, root)
    try:
        with naming_what_is_missing(), watch.settled.patches, watch.recorder.recording():
            try:
                yield watch
            except BaseException as error:
                watch.finish(error)
                raise
            watch.finish(None)
    finally:
        watch.recorder.close()


def holdings_table(holdings: list[Holding]) -> Rows:
    unit, scale = unit_for(holdings[0].bytes)
    rows: list[Any] = [
        (each.holder or "no variable", each.bytes / scale, line_text(each.made_at))
        for each in holdings[:_HOLDERS]
    ]
    if rest := holdings[_HOLDERS:]:
        rows.append((f"{len(rest)} others", sum(each.bytes for each in rest) / scale, ""))
    return ("alive, held by", unit, "most of it made on"), rows


def _frames_of(error: BaseException | None) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))
    return [frame for frame in frames if owner_of(frame.f_code.co_filename) is not Owner.PLUMBING]


def _who(leak: Leak) -> str:
    if leak.holder:
        return f"`{leak.holder}`"
    return "Memory that no variable holds"


def _headline(leak: Leak) -> str:
    who = _who(leak) if leak.holder else _who(leak).lower()
    if leak.nodes and leak.bytes_per_step < 1024:
        return f"Leak: {who} grows with each step, and reached {leak.nodes} graph nodes."
    return (
        f"Leak: {who} grows by {size(leak.bytes_per_step)} a step, and reached {size(leak.bytes)}."
    )


def _details(leak: Leak) -> list[tuple[str, str]]:
    places = [("Made", leak.made_at), ("Kept", leak.kept_at)]
    lines = [(label, line_text(place, innermost=False)) for label, place in places if place]
    return [*lines, ("Cause", leak.cause), ("Fix", leak.fix)]


def _place_json(place: Place) -> dict[str, Any]:
    """As in `explain`'s JSON."""
    return dataclasses.asdict(
        place, dict_factory=lambda items: {k: v for k, v in items if k != "span"}
    )
