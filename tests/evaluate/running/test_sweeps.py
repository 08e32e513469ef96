"""Sweeps, runs that grow, and what a run says before and after."""

import functools
import json
import re

import pytest

from pydecode import SamplingConfig, evaluate
from tests.evaluate import runs
from tests.fresh_process import mostly_torch

pytestmark = mostly_torch

PROMPTS = [f"{'the cat ' * (i % 3)}{i}" for i in range(4)]


@pytest.fixture
def run(parts, out):
    def call(config=None, output=out, prompts=PROMPTS, **options):
        options = {"tokenizer": parts[1], "seed": 1, "max_new_tokens": 5, **options}
        return evaluate.run(prompts, parts[0], output, config, **options)

    return call


@pytest.fixture
def command(printed, folder, out, tmp_path):
    def call(*flags, status=0):
        path = runs.write_jsonl(tmp_path / "prompts.jsonl", PROMPTS)
        usual = "--model", folder, "--output", out, "--max-new-tokens", 5, "--seed", 1
        return printed("run", path, *usual, *flags, status=status).err

    return call


def whole(path):
    records = sorted(runs.read(path), key=lambda one: (one["id"], one["config"], one["sample"]))
    return records, json.loads(runs.run_path(path).read_text())


def test_a_sweep_is_the_grid_of_configs_that_its_names_spell(command, run, out, tmp_path):
    command("--sweep", "temperature=0.70, 2.0", "--sweep=min-p=0,.1")
    configs = {
        f"temperature={temperature},min_p={min_p}": {"temperature": temperature, "min_p": min_p}
        for temperature in (0.7, 2)
        for min_p in (0, 0.1)
    }
    assert list(runs.read_run(out)["configs"]) == list(configs)
    assert runs.tokens(out) == runs.tokens(run(configs, tmp_path / "listed").output)
    sweep = {"temperature": [0.7, 2], "min_p": [0, 0.1]}
    assert runs.tokens(out) == runs.tokens(run(None, tmp_path / "swept", sweep=sweep).output)
    assert "0 of them new" in command("--sweep", "min_p=0.1,0", "--sweep", "temperature=2,0.7")


def test_each_config_is_swept_and_options_can_be_too(command, out):
    command("--preset", "chat", "--sweep", 'stop=",",". "', "--sweep", "num_return_sequences=1,2")
    configs = runs.read_run(out)["configs"]
    assert list(configs)[1] == 'chat,stop=",",num_return_sequences=2'
    assert [one["stop"] for one in configs.values()] == [[","], [","], [". "], [". "]]
    assert len(runs.read(out)) == 6 * len(PROMPTS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["temperature"], "must be like temperature=0.7,1.5"),
        (["temprature=1,2"], "Did you mean 'temperature'"),
        (["top_p=0.5,90"], "--sweep top_p: .* got 90"),
        (["system=a,b"], "its own run"),
        (["top_p=0.5,,1"], "a value is empty"),
        (["top_p=0.5,0.50"], "a value twice"),
        (["top_p=0.5", "--top-p", "0.9"], "given twice"),
        (["top_p=0.5", "--sweep", "top_p=0.9"], "given twice"),
        (["top_k=" + ",".join(map(str, range(4097)))], "at most 4096 configs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_sweep_is_refused_before_anything_is_made(command, out, flags, message):
    assert re.fullmatch(f"pydecode: error: .*{message}.*\n", command("--sweep", *flags, status=2))
    assert not out.exists()


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 8, "seed": None}, {"num_beams": 8}, {"replacement": False}]
)
def test_a_run_grown_by_samples_and_a_config_equals_one_made_at_once(run, out, tmp_path, options):
    values = {"repetition_penalty": [1, 2]}
    first = run(sweep={"repetition_penalty": [1]}, num_return_sequences=4, **options)
    before = out.read_bytes()
    assert run(sweep=values, num_return_sequences=8, **options).written == 12 * len(PROMPTS)
    assert out.read_bytes().startswith(before)
    run(None, tmp_path / "at once", sweep=values, num_return_sequences=8, **options)
    (records, stored), expected = whole(out), whole(tmp_path / "at once")
    assert stored["seed"] == first.seed
    assert (records, stored | {"seed": 0}) == (expected[0], expected[1] | {"seed": 0})


