"""In a recorded run, a prompt that cannot be done fails alone, and costs the others little."""

import pytest

import pydecode
from tests.evaluate import runs

pytest.importorskip("transformers")
PROMPTS, STEPS = [f"Prompt {number:02}" for number in range(16)], 12


@pytest.fixture(scope="module")
def parts():
    return runs.tiny_parts("llama")


def run(parts, path, config, **options):
    model, tokenizer = parts
    options = {"max_new_tokens": STEPS, "batch_size": 32, "seed": 0, "verbose": False} | options
    return pydecode.evaluate.run(PROMPTS, model, path, config, tokenizer=tokenizer, **options)


@pytest.mark.filterwarnings("ignore:.*failed")
@pytest.mark.parametrize("runner", ["packed", "plain"])
@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 2, "do_sample": True}], ids=["samples", "beams"]
)
def test_a_stage_that_refuses_one_prompt_has_no_other_decoded_again(
    parts, tmp_path, runner, search
):
    calls, refused = [], []

    def stage(ids, values, row):
        calls.append(row.step)
        if row.step == STEPS - 1 and row.prompt.tolist() in refused:
            raise ValueError("this row is refused")
        return values >= values[0] - 3

    config = pydecode.SamplingConfig(order=[stage], min_new_tokens=STEPS)
    run(parts, tmp_path / "clean.jsonl", config, runner=runner, **search)
    clean_calls = len(calls)
    refused.append(parts[1].encode(PROMPTS[-1]))
    calls.clear()
    summary = run(parts, tmp_path / "failing.jsonl", config, runner=runner, **search)

    assert (summary.records, summary.failed) == (len(PROMPTS), 1)
    assert "this row is refused" in summary.first_error
    assert len(calls) <= clean_calls * (1 + 1 / STEPS)  # only the step that failed is repeated
    clean, failing = (runs.tokens(tmp_path / name) for name in ("clean.jsonl", "failing.jsonl"))
    assert [tokens for key, tokens in failing.items() if tokens != clean[key]] == [[]]


def test_configs_that_report_different_things_share_a_batch(parts, tmp_path):
    configs = {
        "raw": {"temperature": 0.5},
        "processed": {"temperature": 0.5, "logprobs": "processed"},
        "top": {"temperature": 0.5, "top_logprobs": 2},
    }
    run(parts, tmp_path / "together.jsonl", configs)
    together = runs.read(tmp_path / "together.jsonl")
    for name, config in configs.items():
        run(parts, tmp_path / f"{name}.jsonl", {name: config})
        apart = {record["id"]: record for record in runs.read(tmp_path / f"{name}.jsonl")}
        for record in (record for record in together if record["config"] == name):
            expected = apart[record["id"]]
            assert record["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
            assert len(record.get("top_logprobs", ())) == len(expected.get("top_logprobs", ()))


def test_a_passing_lack_of_memory_in_a_stage_fails_no_prompt(parts, tmp_path):
    calls = []

    def stage(ids, values):
        calls.append(None)
        if len(calls) == 20:
            raise MemoryError
        return values

    summary = run(parts, tmp_path / "out.jsonl", pydecode.SamplingConfig(order=[stage]))
    assert (summary.records, summary.failed) == (len(PROMPTS), 0)
