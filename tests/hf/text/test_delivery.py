"""Every message, tool call and option reaches the model, or the prompt is refused."""

import json

import pytest

from pydecode import hf
from tests.hf import chats

QUESTION = {"role": "user", "content": "Tide?"}
ARGUMENTS = {"port": "Tórshavn", "days": 2}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
KNOWN_ROLES = chats.PLAIN.replace(
    "in messages", "in messages if m.role in ['system', 'user', 'tool']"
)


def with_calls(shown, calls="m.tool_calls or []"):
    loop = f"{{% for call in {calls} %}}{shown}{{% endfor %}}"
    return chats.tokenizer_with(chats.PLAIN.replace("<|done|>", f"{loop}<|done|>"))


def chat(*arguments, **more):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": a}} for a in arguments]
    answer = {"role": "tool", "content": "06:40"}
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls, **more}, answer]


WANTS_AN_OBJECT = {
    "as JSON": "{{ call.function.arguments | tojson }}",
    "by items": "{% for k, v in call.function.arguments.items() %}{{ k }}={{ v }};{% endfor %}",
    "or nothing": "{{ call.function.arguments | tojson if call.function.arguments is mapping }}",
    "or text": "{% set a = call.function.arguments %}{{ a if a is string else a | tojson }}",
}


@pytest.mark.parametrize("shown", WANTS_AN_OBJECT.values(), ids=WANTS_AN_OBJECT)
@pytest.mark.parametrize(
    ("text", "value"), [(json.dumps(ARGUMENTS, indent=1), ARGUMENTS), ("", {})]
)
def test_arguments_as_text_give_the_prompt_of_their_object(shown, text, value):
    tokenizer = with_calls(shown)
    assert chats.prompt_ids(tokenizer, chat(text)) == chats.stock_ids(tokenizer, chat(value))


@pytest.mark.parametrize(
    "shown", ["{{ '' + call.function.arguments }}", "{{ call.function.arguments }}"]
)
def test_a_template_that_wants_text_gets_it_as_it_was_written(shown):
    tokenizer, messages = with_calls(shown), chat('{"days":2}')
    assert chats.prompt_ids(tokenizer, messages) == chats.stock_ids(tokenizer, messages)


def test_an_object_becomes_text_for_a_template_that_takes_only_that():
    tokenizer, text = (
        with_calls("{{ '' + call.function.arguments }}"),
        '{"port": "Tórshavn", "days": 2}',
    )
    assert chats.prompt_ids(tokenizer, chat(ARGUMENTS)) == chats.stock_ids(tokenizer, chat(text))


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ '' + m.content }}"])
def test_a_null_is_absent(content):
    tokenizer = with_calls(
        WANTS_AN_OBJECT["as JSON"], "(m.tool_calls if 'tool_calls' in m else [])"
    )
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", content)
    with_nulls = [{"tool_calls": None} | message for message in chat(ARGUMENTS, content=None)]
    assert chats.prompt_ids(tokenizer, with_nulls) == chats.stock_ids(tokenizer, chat(ARGUMENTS))


def test_a_tool_call_that_the_template_leaves_out_is_refused():
    with pytest.raises(ValueError, match="leaves out the tool call 'tide' of message 1"):
        chats.prompt_ids(chats.tokenizer_with(), chat(ARGUMENTS))
    old = {"role": "assistant", "function_call": {"name": "tide", "arguments": "{}"}}
    with pytest.raises(ValueError, match="leaves out the tool call 'tide' of message 1"):
        chats.prompt_ids(with_calls("{{ call }}"), [QUESTION, old, QUESTION])
    first_only = with_calls("{{ call | tojson }}", "(m.tool_calls or [])[:1]")
    with pytest.raises(ValueError, match="a message of its own"):
        chats.prompt_ids(first_only, chat(ARGUMENTS, ARGUMENTS))


@pytest.mark.parametrize("content", ["Be brief.", [{"type": "text", "text": "a"}], {"rows": 3}])
@pytest.mark.parametrize("role", ["System", "sytem", "narrator"])
def test_a_message_that_the_template_leaves_out_is_refused_by_its_role(role, content):
    with pytest.raises(ValueError, match=f"leaves out message 0, whose role is '{role}'"):
        chats.prompt_ids(
            chats.tokenizer_with(KNOWN_ROLES), [{"role": role, "content": content}, QUESTION]
        )


def test_a_system_message_that_the_template_takes_only_at_the_start_is_refused_elsewhere(tmp_path):
    template = chats.PLAIN.replace("in messages", "in messages if m.role != 'system'")
    messages = [QUESTION, {"role": "system", "content": "Be brief."}, QUESTION]
    [record] = chats.records(tmp_path, chats.tokenizer_with(template), [messages])
    assert "leaves out message 1, whose role is 'system'" in record["error"]


