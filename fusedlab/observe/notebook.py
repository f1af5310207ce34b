"""Which notebook cell a piece of code came from."""

import linecache
import sys

_our_cells: dict[str, int] = {}


def add_cell(file: str, text: str, number: int) -> None:
    """Register a cell's text and number under the file name that it is compiled with."""
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    _our_cells[file] = number


def cell_number(file: str) -> int | None:
    """The execution count of the cell that IPython compiled under this name."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if not shell or file in _our_cells:
        return _our_cells.get(file)
    if hasattr(shell.compile, "format_code_name"):
        name = shell.compile.format_code_name(file)  # such as ("Cell", "In[7]")
        return int(name[1].strip("In[]")) if name else None
    # IPython 7, which Colab has, keeps the text of each cell and not its number.
    if file not in getattr(linecache, "_ipython_cache", ()):
        return None
    text, inputs = "".join(linecache.getlines(file)).strip(), shell.user_ns.get("In", ())
    numbers = (number for number, each in enumerate(inputs) if each.strip() == text)
    return max(numbers, default=shell.execution_count)
