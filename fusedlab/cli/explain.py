"""`fusedlab explain`: run a script as Python would, under the recorder."""

import argparse
import builtins
import contextlib
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from fusedlab.cli.arguments import output_file
from fusedlab.faults.explain import Explanation, recording


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="run a script and name the lines behind its in-place faults",
        usage="%(prog)s [--json FILE] [--html FILE] script.py [ARG ...]",
        allow_abbrev=False,
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the report as JSON")
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write it as one page")
    parser.add_argument(
        "argv", nargs=argparse.PARSER, metavar="script.py", help="and its arguments"
    )
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    argv = arguments.argv[1:] if arguments.argv[0] == "--" else arguments.argv
    script = Path(argv[0]).absolute()
    code = _compile(script, arguments.parser)
    outputs = [path.resolve() for path in (arguments.json, arguments.html) if path]
    if len({script.resolve(), *outputs}) <= len(outputs):
        arguments.parser.error("the script, --json and --html must be different files")

    report, stderr = Explanation(), sys.stderr  # the script may redirect its own
    with contextlib.suppress(BaseException), recording(report, sys._getframe()):
        _run_as_main(code, script, argv)
    if arguments.json:
        arguments.json.write_text(report.to_json(), encoding="utf-8")
    if arguments.html:
        page = report.to_html(f"fusedlab explain {script.name}")
        arguments.html.write_text(page, encoding="utf-8", errors="replace")
    with contextlib.suppress(ValueError, OSError):  # the script may have closed it
        sys.stdout.flush()
    print(f"\n{report}", file=stderr)
    return int(bool(report.findings) or report.error is not None)


def _compile(script: Path, parser: argparse.ArgumentParser) -> CodeType:
    try:
        if script.suffix == ".ipynb":
            parser.error(f"{script.name} is a notebook: use the %%explain magic in it")
        return compile(script.read_bytes(), str(script), "exec", dont_inherit=True)
    except OSError as error:
        parser.error(f"cannot read {script}: {error.strerror}")
    except (SyntaxError, ValueError) as error:
        parser.error(f"{script.name} is not valid Python: {error}")


def _run_as_main(code: CodeType, script: Path, argv: list[str]) -> None:
    """Not through runpy, which takes `__main__` away again while threads and atexit need it."""
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(script))
    vars(main).update(
        __file__=str(script), __cached__=None, __loader__=loader, __builtins__=builtins
    )
    sys.modules["__main__"], sys.argv = main, argv
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    try:
        exec(code, vars(main))
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    # What Python does next: tell executors to finish, and wait for the script's other threads.
    threading._shutdown()  # type: ignore[attr-defined]