@pytest.mark.parametrize(("role", "usual"), [("developer", "system"), ("function", "tool")])
def test_openais_other_roles_get_their_usual_names_only_where_they_are_unknown(role, usual):
    def messages(name):
        return [{"role": name, "content": "Be brief."}, QUESTION]

    strict, lenient = chats.tokenizer_with(KNOWN_ROLES), chats.tokenizer_with()
    assert chats.prompt_ids(strict, messages(role)) == chats.stock_ids(strict, messages(usual))
    assert chats.prompt_ids(lenient, messages(role)) == chats.stock_ids(lenient, messages(role))


def test_text_reaches_a_template_that_reads_only_parts():
    tokenizer = chats.tokenizer_with("{% for p in messages[0].content %}{{ p.text }}{% endfor %}")
    assert tokenizer.decode(chats.prompt_ids(tokenizer, [QUESTION])) == "Tide?"


@pytest.mark.parametrize(
    ("template", "options"),
    [
        (chats.PLAIN, {"tools": TOOLS}),
        (chats.PLAIN + "{{ messages[0].tools }}", {"tools": TOOLS}),
        (chats.PLAIN, {"documents": [{"text": "a"}]}),
        (chats.PLAIN, {"reasoning_effort": "high"}),
        (chats.PLAIN, {"enable_thinking": True}),
        (chats.PLAIN + "<think>", {"enable_thinking": False}),
        (chats.PLAIN + "{{ enable_thinking }}", {"thinking": False}),
        (chats.PLAIN + "{{ messages[0].reasoning }} Show reasoning.", {"reasoning": "high"}),
    ],
)
def test_an_option_that_the_template_has_no_place_for_is_refused(template, options, tmp_path):
    tokenizer, [name] = chats.tokenizer_with(template), options
    with pytest.raises(ValueError, match=f"no place for {name}"):
        chats.prompt_ids(tokenizer, [QUESTION], **options)
    [record] = chats.records(
        tmp_path, tokenizer, [{"prompt": "a", "chat_template_kwargs": options}]
    )
    assert f"no place for {name}" in record["error"]


def test_thinking_can_be_switched_off_in_a_model_that_never_thinks():
    tokenizer = chats.tokenizer_with()
    ids = chats.prompt_ids(tokenizer, [QUESTION], enable_thinking=False, tools=[])
    assert ids == chats.stock_ids(tokenizer, [QUESTION])


def test_the_tools_of_a_prompt_that_is_no_chat_are_refused(tmp_path):
    rows = [{"prompt": "a", "tools": TOOLS}]
    [record] = chats.records(tmp_path, chats.tokenizer_with(None), rows)
    assert "would not see this prompt's tools" in record["error"]


def test_a_function_is_a_tool_and_a_named_template_is_chosen_for_it():
    def tide(port: str):
        """Tell the tide.

        Args:
            port: Where.
        """

    tokenizer = chats.tokenizer_with(
        {"default": chats.PLAIN, "tool_use": "{{ tools }}" + chats.PLAIN}
    )
    stock = chats.stock_ids(tokenizer, [QUESTION], tools=[tide])
    assert chats.prompt_ids(tokenizer, [QUESTION], tools=[tide]) == stock


def test_the_templates_own_error_is_passed_on():
    tokenizer = chats.tokenizer_with("{{ raise_exception('Roles must alternate.') }}")
    with pytest.raises(Exception, match="Roles must alternate"):
        hf.complete(chats.Reciter(tokenizer, ""), tokenizer, [QUESTION])


@pytest.mark.parametrize("result", [{"tide": 21}, [{"title": "Wick", "text": "Low"}], 21.5])
@pytest.mark.parametrize(
    "otherwise", ["", "{% for part in m.content %}{{ part.text or part }}{% endfor %}"]
)
def test_data_that_a_template_would_show_only_in_part_is_given_as_its_json(result, otherwise):
    shown = "{% if m.content is string %}{{ m.content }}{% else %}" + otherwise + "{% endif %}"
    tokenizer = chats.tokenizer_with(chats.PLAIN.replace("{{ m.content }}", shown))
    ids = chats.prompt_ids(tokenizer, [QUESTION, {"role": "tool", "content": result}])
    assert json.dumps(result) in tokenizer.decode(ids)


def test_a_last_message_is_not_continued_without_its_tool_call():
    tokenizer, messages = with_calls(WANTS_AN_OBJECT["as JSON"]), chat(ARGUMENTS)[:2]
    with pytest.raises(ValueError, match="without its tool call"):
        chats.prompt_ids(tokenizer, messages)
    ids = chats.prompt_ids(tokenizer, messages, add_generation_prompt=True)
    assert ids == chats.stock_ids(tokenizer, messages)
