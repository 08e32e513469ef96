"""Runs on a tiny model: their records, their noise, and resuming them."""

import fcntl
import json
import subprocess
import sys

import pytest

import pydecode
from pydecode import SamplingConfig, evaluate
from pydecode.cli import main
from pydecode.evaluate._records.replay import replay
from tests.evaluate import runs

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.hf import tiny, vocabularies  # noqa: E402

PROMPTS = [f"{'the cat ' * (i % 4)}{i}" for i in range(10)]
USUAL = {"seed": 1, "max_new_tokens": 5}


@pytest.fixture
def run(parts, out):
    def call(prompts=PROMPTS, config=None, output=out, **options):
        options = {"tokenizer": parts[1], **USUAL, **options}
        return evaluate.run(prompts, parts[0], output, config, **options)

    return call


@pytest.fixture
def command(folder, out, tmp_path):
    def arguments(prompts, *flags):
        path = runs.write_jsonl(tmp_path / "prompts.jsonl", prompts)
        return list(map(str, ["run", path, "--model", folder, "--output", out, *flags]))

    return arguments


def test_every_step_of_a_record_can_be_redone_from_the_files_alone(run, parts, out):
    prompts = [*PROMPTS[:3], {"id": 7, "prompt": "Hello", "top_k": 3, "seed": 2**64 - 1, "n": 3}]
    configs = {"warm": SamplingConfig(temperature=2, repetition_penalty=3), "own": {"top_p": 0.5}}
    assert run(prompts, configs, num_return_sequences=2).records == 18
    for record in runs.read(out):
        saved = replay(out, record["id"], record["sample"], record["config"])
        assert saved.prompt_ids == parts[1].encode(record["prompt"])
        for step, token in enumerate(record["tokens"]):
            history = {"prompt": saved.prompt_ids, "generated": saved.generated[:step]}
            logits = tiny.uncached_logits(parts[0], *history.values())
            noise = {"seed": saved.seed, "stream": saved.stream}
            assert pydecode.sample(logits, saved.config, **history, **noise) == token
            expected = logits.log_softmax(-1)[token].item()
            assert record["logprobs"][step] == pytest.approx(expected, abs=1e-4)
        assert record["logprob"] == pytest.approx(sum(record["logprobs"]))
    with pytest.raises(ValueError, match="name one"):
        replay(out, 7)
    with pytest.raises(ValueError, match="no sample 3"):
        replay(out, 7, 3, "own")


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_prompts_without_ids_get_what_complete_gives(model_type, out):
    model, tokenizer = runs.tiny_parts(model_type)
    prompts = ["Hello", "the cat", "Hello"]
    options = {"num_return_sequences": 2, "stop": "e", "temperature": 3, **USUAL}
    evaluate.run(iter(prompts), model, out, tokenizer=tokenizer, **options)
    results = pydecode.hf.complete(model, tokenizer, prompts, **options)
    assert results[0] != results[2]
    records = runs.read(out)
    assert len(records) == 6
    for record in records:
        result = results[record["index"]][record["sample"]]
        assert (record["tokens"], record["text"]) == (result.tokens, result.text)


def test_the_stream_of_an_id_is_the_promised_one(run, out):
    run([{"id": "q7", "prompt": "a"}], num_return_sequences=2)
    assert [r["stream"] for r in runs.read(out)] == ["0x1f9cd53c24728cba", "0x1f9cd53d24728cba"]


def test_batch_size_order_and_sharding_change_no_token(run, out, tmp_path):
    options = {"num_return_sequences": 3, "repetition_penalty": 2, "max_new_tokens": 3}
    run(**options)
    for size in (2, 7):
        run(PROMPTS[::-1], output=tmp_path / f"{size}", batch_size=size, **options)
        assert runs.tokens(tmp_path / f"{size}") == runs.tokens(out)
    for shard in (0, 1):
        run(PROMPTS[shard::2], output=tmp_path / f"s{shard}", **options)
    assert runs.tokens(tmp_path / "s0") | runs.tokens(tmp_path / "s1") == runs.tokens(out)


