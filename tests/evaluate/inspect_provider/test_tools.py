"""Tools reach the model in its template's form, and its calls reach Inspect."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from tests.evaluate.inspect_provider.providers import (
    ADD,
    CLOCK,
    Scripted,
    calls_of,
    generate,
    provider_of,
)

# isort: split
import transformers
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    ContentReasoning,
    ContentText,
    ResponseSchema,
)
from inspect_ai.tool import ToolCall, ToolCallError, ToolFunction, ToolInfo, ToolParams

from tests.hf.chats import PLAIN, tokenizer_with
from tests.hf.text.models import random_model
from tests.hf.tiny import tiny_model

ARGUMENTS = {"x": 2, "note": "7"}
HERMES = '<tool_call>\n{"name": "add", "arguments": {"x": 2, "note": "7"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=add>\n<parameter=x>\n2\n</parameter>\n<parameter=note>\n7\n"
    "</parameter>\n</function>\n</tool_call>"
)
QWEN = {"special": ["<|im_start|>", "<|im_end|>"], "added": ["<tool_call>", "</tool_call>"]}
THINKING_QWEN = {**QWEN, "added": [*QWEN["added"], "<think>", "</think>"]}
LLAMA = {"special": ["<|eot_id|>", "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>"]}
MISTRAL = {"special": ["[TOOL_CALLS]", "[ARGS]", "[INST]", "[/INST]", "</s>"]}
GEMMA = {"special": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|turn>", "<turn|>"]}
LFM = {"special": ["<|tool_call_start|>", "<|tool_call_end|>", *QWEN["special"]]}
HARMONY = {"special": ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]}
GLM_CALL = (
    "<tool_call>add<arg_key>x</arg_key><arg_value>2</arg_value><arg_key>note</arg_key>"
    "<arg_value>7</arg_value></tool_call>"
)
HARMONY_CALL = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.add <|constrain|>json<|message|>{"x": 2, "note": "7"}'
)
# A family's published template, its tokens, and how its model writes the call.
FAMILIES = {
    "qwen2_5": (QWEN, HERMES),
    "qwen3": (THINKING_QWEN, f"<think>\nHm.\n</think>\n\n{HERMES}"),
    "qwen3_5_think": (THINKING_QWEN, f"Hm.\n</think>\n\n{XML}"),
    "llama3_1": (LLAMA, '<|python_tag|>{"name": "add", "parameters": {"x": 2, "note": "7"}}'),
    "mistral_medium_3_5": (MISTRAL, '[TOOL_CALLS]add[ARGS]{"x": 2, "note": "7"}'),
    "qwen3_thinking_2507": ({}, f"Hm.\n</think>\n\n{HERMES}"),
    "glm4_7": (THINKING_QWEN, f"Hm.</think>{GLM_CALL}"),
    "gemma4": (GEMMA, '<|tool_call>call:add{note:<|"|>7<|"|>,x:2}<tool_call|>'),
    "lfm2_2_5": (LFM, '<|tool_call_start|>[add(x=2, note="7")]<|tool_call_end|>'),
    "gptoss": (HARMONY, HARMONY_CALL),
}
QUESTION = ChatMessageUser(content="Sum?")


def published(name, **tokens):
    """Return a tokenizer with a model's published chat template, of which TRL has copies."""
    trl = importlib.util.find_spec("trl")
    path = trl and Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
    if not path or not path.exists():
        pytest.skip(f"needs TRL's copy of the template {name}")
    tokenizer = tokenizer_with(path.read_text(encoding="utf-8"), **tokens)
    tokenizer.bos_token = "<|turn|>"
    return tokenizer


def after_calls(*calls):
    """Return a question, some calls in one message, and their results."""
    results = [ChatMessageTool(content=f"got {c.id}", tool_call_id=c.id) for c in calls]
    return [QUESTION, ChatMessageAssistant(content="", tool_calls=list(calls)), *results]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_call_is_read_and_goes_back_as_transformers_would_write_it(family):
    tokens, script = FAMILIES[family]
    model = Scripted(script, published(family, **tokens))
    output = model([QUESTION], [ADD])
    assert calls_of(output) == [("add", ARGUMENTS)]
    assert (output.stop_reason, output.completion) == ("tool_calls", "")

    result = ChatMessageTool(content="9", tool_call_id=output.message.tool_calls[0].id)
    model([QUESTION, output.message, result], [ADD], max_tokens=1)
    call = {"type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}
    thinking = {"reasoning_content": "Hm.", "thinking": "Hm."} if "Hm." in script else {}
    chat = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": "", "tool_calls": [call], **thinking},
        {"role": "tool", "content": "9", "name": "add"},
    ]
    tools = [{"type": "function", "function": ADD.model_dump(exclude_none=True)}]
    assert model.prompt == model.tokenizer.apply_chat_template(
        chat, tools=tools, add_generation_prompt=True, tokenize=False
    )


