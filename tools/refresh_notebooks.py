"""Run the lessons and store their outputs, for nbval and for readers with no kernel."""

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


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, store_widget_state=False).execute()
    notebook.metadata = nbformat.from_dict(_METADATA)
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            data.pop(WIDGET_VIEW, None)
            if "image/png" in data:
                data.pop("text/html", None)  # it holds the same picture, under a random name
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("data", True)]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all")
    for lesson in parser.parse_args().notebooks or sorted(ROOT.glob("notebooks/*.ipynb")):
        refresh(lesson)
        print(f"{lesson.name}: {lesson.stat().st_size // 1024} KiB", flush=True)