def test_batches_hold_prompts_of_like_length_and_no_more_rows_than_asked(out):
    model, tokenizer = runs.tiny_parts()
    shapes = tiny.record_calls(model)
    prompts = ["a" * 20, "b", "c" * 20, "d"]
    options = {"num_return_sequences": 2, "batch_size": 4, "max_new_tokens": 2}
    evaluate.run(prompts, model, out, tokenizer=tokenizer, seed=1, **options)
    assert shapes[-4:] == [(2, 21), (4, 1), (2, 2), (4, 1)]


def test_each_line_may_stop_and_sample_in_its_own_way(run, parts, out):
    letter = parts[1].convert_tokens_to_ids("x")
    lines = [{"stop": "xx"}, {"eos_token_id": letter}, {"max_tokens": 1, "do_sample": False}, {}]
    run([{"id": i, "prompt": "a", **line} for i, line in enumerate(lines)], logit_bias={letter: 99})
    found = {r["id"]: (r["text"], r["finish_reason"]) for r in runs.read(out)}
    assert found == {0: ("", "stop"), 1: ("", "eos"), 2: ("x", "length"), 3: ("xxxxx", "length")}


def test_a_drawn_seed_leaves_a_greedy_model_greedy(run, parts, out):
    run(["Hello"], seed=None)
    [[greedy]] = pydecode.hf.complete(*parts, "Hello", max_new_tokens=5)
    assert runs.read(out)[0]["tokens"] == greedy.tokens


def test_chat_goes_through_the_template_with_the_system_message(run, out):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = vocabularies.TEMPLATE
    run(["Hi", [{"role": "user", "content": "Hi"}]], tokenizer=tokenizer, system="S")
    texts = [tokenizer.decode(record["prompt_tokens"]) for record in runs.read(out)]
    assert texts == ["<s><turn>system:S<turn>user:Hi<turn>assistant:"] * 2


def test_beams_are_recorded_best_first(run, parts, out):
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 4}
    run(["Hello"], batch_size=1, **options)
    [results] = pydecode.hf.complete(*parts, "Hello", **options)
    found = [(record["tokens"], record["score"]) for record in runs.read(out)]
    assert found == [(result.tokens, pytest.approx(result.score)) for result in results]


def test_a_bad_prompt_fails_alone(run, parts, out, tmp_path):
    lines = [
        {"id": "long", "prompt": "x" * 60},
        {"id": "chat", "messages": [{"role": "user", "content": "Hi"}]},
        {"id": "empty", "prompt": "a", "suppress_tokens": list(range(len(parts[1])))},
    ]
    summary = run([*lines, *PROMPTS])
    assert (summary.records, summary.failed) == (13, 3)
    errors = {r["id"]: r["error"] for r in runs.read(out) if r["finish_reason"] == "error"}
    assert "61 tokens" in errors["long"]
    assert "no chat template" in errors["chat"]
    assert "no token left" in errors["empty"]
    run(output=tmp_path / "good")
    assert runs.tokens(tmp_path / "good").items() < runs.tokens(out).items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {10**6: 1}}, "outside the vocabulary"),
        ({"top_pp": 0.5}, "Did you mean 'top_p'"),
        ({"do_sample": False, "top_p": 0.5}, "no effect in greedy"),
        ({"length_penalty": 2}, "is for beam search"),
        ({"config": {"temperature": 0.5}}, "dicts of keywords"),
        ({"order": [print], "top_k": 5}, "order leaves it out"),
        ({"dtype": "float16"}, "no effect on a loaded model"),
        ({"workers": 2}, "needs ray_address"),
        ({"system": "S"}, "no chat template"),
        ({"batch_size": 0}, "at least 1"),
        ({"seed": [1, 2]}, "one number"),
    ],
)
def test_settings_that_cannot_work_stop_the_run_before_any_record(run, out, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**options)
    assert not out.exists() or not out.read_bytes()


