"""Thinking is told from reply in results, records, later turns and grammars."""

import json
from typing import NamedTuple

import pytest

import pydecode
from pydecode import evaluate, hf
from pydecode.evaluate._records.replies import reply_of
from tests.hf import chats
from tests.hf.tiny import tiny_model

THOUGHT, REPLY = "Maybe 41.", "It is 42."
THINK = ["<think>", "</think>"]
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
SCHEMA = {"properties": {"sky": {"enum": ["dry", "wet"]}}, "required": ["sky"], "type": "object"}
SCHEMA["additionalProperties"] = False
FITTING = ({"sky": "dry"}, {"sky": "wet"})


class Family(NamedTuple):
    """What a prompt ends with, and what the model writes before its thinking and its reply."""

    prompt_end: str
    before_thinking: str
    before_reply: str
    special: tuple = ()
    added: tuple = ()

    def tokenizer(self):
        # Real templates of models that think name the marker, if only to cut at it.
        template = (
            chats.PLAIN + "{# " + self.before_reply + " #}{{ " + repr(self.prompt_end) + " }}"
        )
        return chats.tokenizer_with(template, self.special, self.added)

    def script(self, reply=REPLY, thought=THOUGHT):
        return self.before_thinking + thought + self.before_reply + reply


FAMILIES = {
    "added tokens": Family("", "<think>\n", "\n</think>\n\n", added=THINK),
    "special tokens": Family("", "<think>", "</think>", special=THINK),
    "after a line break": Family("", "\n<think>", "</think>\n", added=THINK),
    "opened by the prompt": Family("<think>\n", "", "\n</think>\n\n", special=THINK),
    "begun by the prompt": Family("<think>\nWell, ", "", "</think>\n", added=THINK),
    "text, opened by the prompt": Family("<think>", "", "</think>\n\n"),
    "text": Family("", "<think>", "</think>"),
    "brackets": Family("", "[THINK]", "[/THINK]", special=["[THINK]", "[/THINK]"]),
    "a new pair": Family("", "<x:reason>", "</x:reason>", special=["<x:reason>", "</x:reason>"]),
    "a named channel": Family(
        "", "<|channel>thought\n", "<channel|>", special=["<|channel>", "<channel|>"]
    ),
    "harmony": Family(
        "",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        special=HARMONY,
    ),
    "a marked reply": Family(
        "<|START_THINKING|>",
        "",
        "<|END_THINKING|><|START_TEXT|>",
        special=["<|START_TEXT|>", "<|END_TEXT|>"],
        added=["<|START_THINKING|>", "<|END_THINKING|>"],
    ),
}
IN_TEXT = {
    "other text": Family("", "<thinking>\n", "\n</thinking>\n"),
}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
each_kind = pytest.mark.parametrize("family", (FAMILIES | IN_TEXT).values(), ids=FAMILIES | IN_TEXT)


def say(tokenizer, script, prompt="Well?", **options):
    options = {"chat": True, "max_new_tokens": 150, **options}
    [[result, *_]] = hf.complete(chats.Reciter(tokenizer, script), tokenizer, prompt, **options)
    return result


@each_kind
def test_a_result_has_its_thinking_and_its_reply(family):
    result = say(family.tokenizer(), family.script())
    assert (result.thinking, result.reply) == (THOUGHT, REPLY)
    assert THOUGHT in result.text


@each_kind
def test_a_text_that_ends_in_its_thinking_has_no_reply(family):
    result = say(family.tokenizer(), family.before_thinking + THOUGHT)
    assert (result.thinking, result.reply) == (THOUGHT, None)


@each_kind
def test_a_later_turn_reads_the_reply_alone(family, tmp_path):
    tokenizer = family.tokenizer()
    first, second = chats.records(tmp_path, tokenizer, [{"turns": ["A?", "B?"]}], family.script())
    assert (first["thinking"], first["reply"]) == (THOUGHT, REPLY)
    said = {"user": "A?", "assistant": REPLY}
    history = [{"role": role, "content": text} for role, text in (*said.items(), ("user", "B?"))]
    assert second["prompt_tokens"] == chats.stock_ids(tokenizer, history)


