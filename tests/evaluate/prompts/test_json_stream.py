"""Streamed JSON gives what the json module gives, with either of ijson's backends."""

import json
import sys
import tracemalloc

import pytest

from pydecode.evaluate._prompts import json_stream
from pydecode.evaluate._prompts.json_stream import JsonStream

ijson = pytest.importorskip("ijson")


@pytest.fixture(autouse=True, params=[ijson.backend, "python"])
def backend(request, monkeypatch):
    monkeypatch.setattr(
        ijson, "basic_parse_coro", ijson.get_backend(request.param).basic_parse_coro
    )


def items(text, **options):
    return list(JsonStream([text], **options).read_items())


@pytest.mark.parametrize(
    "value",
    [
        f"[{'7' * 30}, -{'7' * 200}, {'7' * 200}.5, 0.{'7' * 200}]",
        "[0.1, 1e2, 1.0, -0.0, -0, 1E400, 5e-324, 0.1000000000000000055511151231257827]",
        '[NaN, Infinity, -Infinity, "NaN", "", true, false, null]',
        r'["\ud83d", "\ude00", "\ud83d\u0041", "\ud83d\ude00", "\u0000", "\\", "\"]"]',
        '{"a\tb": "two\nlines", "": {}, "same": [1], "same": [1]}',
    ],
    ids=lambda value: value[:30],
)
def test_a_value_is_what_the_json_module_reads(value):
    assert repr(items(f"[{value}]")) == repr([(1, json.loads(value, strict=False))])


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_reads_the_same_wherever_it_is_cut(indent, monkeypatch):
    row = {"prompt": 'a "b" \\ \U0001f600\n', "ok": False, "x": [None, -1.5e-9, -float("inf")]}
    rows = [row, "c", {}] * 2
    text = json.dumps(rows, indent=indent)
    lines = [line for line, _ in items(text)]
    for size in range(1, 40):
        monkeypatch.setattr(json_stream, "_BLOCK_CHARACTERS", size)
        assert items(text) == list(zip(lines, rows, strict=True))


def test_each_item_has_the_line_on_which_it_starts():
    text = '[1\n, "a\nb", {\n"c": 2},\n\n[3]]'
    assert items(text, first_line=5) == [(5, 1), (6, "a\nb"), (7, {"c": 2}), (10, [3])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"a": 1,\n}]', "line 3: not valid JSON: a comma comes before the closing bracket"),
        ('[\n"a\nb" "c"]', "line 3: not valid JSON: a comma is missing"),
        ("[\n1, // one\n2]", "line 2: not valid JSON: JSON has no comments"),
        ("[\n'a']", "line 2: not valid JSON: JSON needs plain double quotes"),
        ("[\nNone]", "line 2: not valid JSON: JSON writes true, false and null"),
        ("[\n{a: 1}]", "line 2: not valid JSON: a key or a text must stand in double quotes"),
        ("[\n{NaN: 1}]", "line 2: not valid JSON: a key or a text must stand in double quotes"),
        ('[\n"C:\\Users"]', r"line 2: not valid JSON: Invalid \\escape"),
        ('[\n"a]', "line 2: not valid JSON: Unterminated string"),
        ("[\n[1]", "line 2: not valid JSON: the file ends too soon"),
        ('[\n{"a": 1,\n"a": 2}]', "line 2: 'a' is given twice"),
        (f"[\n{'1' * 5000}]", "line 2: .* 5000 digits"),
        (f"[\n1e{'9' * 30}]", "line 2: not valid JSON"),
        ("[" * 9000, "line 1: the JSON is nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_the_line_and_the_mistake(text, message):
    with pytest.raises(ValueError, match=message):
        items(text)


@pytest.mark.parametrize("item", ['"abcdefgh"', '{"a":  12}', '[\n"ab", 1]'])
def test_an_item_may_have_as_many_characters_as_the_limit_and_no_more(item):
    text = f"[1,\n{item}, 2, 3]"
    assert len(items(text, max_characters=10)) == 4
    with pytest.raises(ValueError, match="line 2: an item has more than 9 characters"):
        items(text, max_characters=9)


def test_memory_does_not_grow_with_the_array():
    row = json.dumps({"prompt": "x" * 10_000})
    tracemalloc.start()
    try:
        stream = JsonStream(["[", *[f"{row},"] * 1000, "1]"])
        assert sum(1 for _ in stream.read_items()) == 1001
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_without_ijson_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ijson", None)
    with pytest.raises(ModuleNotFoundError, match=r'needs ijson.*pip install ".\[hf\]"'):
        items("[]")
