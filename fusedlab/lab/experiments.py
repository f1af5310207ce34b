"""Panels that run their function under the recorder: a verdict, then the version timeline."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fusedlab.lab.blocks import Block, Verdict
from fusedlab.lab.controls import argument, options_of
from fusedlab.lab.outcomes import outcome
from fusedlab.lab.panels import Function, Panel, labelled
from fusedlab.lab.results import as_blocks

_GUESSES = {"?": None, "right gradient": "right", "an error": "error", "wrong gradient": "wrong"}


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


def predict(*, reference: Function | None = None) -> Callable[[Function], Panel]:
    """Ask what the function's backward will give. It runs only after the learner has guessed."""

    def decorate(function: Function) -> Panel:
        def body(your_guess: str | None) -> list[Block]:
            if your_guess is None:
                choices = ", ".join(list(_GUESSES)[1:-1]) + f" or {list(_GUESSES)[-1]}"
                return [Verdict(f"What will backward give: {choices}? Choose, and it runs.", None)]
            result = outcome(function, reference)
            is_right = result.kind == your_guess
            reply = "Your guess was right." if is_right else "That is not what happens."
            return as_blocks([reply, result.blocks])

        return Panel(body, {"your_guess": _GUESSES}, function).open()

    return decorate