@pytest.mark.parametrize(
    ("added", "script", "thinking", "reply"),
    [
        ([], " As it is.\n", None, " As it is.\n"),
        (
            [],
            "Write <think> and </think> around it.",
            None,
            "Write <think> and </think> around it.",
        ),
        ([], "Sure.\n<think>a</think>b", "a", "Sure.\nb"),
        ([], "a\n</think>\nb", "a", "b"),
        (THINK, "a</think>b", "a", "b"),
        (THINK, "<think>a</think>b <think>c</think>d<think>e", "a\n\nc\n\ne", "b d"),
        (THINK, "<think>\n\n</think>\n\nb", "", "b"),
        (THINK, "<think>a</think>", "a", None),
        (HARMONY, "<|channel|>final<|message|>b", None, "b"),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}<|end|>", None, "{}"),
        (
            HARMONY,
            "<|channel|>analysis<|message|>a<|end|><|channel|>commentary<|message|>",
            "a",
            None,
        ),
        (HARMONY, "<|channel|>commentary to=f<|message|>{}", None, None),
        ([], "<think>a</think>The <think> tag.", "a", "The <think> tag."),
        (["<|end|>"], "a<|end|>b", None, "a<|end|>b"),
    ],
)
def test_where_a_marker_counts(added, script, thinking, reply):
    result = say(chats.tokenizer_with(added=added), script)
    assert (result.thinking, result.reply) == (thinking, reply)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("prompt", ["What is <think> for? Say.", "<think>a</think> Say."])
def test_a_prompt_that_speaks_of_thinking_opens_none(prompt, chat):
    assert say(chats.tokenizer_with(added=THINK), REPLY, prompt, chat=chat).reply == REPLY


def test_a_users_message_opens_no_thinking():
    assert say(chats.tokenizer_with(added=THINK), REPLY, "<think>").reply == REPLY


def test_a_users_line_opens_no_thinking_where_turns_have_no_tokens():
    tokenizer = chats.tokenizer_with("[INST] {{ messages[0].content }} [/INST]")
    assert say(tokenizer, REPLY, "Mend this log:\n<think>\nSay.").reply == REPLY


def test_a_reply_may_speak_of_a_marker_once_the_prompt_has_closed_the_thinking():
    tokenizer = chats.tokenizer_with(chats.PLAIN + "<think></think>", added=THINK)
    assert say(tokenizer, "Close with </think>.").reply == "Close with </think>."


def test_a_stop_string_ends_the_reply_too():
    family = FAMILIES["special tokens"]
    assert say(family.tokenizer(), family.script(), stop=" 42").reply == "It is"


def test_markers_can_be_named_by_the_call_or_by_the_tokenizers_response_template():
    tokenizer, script = chats.tokenizer_with(), "((a)) b"
    assert say(tokenizer, script).reply == script
    assert say(tokenizer, script, thinking_start="((", thinking_end="))").reply == "b"
    fields = {"reasoning_content": {"open": "((", "close_pattern": r"\)\)\s*"}, "content": {}}
    tokenizer.response_template = {"fields": fields}
    assert say(tokenizer, script).reply == "b"


@pytest.mark.parametrize(
    ("template", "text", "finish_reason", "reply"),
    [
        (chats.PLAIN, "<think>a</think> b", "eos", "b"),
        (chats.PLAIN, "<think>a", "length", None),
        (chats.PLAIN, "a", "length", "a"),
        (chats.PLAIN + "<think>", "a</think>b", "eos", "b"),
        (chats.PLAIN + "<think>", "a", "length", None),
        (chats.PLAIN + "<think></think>", "a", "length", "a"),
    ],
)
def test_a_record_of_the_first_release_is_split_by_its_text(template, text, finish_reason, reply):
    record = {"text": text, "finish_reason": finish_reason, "prompt": "Well?"}
    assert reply_of(record, {"chat": True, "chat_template": template}) == reply


@each_family
def test_a_schema_binds_the_reply_after_free_thinking(family):
    result = say(family.tokenizer(), family.script("Dry, I would say."), json_schema=SCHEMA)
    assert (result.thinking, result.finish_reason) == (THOUGHT, "eos")
    assert json.loads(result.reply) in FITTING


@each_family
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_text_that_fits_is_left_as_the_model_writes_it(family, num_beams):
    tokenizer, script = family.tokenizer(), family.script("wet")
    bound = say(tokenizer, script, choices=["dry", "wet"], num_beams=num_beams)
    assert (bound.tokens, bound.reply) == (say(tokenizer, script).tokens, "wet")


@each_family
@pytest.mark.parametrize("budget", [0, 4])
def test_a_budget_closes_the_thinking_before_a_reply_that_fits(family, budget):
    options = {"json_schema": SCHEMA, "thinking_budget": budget}
    if not (family.special or family.added):
        options |= {"thinking_start": "<think>", "thinking_end": "</think>"}
    result = say(family.tokenizer(), family.script(thought="abcdefgh"), **options)
    spent = family.before_thinking.lstrip().count("\n")  # which is a token of the thinking
    assert result.thinking == "abcdefgh"[: max(budget - spent, 0)]
    assert json.loads(result.reply) in FITTING