def test_records_are_strict_json_and_load_with_pandas(run, parts, out):
    pandas = pytest.importorskip("pandas")
    model = runs.tiny_parts()[0]
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, banned, -torch.inf))
    banned = torch.tensor([9])
    prompts = [{"prompt": "a\u2028b\x85😀", "weight": float("nan")}, "x" * 60]
    options = {"forced_eos_token_id": 9, "max_new_tokens": 1, "top_logprobs": 2}
    evaluate.run(prompts, model, out, tokenizer=parts[1], **options)
    failed, forced = runs.read(out)
    assert (forced["logprob"], forced["metadata"]) == ("-inf", {"weight": None})
    assert len(forced["top_logprobs"][0]) == 2
    frame = pandas.read_json(out, lines=True)
    assert frame.logprob[1] == -float("inf")
    assert list(frame.id) == [failed["id"], forced["id"]]
    assert (frame.prompt[1], frame.stream[1]) == (prompts[0]["prompt"], forced["stream"])


def test_a_run_cut_anywhere_resumes_to_the_same_records_with_its_drawn_seed(run, out):
    options = {"seed": None, "top_p": 0.9, "num_return_sequences": 2, "max_new_tokens": 2}
    first = run(**options)
    whole, expected = out.read_bytes(), runs.tokens(out)
    for size in (1, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        out.write_bytes(whole[:size])
        summary = run(PROMPTS[::-1], batch_size=9, **options)
        assert (summary.seed, summary.written) == (first.seed, 20 - whole.count(b"\n", 0, size))
        assert runs.tokens(out) == expected
    assert run([*PROMPTS, "new"], **options | {"seed": first.seed}).written == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 2}, "seed was 1 and is now 2"),
        ({"top_p": 0.5, "stop": "."}, r"default.stop was \[\] .* default.top_p was 1.0 and is now"),
        ({"config": {"new": None, "default": {"top_k": 2}}}, "default.top_k was 0"),
        ({"logprobs": "processed"}, "logprobs was 'raw'"),
        ({"prompts": [{"id": 0, "prompt": "b"}]}, "has changed"),
        ({"prompts": [{"id": 0, "prompt": "a", "top_k": 2}]}, "has changed"),
        ({"prompts": ["a"]}, "no longer among"),
    ],
)
def test_another_run_is_refused_and_the_files_stay_as_they_were(run, out, change, message):
    prompts = {"prompts": [{"id": 0, "prompt": "a"}]}
    run(**prompts)
    out.write_bytes(out.read_bytes() + b'{"id": ')
    before = out.read_bytes(), runs.run_path(out).read_bytes()
    with pytest.raises(ValueError, match=message):
        run(**prompts | change)
    assert (out.read_bytes(), runs.run_path(out).read_bytes()) == before


def test_other_weights_or_tokens_under_the_same_name_are_refused(run, parts, out):
    run(["a"])
    other = runs.tiny_parts(initializer_range=0.2)[0]
    with pytest.raises(ValueError, match=r"model\.fingerprint was"):
        evaluate.run(["a"], other, out, tokenizer=parts[1], **USUAL)
    tokenizer = vocabularies.byte_level()
    tokenizer.add_tokens(["new"])
    with pytest.raises(ValueError, match="vocabulary was"):
        run(["a"], tokenizer=tokenizer)


