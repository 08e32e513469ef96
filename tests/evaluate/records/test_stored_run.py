"""A run stored in format 1 stays readable, and can be carried on. Never write it again."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from pydecode import SamplingConfig, evaluate
from pydecode.evaluate._records.replay import replay
from tests.evaluate import calls_of_0_1, runs
from tests.evaluate.records import stored_program
from tests.fresh_process import mostly_torch

pytestmark = [mostly_torch, pytest.mark.filterwarnings("ignore:the model may round differently")]

STORED = Path(__file__).parents[2] / "data" / "run_v1.jsonl"
PROMPTS = [{"id": "q7", "prompt": "The cat", "answer": "sat"}, {"prompt": "1, 2,", "top_k": 3}]
OPTIONS = {"top_p": 0.9, "max_new_tokens": 4, "num_return_sequences": 2, "stop": "."}
MODEL = "distilbert/distilgpt2"


def test_a_stored_record_gives_what_redoes_it():
    saved = replay(STORED, "q7", sample=1)
    assert (saved.model, saved.dtype, len(saved.revision)) == (MODEL, "float32", 40)
    assert (saved.prompt_ids, saved.seed, saved.stream) == ([464, 3797], 42, 0x1F9CD53D24728CBA)
    assert saved.config == SamplingConfig(
        top_k=50, top_k_ties="keep", top_p=0.9, eos_token_id=50256
    )


@pytest.mark.models
def test_a_stored_run_resumes_to_its_own_tokens(tmp_path):
    pytest.importorskip("transformers")
    output = tmp_path / STORED.name
    shutil.copy(runs.run_path(STORED), tmp_path)
    output.write_bytes(b"".join(STORED.read_bytes().splitlines(keepends=True)[::3]))
    with pytest.raises(ValueError, match=r"Pass --top-k 50 \(in Python, top_k=50\)"):
        evaluate.run(PROMPTS, MODEL, output, **OPTIONS)
    assert evaluate.run(PROMPTS, MODEL, output, top_k=50, **OPTIONS).written == 2
    assert runs.tokens(output) == runs.tokens(STORED)


@pytest.mark.models
def test_a_stored_run_of_a_program_resumes_to_its_own_records(tmp_path):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(MODEL)
    stored = STORED.with_name("run_v1_program.jsonl")
    output = tmp_path / stored.name
    shutil.copy(runs.run_path(stored), tmp_path)
    output.write_bytes(b"".join(stored.read_bytes().splitlines(keepends=True)[::2]))
    assert stored_program.run(output, tokenizer).written == 2
    assert sorted(output.read_bytes().splitlines()) == sorted(stored.read_bytes().splitlines())
    [record] = [r for r in runs.read(stored) if (r["id"], r["sample"]) == ("a", 0)]
    assert tokenizer.decode(evaluate.call_prompts(record)[0]) == "Why?" * 8


OF_0_1 = json.loads(calls_of_0_1.STORED.read_text())
WITH_THE_CUT = [
    *("sampled", "swept", "mixed", "sampled beams"),
    *("greedy with rows that sample", "no sampling but in rows"),
]
WITHOUT_IT = ["greedy", "greedy rows", "rows with a top-k", "beams", "stage", "own model", "turns"]


@pytest.fixture
def half_done(out):
    """Put a run of 0.1 at `out`, with the records of its first prompt, and return its call."""
    pytest.importorskip("transformers")

    def put(name):
        runs.run_path(out).write_text(json.dumps(OF_0_1[name]["run"]))
        runs.write_jsonl(out, [one for one in OF_0_1[name]["records"] if one["index"] == 0])
        return functools.partial(calls_of_0_1.run, name, out)

    return put


def assert_is_the_run_of_0_1(output, name):
    def comparable(records):
        keys = "tokens", "text", "stream", "settings", "prompt_tokens", "kept_tokens"
        return {(r["id"], r["config"], r["sample"]): list(map(r.get, keys)) for r in records}

    assert comparable(runs.read(output)) == comparable(OF_0_1[name]["records"])


@pytest.mark.parametrize("name", WITH_THE_CUT)
def test_a_run_with_the_hidden_cut_goes_on_only_with_the_flag(half_done, out, name):
    run = half_done(name)
    before = out.read_bytes(), runs.run_path(out).read_bytes()
    with pytest.raises(ValueError, match="Pass --top-k 50"):
        run()
    assert (out.read_bytes(), runs.run_path(out).read_bytes()) == before
    assert run(top_k=50).written > 0
    assert_is_the_run_of_0_1(out, name)
    with pytest.raises(ValueError, match="Pass --top-k 50"):
        run()
    assert run(top_k=50).written == 0


@pytest.mark.parametrize("name", WITHOUT_IT)
def test_a_run_on_which_the_cut_did_not_act_simply_goes_on(half_done, out, name):
    run = half_done(name)
    assert run().written > 0
    assert_is_the_run_of_0_1(out, name)
    assert run().written == 0


def test_a_value_that_joins_a_sweep_with_the_cut_needs_a_choice(half_done, out):
    run = half_done("swept")
    with pytest.raises(ValueError, match=r"Pass --top-k 50 .* or --top-k 0"):
        run(sweep={"temperature": [2]})
    run(sweep={"temperature": [2]}, top_k=50)
    assert runs.read_run(out)["configs"]["temperature=2"]["top_k"] == 50


def test_the_flag_is_no_default_in_a_run_that_never_had_the_cut(half_done):
    with pytest.raises(ValueError, match="top_k was 0 and is now 50"):
        half_done("own model")(top_k=50)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sampled", ["--seed", 1, "--temperature", 3]),
        ("no sampling but in rows", ["--no-do-sample"]),
    ],
)
def test_the_command_takes_the_flag_that_it_names(half_done, out, tmp_path, printed, name, flags):
    half_done(name)
    for part in calls_of_0_1.parts():
        part.save_pretrained(tmp_path / "model")
    run = OF_0_1[name]["run"]
    run = run | {"model": run["model"] | {"name": str(tmp_path / "model")}}
    runs.run_path(out).write_text(json.dumps(run))
    rows = calls_of_0_1.calls()[name].get("prompts", calls_of_0_1.PROMPTS)
    command = "run", runs.write_jsonl(tmp_path / "p.jsonl", rows), "--output", out, *flags
    command += "--model", tmp_path / "model", "--max-new-tokens", 4
    assert "Pass --top-k 50" in printed(*command, status=1).err
    printed(*command, "--top-k", 50)
    assert_is_the_run_of_0_1(out, name)
    for identifier in "ab":
        shown = printed("explain", "--record", out, "--id", identifier, "--step", 3).out
        assert "draws the recorded token" in shown


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("turns after thinking", "gave a turn the thinking of earlier ones"),
        ("grammar in thinking", "held the model's thinking to the grammar"),
    ],
)
def test_a_prompt_that_is_now_read_otherwise_is_refused_with_the_cause(half_done, out, name, cause):
    run = half_done(name)
    with pytest.raises(ValueError, match=rf"{cause}.* delete the records of \['a'\]"):
        run()
    out.write_bytes(b"")
    assert run().failed == 0


def test_deleting_the_records_that_a_refusal_lists_lets_the_run_go_on(half_done, out):
    run, records = half_done(name := "special token in a message"), OF_0_1[name]["records"]
    runs.write_jsonl(out, records)
    with pytest.raises(ValueError, match=r"a special token in a user's .* records of \['a', 'c'\]"):
        run()
    runs.write_jsonl(out, [record for record in records if record["id"] == "b"])
    assert (run().written, run().records) == (2, 3)


def test_a_stage_is_checked_by_its_old_hash_and_then_by_the_new(half_done, out, monkeypatch):
    run = half_done("stage")
    [stage] = calls_of_0_1.calls()["stage"]["config"].order
    assert replay(out, "a", stages=[stage]).config.order == (stage,)
    other = SamplingConfig(order=[functools.partial(calls_of_0_1.near_the_best, scale=3.0)])
    with pytest.raises(ValueError, match="the stage 'near_the_best' has changed"):
        run(config=other)
    run()
    assert replay(out, "a", stages=[stage]).config.order == (stage,)
    monkeypatch.setitem(calls_of_0_1.GAPS, "gap", 3.0)
    with pytest.raises(ValueError, match="the stage 'near_the_best' has changed"):
        run()
    with pytest.raises(ValueError, match="was edited since the run"):
        replay(out, "a", stages=[stage])


def test_a_model_is_checked_by_what_was_stored_and_then_by_all(half_done):
    def edited(model):
        model.config.layer_norm_epsilon = 0.5
        return model

    with pytest.raises(ValueError, match=r"model\.fingerprint was"):
        half_done("own model")(wrap=functools.partial(calls_of_0_1.Sharpened, power=3))
    run = half_done("greedy")
    with pytest.raises(ValueError, match=r"model\.fingerprint was"):
        run(wrap=lambda model: runs.tiny_parts(max_position_embeddings=96)[0])
    run()
    with pytest.raises(ValueError, match="layer_norm_epsilon was 1e-05 and is now"):
        run(wrap=edited)
