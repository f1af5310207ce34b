"""Step through a function: forward statement by statement, then backward node by node."""

from fusedlab.draw.grids import listing
from fusedlab.faults.display.graph import draw_graph
from fusedlab.lab.blocks import Verdict
from fusedlab.lab.controls import Steps
from fusedlab.lab.panels import Function, Panel, seeded
from fusedlab.lab.stepping.narration import narrate
from fusedlab.lab.stepping.run import run_in_steps


def stepper(function: Function, adds_backward: bool = True) -> Panel:
    """A slider over one run of the function. Keep its tensors small.

    If the function calls no backward, one is added: from what it returns, or else from the ends of
    its graph.

    Args:
        function: Written with `def`. It is called with no arguments.
        adds_backward: False ends the run with the graph as forward left it.

    Returns:
        The panel, which is on the screen already. An error in the function is its last step.

    Raises:
        TypeError: If the function has no source, or is a lambda.

    Example:
        >>> @lab.stepper
        ... def overwrite():
        ...     y = torch.ones(2, requires_grad=True).exp()
        ...     y += 1
    """
    with seeded():
        run = run_in_steps(function, adds_backward)

    def body(step: int = len(run.moments)) -> object:
        now, before = run.moments[step - 1], run.moments[step - 2] if step > 1 else None
        sentence = narrate(now, before)
        is_last = step == len(run.moments)
        return (
            [run.verdict, sentence] if is_last else Verdict(sentence, None),
            listing(run.lines, now.lines),
            draw_graph(now.graph, before.graph if before else None, now.flows, now.running),
            run.details if is_last else None,
        )

    return Panel(body, {"step": Steps(len(run.moments))}, body).open()
