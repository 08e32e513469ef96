"""The engine knows a runner only by its protocol."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import pydecode
from pydecode._engine.runner import Runner
from pydecode._engine.runners.combined import CombinedRunner
from pydecode._engine.runners.function import FunctionRunner
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.runners.static import StaticRunner

ENGINE = Path(pydecode.__file__).parent / "_engine"
NODES = [
    (path.name, node)
    for path in sorted(ENGINE.rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
]
PROTOCOL = {name for name in vars(Runner) if not name.startswith("_")}
# What the engine calls the runners that it holds.
A_RUNNER = re.compile(r"runner|self\._(runner|main|other)")


def test_nothing_asks_what_kind_a_runner_is():
    asked = [
        (file, ast.unparse(node))
        for file, node in NODES
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", None) in ("isinstance", "hasattr", "getattr", "type", "vars")
        and re.search("runner|_main|_other|_model", ast.unparse(node), re.IGNORECASE)
    ]
    assert asked == []


def test_only_the_protocols_methods_of_a_runner_are_used_and_all_of_them():
    used = {
        node.attr
        for _, node in NODES
        if isinstance(node, ast.Attribute) and A_RUNNER.fullmatch(ast.unparse(node.value))
    }
    assert used == PROTOCOL


@pytest.mark.parametrize("kind", [CombinedRunner, FunctionRunner, PackedRunner, StaticRunner])
def test_a_runner_has_the_protocols_methods_and_no_others(kind):
    assert {name for name in vars(kind) if not name.startswith("_")} == PROTOCOL
    for name in PROTOCOL:
        declared, defined = (inspect.signature(getattr(owner, name)) for owner in (Runner, kind))
        assert list(defined.parameters) == list(declared.parameters)
