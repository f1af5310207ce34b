"""A panel: controls on top, and under them what the cell's function returns."""

import contextlib
import inspect
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from fusedlab.lab.blocks import Block, Verdict, code
from fusedlab.lab.controls import UNDECIDED, Control
from fusedlab.lab.results import as_blocks, raised
from fusedlab.lab.screen import Screen, show_still
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.tracebacks import without_our_frames

Function = Callable[..., Any]


@interrupt_safe
def seeded() -> Iterator[None]:
    """The same random numbers in every run, and none taken from the notebook's own streams."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed_all(0)
        yield


class Panel:
    """Runs `body` again when a control moves. A generator is long work, and waits for Run."""

    def __init__(self, body: Function, controls: Mapping[str, object], signed: Function) -> None:
        """`signed` is the cell's function, whose default arguments set the controls at first."""
        parameters = inspect.signature(signed).parameters
        self._body = body
        self._controls = {name: Control(name, kind) for name, kind in controls.items()}
        for name, control in self._controls.items():
            if name in parameters and parameters[name].default is not inspect.Parameter.empty:
                control.start_at(parameters[name].default)
        self._starts = self._settings()
        self._blocks: list[Block] = []
        self._failure: str | None = None
        self._is_long = inspect.isgeneratorfunction(body)
        self._shown = [control for control in self._controls.values() if not control.is_fixed]
        self._screen = Screen([c.view for c in self._shown], self._is_long, self._redraw)
        for control in self._shown:
            control.widget.observe(self._mark_stale if self._is_long else self._redraw, "value")

    def case(self, label: str, /, **settings: Any) -> None:
        """Show just the verdict of one run, with these settings in place of the first ones."""
        if unknown := settings.keys() - self._controls.keys():
            raise TypeError(f"this panel has no control {min(unknown)}")
        show(labelled(label, self._run(self._starts | settings))[0])

    def open(self) -> "Panel":
        self._screen.open()
        try:
            self._run_and_draw()  # an interrupt goes on from here, and so stops Run All
        finally:
            self._screen.store_now()
        return self

    def _ipython_display_(self) -> None:
        """It is on the screen already."""

    def _settings(self) -> dict[str, Any]:
        return {name: control.widget.value for name, control in self._controls.items()}

    def _run(self, settings: Mapping[str, Any], draw: Function = lambda _: None) -> list[Block]:
        arguments = {name: self._controls[name].argument(s) for name, s in settings.items()}
        # Or what a callback prints would go to JupyterLab's log, where nobody looks.
        with seeded(), contextlib.redirect_stdout(io.StringIO()) as printed:
            result = self._body(**arguments)
            is_stepwise = inspect.isgenerator(result)
            blocks = self._follow(result, draw) if is_stepwise else as_blocks(result)
        return blocks + [code(text) for text in [printed.getvalue().rstrip()] if text]

    def _follow(self, steps: Any, draw: Function) -> list[Block]:
        """Each step is the fraction done, what to show so far, or a tuple of both."""
        blocks: list[Block] = []
        with contextlib.closing(steps):
            while True:
                try:
                    step = next(steps)
                except StopIteration as stop:
                    return as_blocks(stop.value) or blocks
                shown = list(step) if isinstance(step, tuple) else [step]
                if shown and isinstance(shown[0], Real):
                    self._screen.progress.value = shown.pop(0)
                if fresh := as_blocks(shown):
                    draw(blocks := fresh)

    def _redraw(self, _: object = None) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # the panel has said so
            self._run_and_draw()

    def _run_and_draw(self) -> None:
        self._failure = None
        try:
            with self._screen.busy():
                self._draw(self._run(self._settings(), self._draw))
        except KeyboardInterrupt:
            self._draw([Verdict("Interrupted, so there is no result. Press Run.", None)])
            self._screen.offer_run()
            raise
        except Exception as error:  # Jupyter would hide it, and leave the last result standing
            self._failure = without_our_frames(error)
            headline = f"This panel's code raised {type(error).__name__}."
            self._draw([replace(raised(error), text=headline), code(self._failure)])

    def _draw(self, blocks: list[Block]) -> None:
        self._blocks = blocks or as_blocks("The function returned nothing to show.")
        chosen = [c for c in self._shown if c.widget.value != UNDECIDED]
        caption = ",   ".join(f"{c.widget.description} = {c.widget.value}" for c in chosen)
        self._screen.draw(self._blocks, caption)

    def _mark_stale(self, _: object) -> None:
        self._screen.progress.value = 0.0
        self._draw([Verdict("The settings have changed: press Run.", None)])


def panel(**controls: object) -> Callable[[Function], Panel]:
    """Show what the function returns, under a control for each of its arguments.

    For long work, make it a generator. Each `yield` gives the fraction done, what to show so far,
    or a tuple of both.
    """
    return lambda function: Panel(function, controls, function).open()


def show(*things: object) -> None:
    """Show verdicts, tables and charts with no controls."""
    blocks = as_blocks(things)
    if all(isinstance(block, Verdict) for block in blocks):
        show_still(blocks)
    else:
        panel()(lambda: blocks)


def labelled(label: str, blocks: Sequence[Block]) -> list[Block]:
    """The blocks with the first verdict in front, under the label."""
    first = next((b for b in blocks if isinstance(b, Verdict)), Verdict("It ran.", None))
    return [replace(first, text=f"{label} · {first.text}"), *(b for b in blocks if b is not first)]
