"""All that a conversation or a row says reaches the model, or the user is told."""

import json

import pytest

from pydecode import evaluate, hf
from tests.evaluate import runs
from tests.hf import vocabularies

TEXT_ONLY = {
    "prints a list": vocabularies.TEMPLATE,
    "skips a list": "{% for m in messages %}:{{ m.content if m.content is string }}{% endfor %}",
    "fails on a list": "{% for m in messages %}{{ '<turn>' + m.content }}{% endfor %}",
    "dumps a list": "{% set c = messages[0].content %}{{ c if c is string else c | tojson }}",
}
OF_PARTS = (
    "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)
PARTS = [{"type": "text", "text": "Name a river."}, {"type": "text", "text": "One."}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.fixture
def parts():
    return runs.tiny_parts(max_position_embeddings=256)


@pytest.fixture
def read(parts, tmp_path):
    def call(template, prompts):
        """Return the text that the model reads for one row, or its error."""
        model, tokenizer = parts
        tokenizer.chat_template = template
        (out := tmp_path / "out").unlink(missing_ok=True)
        evaluate.run(prompts, model, out, tokenizer=tokenizer, max_new_tokens=1)
        [record] = runs.read(out)
        return record["error"] or tokenizer.decode(record["prompt_tokens"])

    return call


def said(content):
    return [[{"role": "user", "content": content}]]


@pytest.mark.parametrize("template", TEXT_ONLY.values(), ids=TEXT_ONLY)
def test_the_parts_of_a_message_are_read_as_their_text(template, read, parts):
    whole = said("Name a river.\nOne.")
    assert read(template, said(PARTS)) == read(template, whole)
    assert hf.complete(*parts, said(PARTS), max_new_tokens=4) == hf.complete(
        *parts, whole, max_new_tokens=4
    )
    assert evaluate.score(*parts, said(PARTS), "Nile") == evaluate.score(*parts, whole, "Nile")


def test_a_template_that_reads_parts_gets_them(read):
    assert read(OF_PARTS, said(PARTS)) == "[Name a river.][One.]"


@pytest.mark.parametrize("template", [vocabularies.TEMPLATE, OF_PARTS], ids=["text", "parts"])
def test_what_the_model_would_not_see_is_refused(template, read):
    picture = {"type": "image_url", "image_url": {"url": "river.png"}}
    assert "'image_url', which the model would not see" in read(template, said([*PARTS, picture]))
    assert "needs 'role' and 'content'" in read(template, said(None))


def test_a_rows_tools_and_switches_reach_the_template(read, tmp_path):
    template = (
        "{{ tools[0].function.name if tools }},{{ enable_thinking }},{{ add_generation_prompt }},"
        "{{ messages[0].content }}"
    )
    row = {"prompt": "a", "tools": TOOLS, "enable_thinking": False, "add_generation_prompt": False}
    assert read(template, [row]) == "add,False,False,a"
    cell = json.dumps(TOOLS).replace('"', '""')
    (tmp_path / "p.csv").write_text(f'prompt,Tools,enable_thinking\na,"{cell}",FALSE')
    assert read(template, tmp_path / "p.csv") == "add,False,True,a"
    for data in ({"tools": ["hammer"]}, {"metadata": {"tools": TOOLS}}):
        assert read(template, [{"prompt": "a", **data}]) == ",,True,a"
    assert "no place for tools" in read(vocabularies.TEMPLATE, [row])
    with pytest.raises(ValueError, match="chat_template cannot differ by prompt"):
        read(template, [{"prompt": "a", "chat_template": OF_PARTS}])


def test_half_of_a_surrogate_pair_is_named_with_its_place(parts):
    parts[1].chat_template, bad = vocabularies.TEMPLATE, "a\ud83d"
    for place, call in {
        "prompt 1": lambda: hf.complete(*parts, ["a", bad]),
        "prompt 0": lambda: hf.complete(*parts, said([{"type": "text", "text": bad}])),
        "stop": lambda: hf.complete(*parts, "a", stop=bad),
        "force_words": lambda: hf.complete(*parts, "a", num_beams=2, force_words=bad),
        "a continuation": lambda: evaluate.score(*parts, "a", bad),
    }.items():
        with pytest.raises(ValueError, match=rf"{place} holds '\\ud83d', half of a surrogate pair"):
            call()


@pytest.mark.parametrize(
    "data", [{"text": "a", "by": "b"}, [{"text": "a", "url": "u"}], {"type": "post", "text": "a"}]
)
def test_a_tools_data_reaches_the_template_as_it_is(read, data):
    template = "{{ messages[0].content | tojson }}"
    assert json.loads(read(template, [[{"role": "tool", "content": data}]])) == data


def test_a_template_that_needs_more_of_a_part_than_its_text_gets_it(read):
    template = "{% set part = messages[0].content[0] %}{{ part.language.upper() }}:{{ part.text }}"
    assert read(template, said([{"type": "text", "language": "en", "text": "hi"}])) == "EN:hi"


def test_a_long_conversation_that_the_template_is_asked_to_cut_runs(parts):
    options = {"chat_template": vocabularies.TEMPLATE, "truncation": True, "max_length": 20}
    long, short = (
        hf.complete(*parts, said("word " * count), chat_template_kwargs=options, max_new_tokens=4)
        for count in (8000, 20)
    )
    assert long == short


def test_a_runs_clock_gives_what_the_templates_own_does(read, parts):
    template = """{% if strftime_now is defined %}{{ "In " + strftime_now("%Y") }}{% endif %}"""
    template += "{{ messages[0].content }}"
    assert read(template, ["a"]) == parts[1].apply_chat_template(said("a")[0], tokenize=False)
