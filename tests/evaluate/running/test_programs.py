"""A user's program in a run: what it is given, what it may return, and what its record holds."""

import asyncio
import dataclasses
import functools
import json
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import pydecode
from pydecode import evaluate
from pydecode.evaluate._records.replay import replay
from tests.evaluate import runs
from tests.fresh_process import mostly_torch

pytestmark = mostly_torch
pytest.importorskip("transformers")

from pydecode import hf  # noqa: E402
from tests.evaluate.running.programs import (  # noqa: E402
    TOKENIZER,
    chat,
    in_order,
    prompts_of,
    quick_model,
    records,
    run,
)
from tests.hf import chats, tiny  # noqa: E402

ROWS = [
    {"id": "a", "question": "Why?", "answer": "x"},
    {"id": "b", "question": "How?", "answer": "y"},
]


def refine(row, lm, rounds=2):
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(rounds):
        reply = lm.complete(messages).text
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Sure?"}]
    return {"text": reply, "rounds": rounds}


async def refine_async(row, lm, rounds=2):
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(rounds):
        reply = (await lm.complete(messages)).text
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Sure?"}]
    return {"text": reply, "rounds": rounds}


@dataclasses.dataclass  # which is not hashable
class Refiner:
    rounds: int

    async def __call__(self, row, lm):
        return await refine_async(row, lm, self.rounds)

    def method(self, row, lm):
        return refine(row, lm, self.rounds)


def echo(row, lm):
    return {"text": "", "row": row}


def ask(row, lm):
    return lm.complete("Hi", **row.get("metadata", {}))


def test_a_record_has_the_usual_keys_its_own_fields_and_its_calls(tmp_path):
    record, _ = records(tmp_path, ROWS, refine)
    [plain] = records(tmp_path, ["Why?"], None)
    assert [key for key in record if key not in ("rounds", "calls")] == list(plain)
    first, second = record["calls"]
    assert (record["text"], record["reply"], record["rounds"]) == (second["text"],) * 2 + (2,)
    assert (record["error"], record["finish_reason"], record["prompt"]) == (None, "length", None)
    assert record["metadata"] == {"question": "Why?", "answer": "x"}
    assert prompts_of(record) == [chat("Why?"), chat("Why?", first["text"], "Sure?")]


def test_each_call_is_what_generate_gives_for_its_prompt_and_stream(tmp_path):
    for record in records(tmp_path, ROWS, refine, num_return_sequences=2, temperature=0.8):
        for call, ids in zip(record["calls"], evaluate.call_prompts(record), strict=True):
            noise = {"seed": 3, "stream": int(call["stream"], 16)}
            [[alone]] = pydecode.generate(
                quick_model, [ids], max_new_tokens=4, temperature=0.8, logprobs="raw", **noise
            )
            assert (call["tokens"], call["logprobs"]) == (alone.tokens, alone.logprobs)


@pytest.mark.parametrize(
    "program",
    [
        refine_async,
        functools.partial(refine_async, rounds=2),
        Refiner(2),
        Refiner(2).method,
        lambda row, lm: refine_async(row, lm, rounds=2),
        lambda row, lm: asyncio.to_thread(refine, row, lm),
    ],
)
def test_any_kind_of_callable_gives_the_same_records(tmp_path, program):
    assert records(tmp_path, ROWS, program) == records(tmp_path, ROWS, refine)


def test_a_retry_a_sample_and_a_row_each_draw_anew_and_configs_share_their_noise(tmp_path):
    def twice(row, lm):
        return {"text": "", "texts": [lm.complete("Hi").text for _ in range(2)], "k": lm.sample}

    config = {"short": {"max_new_tokens": 6}, "long": {"max_new_tokens": 8}}
    made = records(
        tmp_path,
        [{"x": 1}, {"x": 1}],
        twice,
        config=config,
        num_return_sequences=2,
        max_new_tokens=None,
    )
    long, short = (
        [t for r in made if r["config"] == c for t in r["texts"]] for c in ("long", "short")
    )
    assert len(set(long)) == 8
    assert [text[:6] for text in long] == short
    assert all(record["k"] == record["sample"] for record in made)