def test_the_calls_own_template_or_markers_let_a_model_think_under_a_grammar():
    family = FAMILIES["added tokens"]
    template = {"chat_template": family.tokenizer().chat_template}
    tokenizer, options = chats.tokenizer_with(added=THINK), {"choices": ["wet"]}
    result = say(tokenizer, family.script("wet"), chat_template_kwargs=template, **options)
    assert (result.thinking, result.reply) == (THOUGHT, "wet")
    result = say(
        tokenizer, "((a))wet", chat=False, thinking_start="((", thinking_end="))", **options
    )
    assert (result.thinking, result.reply) == ("a", "wet")


def test_a_regex_that_only_bans_the_markers_letters_binds_the_reply():
    tokenizer = chats.tokenizer_with(chats.PLAIN + "<think>")
    assert say(tokenizer, "a</think>bcd", regex="[^</think>]{3}").reply == "bcd"


def test_a_row_cannot_end_before_its_reply():
    family = FAMILIES["opened by the prompt"]
    result = say(family.tokenizer(), THOUGHT, json_schema=SCHEMA, max_new_tokens=20)
    assert (result.finish_reason, result.reply) == ("length", None)


def test_no_token_carries_the_end_marker_on_into_the_reply():
    tokenizer = chats.tokenizer_with(chats.PLAIN + "<think>", words=[">Dry", ">\n"])
    assert say(tokenizer, "a</think>Dry", choices=["wet"]).reply == "wet"
    assert say(tokenizer, "a</think>\n\nwet", choices=["wet"]).text == "a</think>\n\nwet"


@pytest.mark.parametrize("template", [chats.PLAIN, chats.PLAIN + "<think>\n\n</think>\n\n"])
def test_a_model_that_is_not_to_think_is_bound_from_its_first_token(template):
    result = say(chats.tokenizer_with(template, added=THINK), "<think>a", json_schema=SCHEMA)
    assert json.loads(result.text) in FITTING
    assert (result.thinking, result.reply) == (None, result.text)


@pytest.mark.parametrize("before", ["", "<think>a</think>"])
def test_a_marker_within_a_bound_reply_is_part_of_it(before):
    tokenizer = FAMILIES["added tokens"].tokenizer()
    reply = '"<think>b</think>c"'
    assert say(tokenizer, before + reply, json_schema={"type": "string"}).reply == reply


def test_a_regex_that_closes_the_thinking_binds_the_whole_text():
    tokenizer = chats.tokenizer_with(chats.PLAIN + "<think>")
    result = say(tokenizer, "abc</think>7", regex=r"[a-c]{3}<\/think>\d")
    assert (result.thinking, result.reply, result.finish_reason) == ("abc", "7", "eos")


def test_calls_on_token_ids_let_a_model_think_too():
    family = FAMILIES["added tokens"]
    tokenizer, script = family.tokenizer(), family.script("wet")
    ids = chats.stock_ids(tokenizer, [{"role": "user", "content": "Well?"}])
    options = {"tokenizer": tokenizer, "choices": ["dry", "wet"], "max_new_tokens": 40}
    [[result]] = pydecode.generate(
        chats.Reciter(tokenizer, script), [ids], temperature=0, **options
    )
    assert tokenizer.decode(result.tokens) == script + "<|done|>"


def test_the_stand_in_gives_a_budget_and_then_a_reply_that_fits():
    torch = pytest.importorskip("torch")
    tokenizer = FAMILIES["opened by the prompt"].tokenizer()
    start, end = tokenizer.convert_tokens_to_ids(THINK)
    model = tiny_model("gpt2", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    budget = {"thinking_budget": 3, "thinking_start_ids": [start], "thinking_end_ids": [end]}
    options = {"tokenizer": tokenizer, "choices": ["dry"], "max_new_tokens": 20, **budget}
    new = hf.generate(model, torch.tensor([[5, start]]), **options)[0, 2:].tolist()
    assert new[3] == end
    assert tokenizer.decode(new[4:]).lstrip("\n") == "dry<|done|>"


def test_a_run_with_a_schema_resumes_and_is_marked_by_its_replies(tmp_path):
    pytest.importorskip("pandas")
    family = FAMILIES["harmony"]
    tokenizer, output = family.tokenizer(), tmp_path / "out"
    rows = [{"prompt": "A?", "answer": "42"}, {"prompt": "B?", "answer": "41"}]
    options = {"tokenizer": tokenizer, "regex": r"\d\d", "max_new_tokens": 80, "progress": False}
    for count in (1, 2):
        evaluate.run(rows[:count], chats.Reciter(tokenizer, family.script("42")), output, **options)
    assert evaluate.report(output, answer="answer").accuracy.tolist() == [0.5]
