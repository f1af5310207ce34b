"""Arguments that commands share, and their checks, which fail before any work starts."""

import argparse
import os
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from fusedlab.autofix.programs import Script, compile_file


def output_file(text: str) -> Path:
    """A file that can be written, as an absolute path: a script may change the directory."""
    path = Path(text).absolute()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder, not a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"no permission to write {text}")
    return path


def positive_number(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def add_script_arguments(parser: argparse.ArgumentParser, steps_help: str) -> None:
    parser.add_argument("--steps", type=positive_integer, metavar="N", help=steps_help)
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the report as JSON")
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write it as one page")
    parser.add_argument("-m", action="store_true", dest="is_module", help="run a module by name")
    parser.add_argument(
        "argv", nargs=argparse.PARSER, metavar="script.py", help="and its arguments"
    )


def script_of(arguments: argparse.Namespace, command: str) -> Script:
    """It exits with a usage error if the script cannot run."""
    argv = arguments.argv[1:] if arguments.argv[0] == "--" else arguments.argv
    script = Script(argv, arguments.is_module)
    if problem := _problem(script, arguments, command):
        arguments.parser.error(problem)
    return script


def _problem(script: Script, arguments: argparse.Namespace, command: str) -> str | None:
    name, path = script.argv[0], Path(script.argv[0])
    outputs = [path.resolve() for path in (arguments.json, arguments.html) if path]
    if len({path.resolve(), *outputs}) <= len(outputs):
        return "the script, --json and --html must be different files"
    if script.is_module:
        package = name.partition(".")[0]
        is_found = package and (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package))
        return None if is_found else f"there is no module named {name}"
    if path.suffix == ".ipynb":
        return f"{path.name} is a notebook: use the %%{command} magic in it"
    try:
        compile_file(name, {})
    except OSError as error:
        return f"cannot read {path.absolute()}: {error.strerror}"
    except (SyntaxError, ValueError) as error:
        return f"{path.name} is not valid Python: {error}"
    return None
