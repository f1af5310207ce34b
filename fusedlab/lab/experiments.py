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

    Args:
        reference: Another function, which gets the arguments that it names, or the settings at
            which this one is surely right. Both then return their leaves, whose gradients count.
        **controls: As for `panel`, whose errors it raises too.

    Returns:
        A decorator, which gives a panel with a verdict and the version timeline.

    Example:
        >>> @lab.experiment(write=True)
        ... def overwrite(write):
        ...     y = torch.ones(2, requires_grad=True).exp()
        ...     (y.add_(1) if write else y + 1).sum().backward()
    """

    def decorate(function: Function) -> Panel:
        settings = reference if isinstance(reference, Mapping) else {}
        safe = {n: argument(n, options_of(controls[n]), s) for n, s in settings.items()}

        def reference_at(arguments: dict[str, Any]) -> Function | None:
            if not reference:
                return None
            if isinstance(reference, Mapping):
                return partial(function, **arguments | safe)
            named = inspect.signature(reference).parameters.keys() & arguments.keys()
            return partial(reference, **{name: arguments[name] for name in named})

        def body(**arguments: Any) -> list[Block]:
            return outcome(partial(function, **arguments), reference_at(arguments)).blocks

        return Panel(body, controls, function).open()

    return decorate


def case(label: str, *, reference: Function | None = None) -> Callable[[Function], Panel]:
    """Run an `experiment` with no controls.

    Args:
        label: Put in front of the verdict.
        reference: A function that returns the same leaves, with the right gradients.

    Returns:
        A decorator, which gives the panel.

    Example:
        >>> @lab.case("exp")
        ... def plain():
        ...     torch.ones(2, requires_grad=True).exp().sum().backward()
    """
    return lambda function: Panel(
        lambda: labelled(label, outcome(function, reference).blocks), {}, function
    ).open()


def guess(question: str, options: Sequence[object]) -> Callable[[Function], Panel]:
    """Ask first, and run the function only after the learner has chosen.

    Args:
        question: What the panel asks.
        options: Strings or numbers. The function returns the right one, or a tuple of that and
            what else to show.

    Returns:
        A decorator, which gives the panel.

    Example:
        >>> @lab.guess("What is the version after two writes?", [0, 1, 2])
        ... def version():
        ...     return torch.ones(2).add_(1).add_(1)._version
    """

    def decorate(function: Function) -> Panel:
        def body(your_guess: object) -> object:
            if your_guess is None:
                choices = "".join(f"  ○ {option}" for option in options)
                still = Content("", remark(f"Your guess: {choices}").picture)  # for print
                return Verdict(f"{question} Choose, and the code runs.", None), still
            result = function()
            right, *shown = result if isinstance(result, tuple) else (result,)
            is_right = str(your_guess) == str(right) or bool(your_guess == right)
            reply = f"Your guess was {'right' if is_right else 'wrong'}. The answer: {right}."
            return Verdict(reply, is_right), shown

        choices = {UNDECIDED: None} | {str(option): option for option in options}
        return Panel(body, {"your_guess": choices}, body).open()

    return decorate


def predict(*, reference: Function | None = None) -> Callable[[Function], Panel]:
    """Ask what the function's backward will give, and then run it as an `experiment`.

    Args:
        reference: A function that returns the same leaves, with the right gradients.

    Returns:
        A decorator, which gives the panel.

    Example:
        >>> @lab.predict()
        ... def overwrite():
        ...     torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()
    """

    def run(function: Function) -> tuple[str, list[Block]]:
        kind, blocks = outcome(function, reference)
        return _OUTCOMES[kind], blocks

    ask = guess("What will backward give?", list(_OUTCOMES.values()))
    return lambda function: ask(partial(run, function))