def nearly_the_best(ids, values):
    return values > values[0] - 1


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("seed", 1, 2),
        ("num_return_sequences", 1, 2),
        ("max_new_tokens", 2, 3),
        ("stop", "e", ["a,b=c", "t"]),
        ("num_beams", 1, 2),
        ("do_sample", True, False),
        ("replacement", True, False),
        ("temperature", 0, 1.5),
        ("regex", "[a-z]+", "[0-9,=]+"),
        ("json_schema", {"type": "boolean"}, {"const": "a,b"}),
        ("logit_bias", {5: 1.0}, {6: 2.0, (5, 6): 1.0}),
        ("order", [nearly_the_best], ["top_k", nearly_the_best]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_sweep_of_any_setting_grows_in_any_order(
    run, out, tmp_path, recwarn, name, first, second
):
    rows = ["the cat", {"id": "talk", "turns": ["Hi", "More"]}]
    template = {"chat_template": "{{ messages | join(attribute='content') }}"}
    usual = {"seed": 1, "max_new_tokens": 2}
    given = {key: None if key == name else value for key, value in usual.items()}
    call = functools.partial(run, chat_template_kwargs=template, **given)
    once = call(None, tmp_path / "once", rows, sweep={name: [first, second], "min_length": [0]})
    call(prompts=rows[1:], sweep={name: [first], "min_length": [0]})
    call(prompts=rows[::-1], sweep={name: [second], "min_length": [0]})
    assert call(prompts=rows, sweep={"min_length": [0], name: [second, first]}).failed == 0
    assert call(prompts=rows, sweep={name: [first], "min_length": [0]}).written == 0
    grown, expected = (
        [one | {"index": 0} for one in whole(path)[0]] for path in (out, once.output)
    )
    assert (grown, list(recwarn)) == (expected, [])


@pytest.mark.parametrize(
    ("name", "value", "respelt"),
    [
        ("stop", ".", ["."]),
        ("stop", ["a", "b"], {"b", "a"}),
        ("top_k", 0, None),
        ("eos_token_id", 5, [5]),
        ("suppress_tokens", [5, 6], (6, 5)),
        ("logit_bias", {5: 1, 6: 2}, {6: 2.0, 5: 1.0}),
        ("json_schema", {"type": "null"}, '{ "type": "null" }'),
    ],
)
def test_another_spelling_of_a_value_is_the_same_config(run, out, tmp_path, name, value, respelt):
    run(prompts=PROMPTS[:1], sweep={name: [value]})
    [config] = runs.read_run(out)["configs"]
    assert run(prompts=PROMPTS[:2], sweep={name: [respelt]}).written == 1
    assert [record["config"] for record in runs.read(out)] == [config, config]
    run(None, tmp_path / "plain", PROMPTS[:1], **{name: value})
    assert run(None, tmp_path / "plain", PROMPTS[:1], **{name: respelt}).written == 0


def test_a_config_with_a_seed_of_its_own_can_join_but_the_runs_seed_stays(run):
    run({"a": {"seed": 1}}, seed=None)
    assert run({"b": {"seed": 2}}, seed=None).written == len(PROMPTS)
    with pytest.raises(ValueError, match=r"a\.seed was 1 and is now 3"):
        run({"a": {"seed": 3}}, seed=None)
    with pytest.raises(ValueError, match=": seed was 1 and is now 2"):
        run({"c": {}}, seed=2)


def test_config_files_times_a_sweep_are_refused_by_the_limit(command, out, saved):
    files = [flag for n in range(300) for flag in ("--config", saved(f"{n}.json", "{}"))]
    errors = command(*files, "--sweep", "top_k=" + ",".join(map(str, range(4096))), status=2)
    assert "at most 4096 configs, and this one has 1228800" in errors
    assert not out.exists()


def test_a_rows_own_number_of_samples_stays_as_a_run_grows(run, out, tmp_path, recwarn):
    rows = [{"prompt": "a", "n": 1}, "b"]
    run(prompts=rows)
    run(prompts=rows, num_return_sequences=2)
    once = run(None, tmp_path / "once", rows, num_return_sequences=2).output
    assert (runs.tokens(out), runs.read_run(out)) == (runs.tokens(once), runs.read_run(once))
    assert (len(evaluate.texts(out)), list(recwarn)) == (3, [])


def test_a_run_keeps_the_configs_that_a_later_call_leaves_out(run, out, capsys):
    run({"a": {"top_k": 2}}, num_return_sequences=2)
    assert run({"b": {"top_k": 3}}).records == 3 * len(PROMPTS)
    assert "also keeps the records of: a." in capsys.readouterr().err
    assert list(runs.read_run(out)["configs"]) == ["a", "b"]
    before = whole(out)
    with pytest.raises(ValueError, match=r"a\.num_return_sequences was 2 and is now 1"):
        run({"a": {"top_k": 2}})
    assert whole(out) == before


def test_a_run_says_what_acts_in_each_config_and_where_that_came_from(out, capsys):
    pytest.importorskip("transformers")
    model, tokenizer = runs.tiny_parts()
    model.generation_config.update(do_sample=True, top_p=0.9, repetition_penalty=1.1)
    configs = {
        "own": None,
        "bare": SamplingConfig(min_p=0.1),
        "plain": SamplingConfig(),
        "greedy": {"do_sample": False},
    }
    rows = ["a", {"prompt": "b", "top_k": 2}]
    sweep = {"max_new_tokens": [2]}
    evaluate.run(rows, model, out, configs, tokenizer=tokenizer, sweep=sweep)
    *plan, own, _ = capsys.readouterr().err.splitlines()
    penalty, limit = "repetition_penalty=1.1 (the model's)", "max_new_tokens=2 (swept)"
    assert [line.replace(",max_new_tokens=2", "") for line in plan] == [
        f"own: {penalty}, top_p=0.9 (the model's), {limit}",
        f"bare: min_p=0.1 (the config's), {limit}",
        f"plain: the plain softmax, {limit}",
        f"greedy: greedy (given), {penalty}, {limit}",
    ]
    assert own.endswith("top_k in 1.")


def test_a_greedy_config_says_what_a_prompt_that_samples_gets(out, capsys):
    pytest.importorskip("transformers")
    model, tokenizer = runs.tiny_parts()
    model.generation_config.top_k = 7
    rows = [{"prompt": "a", "temperature": 0.5}]
    evaluate.run(rows, model, out, tokenizer=tokenizer, max_new_tokens=2)
    plan, *_ = capsys.readouterr().err.splitlines()
    assert plan.startswith("default: greedy (the model's)")
    assert plan.endswith("for a prompt that samples, also top_k=7 (the model's)")


def test_a_run_names_a_contrast_forced_words_and_what_a_seed_does(command, folder, tmp_path):
    errors = command("--amateur", folder, "--contrastive-alpha", "0.2")
    assert "default: contrastive (alpha=0.2, beta=0.5), sampling (since a seed is given)," in errors
    errors = command("--output", tmp_path / "b", "--num-beams", "2", "--force-word", "a")
    assert re.search(r"default: num_beams=2 \(given\), force_words_ids=.*?\] \(given\)", errors)


def test_a_swept_config_that_differs_in_more_than_its_name_is_pointed_out(run, recwarn):
    run(sweep={"temperature": [0.7], "top_k": [3]})
    run(sweep={"top_k": [4], "temperature": [1]})
    assert not recwarn
    with pytest.warns(UserWarning, match="temperature=2,top_k=3 differs .* max_new_tokens, top_p"):
        run(sweep={"temperature": [2], "top_k": [3]}, top_p=0.5, max_new_tokens=2)


def test_a_report_knows_the_prompts_number_and_their_latest_order(run, out):
    for prompts in (PROMPTS[1:3], PROMPTS, PROMPTS[::-1]):
        run(prompts=prompts)
        by_prompt = {record["prompt"]: record["text"] for record in runs.read(out)}
        assert evaluate.texts(out) == [by_prompt[prompt] for prompt in prompts]
    assert runs.read_run(out)["indices"] == "3,1,0,2"
    runs.write_jsonl(out, [record for record in runs.read(out) if record["index"] < 3])
    with pytest.warns(UserWarning, match="has 3 of 4 records"):
        evaluate.texts(out)


def test_a_run_ends_with_its_speed_and_the_share_that_was_cut_off(run, out, capsys, parts):
    first = runs.read(run(output=out.with_name("first"), verbose=False).output)[0]
    assert capsys.readouterr().err == ""
    stop = {"prompt": first["prompt"], "eos_token_id": first["tokens"][0]}
    summary = run(prompts=[stop, *set(PROMPTS) - {first["prompt"]}], min_new_tokens=0)
    cut = sum(record["finish_reason"] == "length" for record in runs.read(out))
    assert 0 < summary.cut_off == cut < 4
    ending = f"; {summary.tokens_per_second:,.1f} tokens a second; {cut / 4:.1%} of the samples hit"
    assert ending in capsys.readouterr().err


def test_a_run_says_that_it_loads_before_it_does(printed, out, saved):
    flags = "--model", "/no/such/model", "--output", out
    errors = printed("run", saved("p.txt", "a\n"), *flags, status=1).err
    assert errors.startswith("loading /no/such/model ...\npydecode: error:")
