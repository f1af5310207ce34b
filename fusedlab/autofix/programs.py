"""A script or a module, run as Python would, with edited sources if asked."""

import ast
import builtins
import os
import runpy
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol

Trees = Mapping[str, ast.Module]  # by real path, or by a cell's name


class Program(Protocol):
    """What a rerun runs. It is pickled on its way to the fork server."""

    outlives_its_run: bool  # its names can still be used afterwards
    is_starting: bool  # a notebook's earlier cells are being replayed

    def run(self, edited: Trees) -> object:
        """Run as `__main__`, with these edited sources, which stay for the rest of the process."""


@dataclass
class Script:
    """A `Program` from a command line. `argv[0]` is a path, or with `is_module` a module's name."""

    argv: list[str]
    is_module: bool = False
    outlives_its_run = False
    is_starting = False

    def run(self, edited: Trees) -> None:
        """Run the script. `runpy.run_path` would take `__main__` away while threads need it."""
        if edited:
            import_edited(edited)
        namespace, sys.argv = new_main_module(), list(self.argv)
        if not sys.flags.safe_path:
            sys.path[0] = (
                os.getcwd() if self.is_module else str(Path(self.argv[0]).resolve().parent)
            )
        try:
            if self.is_module:
                runpy._run_module_as_main(self.argv[0])  # type: ignore[attr-defined]
            else:
                file = str(Path(self.argv[0]).absolute())
                loader = SourceFileLoader("__main__", file)
                namespace.update(__file__=file, __cached__=None, __loader__=loader)
                exec(compile_file(file, edited), namespace)
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        # What Python does next: tell executors to finish, and wait for the script's other threads.
        threading._shutdown()  # type: ignore[attr-defined]


def new_main_module() -> dict[str, Any]:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    return vars(main)


def compile_file(file: str, edited: Trees) -> CodeType:
    source = edited.get(os.path.realpath(file)) or Path(file).read_bytes()
    return compile(source, file, "exec", dont_inherit=True)


def import_edited(edited: Trees) -> None:
    get_code = SourceFileLoader.get_code

    def get_edited_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        is_edited = os.path.realpath(loader.path) in edited
        return compile_file(loader.path, edited) if is_edited else get_code(loader, name)

    SourceFileLoader.get_code = get_edited_code  # type: ignore[method-assign, assignment]
