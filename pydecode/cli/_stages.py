"""``--stage`` and ``--program``: a user's function, loaded from the ``FILE:NAME`` that is given."""

import argparse
import functools
import importlib.util
import runpy
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydecode._inputs.scalars import show, suggest
from pydecode._rows.user_stages import Function, name_of
from pydecode.config import STAGES

_Run = Callable[[Path], dict[str, Any]]  # runs a file, and returns its globals


def load(text: str) -> Function:
    """Return the function that ``FILE:NAME`` names, with globals of its own."""
    return _load(text, lambda path: runpy.run_path(str(path)))


def load_program(text: str) -> Function:
    """Return a function of a file that runs once, as a module, which a process pool can find."""
    return _load(text, lambda path: vars(_module_of(path, path.read_bytes())))


@functools.cache
def _module_of(path: Path, source: bytes) -> types.ModuleType:
    name = path.stem.replace(".", "_")
    while name in sys.modules or _names_another_file(name, path):
        name += "_"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _names_another_file(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin != str(path)


def _load(text: str, run: _Run) -> Function:
    file, _, name = text.rpartition(":")
    if not file or not name.isidentifier():
        raise argparse.ArgumentTypeError(
            f"must name a file and a function in it, like mine.py:top_a, got {text!r}"
        )
    defined = _run_file(file, run)
    function = defined.get(name)
    if not callable(function):
        known = [key for key, value in defined.items() if callable(value)]
        raise argparse.ArgumentTypeError(f"{file} has no function {name!r}.{suggest(name, known)}")
    if isinstance(function, type):
        raise argparse.ArgumentTypeError(
            f"{name} is a class. In {file}, give a name to an instance of it, and pass that"
        )
    if name_of(function) != name:  # such as a lambda: --order and the records go by this name
        function = functools.partial(function)
        vars(function)["__name__"] = name
    return function


def _run_file(file: str, run: _Run) -> dict[str, Any]:
    """Run a file as Python runs a script, but not as ``__main__``, and return its globals."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"there is no file {file}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    try:
        return run(path)
    except (Exception, SystemExit) as error:
        raise argparse.ArgumentTypeError(_describe_failure(error, file, path)) from error


def _describe_failure(error: BaseException, file: str, path: Path) -> str:
    """Say in one line where a file failed to run, and why."""
    blames_encoding = "null bytes" in str(error) or "utf-8" in str(error).lower()
    if isinstance(error, SyntaxError | ValueError) and blames_encoding:
        return f"{file} is not UTF-8 text, which Python needs. Save it as UTF-8"
    if isinstance(error, SyntaxError):
        return f"{file}, line {error.lineno}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    place = f"{file}, line {lines[-1]}" if lines else file
    return f"{place}: {type(error).__name__}: {show(str(error))}"


def placed(
    order: Sequence[str | Function] | None, functions: Sequence[Function]
) -> list[str | Function]:
    """Return an order with each function where its name stands, or else at the end."""
    by_name = {name_of(function): function for function in functions}
    stages: list[str | Function] = []
    for stage in order or STAGES:
        if isinstance(stage, str) and stage not in STAGES:  # a built-in stage keeps its name
            stages.append(by_name.get(stage, stage))
        else:
            stages.append(stage)
    unplaced = [function for function in functions if function not in stages]
    return [*stages, *unplaced]
