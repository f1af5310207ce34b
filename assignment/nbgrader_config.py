c = get_config()  # noqa: F821

c.CourseDirectory.course_id = "fusedlab"

# Each answer cell has its own starter, so nothing takes the place of the solution.
c.ClearSolutions.code_stub = {"python": ""}

# Seconds for one cell. Then nbgrader interrupts it, and goes on with the next puzzle.
c.Execute.timeout = 30