def test_a_calls_stream_is_the_one_that_the_docs_define(tmp_path):
    def hash_ids(ids):
        h = 0
        for item in ids:
            h = (h + item + 0x9E3779B97F4A7C15) % 2**64
            h = (h ^ h >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            h = (h ^ h >> 27) * 0x94D049BB133111EB % 2**64
            h ^= h >> 31
        return h

    def program(row, lm):
        for settings in ({}, {"temperature": 0}, {"seed": 9}, {}):
            lm.complete("Hi", **settings)
        return ""

    _, second = records(tmp_path, [{"id": 81}], program, num_return_sequences=2)
    prompt = evaluate.call_prompts(second)[0]
    assert [int(call["stream"], 16) for call in second["calls"]] == [
        (hash_ids([hash_ids(b"81"), hash_ids(prompt), repeats]) + (1 << 32)) % 2**64
        for repeats in (0, 0, 0, 1)
    ]


def test_a_row_with_no_id_keeps_the_noise_that_stored_runs_have(tmp_path):
    [record] = records(tmp_path, [{"q": "x", "gap": None}], ask)
    assert (record["id"], record["calls"][0]["stream"]) == (
        "p-bcc2c547debb870c",
        "0x106885ca7d29d1a6",
    )


def test_the_samples_of_beams_that_are_drawn_differ(tmp_path):
    rows = [{"metadata": {"num_beams": 2, "do_sample": True}}]
    made = records(tmp_path, rows, ask, num_return_sequences=3)
    assert len({record["text"] for record in made}) == 3


def test_each_program_gets_its_own_copy_of_the_row(tmp_path):
    def spoil(row, lm):
        row["seen"].append(1)
        return str(row["seen"])

    made = records(tmp_path, [{"seen": []}], spoil, num_return_sequences=3)
    assert [(r["text"], r["metadata"]) for r in made] == [("[1]", {"seen": []})] * 3


def test_changing_a_result_or_the_messages_afterwards_changes_no_record(tmp_path):
    async def spoil(row, lm):
        messages = [{"role": "user", "content": "Why?"}]
        pending = lm.complete(messages)
        messages[0]["content"] = "something else"
        result = await pending
        result.tokens.clear()
        return result

    [record] = records(tmp_path, ROWS[:1], spoil)
    assert record["calls"] == records(tmp_path, ROWS[:1], refine)[0]["calls"][:1]


# Rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"Q": "x", "k": [1], "gap": null}\n', [{"Q": "x", "k": [1], "gap": None}]),
        ("a.json", '{"rows": [{"q": 1}, {"q": 2}]}', [{"q": 1}, {"q": 2}]),
        ("a.jsonl", '{"turns": ["a", "b"]}\n', [{"turns": ["a", "b"]}]),
        ("a.jsonl", '{"prompt": 7, "messages": 8}\n', [{"prompt": 7, "messages": 8}]),
        ("a.txt", "one\ntwo\n", [{"prompt": "one"}, {"prompt": "two"}]),
        ("a.csv", "q,a\nx,1\ny,\n", [{"q": "x", "a": "1"}, {"q": "y", "a": ""}]),
        ("a.csv", "q;a\nx, y, z;1\n", [{"q": "x, y, z", "a": "1"}]),
        ("a.csv", "My questions\nq,a\nx,1\n", [{"q": "x", "a": "1"}]),
        ("a.csv", "Sums,,\n,q,a\n0,x,1\n", [{"q": "x", "a": "1"}]),
        ("a.csv", 'q\n"x, y"\nz\n', [{"q": "x, y"}, {"q": "z"}]),
        ("a.tsv", 'q\tturns\nx\t["a"]\n', [{"q": "x", "turns": ["a"]}]),
    ],
)
def test_a_row_is_as_it_was_written_and_needs_no_prompt(tmp_path, saved, name, content, expected):
    assert [record["row"] for record in records(tmp_path, saved(name, content), echo)] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("q\nHello, world\n", "line 2 may be the header, below a title, or a row"),
        ("q\nWhat is 1, 2?\n", "line 2: there are more cells than the columns have names"),
        ("q,temprature\nx,1\n", "Did you mean 'temperature'"),
        ("\n", "there are no prompts in it"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(out, saved, content, message):
    with pytest.raises(ValueError, match=message):
        run(saved("a.csv", content), out, echo)


def test_a_table_and_named_columns_need_no_prompt_either(tmp_path, saved):
    pandas = pytest.importorskip("pandas")
    rows = [{"q": "x", "hint": "h"}, {"q": "y", "hint": None}]
    of_list, of_frame = (
        records(tmp_path, source, echo) for source in (rows, pandas.DataFrame(rows))
    )
    assert [(r["id"], r["row"]) for r in of_frame] == [(r["id"], r["row"]) for r in of_list]
    [record] = records(tmp_path, saved("a.csv", "x,h\n"), echo, columns="q,hint")
    assert record["row"] == rows[0]


def test_a_template_or_a_named_field_gives_the_row_its_prompt(tmp_path, out):
    [record] = records(tmp_path, ROWS[:1], echo, template="Q: {question}")
    assert (record["row"], record["prompt"]) == (ROWS[0] | {"prompt": "Q: Why?"}, "Q: Why?")
    [record] = records(tmp_path, ROWS[:1], echo, prompt_field="question")
    assert record["row"] == ROWS[0] | {"prompt": "Why?"}
    with pytest.raises(ValueError, match="'query' is missing"):
        run(ROWS, out, echo, prompt_field="query")


def test_a_rows_settings_go_over_the_config_and_a_calls_over_both(tmp_path):
    rows = [
        {"max_tokens": 2, "n": 2, "system": "Be brief.", "top_logprobs": 2},
        {"max_tokens": 2, "metadata": {"max_new_tokens": 3, "system": "Mine."}},
        {},
    ]
    first, again, second, third = records(tmp_path, rows, ask, system="Of the run.")
    assert first["settings"] == {"num_return_sequences": 2, "max_new_tokens": 2, "top_logprobs": 2}
    assert again["sample"] == 1
    calls = [record["calls"][0] for record in (first, second, third)]
    assert [len(call["tokens"]) for call in calls] == [2, 3, 4]
    assert [call["settings"] for call in calls[1:]] == [
        {"max_new_tokens": 3, "system": "Mine."},
        {},
    ]
    assert [len(best) for best in calls[0]["top_logprobs"]] == [2, 2]
    assert [prompts_of(record)[0] for record in (first, second, third)] == [
        chat("Hi", system=system) for system in ("Be brief.", "Mine.", "Of the run.")
    ]


def test_a_batch_request_gives_its_id_and_settings_to_the_program(tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    rows = [{"custom_id": "first", "url": "/v1/chat/completions", "body": body}]
    [record] = records(tmp_path, rows, lambda row, lm: lm.complete(row["body"]["messages"]))
    assert (record["id"], len(record["calls"][0]["tokens"])) == ("first", 2)


def test_a_rows_tools_reach_the_template_unless_the_call_has_its_own(tmp_path):
    tokenizer = chats.tokenizer_with(
        "{% for t in tools %}{{ t.function.name }} {% endfor %}" + chats.PLAIN
    )
    add, mul = ([{"type": "function", "function": {"name": name}}] for name in ("add", "mul"))
    rows = [{"tools": add}, {"tools": add, "metadata": {"chat_template_kwargs": {"tools": mul}}}]
    made = records(tmp_path, rows, ask, tokenizer=tokenizer)
    assert [prompts_of(record) for record in made] == [["add " + chat("Hi")], ["mul " + chat("Hi")]]


def test_a_call_may_have_a_mask_fn_and_an_on_token(tmp_path):
    def only_z(prompts, generated):
        return np.tile(np.arange(len(TOKENIZER)) == TOKENIZER.encode("z")[0], (len(prompts), 1))

    def program(row, lm):
        events = []
        text = lm.complete("Hi", mask_fn=only_z, on_token=events.append).text
        return {"text": text, "heard": [event.token for event in events]}

    [record] = records(tmp_path, [{}], program)
    [call] = record["calls"]
    assert (record["text"], record["heard"]) == ("zzzz", call["tokens"])
    assert call["settings"] == {"mask_fn": "only_z", "on_token": "append"}


def test_a_call_sets_aside_what_its_own_settings_rule_out(tmp_path):
    def judge(row, lm):
        cold = pydecode.SamplingConfig(temperature=0)
        greedy = [{"do_sample": False}, {"temperature": 0}, {"config": cold}]
        texts = [lm.complete("Hi", chat=False, **settings).text for settings in greedy]
        return {"text": lm.complete("Hi", chat=False, num_beams=3).text, "texts": texts}

    [record] = records(tmp_path, [{}], judge, temperature=1.5, system="Be brief.")
    [[greedy]], [[beam]] = (
        hf.complete(quick_model, TOKENIZER, "Hi", max_new_tokens=4, num_beams=n) for n in (1, 3)
    )
    assert (record["texts"], record["text"]) == ([greedy.text] * 3, beam.text)
    warm = [{"metadata": {"temperature": 1.5, "chat": False}}]
    assert records(tmp_path, warm, ask, do_sample=False)[0]["text"] not in (None, greedy.text)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"replacement": False}, ValueError, "a program runs once for each sample"),
        ({"num_beams": 2, "num_return_sequences": 2}, ValueError, "gets only the best beam"),
        ({"program": "mine.py:f"}, TypeError, "program must be a function"),
        ({"program": lambda row: ""}, TypeError, r"is called as f\(row, lm\)"),
        ({"rows": [7]}, ValueError, "a row must be an object with fields"),
    ],
)
def test_what_no_program_could_follow_is_refused(out, options, error, message):
    with pytest.raises(error, match=message):
        run(**{"rows": ROWS, "output": out, "program": refine} | options)


