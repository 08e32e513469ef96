"""Reading the tool calls in a reply."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pydecode.evaluate._inspect.call_forms import (
    READERS,
    read_bare_json,
    read_gemma,
    read_glm,
    read_harmony,
    read_hermes,
    read_lfm,
    read_mistral,
    read_xml,
)

TYPES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "l": {"type": "array"},
    "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "e": {"enum": ["1", "2"]},
}
TOOLS = {"f": {"properties": TYPES}}
F = '{"name": "f", "arguments": {"n": 1}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", {"n": 1}, None), ("g", {}, None)


def xml(**values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("reader", "reply", "text", "calls"),
    [
        (read_hermes, f"So:\n<tool_call>\n{F}\n</tool_call>\nDone.", "So:\nDone.", [CALL_F]),
        (read_hermes, f"<tool_call>{F}</tool_call><tool_call>{G}", "", [CALL_F, CALL_G]),
        (read_hermes, f"<tool_call>[{F}, {G}]</tool_call>", "", [CALL_F, CALL_G]),
        (read_hermes, '<tool_call>{"name": "g"}</tool_call>', "", [CALL_G]),
        (read_hermes, r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}', "", [CALL_F]),
        (read_hermes, f" Like {F}\n", f" Like {F}\n", []),
        (read_xml, f"So:\n\n{xml(n=1)}\n{xml(n=1)}", "So:", [CALL_F, CALL_F]),
        (read_mistral, f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
        (
            read_mistral,
            'So[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[ARGS]{}',
            "So",
            [CALL_F, CALL_G],
        ),
        (read_mistral, "[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}", "", [CALL_G]),
        (read_bare_json, f"<|python_tag|>{F}; {G}", "", [CALL_F, CALL_G]),
        (read_bare_json, '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', []),
        (read_bare_json, '{"all": [{"name": "f"}]}', '{"all": [{"name": "f"}]}', []),
        (read_bare_json, f"Like {F}", f"Like {F}", []),
        (read_glm, "So<tool_call>g\n</tool_call>", "So", [CALL_G]),
        (
            read_gemma,
            "<|tool_call>call:f{n:1}<tool_call|><|tool_call>call:g{}",
            "",
            [CALL_F, CALL_G],
        ),
        (read_lfm, "<|tool_call_start|>[f(n=1), g()]<|tool_call_end|>So", "So", [CALL_F, CALL_G]),
        (read_harmony, " to=functions.g<|channel|>commentary json<|message|>{}", "", [CALL_G]),
    ],
)
def test_calls_are_told_from_the_text_beside_them(reader, reply, text, calls):
    assert reader(reply, TOOLS) == (text, calls)


def test_a_marker_or_a_line_break_in_an_argument_is_part_of_it():
    value = "a</tool_call>\n<tool_call>b"
    as_json = f'<tool_call>{{"name": "f", "arguments": {{"s": "{value}"}}}}</tool_call>'
    assert read_hermes(as_json, TOOLS) == ("", [("f", {"s": value}, None)])
    assert read_xml(xml(s=value), TOOLS) == ("", [("f", {"s": value}, None)])


def test_nested_arguments_in_the_syntax_of_gemma_and_of_python_become_json_data():
    expected = [("f", {"l": [-1.5, True, None, {"k": 'a: "b",\n}'}]}, None)]
    gemma = '<|tool_call>call:f{l:[-1.5,true,None,{k:<|"|>a: "b",\n}<|"|>}]}<tool_call|>'
    assert read_gemma(gemma, TOOLS).calls == expected
    python = r"""<|tool_call_start|>[f(l=(-1.5, true, None, {"k": 'a: "b",\n}'}))]"""
    assert read_lfm(python, TOOLS).calls == expected


def test_an_xml_argument_gets_the_type_of_its_schema_and_a_text_keeps_its_spaces():
    [call] = read_xml(xml(s="  7\n", n=7, b=True, l='["a"]', o=None, e=1), TOOLS).calls
    assert call.arguments == {"s": "  7\n", "n": 7, "b": True, "l": ["a"], "o": None, "e": "1"}


@pytest.mark.parametrize(
    ("reader", "reply", "name", "cause"),
    [
        (read_hermes, '<tool_call>{"name": "f", "arguments": {n: 1}}</tool_call>', "f", "JSON"),
        (read_hermes, '<tool_call>{"name": "f", "argu', "f", "not valid JSON"),
        (read_hermes, '<tool_call>{"name": "f", "arguments": [1]}', "f", "must be a JSON object"),
        (read_hermes, '<tool_call>{"name": "f", "n": 1}', "f", 'under "arguments"'),
        (read_hermes, "<tool_call>f(1)</tool_call>", "unknown", "not valid JSON"),
        (read_hermes, "<tool_call>[]</tool_call>", "unknown", '"name"'),
        (read_hermes, r'<tool_call>{"name": "f", "arguments": {"s": "\ud800"}}', "f", "surrogate"),
        pytest.param(read_hermes, "<tool_call>" + "[" * 10**5, "unknown", "deeply", id="deep"),
        (read_xml, "<tool_call><function=f><parameter=s>\nrm -r /tm", "f", "</parameter>"),
        (read_xml, f"<tool_call>{F}</tool_call>", "f", "<function=NAME>"),
        (read_mistral, '[TOOL_CALLS]f[ARGS]{"n": ', "f", "not valid JSON"),
        (read_bare_json, '{"name": "f", "parameters": {"n": 1', "f", "not valid JSON"),
        (read_glm, "<tool_call>f<arg_key>s</arg_key><arg_value>rm -r", "unknown", "<arg_value>"),
        (read_gemma, '<|tool_call>call:f{s:<|"|>rm -r /tm', "f", "not valid JSON"),
        (read_lfm, "<|tool_call_start|>[f(n=exit())]", "unknown", "plain value"),
        (read_lfm, "<|tool_call_start|>[f(1)]", "unknown", "KEY=VALUE"),
        (read_lfm, "<|tool_call_start|>[f(s='rm", "unknown", "syntax of Python"),
        (read_harmony, 'to=functions.f<|message|>{"n"', "f", "not valid JSON"),
    ],
)
def test_a_malformed_call_has_an_error_and_no_arguments(reader, reply, name, cause):
    text, [call] = reader(reply, TOOLS)
    assert (text, call.name, call.arguments) == ("", name, {})
    assert cause in call.error


def test_a_malformed_call_leaves_the_next_one_whole():
    _, [bad, good] = read_hermes(f"<tool_call>{{oops</tool_call><tool_call>{F}", TOOLS)
    assert bad.error.endswith("{oops")
    assert good == CALL_F


PIECES = [
    *("<|tool_call>call:f", '<|"|>', "<|tool_call_start|>", "f(n=", ")", "<arg_key>", "n:"),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<function=f>", "</function>", F, G),
    *("<parameter=n>", "</parameter>", '"name": ', '"f"', '"arguments": ', *'{}[],;" \n1f'),
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_reply_is_kept_whole_or_has_calls(reply):
    for reader in READERS:
        text, calls = reader(reply, TOOLS)
        assert calls or text == reply
        assert all(isinstance(call.arguments, dict) for call in calls)
