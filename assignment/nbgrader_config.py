import sys
from pathlib import Path

c = get_config()  # noqa: F821

c.CourseDirectory.course_id = "fusedlab"

# Each answer cell has its own starter, so nothing takes the place of the solution.
c.ClearSolutions.code_stub = {"python": ""}

# Seconds for one cell. Then nbgrader interrupts it, and goes on with the next puzzle.
c.Execute.timeout = 30


def warn_of_the_practice_copy(assignment, student, notebooks):
    """nbgrader gives 0, with no reason, to a notebook that has none of its cells."""
    for notebook in notebooks:
        if '"nbgrader"' not in Path(notebook).read_text("utf-8"):
            print(
                f"[WARNING] {notebook} gets 0, since it has no test cells. "
                "It may be lesson 12. Ask for the released notebook.",
                file=sys.stderr,
            )


c.Autograde.pre_convert_hook = warn_of_the_practice_copy