# Failures


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "must return text, or a dict with 'text', got None"),
        ({"answer": 4}, "returned a dict with no 'text', but ['answer']"),
        ({"text": 4}, "returned 4 for 'text', which must be text"),
        ({"text": "", "seen": {1}}, "'seen' that cannot go into a record: Object of type set"),
        ({"text": "\ud800"}, "'text' that cannot go into a record"),
        ({"text": "", "tokens": 3}, "the field 'tokens', which a record has already"),
        ({"text": "", 1: 2}, "the field 1, whose name is no text"),
    ],
)
def test_a_bad_return_value_fails_its_record_which_keeps_its_calls(tmp_path, value, message):
    def program(row, lm):
        lm.complete("Hi")
        return value if row["id"] == "a" else {"text": "", "score": np.float32(0.5), "gap": np.nan}

    bad, good = records(tmp_path, ROWS, program)
    assert message in bad["error"]
    assert (bad["text"], bad["finish_reason"], len(bad["calls"])) == (None, "error", 1)
    assert (good["error"], good["score"], good["gap"]) == (None, 0.5, None)


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), asyncio.CancelledError()])
@pytest.mark.parametrize("kind", ["def", "async def", "task"])
def test_a_program_that_raises_fails_only_its_own_record(out, error, kind):
    def blocking(row, lm):
        lm.complete("Hi")
        if row["id"] == "a":
            raise error
        return "fine"

    async def awaiting(row, lm):
        await lm.complete("Hi")
        if row["id"] == "a":
            raise error
        return "fine"

    async def in_a_task(row, lm):
        return (await asyncio.gather(awaiting(row, lm)))[0]

    program = {"def": blocking, "async def": awaiting, "task": in_a_task}[kind]
    assert run(ROWS, out, program).failed == 1
    bad, good = in_order(out)
    assert bad["error"].startswith(type(error).__name__)
    assert f"This is from the program {program.__name__}, {__file__}, line " in bad["error"]
    assert (len(bad["calls"]), good["text"]) == (1, "fine")
    assert run(ROWS, out, program).written == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"metadata": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"metadata": {"num_return_sequences": 2}}, "lm.complete gives one generation"),
        ({"metadata": {"tools": []}}, "Pass chat_template_kwargs="),
        ({"metadata": {"max_length": 3}}, "max_length=3 leaves no room"),
        ({"num_beams": 2, "n": 2}, "gets only the best beam"),
    ],
)
def test_a_bad_call_or_row_fails_alone(tmp_path, row, message):
    bad, *_, good = records(tmp_path, [row, {}], ask)
    assert message in bad["error"]
    assert (bad["calls"], good["error"]) == ([], None)


