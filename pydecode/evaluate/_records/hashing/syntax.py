"""What a Python function's text and bytecode say: its source, and the names that it uses."""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

_MUTATING_METHODS = (
    *("append", "add", "extend", "update", "setdefault"),
    *("pop", "insert", "clear", "remove"),
)


_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class ImportStatement(NamedTuple):
    """``import module``, or ``from module import names``, whose `level` counts leading dots."""

    module: str
    names: tuple[str, ...]
    level: int


# From the bytecode


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions inside it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from codes_in(inner)


def constants_of(code: CodeType) -> list[object]:
    """Return a code's constants, less the functions inside it."""
    return [constant for constant in code.co_consts if not inspect.iscode(constant)]


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the bytecode of all `codes_in` a function."""
    instructions: list[dis.Instruction] = []
    for inner in codes_in(code):
        instructions += dis.get_instructions(inner)
    return [instruction for instruction in instructions if instruction.opname != "EXTENDED_ARG"]


def _operands(function: FunctionType, *opnames: str) -> set[str]:
    """Return the names on which a function runs any of these operations."""
    instructions = _instructions(function.__code__)
    return {instruction.argval for instruction in instructions if instruction.opname in opnames}


def names_in(function: FunctionType) -> list[str]:
    """Return the names of the global variables and attributes in a function, in order of use."""
    names: list[str] = []
    for code in codes_in(function.__code__):
        names += code.co_names
    return list(dict.fromkeys(names))


def globals_loaded_by(function: FunctionType) -> set[str]:
    """Return the names of the global variables and builtins that a function loads."""
    return _operands(function, "LOAD_GLOBAL", "LOAD_NAME")


def imports_in(function: FunctionType) -> Iterator[ImportStatement]:
    """Yield the import statements in a function."""
    instructions = _instructions(function.__code__)
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            load_level, load_names = instructions[index - 2 : index]
            yield ImportStatement(instruction.argval, load_names.argval or (), load_level.argval)


# From the source file. An ``async def`` counts as having a source only `with_async`: the stored
# hashes of stages and models have taken it by its bytecode.


def _file_text(function: FunctionType) -> str:
    linecache.checkcache(function.__code__.co_filename)
    return "".join(linecache.getlines(function.__code__.co_filename))


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file
            return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def _functions_in(text: str) -> list[_Definition]:
    nodes = ast.walk(_parsed(text))
    return [node for node in nodes if isinstance(node, _Definition)]


@functools.lru_cache(maxsize=32)
def _compiled(text: str) -> set[CodeType]:
    """Return the code in a file. A notebook compiles each statement alone, to other bytecode."""
    whole_file = _parsed(text)
    statements = [ast.Module([statement], []) for statement in whole_file.body]
    codes: set[CodeType] = set()
    for unit in (whole_file, *statements):
        with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            codes.update(codes_in(compile(unit, "", "exec", dont_inherit=True)))
    return codes


def _definitions(function: FunctionType, *, with_async: bool) -> list[_Definition]:
    """Return the nodes that may define a function: one, unless several lambdas share its line."""
    code = function.__code__
    nodes = [node for node in _functions_in(_file_text(function)) if _may_define(node, code)]
    return [node for node in nodes if with_async or not isinstance(node, ast.AsyncFunctionDef)]


def _may_define(node: _Definition, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return code.co_name == "<lambda>" and code.co_firstlineno == node.lineno
    first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return code.co_name == node.name and code.co_firstlineno == first_line


def _nodes_in(function: FunctionType, *, with_async: bool) -> list[ast.AST]:
    """Return the nodes of a function's definition, each before those inside it."""
    nodes: list[ast.AST] = []
    for definition in _definitions(function, with_async=with_async):
        nodes += ast.walk(definition)
    return nodes


def _last_name(node: ast.AST) -> str:
    """Return ``b`` for the expressions ``b`` and ``a.b``, and "" for any other."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


def source_of(function: FunctionType, *, with_async: bool) -> str:
    """Return a function's own text, which for a lambda is less than its line, or "" if unknown."""
    definitions = _definitions(function, with_async=with_async)
    if len(definitions) != 1:  # of several lambdas on a line, only the bytecode tells them apart
        return ""
    return ast.get_source_segment(_file_text(function), definitions[0]) or ""


def is_as_in_its_file(function: FunctionType) -> bool:
    """Say whether the function's file gives this code. It may have been edited since it ran."""
    return function.__code__ in _compiled(_file_text(function))


def may_write(function: FunctionType, *, with_async: bool = False) -> set[str]:
    """Return the names of the outer variables and the attributes that a function may change."""
    names = _operands(function, "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    for node in _nodes_in(function, with_async=with_async):
        match node:
            case ast.Subscript(container, ctx=ast.Store()):  # container[key] = ...
                names.add(_last_name(container))
            case ast.Attribute(container, ctx=ast.Store()):  # container.name = ...
                names.add(_last_name(container))
            case ast.Attribute(container, method) if method in _MUTATING_METHODS:
                names.add(_last_name(container))
    return names


def may_read(function: FunctionType, *, with_async: bool) -> set[str]:
    """Return all names in a function, but those of what it only writes to, as to a log."""
    nodes = _nodes_in(function, with_async=with_async)
    if not nodes:
        return {*names_in(function), *function.__code__.co_freevars}
    names = {name for name in names_in(function) if "__" in name}  # as Python has mangled them
    only_written = set()
    for node in nodes:
        match node:
            # container.append(...), as a statement of its own
            case ast.Expr(ast.Call(ast.Attribute(container, method))) if (
                method in _MUTATING_METHODS
            ):
                only_written.add(container)
            case ast.Subscript(container, ctx=ast.Store()):  # container[key] = ...
                only_written.add(container)
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                if node not in only_written:
                    names.add(_last_name(node))
            case ast.Constant(str(name)) | ast.alias(name):  # for getattr, or imported
                names.add(name)
    return names


def set_anew_by(function: FunctionType) -> set[str]:
    """Return the attributes that a function always assigns, without a look at their old value."""
    names: set[str] = set()
    for definition in _definitions(function, with_async=False):
        if isinstance(definition, ast.FunctionDef):
            for statement in definition.body:  # not those inside an `if` or a loop
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    names |= _attributes_stored_and_not_loaded(statement)
    return names


def _attributes_stored_and_not_loaded(statement: ast.stmt) -> set[str]:
    attributes = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute)]
    loaded = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)}
    return {node.attr for node in attributes} - loaded