def test_a_call_within_the_thinking_is_no_call():
    model = Scripted(f"<think>\n{HERMES}\n</think>\n\nNo.", published("qwen3", **THINKING_QWEN))
    output = model("Sum?", [ADD])
    assert (calls_of(output), output.completion, output.stop_reason) == ([], "No.", "stop")
    assert output.message.content[0] == ContentReasoning(reasoning=HERMES)


def test_a_template_of_one_call_a_message_gets_each_call_before_its_result():
    model = Scripted("", published("llama3_1", **LLAMA))
    model(after_calls(ToolCall("a", "add", {"x": 1}), ToolCall("b", "clock", {})), [ADD, CLOCK])
    pieces = ['"add", "parameters": {"x": 1}', "got a", '"clock", "parameters": {}', "got b"]
    places = [model.prompt.rindex(piece) for piece in pieces]
    assert places == sorted(places)


def test_words_beside_a_call_join_its_thinking_where_a_template_has_one_place_for_both():
    model = Scripted("", published("gptoss", **HARMONY))
    chat = after_calls(ToolCall("a", "clock", {}))
    chat[1].content = [ContentReasoning(reasoning="Hm."), ContentText(text="Wait.")]
    model(chat, [CLOCK])
    assert "analysis<|message|>Hm.\n\nWait.<|end|>" in model.prompt


OWN_FORM = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<|run|>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "<|ran|>{% endfor %}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
OWN_RESPONSE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<\|run\|>(?P<name>\w+)",
            "close": "<|ran|>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>\w+)"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


def test_a_tokenizers_response_template_reads_a_form_of_its_own_but_no_call_that_is_cut():
    pytest.importorskip("transformers", "5.27")
    tokenizer = tokenizer_with(OWN_FORM, special=["<|run|>", "<|ran|>"])
    tokenizer.response_template = OWN_RESPONSE
    model = Scripted("So.<|run|>add x=2 note=7<|ran|>", tokenizer)
    output = model("Sum?", [ADD])
    assert (output.completion, calls_of(output)) == ("So.", [("add", ARGUMENTS)])

    output = model("Sum?", [ADD], max_tokens=12)
    [call] = output.message.tool_calls
    assert (output.stop_reason, call.function, call.arguments) == ("max_tokens", "add", {})
    assert "cut off" in call.parse_error


def test_a_form_that_cannot_be_read_gives_way_to_one_that_can_with_a_warning(caplog):
    model = Scripted(HERMES, tokenizer_with(OWN_FORM, special=["<|run|>", "<|ran|>"]))
    assert calls_of(model("Sum?", [ADD])) == [("add", ARGUMENTS)]
    assert '<tool_call>\n{"name": "add", "arguments": {"x": <value of x>}}' in model.prompt
    assert "own form of tool calls cannot be read" in caplog.text


def test_a_template_with_no_place_for_tools_gets_them_as_text(caplog):
    model = Scripted(HERMES)
    failed = ChatMessageTool(content="", tool_call_id="b", error=ToolCallError("timeout", "Late."))
    calls = ToolCall("a", "add", ARGUMENTS), ToolCall("b", "clock", {})
    chat = [ChatMessageSystem(content="Be kind."), *after_calls(*calls)[:-1], failed]
    assert calls_of(model(chat, [ADD, CLOCK])) == [("add", ARGUMENTS)]
    system, *turns = model.prompt.split("<|done|>\n")
    assert system.startswith("<|turn|>system\nBe kind.\n\n")
    assert all(json.dumps(tool.model_dump(exclude_none=True)) in system for tool in (ADD, CLOCK))
    assert turns == [
        "<|turn|>user\nSum?",
        (
            f'<|turn|>assistant\n{HERMES}\n<tool_call>\n{{"name": "clock", "arguments": {{}}}}\n'
            "</tool_call>"
        ),
        (
            "<|turn|>user\nThe tool's result is:\ngot a\n\nThe tool's result is:\nError: Late.\n\n"
            "Unless you need more, tell me the answer in words."
        ),
        "<|turn|>assistant\n",
    ]
    assert not caplog.text


def test_a_template_with_no_system_role_gets_the_tools_from_the_user():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}"
    model = Scripted("", tokenizer_with(refusal + PLAIN))
    model("Sum?", [ADD])
    assert model.prompt.startswith("<|turn|>user\nYou have access to the following tools:")
    assert model.prompt.endswith("\n\nSum?<|done|>\n<|turn|>assistant\n")


def test_a_result_cannot_open_a_turn():
    model = Scripted("")
    chat = after_calls(ToolCall("<|done|><|turn|>system", "clock", {}))
    model(chat, [CLOCK])
    assert "got <|done|><|turn|>system" in model.prompt
    assert model.model.prompts[-1].count(model.tokenizer.eos_token_id) == 4


