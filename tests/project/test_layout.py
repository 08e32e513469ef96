"""Rules about the source that import-linter cannot hold."""

import ast
import collections
import graphlib
import re
import tomllib
from pathlib import Path

import pytest

import pydecode

ROOT = Path(pydecode.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted([*ROOT.rglob("*.py"), *ROOT.rglob("*.pyi")])
}
# Private names of torch, PEFT, argparse, NamedTuple, the harness and sacreBLEU; and a key in
# models' files.
OTHER_LIBRARIES = {
    *("_modules", "_parameters", "_orig_mod", "_forward_hooks", "_forward_pre_hooks"),
    *("_global_forward_hooks", "_global_forward_pre_hooks", "_compiled_call_impl"),
    *("_torchdynamo_orig_callable", "_adapters_disabled"),
    *("_ArgumentGroup", "_option_string_actions", "_replace", "_detect_batch_size"),
    *("_extract_corpus_statistics", "_compute_score_from_stats"),
}


def nodes(kind, leave_out=()):
    for path, tree in TREES.items():
        if path not in leave_out:
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_no_two_classes_share_a_name():
    places = collections.defaultdict(list)
    for path, node in nodes(ast.ClassDef):
        places[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_module_reaches_past_the_layers_through_the_packages_own_names():
    modules = {"_core", *(path.stem for path in ROOT.iterdir())}
    for path, node in nodes(ast.ImportFrom, leave_out=["__init__.py"]):
        assert node.module != "pydecode" or {alias.name for alias in node.names} <= modules, path
    for path, node in nodes(ast.Import):
        assert "pydecode" not in [alias.name for alias in node.names], path


def test_the_includes_of_the_c_files_have_no_circle():
    """A file and its header count as one, so this also finds two files that call each other."""
    sources = Path(__file__).parents[2] / "csrc"
    includes = collections.defaultdict(set)
    for path in sources.rglob("*.[ch]"):
        unit = path.relative_to(sources).with_suffix("").as_posix()
        headers = re.findall(r'#include "(.+)\.h"', path.read_text(encoding="utf-8"))
        includes[unit] |= set(headers) - {unit}
    order = list(graphlib.TopologicalSorter(includes).static_order())  # raises on a circle
    assert order.index("decode/band") < order.index("decode/quantile")


def test_the_private_names_of_transformers_are_in_one_file():
    transformers = pytest.importorskip("transformers")
    elsewhere = {"leave_out": ["hf/_internals.py"]}
    functions = {
        node.name for _, node in nodes(ast.FunctionDef | ast.AsyncFunctionDef, **elsewhere)
    }
    theirs = {name for name in vars(transformers.GenerationMixin) if re.match("_[a-z]", name)}
    assert not functions & theirs

    stored = nodes(ast.Attribute | ast.Name)
    ours = functions | OTHER_LIBRARIES | {"_pydecode"}
    ours |= {getattr(n, "attr", None) or n.id for _, n in stored if isinstance(n.ctx, ast.Store)}
    read = [(path, node.attr) for path, node in nodes(ast.Attribute, **elsewhere)]
    for path, call in nodes(ast.Call, **elsewhere):
        if getattr(call.func, "id", "") in ("getattr", "hasattr"):
            read.append((path, getattr(call.args[1], "value", "")))
    assert [
        (p, name) for p, name in read if re.match("_[^_]", str(name)) and name not in ours
    ] == []


def test_the_ray_extra_admits_only_the_series_that_is_tested():
    ray = pytest.importorskip("ray")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    major, minor = map(int, ray.__version__.split(".")[:2])
    assert f"ray>={major}.{minor},<{major}.{minor + 1}" in project["optional-dependencies"]["ray"]
    users = {path for path in TREES if "ray._" in (ROOT / path).read_text(encoding="utf-8")}
    assert users == {"evaluate/_running/ray_workers.py"}


def test_a_group_that_is_repeated_possessively_is_atomic():
    """Before Python 3.11.5, any other keeps the place at which its last try has failed."""
    repeated = []
    for name, tree in TREES.items():
        texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        for text in texts:
            if isinstance(text, str) and re.search(r"\)[*+?]\+", text):
                openings = []
                for piece in re.finditer(r"\\.|\(\?>|\(|\)([*+?]\+)?", text):
                    if piece[0].startswith("("):
                        openings.append(piece[0])
                    elif piece[0].startswith(")") and openings:
                        opening = openings.pop()
                        repeated += [(name, opening)] if piece[1] else []
    assert repeated
    assert [name for name, opening in repeated if opening != "(?>"] == []
