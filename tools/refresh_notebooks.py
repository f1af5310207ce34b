"""Run the lessons and store their outputs, for nbval and for readers with no kernel.

A lesson is not stored if one of its panels raises, as it does when its timings are noisy.
"""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from fusedlab.lab.screen import WIDGET_VIEW

ROOT = Path(__file__).parents[1]
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


# A panel shows its error and lets the notebook run on, so the kernel is asked afterwards.
_FAILURES = """
from fusedlab.lab.panels import Panel as _Panel
for _each in {each for each in globals().values() if isinstance(each, _Panel) and each._failure}:
    print(_each._failure.strip().splitlines()[-1])
"""
_STEADY = "__import__('tools.steady_timings').steady_timings.install()"


def refresh(path: Path, is_draft: bool = False) -> str:
    """Store the outputs and return "", or leave the file as it is and return why."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(_FAILURES))
    client = NotebookClient(notebook, record_timing=False, store_widget_state=False)

    async def check_timings(notebook: object) -> None:
        reply = await client.kc.execute(_STEADY, silent=True, reply=True)
        if reply["content"]["status"] != "ok":
            raise RuntimeError(f"cannot check the timings: {reply['content']['evalue']}")

    client.on_notebook_start = None if is_draft else check_timings
    client.execute(cwd=ROOT)
    if failures := notebook.cells.pop().outputs:
        lines = "".join(output.text for output in failures).splitlines()
        return "; ".join(sorted(set(lines)))
    notebook.metadata = nbformat.from_dict(_METADATA)
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            data.pop(WIDGET_VIEW, None)
            if "image/png" in data:
                data.pop("text/html", None)  # it holds the same picture, under a random name
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("data", True)]
    nbformat.write(notebook, path)
    return ""


def lessons_named(names: list[str]) -> list[Path]:
    """A name is a file, or the start of a lesson's file name. No names mean every lesson."""
    lessons = sorted(ROOT.glob("notebooks/*.ipynb"))
    chosen = []
    for name in names:
        found = [Path(name)] if Path(name).is_file() else ROOT.glob(f"notebooks/{name}*.ipynb")
        if not (paths := sorted(found)):
            raise SystemExit(f"no lesson's name starts with {name!r}")
        chosen += paths
    return chosen or lessons


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", help="such as 08 or 11_fit; default: all")
    parser.add_argument("--draft", action="store_true", help="take each timing once, unchecked")
    arguments, refused = parser.parse_args(), []
    for lesson in lessons_named(arguments.lessons):
        if reason := refresh(lesson, arguments.draft):
            refused.append(lesson.name[:2])
        result = f"not stored: {reason}" if reason else f"{lesson.stat().st_size // 1024} KiB"
        print(f"{lesson.name}: {result}", flush=True)
    if refused:
        raise SystemExit(f'To try these again: make notebooks LESSONS="{" ".join(refused)}"')