def test_a_missing_field_is_told_with_those_that_the_row_has(tmp_path):
    [record] = records(tmp_path, [{"Question": "Why?"}], refine)
    assert record["error"].endswith("Its row has the fields ['Question'].")


def test_the_error_of_a_calls_own_stage_reaches_the_program(tmp_path):
    def program(row, lm):
        def stage(ids, values):
            raise {"value": ValueError, "other": KeyError}[row["kind"]]("refused")

        try:
            lm.complete("Hi", order=[stage])
        except Exception as error:
            return f"{error} Then {lm.complete('Hi').finish_reason}."

    [record] = records(tmp_path, [{"kind": "value"}], program)
    failed, _ = record["calls"]
    assert record["text"] == f"{failed['error']} Then length."
    assert failed["error"].startswith("refused. This is from the stage stage")
    assert (failed["finish_reason"], failed["settings"]) == ("error", {"order": ["stage"]})
    [record] = records(tmp_path, [{"kind": "other"}], program)
    assert record["text"] == "'refused' Then length."


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
def test_a_programs_own_callback_fails_only_its_record_and_a_configs_stops_the_run(tmp_path, error):
    def stop_fn(prompt, tokens):
        if prompt == 1:
            raise error

    async def program(row, lm):
        return await lm.complete("Hi", stop_fn=stop_fn)

    made = records(tmp_path, [{"id": 0}, {"id": 1}], program)
    assert made[0]["error"] is None
    assert error.__name__ in made[1]["error"]
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        run([{}, {}], tmp_path / "stopped", lambda row, lm: lm.complete("Hi"), stop_fn=stop_fn)