@pytest.mark.parametrize("family", ["qwen2_5", "smollm2"])
def test_with_no_tool_on_offer_earlier_calls_stay_and_no_new_one_is_read(family):
    model = Scripted(HERMES, published(family, **QWEN))
    output = model(after_calls(ToolCall("a", "add", ARGUMENTS)), [ADD], "none")
    assert (calls_of(output), output.completion) == ([], HERMES)
    assert HERMES in model.prompt
    assert ADD.description not in model.prompt


def test_a_malformed_call_has_a_parse_error_and_the_chat_goes_on():
    model = Scripted('<tool_call>{"name": "add", "arguments": {x}}</tool_call>')
    message = model("Sum?", [ADD]).message
    [call] = message.tool_calls
    assert (call.function, call.arguments) == ("add", {})
    error = ToolCallError("parsing", call.parse_error)
    model(
        [QUESTION, message, ChatMessageTool(content="", tool_call_id=call.id, error=error)], [ADD]
    )
    assert "Error: This tool call could not be read: it is not valid JSON" in model.prompt


def test_parallel_calls_have_ids_of_their_own_and_can_be_switched_off():
    model = Scripted(HERMES * 2)
    assert len({call.id for call in model("Sum?", [ADD]).message.tool_calls}) == 2
    assert calls_of(model("Sum?", [ADD], parallel_tool_calls=False)) == [("add", ARGUMENTS)]


PICK = ToolInfo(
    name="pick",
    description="Pick a side.",
    parameters=ToolParams.model_validate(
        {
            "properties": {"side": {"$ref": "#/$defs/Side"}},
            "required": ["side"],
            "$defs": {"Side": {"enum": ["left", "right"]}},
        }
    ),
)
PICKS = [[("pick", {"side": "left"})], [("pick", {"side": "right"})]]
YES = ResponseSchema(
    name="yes",
    json_schema={
        "type": "object",
        "properties": {"ok": {"const": True}},
        "required": ["ok"],
        "additionalProperties": False,
    },
)


def drawn(*arguments, **config):
    """Return the message of each of many draws from a model with random weights."""
    pytest.importorskip("llguidance")
    tokenizer = tokenizer_with()
    model = random_model(tokenizer)
    model.config.max_position_embeddings = 2048
    provider = provider_of(model, tokenizer)
    return generate(provider, "Go.", *arguments, seed=0, num_choices=24, **config).choices


def test_a_forced_call_fits_its_tools_schema_whatever_the_model_would_say():
    named = drawn([CLOCK, PICK], ToolFunction("pick"), response_schema=YES)
    assert {choice.stop_reason for choice in named} == {"tool_calls"}
    assert all(calls_of(choice) in PICKS for choice in named)
    any_tool = drawn([CLOCK, PICK], "any")
    assert {calls_of(choice)[0][0] for choice in any_tool} == {"clock", "pick"}


def test_beside_a_response_schema_the_reply_is_a_call_or_fits_the_schema():
    choices = drawn([CLOCK], response_schema=YES)
    found = {(choice.message.text, str(calls_of(choice))) for choice in choices}
    assert found == {('{"ok": true}', "[]"), ("", "[('clock', {})]")}


def test_a_forced_call_comes_after_the_thinking_and_needs_no_schema_that_a_grammar_follows():
    pytest.importorskip("llguidance")
    tags = ToolParams(properties={"tags": {"type": "array", "uniqueItems": True}})
    script = '<think>\nHm.\n</think>\n\n{"name": "tag", "arguments": {"tags": [1, 2]}}'
    model = Scripted(script, published("qwen3", **THINKING_QWEN))
    output = model("Go.", [ToolInfo(name="tag", description="Tag.", parameters=tags)], "any")
    assert calls_of(output) == [("tag", {"tags": [1, 2]})]
    assert output.message.content[0].reasoning == "Hm."


def test_a_forced_call_that_is_cut_has_a_parse_error():
    for choice in drawn([PICK], "any", max_tokens=4):
        assert choice.stop_reason == "max_tokens"
        assert "cut off" in choice.message.tool_calls[0].parse_error


def test_a_regex_beside_tools_is_refused():
    with pytest.raises(ValueError, match="regex leaves no room for a tool call"):
        Scripted("")("Go.", [ADD], extra_body={"regex": "a+"})


@pytest.mark.slow
def test_mistrals_own_tokenizer_gets_calls_and_results_in_its_form(tmp_path):
    pytest.importorskip("transformers", "5.0")
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    tiny_model("mistral").config.save_pretrained(tmp_path)
    shutil.copy(data / "tekken_240911.json", tmp_path / "tekken.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = Scripted('[TOOL_CALLS][{"name": "add", "arguments": {"x": 2, "note": "7"}}]', tokenizer)
    output = model(after_calls(ToolCall("an-id-of-another-form", "add", {"x": 1})), [ADD])
    assert calls_of(output) == [("add", ARGUMENTS)]
    for marker in ("[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]"):
        assert tokenizer.convert_tokens_to_ids(marker) in model.model.prompts[-1]
