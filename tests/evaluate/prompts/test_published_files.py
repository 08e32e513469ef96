"""Prompt sets in the shapes that they are published in give the records of plain JSONL."""

import csv
import datetime
import gzip
import io
import json

import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.evaluate.prompts.loading import SAVED, load
from tests.fresh_process import mostly_torch

pytestmark = mostly_torch

USUAL = {"seed": 1, "max_new_tokens": 4, "num_return_sequences": 2, "progress": False}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def said(speaker, text):
    return {"from": speaker, "value": text}


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}


BRIEF = {"role": "system", "content": "Be brief."}
TEXTS = [
    {"id": "a", "prompt": 'Café, "so"\nmore', "answer": "4"},
    {"id": "b", "prompt": "two; {x}"},
]
# Each shape's rows, the options that read them, and the same prompts as plain rows.
SHAPES = {
    "plain": (TEXTS, {}, TEXTS),
    "Alpaca": (
        [{"instruction": "Add {a}.", "input": "1, 2"}, {"instruction": "Sing.", "input": "é"}],
        {"template": "{instruction}\n\n{input}"},
        [
            {"prompt": "Add {a}.\n\n1, 2", "instruction": "Add {a}.", "input": "1, 2"},
            {"prompt": "Sing.\n\né", "instruction": "Sing.", "input": "é"},
        ],
    ),
    "OpenAI": (
        [
            request(
                "r1", "chat/completions", messages=[BRIEF, user("Hi")], max_tokens=2, model="m"
            ),
            request(
                "r2", "chat/completions", messages=[user("Ho")], temperature=0.5, stop=["."], n=3
            ),
        ],
        {},
        [
            {"id": "r1", "messages": [BRIEF, user("Hi")], "max_new_tokens": 2, "model": "m"},
            {"id": "r2", "messages": [user("Ho")], "temperature": 0.5, "stop": ".", "n": 3},
        ],
    ),
    "OpenAI's completions": (
        [request("r1", "completions", prompt="Hi", top_p=0.5, seed=7)],
        {},
        [{"id": "r1", "prompt": "Hi", "top_p": 0.5, "seed": 7}],
    ),
    "OpenAI's responses": (
        [request("r1", "responses", input="Hi", instructions="Be brief.", max_output_tokens=2)],
        {},
        [{"id": "r1", "messages": [BRIEF, user("Hi")], "max_new_tokens": 2}],
    ),
    "ShareGPT": (
        [
            {"id": "s1", "conversations": [said("system", "Be brief."), said("human", "Hi")]},
            {
                "id": "s2",
                "conversations": list(map(said, ["human", "gpt"] * 2, ["A", "B", "C", "D"])),
            },
        ],
        {},
        [
            {"id": "s1", "messages": [BRIEF, user("Hi")]},
            {"id": "s2", "messages": [user("A"), assistant("B"), user("C")], "reference": "D"},
        ],
    ),
    "one turn": ([{"turns": ["Hi"], "category": "x"}], {}, [{"prompt": "Hi", "category": "x"}]),
}