def test_an_lm_raises_once_its_program_has_ended(tmp_path):
    kept = []
    records(tmp_path, [{}], lambda row, lm: kept.append(lm) or "")
    for call in (kept[0].complete, kept[0].acomplete, functools.partial(kept[0].score, "a")):
        with pytest.raises(RuntimeError, match="after its program had ended"):
            call("Hi")


def test_a_callback_that_waits_for_the_model_fails_and_does_not_hang(tmp_path):
    def program(row, lm):
        return lm.complete("Hi", stop_fn=lambda prompt, tokens: lm.complete("Done?").text == "y")

    [record] = records(tmp_path, [{}], program)
    assert "between two tokens" in record["error"]


def test_a_cancelled_call_is_listed_and_frees_its_row(tmp_path):
    async def program(row, lm):
        has_begun = threading.Event()
        endless = {"max_new_tokens": 10**6, "stop_fn": lambda prompt, tokens: has_begun.set()}
        task = asyncio.create_task(lm.complete("Hi", **endless))
        await asyncio.to_thread(has_begun.wait)
        task.cancel()
        return await lm.complete("Bye")

    [record] = records(tmp_path, [{}], program, batch_size=1)
    assert [call["finish_reason"] for call in record["calls"]] == ["cancelled", "length"]


# Calls


@pytest.mark.parametrize("head", ["", "This is step {}. "])
def test_calls_grow_no_faster_than_the_conversation(tmp_path, head):
    def talk(row, lm):
        history, sent = "", []
        for step in range(row["steps"]):
            sent.append(head.format(step) + history + "Go on.")
            history += f"Go on.{lm.complete(sent[-1]).text} The tool says {step * 7919}. "
        (tmp_path / f"{row['steps']}.json").write_text(json.dumps(sent))
        return ""

    short, long = records(tmp_path, [{"steps": 10}, {"steps": 40}], talk, chat=False)
    assert len(json.dumps(long["calls"])) < 4.2 * len(json.dumps(short["calls"]))
    assert prompts_of(long) == json.loads((tmp_path / "40.json").read_text())


def test_any_prompts_are_rebuilt_from_their_pieces():
    from pydecode.evaluate._records.calls import PromptDiffer

    rng = np.random.default_rng(0)
    parts = [rng.integers(3, size=size).tolist() for size in (1, 7, 8, 9, 30, 50)]
    prompts = [[t for k in rng.integers(6, size=4) for t in parts[k]] for _ in range(200)]
    differ, calls = PromptDiffer(), []
    for prompt in prompts:
        tokens = parts[rng.integers(6)]
        calls.append({"prompt_pieces": differ.add(np.array(prompt), tokens), "tokens": tokens})
    assert evaluate.call_prompts({"calls": calls}) == prompts


