"""A `stop_fn` that reads its row's logprobs, in a recorded run and in what reads its records."""

import pytest

from pydecode import cli, evaluate, hf
from tests.evaluate import runs

ROWS = [{"id": text, "prompt": text, "answer": 1} for text in ("a", "bc", "def")]
CALL = {"max_new_tokens": 12, "num_return_sequences": 3, "seed": 0, "eos_token_id": None}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    runs.save_tiny_model(folder)
    return str(folder)


def length_at_second_fall(logprobs):
    falls = [n + 1 for n in range(1, len(logprobs)) if logprobs[n] < logprobs[n - 1]]
    return falls[1] if len(falls) > 1 else None


def falling(prompt, tokens, row):
    return length_at_second_fall(row.logprobs) and f"fell in sample {row.sample}"


def by_key(path):
    return {(record["id"], record["sample"]): record for record in runs.read(path)}


@pytest.mark.parametrize("logprobs", ["raw", "processed"])
def test_each_record_ends_where_its_own_logprobs_say(logprobs, model, tmp_path):
    whole, stopped = tmp_path / "whole.jsonl", tmp_path / "stopped.jsonl"
    call = CALL | {"logprobs": logprobs, "top_k": 5}
    evaluate.run(ROWS, model, whole, **call)
    evaluate.run(ROWS, model, stopped, stop_fn=falling, **call | {"num_return_sequences": 1})
    assert evaluate.run(ROWS, model, stopped, stop_fn=falling, batch_size=2, **call).written == 6

    records = by_key(stopped)
    for key, unstopped in by_key(whole).items():
        length = length_at_second_fall(unstopped["logprobs"])
        assert records[key]["tokens"] == unstopped["tokens"][:length]
        assert records[key]["finish_reason"] == f"fell in sample {key[1]}"
    assert len({len(record["tokens"]) for record in records.values()}) > 1


@pytest.mark.filterwarnings("ignore:no sample is right")
def test_such_a_record_is_reported_as_dropped_and_can_be_explained(model, tmp_path, capsys):
    pytest.importorskip("pandas")
    output = tmp_path / "out.jsonl"
    evaluate.run(ROWS, model, output, stop_fn=falling, **CALL)
    table = evaluate.report(output, answer="answer", dropped="fell in sample 1")
    assert list(table.dropped) == [3]

    last_step = len(by_key(output)["bc", 1]["tokens"]) - 1
    command = ["explain", "--record", str(output), "--id", "bc", "--sample", "1", "--step"]
    assert cli.main([*command, "all"]) == cli.main([*command, str(last_step)]) == 0
    assert cli.main([*command, str(last_step + 1)]) != 0
    assert "there is no step" in capsys.readouterr().err


def test_beams_refuse_it_before_the_run_starts(model, tmp_path):
    with pytest.raises(ValueError, match="is for independent samples"):
        evaluate.run(ROWS, model, tmp_path / "out.jsonl", stop_fn=falling, num_beams=2)
    assert runs.read(tmp_path / "out.jsonl") == []


def test_an_engine_gives_it_the_same_row():
    model, tokenizer = runs.tiny_parts()
    expected = hf.complete(model, tokenizer, ["a", "bc"], stop_fn=falling, **CALL)
    assert expected[1][2].finish_reason == "fell in sample 2"
    with hf.Engine(model, tokenizer) as engine:
        assert engine.complete(["a", "bc"], stop_fn=falling, **CALL) == expected