def as_csv(rows, delimiter):
    text, names = io.StringIO(), list({name: None for row in rows for name in row})
    writer = csv.DictWriter(text, names, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue()


WRITERS = {
    "lines.jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "indented.json": lambda rows: json.dumps(rows, indent=2),
    "commas.csv": lambda rows: as_csv(rows, ","),
    "semicolons.csv": lambda rows: as_csv(rows, ";"),
    "tabs.tsv": lambda rows: as_csv(rows, "\t"),
}


@pytest.fixture(scope="module")
def chatty(parts):
    from tests.hf.vocabularies import TEMPLATE

    parts[1].chat_template = TEMPLATE
    return parts


@pytest.fixture
def records(chatty, tmp_path):
    def make(prompts, name, **options):
        options = {"tokenizer": chatty[1], **USUAL, **options}
        made = runs.read(evaluate.run(prompts, chatty[0], tmp_path / name, **options).output)
        return sorted(made, key=lambda one: (str(one["id"]), one["sample"]))

    return make


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_records_of_plain_jsonl(shape, saved, records, tmp_path):
    rows, options, plain = SHAPES[shape]
    chat = False if shape == "OpenAI's completions" else None  # which continue a bare text
    expected = records(runs.write_jsonl(tmp_path / "plain.jsonl", plain), "expected", chat=chat)
    assert all(record["tokens"] for record in expected)
    for name, write in WRITERS.items():
        for path in (
            saved(name, SAVED["BOM"](write(rows).replace("\n", "\r\n"))),
            saved(f"{name}.gz", gzip.compress(write(rows).encode())),
        ):
            assert records(path, f"{path.name}.out", **options) == expected, path.name
    pytest.importorskip("pyarrow")
    pytest.importorskip("pandas").DataFrame(rows).to_parquet(tmp_path / "p.parquet")
    assert records(tmp_path / "p.parquet", "parquet.out", **options) == expected


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_reads_the_same_however_it_was_saved(shape, saved):
    rows, options, plain = SHAPES[shape]
    for name, write in WRITERS.items():
        for way, encode in SAVED.items():
            assert load(saved(name, encode(write(rows))), **options) == load(plain), (name, way)


@pytest.mark.parametrize(("key", "field"), [("messages", None), ("chat", "chat")])
def test_sharegpts_messages_may_have_another_key(key, field):
    messages = [said("Human:", "A"), said("GPT", "B")]
    assert load([{key: messages}], field=field) == load(
        [{"messages": [user("A")], "reference": "B"}]
    )


def test_parquet_gives_what_json_would_hold(tmp_path, saved):
    pytest.importorskip("pyarrow")
    row = {"prompt": "a", "day": datetime.date(2020, 1, 2), "choices": ["x", "y"], "gap": None}
    frame = pytest.importorskip("pandas").DataFrame([row, row, row], index=[9, 2, 4])
    frame.to_parquet(path := tmp_path / "no suffix")
    assert load(path)[0][1:] == ("a", {}, {"day": "2020-01-02", "choices": ["x", "y"]})
    assert load(path, template="{gap}{prompt}")[0][1] == "a"
    with pytest.raises(ValueError, match=r"row 1: .* among \['prompt', 'day', 'choices', 'gap'\]"):
        load(path, field="question")
    with pytest.raises(ValueError, match=r"cut\.parquet: this is no whole Parquet file"):
        load(saved("cut.parquet", path.read_bytes()[:-20]))


TURNS = [{"id": 81, "turns": ["Hi", "And?", "More"], "topic": "x"}, {"turns": ["Ho", "Why?"]}]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "seed": None}])
def test_each_answer_joins_the_conversation_before_the_next_turn(records, options):
    made = records(TURNS, "turns", **options)
    assert len(made) == 10
    for sample in range(2):
        own = [one for one in made if str(one["id"]).startswith("81") and one["sample"] == sample]
        assert [(one["id"], one["turn"]) for one in own] == [(81, 1), ("81/2", 2), ("81/3", 3)]
        so_far = []
        for turn, record in zip(TURNS[0]["turns"], own, strict=True):
            so_far.append(user(turn))
            row = {"id": record["id"], "messages": so_far, "topic": "x"}
            plain = records([row], f"plain {sample} {turn}", **options)
            same = plain[0 if options and record["turn"] > 1 else sample]
            for key in ("prompt", "prompt_tokens", "tokens", "text", "metadata", "stream"):
                assert record[key] == same[key]
            so_far.append(assistant(record["text"]))


def test_turns_resume_from_any_line_and_grow(records, tmp_path):
    expected = records(TURNS, "whole")
    lines = (tmp_path / "whole").read_bytes().splitlines(keepends=True)
    for count in range(1, len(lines)):
        (tmp_path / "whole").write_bytes(b"".join(lines[:count]))
        assert records(TURNS, "whole") == expected
    records(TURNS, "grown", num_return_sequences=1)
    assert records(TURNS, "grown") == expected
    with pytest.raises(ValueError, match="has changed since"):
        records([TURNS[0] | {"turns": ["Hi", "And?", "Less"]}, TURNS[1]], "whole")


def test_the_turns_after_one_that_fails_are_recorded_as_failed(records):
    made = records([{"id": 1, "turns": ["Hi", "x" * 5000, "And?"]}], "out", num_return_sequences=1)
    assert [record["finish_reason"] for record in made][1:] == ["error", "error"]
    assert (made[0]["error"], made[2]["error"]) == (None, "an earlier turn failed.")
