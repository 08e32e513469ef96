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

_CHANGERS = ("append", "add", "extend", "update", "setdefault", "pop", "insert", "clear", "remove")


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions inside it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from codes_in(inner)


@functools.lru_cache(maxsize=256)
def instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the bytecode of all `codes_in` a function."""
    steps = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
    return [step for step in steps if step.opname != "EXTENDED_ARG"]


def names_in(function: FunctionType) -> dict[str, None]:
    """Return the names of the global variables and attributes in a function, in order."""
    return {name: None for code in codes_in(function.__code__) for name in code.co_names}


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file
            return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def _functions_in(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    nodes = ast.walk(_parsed(text))
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]


@functools.lru_cache(maxsize=32)
def _compiled(text: str) -> set[CodeType]:
    """Return the code in a file. A notebook compiles each statement alone, to other bytecode."""
    tree, codes = _parsed(text), set[CodeType]()
    for unit in (tree, *(ast.Module([statement], []) for statement in tree.body)):
        with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            codes.update(codes_in(compile(unit, "", "exec", dont_inherit=True)))
    return codes


def _file_text(function: FunctionType) -> str:
    linecache.checkcache(function.__code__.co_filename)
    return "".join(linecache.getlines(function.__code__.co_filename))


def _definitions(function: FunctionType) -> list[ast.FunctionDef | ast.Lambda]:
    code = function.__code__
    return [
        node
        for node in _functions_in(_file_text(function))
        if getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]


def source_of(function: FunctionType) -> str:
    """Return a function's own text, which for a lambda is less than its line, if that is known."""
    nodes = _definitions(function)
    if len(nodes) != 1:  # of several lambdas on a line, only the bytecode tells which is which
        return ""
    return ast.get_source_segment(_file_text(function), nodes[0]) or ""


def is_as_in_its_file(function: FunctionType) -> bool:
    """Say whether the function's file gives this code. It may have been edited since it ran."""
    return function.__code__ in _compiled(_file_text(function))


def _nodes_in(function: FunctionType) -> list[ast.AST]:
    return [node for tree in _definitions(function) for node in ast.walk(tree)]


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "id", getattr(node, "attr", "")))


def may_write(function: FunctionType) -> set[str]:
    """Return the names of the outer variables and the attributes that a function may change."""
    stores = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    names = {step.argval for step in instructions(function.__code__) if step.opname in stores}
    for node in _nodes_in(function):
        if isinstance(node, ast.Subscript | ast.Attribute) and (
            isinstance(node.ctx, ast.Store) or getattr(node, "attr", None) in _CHANGERS
        ):
            names.add(_name_of(node.value))
    return names


def may_read(function: FunctionType) -> set[str]:
    """Return all names in a function, but those of what it only writes to, as to a log."""
    nodes, code = _nodes_in(function), function.__code__
    if not nodes:
        return {*names_in(function), *code.co_freevars}
    names = {name for name in names_in(function) if "__" in name}  # as Python has mangled them
    only_written = set()
    for node in nodes:  # each comes before those inside it
        match node:
            case ast.Expr(ast.Call(ast.Attribute(container, method))) if method in _CHANGERS:
                only_written.add(container)
            case ast.Subscript(container, ctx=ast.Store()):
                only_written.add(container)
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                if node not in only_written:
                    names.add(_name_of(node))
            case ast.Constant(str(name)) | ast.alias(name):  # for getattr, or imported
                names.add(name)
    return names


def set_anew_by(function: FunctionType) -> set[str]:
    """Return the attributes that a function always assigns, without a look at their old value."""
    names = set()
    for definition in _definitions(function):
        for statement in definition.body if isinstance(definition, ast.FunctionDef) else ():
            attributes = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute)]
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                loaded = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)}
                names |= {node.attr for node in attributes} - loaded
    return names


def imports_in(function: FunctionType) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Yield the module, the names and the level of each import statement in a function."""
    steps = instructions(function.__code__)
    for level, names, module in zip(steps, steps[1:], steps[2:], strict=False):
        if module.opname == "IMPORT_NAME":
            yield module.argval, names.argval or (), level.argval
