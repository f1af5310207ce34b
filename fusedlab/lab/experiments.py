"""Panels that run their function under the recorder: a verdict, then the version timeline."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fusedlab.lab.blocks import Block, Content, Verdict, remark
from fusedlab.lab.controls import UNDECIDED, argument, options_of
from fusedlab.lab.outcomes import outcome
from fusedlab.lab.panels import Function, Panel, labelled

_OUTCOMES = {"right": "right gradient", "error": "an error", "wrong": "wrong gradient"}


def experiment(
    *, reference: Function | Mapping[str, Any] | None = None, **controls: object
) -> Callable[[Function], Panel]:
    """Run the function's forward and backward at each setting of the controls.

    To check its gradients, have it return its leaves, and give a `reference`: another function,
    which gets the arguments that it names, or the settings at which this one is surely right.
    """

    def decorate(function: Function) -> Panel:
        settings = reference if isinstance(reference, Mapping) else {}
        safe = {n: argument(n, options_of(controls[n]), s) for n, s in settings.items()}

        def twin(arguments: dict[str, Any]) -> Function | None:
            if not reference:
                return None
            if isinstance(reference, Mapping):
                return partial(function, **arguments | safe)
            named = inspect.signature(reference).parameters.keys() & arguments.keys()
            return partial(reference, **{name: arguments[name] for name in named})

        def body(**arguments: Any) -> list[Block]:
            return outcome(partial(function, **arguments), twin(arguments)).blocks

        return Panel(body, controls, function).open()

    return decorate


def case(label: str, *, reference: Function | None = None) -> Callable[[Function], Panel]:
    """An experiment with no controls, whose verdict carries a label."""
    return lambda function: Panel(
        lambda: labelled(label, outcome(function, reference).blocks), {}, function
    ).open()


def guess(question: str, options: Sequence[str]) -> Callable[[Function], Panel]:
    """Ask first, then run the function. It returns the right option, and what else to show."""

    def decorate(function: Function) -> Panel:
        def body(your_guess: str | None) -> object:
            if your_guess is None:
                choices = "".join(f"  ○ {option}" for option in options)
                still = Content("", remark(f"Your guess: {choices}").picture)  # for print
                return Verdict(f"{question} Choose, and the code runs.", None), still
            result = function()
            right, *shown = result if isinstance(result, tuple) else (result,)
            is_right = your_guess == str(right)
            reply = f"Your guess was {'right' if is_right else 'wrong'}. The answer: {right}."
            return Verdict(reply, is_right), shown

        choices = {UNDECIDED: None} | {option: option for option in options}
        return Panel(body, {"your_guess": choices}, body).open()

    return decorate


def predict(*, reference: Function | None = None) -> Callable[[Function], Panel]:
    """Ask what the function's backward will give. It runs only after the learner has guessed."""

    def run(function: Function) -> tuple[str, list[Block]]:
        kind, blocks = outcome(function, reference)
        return _OUTCOMES[kind], blocks

    ask = guess("What will backward give?", list(_OUTCOMES.values()))
    return lambda function: ask(partial(run, function))
