"""The public names with their signatures, and the commands' flags, as plain data."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import pydecode
from pydecode import cli


def public_modules():
    root = Path(pydecode.__file__).parent
    for path in sorted(root.rglob("*.py")):
        parts = ["pydecode", *path.relative_to(root).with_suffix("").parts]
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def _defined(module):
    """Yield the names that a module exports or defines, and not those that it only imports."""
    yield from getattr(module, "__all__", ())
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name


def parameters(value):
    """Return each parameter's name, kind and default; None for what is no function or class."""
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return None
    function = value.__init__ if dataclasses.is_dataclass(value) else value
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception without a constructor of its own
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def names():
    found = {}
    for module in public_modules():
        for name in sorted({name for name in _defined(module) if not name.startswith("_")}):
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = parameters(value)
            if inspect.isclass(value) and not any(
                key.endswith(f":{name}") for key in list(found)[:-1]
            ):
                own = [kind for kind in value.__mro__ if kind.__module__.startswith("pydecode")]
                for member in sorted({m for kind in own for m in vars(kind) if m[0] != "_"}):
                    found[f"{module.__name__}:{name}.{member}"] = parameters(getattr(value, member))
    return found


def flags():
    [commands] = cli._build_parser()._subparsers._group_actions
    return {
        f"{command} {flag}": {
            "action": type(action).__name__,
            "nargs": action.nargs,
            "default": action.default,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }
