"""`fusedlab lessons` copies the notebooks out of the package, and `fusedlab lab` opens them too."""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LAB_EXTRA = ("jupyterlab", "ipywidgets", "matplotlib", "sklearn")


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("lessons", help="copy the notebooks; existing files are kept")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.set_defaults(run=run_lessons, parser=parser)

    parser = subparsers.add_parser("lab", help="copy the notebooks, and open them in JupyterLab")
    folder = {"nargs": "?", "default": "fusedlab-lessons", "help": "default: %(default)s"}
    parser.add_argument("folder", type=Path, metavar="DIR", **folder)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="after DIR: flags for JupyterLab")
    parser.set_defaults(run=run_lab, parser=parser)


def run_lessons(arguments: argparse.Namespace) -> int:
    folder, lessons = arguments.folder, _lessons()
    new = [lesson for lesson in lessons if not os.path.lexists(folder / lesson.name)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for lesson in new:
            with (folder / lesson.name).open("xb") as copy:
                copy.write(lesson.read_bytes())
    except OSError as error:
        cause = "it is not a folder" if folder.is_file() else error.strerror
        arguments.parser.error(f"cannot copy the lessons to {folder}: {cause}")
    kept = len(lessons) - len(new)
    print(f"Lessons in {folder}: {len(new)} copied, {kept} already there and left as they were.")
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


def _lessons() -> list[Path]:
    """A wheel has them inside the package, and a clone beside it."""
    package = Path(__file__).parents[1]
    home = package if (package / "notebooks").is_dir() else package.parent
    return sorted(home.glob("notebooks/[0-9][0-9]_*.ipynb"))


def with_line_numbers() -> dict[str, str]:
    """The environment, with our default settings for JupyterLab. The user's own come first."""
    paths = (os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).parent / "jupyter"))
    return os.environ | {"JUPYTER_CONFIG_PATH": os.pathsep.join(filter(None, paths))}
