"""Copy the lessons or the assignment out of the package. `fusedlab lab` opens the lessons too."""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LAB_EXTRA = ("jupyterlab", "ipywidgets", "matplotlib", "sklearn")
_ASSIGNMENT = ("nbgrader_config.py", "source/puzzles/puzzles.ipynb")


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("lessons", help="copy the notebooks; existing files are kept")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.set_defaults(run=run_lessons, parser=parser)

    parser = subparsers.add_parser("lab", help="copy the notebooks, and open them in JupyterLab")
    folder = {"nargs": "?", "default": "fusedlab-lessons", "help": "default: %(default)s"}
    parser.add_argument("folder", type=Path, metavar="DIR", **folder)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="after DIR: flags for JupyterLab")
    parser.set_defaults(run=run_lab, parser=parser)

    parser = subparsers.add_parser(
        "assignment",
        help="for instructors: copy the puzzles, with solutions, as an nbgrader course",
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.set_defaults(run=run_assignment, parser=parser)


def run_lessons(arguments: argparse.Namespace) -> int:
    _copy("lessons", _shipped("notebooks"), _lessons(), arguments)
    return 0


def run_assignment(arguments: argparse.Namespace) -> int:
    home = _shipped("assignment")
    _copy("assignment", home, [home / name for name in _ASSIGNMENT], arguments)
    print("It holds the solutions. In that folder, run: nbgrader generate_assignment puzzles")
    return 0


def run_lab(arguments: argparse.Namespace) -> int:
    if not all(map(find_spec, _LAB_EXTRA)):
        arguments.parser.exit(2, 'fusedlab lab needs the lab extra: pip install "fusedlab[lab]"\n')
    run_lessons(arguments)
    command = [sys.executable, "-m", "jupyterlab", _lessons()[0].name, *arguments.flags]
    server = subprocess.Popen(command, cwd=arguments.folder, env=with_line_numbers())
    while True:
        try:
            return server.wait()
        except KeyboardInterrupt:  # JupyterLab gets Ctrl+C too, and asks before it stops
            continue


def _copy(what: str, home: Path, files: list[Path], arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    targets = {file: folder / file.relative_to(home) for file in files}
    new = {file: target for file, target in targets.items() if not os.path.lexists(target)}
    try:
        for target in new.values():
            target.parent.mkdir(parents=True, exist_ok=True)
        for file, target in new.items():
            with target.open("xb") as copy:
                copy.write(file.read_bytes())
    except OSError as error:
        cause = "it is not a folder" if folder.is_file() else error.strerror
        arguments.parser.error(f"cannot copy the {what} to {folder}: {cause}")
    counts = f"{len(new)} copied, {len(files) - len(new)} already there and left as they were"
    print(f"{what.capitalize()} in {folder}: {counts}.")


def _lessons() -> list[Path]:
    return sorted(_shipped("notebooks").glob("[0-9][0-9]_*.ipynb"))


def _shipped(folder: str) -> Path:
    """A wheel has it inside the package, and a clone beside it."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def with_line_numbers() -> dict[str, str]:
    """The environment, with our default settings for JupyterLab. The user's own come first."""
    paths = (os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).parent / "jupyter"))
    return os.environ | {"JUPYTER_CONFIG_PATH": os.pathsep.join(filter(None, paths))}