def test_score_reads_a_prompt_as_complete_does_and_spends_no_tokens(out):
    model = tiny.tiny_model("llama", vocab_size=len(TOKENIZER))

    async def choose(row, lm):
        await lm.complete("Hi")
        yes, no = await lm.score("Hi", ["yes", "no"])
        [raw] = await lm.score([5, 6], [7])
        return {"text": "", "figures": [yes.logprob, no.logprob, raw.logprob]}

    run([{}], out, choose, model=model, system="Be brief.")
    [record] = runs.read(out)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = evaluate.score(model, TOKENIZER, messages, ["yes", "no"])
    expected += evaluate.score(model, TOKENIZER, [5, 6], [7])
    assert record["figures"] == pytest.approx([score.logprob for score in expected], abs=1e-4)
    assert [call["kind"] for call in record["calls"]] == ["complete"] + ["score"] * 3
    assert [call["tokens"] for call in record["calls"][1:]] == [s.tokens for s in expected]
    assert prompts_of(record)[:3] == [chat("Hi", system="Be brief.")] * 3
    [refused] = records(out.parent, [{}], lambda row, lm: lm.score("a", "b"))
    assert "lm.score needs one transformers model" in refused["error"]


def test_a_resumed_program_is_told_the_date_on_which_its_run_began(out):
    def program(row, lm):
        lm.score("Hi", "yes")
        return lm.complete("Hi")

    model = tiny.tiny_model("llama", vocab_size=len(TOKENIZER))
    tokenizer = chats.tokenizer_with("{{ strftime_now('%Y') }}" + chats.PLAIN)
    run(ROWS[:1], out, program, model=model, tokenizer=tokenizer)
    runs.run_path(out).write_text(json.dumps(runs.read_run(out) | {"began": "1999-01-01"}))
    run(ROWS, out, program, model=model, tokenizer=tokenizer)
    assert prompts_of(in_order(out)[1]) == ["1999" + chat("Hi")] * 2


def test_the_report_marks_the_reply_and_replay_refuses(out):
    pandas = pytest.importorskip("pandas")

    def think(row, lm):
        return lm.complete("Hi", max_new_tokens=50).text + row["tail"]

    rows = [{"id": 1, "tail": "", "answer": 4}, {"id": 2, "tail": "2", "answer": 42}]
    model = chats.Reciter(TOKENIZER, "<think>7</think>4")
    assert run(rows, out, think, model=model).tokens_per_second > 0
    assert [(r["thinking"], r["reply"]) for r in in_order(out)] == [("7", "4"), ("7", "42")]
    assert evaluate.report(out, answer="answer").accuracy.tolist() == [1]
    assert evaluate.texts(out) == ["4", "42"]
    row = pandas.read_json(out, lines=True).iloc[0]
    assert prompts_of(row) == [chat("Hi")]
    with pytest.raises(ValueError, match="a program made the record of 1"):
        replay(out, 1)


# Configs, sweeps and resuming


def test_programs_are_swept_and_a_plain_run_grows_by_one(out):
    rows = [{"prompt": "Hi", "question": "Why?"}, {"turns": ["a", "b"], "question": "How?"}]
    run(rows, out, None, sweep={"program": [None]})
    programs = [functools.partial(refine, rounds=rounds) for rounds in (1, 3)]
    assert run(rows, out, None, sweep={"program": programs[:1]}).written == 2
    assert run(rows, out, None, sweep={"program": [None, *programs]}).written == 2
    totals = {"program=null": 3, 'program="refine(rounds=1)"': 2, 'program="refine(rounds=3)"': 2}
    assert runs.read_run(out)["totals"] == totals
    assert sorted(len(r.get("calls", ())) for r in runs.read(out)) == [0, 0, 0, 1, 1, 3, 3]


