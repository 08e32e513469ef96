"""The tokens that a method spent, the records of programs, and samples that were dropped."""

import json
import re

import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.evaluate.reports.test_reporting import by_hand, record
from tests.fresh_process import not_in_c

pytest.importorskip("pandas")
pytestmark = [not_in_c, pytest.mark.filterwarnings("ignore:.* samples failed")]

MARKING = {"answer": "answer", "extract": "number"}
IS_4 = {"metadata": {"answer": 4}}


def call(count, kind="complete", finish_reason="eos"):
    return {"kind": kind, "tokens": [0] * count, "finish_reason": finish_reason}


def test_a_program_spends_what_its_calls_generated_even_if_it_fails(out):
    records = [
        record("a", 0, 0, "4", calls=[call(10), call(99, "score"), call(20)], **IS_4),
        record("a", 0, 1, None, calls=[call(6)], **IS_4),
        record("a", 1, 0, "4", calls=[], **IS_4),
        record("a", 1, 1, "5", calls=[call(7, finish_reason="length"), call(1)], **IS_4),
    ]
    table = evaluate.report(runs.write_jsonl(out, records), **MARKING)
    expected = by_hand("tokens", 18, 4) | by_hand("majority_tokens", 36, 8)
    expected |= by_hand("cut_off", 0, 1 / 2)
    assert table.iloc[0][list(expected)].to_dict() == pytest.approx(expected)
    assert list(table)[4:8] == ["accuracy", "accuracy_se", "tokens", "tokens_se"]
    assert "length" not in table
    assert evaluate.report(out).tokens[0] == 11


def test_a_program_and_a_plain_config_can_be_compared_in_a_copy_that_a_table_made(out, printed):
    pandas = pytest.importorskip("pandas")
    records = [record("plain", index, 0, "it is 4", **IS_4) for index in range(2)]
    records += [record("loop", index, 0, "4", calls=[call(5)] * 2, **IS_4) for index in range(2)]
    pandas.DataFrame(records).to_json(out, orient="records")
    table = evaluate.report(out, **MARKING)
    assert (list(table.tokens), list(table.length.isna())) == ([3, 10], [False, True])
    shown = printed("report", out, "--compare", "loop", "plain").out
    assert re.search(r"\ntokens +10\.0 +3\.0 +\+7\.0 ", shown)


@pytest.mark.parametrize("calls", [3, "[]", [3], [{"kind": "complete"}], [{"tokens": []}]])
def test_damaged_calls_are_refused(out, calls):
    with pytest.raises(ValueError, match="for its calls"):
        evaluate.report(runs.write_jsonl(out, [record("a", 0, 0, "4", calls=calls)]))


def test_a_sample_spends_the_tokens_of_all_its_turns(out):
    texts = {(1, 0): "so 4", (1, 1): "it is 4", (2, 0): "4", (2, 1): "it is then 4"}
    records = [
        record("a", 0, sample, text, id="p0" + "/2" * (turn == 2), turn=turn, **IS_4)
        for (turn, sample), text in texts.items()
    ]
    row = evaluate.report(runs.write_jsonl(out, records), **MARKING).iloc[0]
    assert (row.tokens, row.majority_tokens, row.length) == (5, 10, 2.5)


def test_a_dropped_sample_spends_its_tokens_and_has_no_vote(out, printed):
    endings = [("it is 4", "eos"), ("first 2", "unsure"), ("take 2", "unsure"), ("4", "unsure")]
    records = [
        record("a", 0, sample, text, finish_reason=reason, **IS_4)
        for sample, (text, reason) in enumerate(endings)
    ]
    runs.write_jsonl(out, records)
    row = evaluate.report(out, **MARKING, dropped="unsure").iloc[0]
    assert (row.dropped, row.failed, row.accuracy, row.majority) == (3, 0, 1 / 4, 1)
    assert (row.majority_tokens, row.cut_off) == (8, 0)
    assert evaluate.report(out, judge=lambda record: True, dropped=["unsure"]).accuracy[0] == 1 / 4
    flags = "--answer", "answer", "--extract", "number", "--json"
    assert json.loads(printed("report", out, *flags, "--dropped", "unsure").out)["dropped"] == 3
    with pytest.warns(UserWarning, match=r"no sample ended as \['unsur'\], but only as .*unsure"):
        evaluate.report(out, **MARKING, dropped="unsur")
    output, errors = printed("report", out, *flags)
    kept = json.loads(output)
    assert (kept["accuracy"], kept["majority"], "dropped" in kept, errors) == (0.5, 0.5, False, "")


def drop_the_second_sample(prompt, tokens, row):
    return "unsure" if row.sample == 1 and len(tokens) == 2 else None


def draft_and_answer(row, lm):
    lm.complete("Think:", max_new_tokens=row["effort"], min_new_tokens=row["effort"])
    lm.score("Think:", " about it")
    if row["effort"] == 5:
        raise RuntimeError("the tool is down")
    return {"text": "It is 4.", "style": "long" if row["effort"] > 1 else "short"}


def one_call(row, lm):
    return lm.complete(row["prompt"]).text


def test_the_run_of_a_program_is_reported(parts, out):
    rows = [{"effort": effort, "answer": 4} for effort in (1, 2, 4, 5)]
    evaluate.run(rows, parts[0], out, tokenizer=parts[1], program=draft_and_answer)
    table = evaluate.report(out, **MARKING, by="style")
    figures = table[["style", "failed", "accuracy", "tokens"]].to_numpy().tolist()
    assert figures == [["long", 0, 1, 3], ["short", 0, 1, 1], [None, 1, 0, 5]]


@pytest.mark.parametrize("program", [None, one_call])
def test_what_a_stop_fn_drops_in_a_run_is_reported(parts, out, program):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "num_return_sequences": 2, "seed": 0}
    options |= {"tokenizer": parts[1], "program": program, "stop_fn": drop_the_second_sample}
    evaluate.run(["1, 2,", "a, b,"], parts[0], out, **options)
    row = evaluate.report(out, judge=lambda record: True, extract="exact", dropped="unsure").iloc[0]
    assert (row.dropped, row.accuracy, row.cut_off) == (2, 0.5, 0.5)
    assert (row.tokens, row.majority_tokens) == (4, 8)