def test_new_library_versions_are_noted_and_a_newer_format_is_refused(run, out):
    run(["a"])
    path = runs.run_path(out)
    stored = json.loads(path.read_text())
    assert (stored["format_version"], stored["stream_version"]) == (1, 1)
    assert stored["configs"]["default"].keys() > SamplingConfig().to_dict().keys()
    stored["environments"][0]["torch"] = "1.0"
    path.write_text(json.dumps(stored))
    with pytest.warns(UserWarning, match="torch was '1.0'"):
        run(["a", "b"])
    assert len(json.loads(path.read_text())["environments"]) == 2
    path.write_text(json.dumps(stored | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        run(["a"])


def test_a_damaged_or_foreign_output_is_left_alone(run, out):
    out.write_text("my notes")
    with pytest.raises(FileNotFoundError, match="not known to be a run's output"):
        run()
    assert out.read_text() == "my notes"
    out.unlink()
    run(["a"])
    line = out.read_bytes()
    for data, message in ((line[:9] + b"\n" + line, "line 1 is not a record"), (line * 2, "twice")):
        out.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            run(["a"])
        assert out.read_bytes() == data


def test_a_second_run_on_one_output_is_refused(run, out):
    with out.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError, match="another run is writing"):
            run()
    assert run().written == 10


def test_the_command_resumes_after_a_kill(command, out, tmp_path):
    arguments = command(list(map(str, range(120))), "--top-p", 0.9, "--max-new-tokens", 8)
    process = runs.start_and_wait_for_records([*arguments, "--batch-size", 1], out, 2)
    process.kill()
    process.wait()
    assert out.read_bytes().count(b"\n") < 120
    assert main(arguments) == 0
    seed = str(runs.read_run(out)["seed"])
    assert main([*arguments, "--seed", seed, "--output", str(tmp_path / "whole")]) == 0
    assert runs.tokens(out) == runs.tokens(tmp_path / "whole")


def test_ctrl_c_keeps_what_is_finished(command, out, monkeypatch, capsys):
    arguments = command(PROMPTS, "--max-new-tokens", 1, "--batch-size", 4, "--progress")
    start = pydecode.hf.Model.start

    def interrupted(*call, **options):
        if out.read_bytes():
            raise KeyboardInterrupt
        return start(*call, **options)

    with monkeypatch.context() as patch:
        patch.setattr(pydecode.hf.Model, "start", interrupted)
        assert main(arguments) == 130
    assert len(runs.read(out)) == 4
    assert main(arguments) == 0
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("the same command", "10/10", "10 records, 6 of them new"))


def test_a_failed_prompt_sets_the_exit_status_each_time(command, capsys):
    arguments = command(["a", {"id": "long", "prompt": "x" * 60}], "--max-new-tokens", 1)
    for _ in range(2):
        assert main(arguments) == 1
        assert "1 of 2 records hold an error. The first is of 'long'" in capsys.readouterr().err


def test_the_command_takes_several_configs_and_flags_override_them(command, out, tmp_path):
    (tmp_path / "mine.json").write_text('{"top_k": 4, "min_p": 0.5, "n": 2, "max_tokens": 1}')
    flags = ["--config", tmp_path / "mine.json", "--preset", "code", "--min-p", 0.1]
    assert main(command(["a"], *flags)) == 0
    assert [r["config"] for r in runs.read(out)] == ["mine", "mine", "code"]
    mine, code = runs.read_run(out)["configs"].values()
    assert (mine["top_k"], mine["min_p"], mine["max_new_tokens"]) == (4, 0.1, 1)
    assert (code["top_p"], code["min_p"], code["max_new_tokens"]) == (0.95, 0.1, 256)
    assert main(command(["a"], "--preset", "code", "--preset", "code")) == 2
    assert main(command(["a"], "--workers", 2)) == 2


def test_a_local_run_needs_no_ray_and_a_cluster_says_how_to_get_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "pydecode.evaluate._running.ray_workers", raising=False)
    assert run(["a"]).written == 1
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[ray\]"'):
        run(["a"], ray_address="local")
    check = "import sys, pydecode.cli; assert not {'ray', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], env=runs.environment(), check=True)


@pytest.mark.parametrize(
    ("option", "key"),
    [
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"kept_tokens": True}, "kept_tokens"),
        ({"logprobs": "both"}, "processed_logprobs"),
    ],
)
def test_a_row_gets_what_it_alone_in_its_batch_asks_to_have_recorded(run, out, option, key):
    run(["a", {"prompt": "b", **option}, "c"])
    [record] = [record for record in runs.read(out) if key in record]
    assert record["prompt"] == "b"
    assert len(record[key]) == len(record["tokens"]) > 0


def test_settings_that_a_row_switches_off_stand_in_the_order_of_its_config(run, out):
    run([{"prompt": "a", "num_beams": 1}], num_beams=2)
    [record], config = runs.read(out), runs.read_run(out)["configs"]["default"]
    switched_off = [name for name, value in record["settings"].items() if value is None]
    assert "length_penalty" in switched_off
    assert switched_off == [name for name in config if name in switched_off]