@pytest.mark.parametrize("keyword", ["", "async "])
def test_the_command_loads_a_program_and_refuses_an_edited_helper(
    out, saved, printed, folder, monkeypatch, keyword
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = (
        "LOG = {}\ndef tool(text): return text + {!r}\n"
        f"{keyword}def solve(row, lm):\n LOG.append(row)\n"
        f" return tool(({keyword and 'await '}lm.complete(row['q'])).text)\n"
    )
    mine = saved("mine.py", source.format([], "!"))
    command = ["run", saved("q.csv", "q,a\nx,1\n"), "--model", folder, "--output", out]
    command += ["--max-new-tokens", 2, "--program", f"{mine}:solve"]
    assert "default: program=solve (given)" in printed(*command).err
    assert runs.read(out)[0]["text"].endswith("!")
    saved("mine.py", source.format(["only written to"], "!"))
    assert "0 of them new" in printed(*command).err
    saved("mine.py", source.format([], "?!"))
    assert "the source of the program 'solve' has changed" in printed(*command, status=1).err
    swept = [*command[:-2], "--sweep", f"program={mine}:solve,{mine}:slove"]
    assert "Did you mean 'solve'" in printed(*swept, status=2).err


def test_an_edited_row_or_another_program_is_refused(out):
    run(ROWS, out, refine)
    with pytest.raises(ValueError, match="has changed since"):
        run([ROWS[0] | {"question": "Who?"}, ROWS[1]], out, refine)
    with pytest.raises(ValueError, match="program was 'refine' and is now 'echo'"):
        run(ROWS, out, echo)


def test_a_programs_file_runs_once_and_may_use_a_process_pool(out, saved, printed, folder):
    source = """
import concurrent.futures, pathlib
with pathlib.Path(__file__).with_name("runs.txt").open("a") as log:
    log.write("x")
def square(n): return n * n
def one(row, lm):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return str(pool.submit(square, row["x"]).result())
def two(row, lm): return "two"
"""
    mine = saved("pooled.py", source)
    command = ["run", saved("x.jsonl", '{"x": 7}'), "--model", folder, "--output", out]
    printed(*command, "--sweep", f"program={mine}:one,{mine}:two")
    assert [record["text"] for record in in_order(out)] == ["49", "two"]
    assert Path(mine).with_name("runs.txt").read_text() == "x"


@pytest.mark.parametrize(
    ("script", "edit"),
    [
        ("Maybe 7 </think> No. ", str.strip),
        ("Maybe 7 ", str.strip),
        ("Maybe 7</think>No", str.lower),
    ],
)
def test_thinking_that_the_template_opened_is_no_reply_in_a_changed_text(tmp_path, script, edit):
    tokenizer = chats.tokenizer_with(chats.PLAIN + "<think>", added=["<think>", "</think>"])
    options = {"model": chats.Reciter(tokenizer, script), "tokenizer": tokenizer}
    [record] = records(
        tmp_path, [{}], lambda row, lm: edit(lm.complete("?").text), max_new_tokens=50, **options
    )
    assert record["thinking"].lower() == "maybe 7"
    assert (record["reply"] or "").strip().lower() == script.partition("</think>")[
        2
    ].strip().lower()


@pytest.mark.parametrize("returned", ["generation", "text", "stripped", "reply"])
def test_a_record_ends_as_the_call_whose_text_it_has(tmp_path, returned):
    def program(row, lm):
        first = lm.complete("?", stop_fn=lambda prompt, tokens, row: len(tokens) == 4 and "unsure")
        if returned in ("generation", "text"):
            assert lm.complete("?").text == first.text
        return {
            "generation": first,
            "text": first.text,
            "stripped": first.text.strip(),
            "reply": first.reply.strip(),
        }[returned]

    [record] = records(tmp_path, [{}], program, model=chats.Reciter(TOKENIZER, " ab cd"))
    assert record["finish_reason"] == "unsure"


def test_a_semaphore_serves_one_run_after_another(tmp_path):
    semaphore = asyncio.Semaphore(1)

    async def program(row, lm):
        async with semaphore:
            return await lm.complete("Hi")

    for _ in range(2):
        assert [r["error"] for r in records(tmp_path, [{}, {}, {}], program)] == [None] * 3


def test_a_tool_that_truncates_with_the_runs_tokenizer_cuts_no_prompt(tmp_path):
    tokenizer = chats.tokenizer_with()

    def program(row, lm):
        tokenizer("a long document", truncation=True, max_length=2)
        lm.complete("a long question")
        return str(tokenizer.backend_tokenizer.truncation["max_length"])  # it is still the tool's

    [record] = records(tmp_path, [{}], program, tokenizer=tokenizer)
    assert (record["text"], prompts_of(record)) == ("2", [chat("a long question")])


def test_branches_that_race_for_a_prompts_draws_are_pointed_out(tmp_path):
    async def attempt(lm, prompts):
        for prompt in prompts:
            await lm.complete(prompt)

    async def program(row, lm):
        await asyncio.gather(*(attempt(lm, prompts) for prompts in row["attempts"]))
        return ""

    with warnings.catch_warnings(action="error"):
        [record] = records(tmp_path, [{"attempts": ["ab", "ac"]}], program)
    assert record["error"] is None
    with pytest.warns(UserWarning, match="timing decides"):
        records(tmp_path, [{"attempts": ["ac", "bc"]}], program)


def test_a_program_on_a_row_of_turns_is_marked_against_the_last(out):
    pytest.importorskip("pandas")
    rows = [{"turns": ["a", "b"], "answer": ["1", "2"], "says": says} for says in "12"]
    run(rows, out, lambda row, lm: row["says"])
    assert list(evaluate.report(out, answer="answer", by="says").accuracy) == [0, 1]


# stop_fn


def at_its_index(prompt, tokens, row):
    return len(tokens) > prompt + row.sample and "enough"


def test_a_stop_fn_gets_the_prompts_index_in_the_file_and_names_its_reason(tmp_path):
    rows = [f"prompt {99 - index}" for index in range(34)]  # sorted, they run in two windows
    options = {"max_new_tokens": 50, "num_return_sequences": 2, "batch_size": 1}
    made = records(tmp_path, rows, None, stop_fn=at_its_index, **options)
    assert [len(r["tokens"]) for r in made] == [r["index"] + r["sample"] + 1 for r in made]
    assert {record["finish_reason"] for record in made} == {"enough"}


def test_a_stop_fn_acts_in_turns_and_in_a_programs_calls(tmp_path):
    def own(row, lm):
        return lm.complete("Hi", stop_fn=at_its_index)

    config = {
        "turns": {"stop_fn": at_its_index},
        "of the config": {"stop_fn": at_its_index, "program": ask},
        "of the call": {"program": own},
    }
    rows = [{"turns": [text, "more"]} for text in "ba"]
    made = records(tmp_path, rows, None, config=config, num_return_sequences=2)
    assert len(made) == 16
    for record in made:
        [generation] = record.get("calls", [record])
        assert len(generation["tokens"]) == record["index"] + record["sample"] + 1
        assert record["finish_reason"] == "enough"


def test_none_switches_off_a_configs_stop_fn_and_grammar_for_one_call(tmp_path):
    pytest.importorskip("llguidance")

    def both(row, lm):
        free = lm.complete("Hi", stop_fn=None, regex=None, max_new_tokens=None)
        return {"text": lm.complete("Hi").text, "free": free.text}

    [record] = records(tmp_path, [{}], both, stop_fn=at_its_index, regex="!+")
    assert (record["text"], len(record["free"]), record["free"].isalnum()) == ("!", 4, True)
    assert record["calls"][0]["settings"] == {"regex": None, "stop_fn": None}


def test_a_resume_refuses_a_stop_fn_that_is_edited_or_gone(out):
    def stopping_at(length):
        return lambda prompt, tokens: len(tokens) == length

    run(["a"], out, None, stop_fn=stopping_at(2))
    assert run(["a", "b"], out, None, stop_fn=stopping_at(2)).written == 1
    with pytest.raises(ValueError, match="the source of the stop_fn '<lambda>' has changed"):
        run(["a", "b"], out, None, stop_fn=stopping_at(3))
    with pytest.raises(ValueError, match="stop_fn was '<lambda>' and is now None"):
        run(["a", "b"], out, None)
