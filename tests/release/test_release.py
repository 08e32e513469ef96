"""The names, signatures, flags and seeded tokens of the release still hold."""

import functools
import importlib
import json
from pathlib import Path

import pytest

from tests.release import calls, surface

FOLDER = Path(__file__).parents[1] / "data" / "release"
NAMES, FLAGS, TOKENS = (
    json.loads((FOLDER / f"{name}.json").read_text(encoding="ascii"))
    for name in ("names", "flags", "tokens")
)
NUMPY_ALONE = ("sample:", "sampler:", "generate:", "stream:")


def need_extras(name):
    if "harness" in name:
        pytest.importorskip("lm_eval")
    pytest.importorskip("transformers")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_there_and_takes_the_same_calls(name):
    module, _, path = name.partition(":")
    if module.startswith(("pydecode.hf", "pydecode.evaluate.harness")):
        need_extras(name)
    value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    if (old := NAMES[name]) is None:
        return
    new = surface.parameters(value)
    positional = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
    assert new[: len(positional)] == positional
    assert [parameter for parameter in old if parameter not in new] == []
    added = [parameter for parameter in new if parameter not in old]
    assert [key for key, kind, default in added if default is None and kind[:3] != "VAR"] == []


def test_each_flag_is_there_with_its_default_and_no_new_one_is_required():
    flags = surface.flags()
    for name, old in FLAGS.items():
        new = flags.pop(name)
        assert set(old["choices"] or ()) <= set(new["choices"] or old["choices"] or ()), name
        assert new | {"choices": None} == old | {"choices": None}, name
    commands = {name.split()[0] for name in FLAGS}
    assert not [name for name in flags if flags[name]["required"] and name.split()[0] in commands]


@pytest.mark.parametrize("name", calls.CALLS)
def test_a_call_gives_the_same_tokens(name, tmp_path):
    if not name.startswith(NUMPY_ALONE):
        need_extras(name)
    assert json.loads(json.dumps(calls.CALLS[name](tmp_path))) == TOKENS[name]


def test_every_stored_call_is_still_made():
    assert TOKENS.keys() == calls.CALLS.keys()
