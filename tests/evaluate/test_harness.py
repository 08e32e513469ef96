"""The harness gets the same answers from the pydecode model as from its own hf model."""

import functools
import importlib
import json
import sys
import tomllib
from contextlib import nullcontext
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("lm_eval")

import lm_eval
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

from pydecode import SamplingConfig, evaluate, hf
from pydecode.cli import main
from pydecode.evaluate import harness
from pydecode.evaluate.harness import PydecodeLM
from tests.hf import vocabularies
from tests.hf.tiny import tiny_model
from tests.hf.work import distinct, reads

DOCUMENTS = [
    ("1, 2, 3, 4,", [" 5", " 9", " 6, 7"], 0),
    ("The capital of France is", [" a fish", " Paris", " Rome"], 1),
    ("Monday, Tuesday, Wednesday,", [" Thursday", " June", " never again"], 0),
    ("She opened the door and", [" seven", " purple the of", " walked into the room"], 2),
    ("a b c d e f", [" z", " g"], 1),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metrics": ["acc", "acc_norm"],
    },
    "likely": {"output_type": "loglikelihood", "metrics": ["perplexity", "acc"]},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{ (text ~ answer ~ '. ') * 4 }}",
        "metrics": ["bits_per_byte"],
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [",", "."], "max_gen_toks": 6, "do_sample": False},
        "metrics": ["exact_match"],
    },
}
CONTEXTS = ["Hello", "the cat, the world", "é", "Hello world " * 3, "x"]


def write_tasks(folder):
    data = folder / "documents.jsonl"
    rows = [
        {"text": text, "choices": choices, "label": label, "answer": choices[label]}
        for text, choices, label in DOCUMENTS
    ]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, fields in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "c")},
            "test_split": "test",
            "doc_to_text": "text",
            "doc_to_target": "answer",
            "target_delimiter": "",
            **fields,
        }
        task["metric_list"] = [{"metric": metric} for metric in task.pop("metrics")]
        (folder / f"{name}.yaml").write_text(json.dumps(task))


def tiny_pair(kind="llama", **options):
    """Return our model in batches, and the harness's own, a request at a time."""
    tokenizer = vocabularies.byte_level()
    model = tiny_model(kind, vocab_size=len(tokenizer))
    shared = {"tokenizer": tokenizer, "max_length": 48}
    return PydecodeLM(model, **{"batch_size": 4, **shared, **options}), HFLM(model, **shared)


def ask(model, kind, arguments):
    return getattr(model, kind)([Instance(kind, {}, item, 0) for item in arguments])


def generate(model, contexts=CONTEXTS, **options):
    options = {"until": [], "max_gen_toks": 12, **options}
    return ask(model, "generate_until", [(context, options) for context in contexts])


@pytest.mark.models
@pytest.mark.slow
def test_local_tasks_score_the_same_as_with_the_hf_model(tmp_path, monkeypatch):
    write_tasks(tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # slow
    tasks = importlib.import_module("lm_eval.tasks")
    # Reading the thousands of built-in tasks would take most of the time.
    manager = tasks.TaskManager(include_path=str(tmp_path), include_defaults=False)
    ours, theirs = (
        lm_eval.simple_evaluate(
            model=name,
            model_args=f"pretrained=distilbert/distilgpt2,max_length=32{extra}",
            tasks=list(TASKS),
            task_manager=manager,
            device="cpu",
            batch_size=4,
            bootstrap_iters=0,
        )
        # torch's float32 log-softmax is off by about 3e-5 a token, always the same way.
        for name, extra in (("pydecode", ""), ("hf", ",softmax_dtype=float64"))
    )
    for task in TASKS:
        for metric in TASKS[task]["metrics"]:
            found, expected = (run["results"][task][f"{metric},none"] for run in (ours, theirs))
            assert found == pytest.approx(expected, rel=1e-4)
        for mine, other in zip(ours["samples"][task], theirs["samples"][task], strict=True):
            for found, expected in zip(mine["resps"], other["resps"], strict=True):
                if task == "write":
                    assert found == expected
                else:
                    assert found[0] == pytest.approx(expected[0], rel=1e-5, abs=1e-4)
    assert 0 < ours["results"]["write"]["exact_match,none"] < 1
    assert 0 < ours["results"]["likely"]["acc,none"] < 1


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_log_likelihoods_agree_also_when_cut_to_max_length(kind):
    ours, theirs = tiny_pair(kind)
    pairs = [(context, text) for context in ["", *CONTEXTS] for text in (" cat", "z" * 40)]
    pairs.append(("abc" * 30, "d"))
    with pytest.warns(UserWarning, match="max_length=48") if kind != "t5" else nullcontext():
        found = ask(ours, "loglikelihood", pairs)
    for answer, expected in zip(found, ask(theirs, "loglikelihood", pairs), strict=True):
        assert answer == pytest.approx(expected, rel=1e-5)
    texts = [("abc def " * 30,), ("Hello",)]
    expected = ask(theirs, "loglikelihood_rolling", texts)
    assert ask(ours, "loglikelihood_rolling", texts) == pytest.approx(expected, rel=1e-5)


def test_examples_that_all_requests_share_are_read_once_across_batches():
    ours, _ = tiny_pair(batch_size=2)
    contexts = ["xyz" * 10 + letter for letter in "abcdef"]
    encoded = list(map(ours.tok_encode, contexts))
    hf.which_runner(ours.model)  # so the probe is over
    with reads(ours.model) as counts:
        ask(ours, "loglikelihood", [(context, text) for context in contexts for text in "!?"])
    assert sum(counts) == distinct(encoded)
    with reads(ours.model) as counts:
        ask(ours, "generate_until", [(context, {"max_gen_toks": 1}) for context in contexts])
    assert sum(counts) == distinct(encoded)


def test_an_automatic_batch_size_works():
    ours, theirs = tiny_pair(batch_size="auto", max_batch_size=2)
    pairs = [(context, " cat") for context in CONTEXTS]
    found, expected = (ask(model, "loglikelihood", pairs) for model in (ours, theirs))
    assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], 1e-5)


def test_answers_reach_the_harnesss_cache_one_by_one():
    ours, _ = tiny_pair()
    stored = {}
    ours.cache_hook.add_partial = lambda kind, key, answer: stored.update({key: answer})
    pairs = [(context, " cat") for context in CONTEXTS]
    assert dict(zip(pairs, ask(ours, "loglikelihood", pairs), strict=True)) == stored


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"num_beams": 2}], ids=str)
def test_generation_agrees_with_the_hf_model_run_a_prompt_at_a_time(options):
    ours, theirs = tiny_pair()
    assert generate(ours, **options) == generate(theirs, **options)
    assert "generate" not in vars(ours.model)


@pytest.fixture
def stand_in_calls(monkeypatch):
    """List the number of prompts in each call of the stand-in for generate()."""
    calls, real = [], harness.generate_with

    def record(model, args, options, implied):
        calls.append(len(options["input_ids"]))
        return real(model, args, options, implied)

    monkeypatch.setattr(harness, "generate_with", record)
    return calls


SAMPLING = {"do_sample": True, "temperature": 1.5}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 3}),
        ("llama", {**SAMPLING, "top_p": 0.9}),
        ("llama", {**SAMPLING, "top_n_sigma": 3.0, "presence_penalty": 1.0, "seed": 4}),
        ("t5", SAMPLING),
        ("bart", {"forced_bos_token_id": 70, "forced_eos_token_id": 71}),
    ],
    ids=str,
)
def test_a_plain_task_skips_the_stand_in_and_gets_its_texts(kind, options, stand_in_calls):
    ours, _ = tiny_pair(kind)
    options = {"until": ["e", "a"], **options}
    texts = generate(ours, **options)
    assert not stand_in_calls
    assert any(texts)
    # This changes no logit here, and only transformers has it.
    assert generate(ours, **options, remove_invalid_values=True) == texts
    assert stand_in_calls == [4, 1]


@pytest.mark.parametrize("of_model", [False, True], ids=["task", "model"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"encoder_repetition_penalty": 9.0},
        {"guidance_scale": 3.0},
    ],
    ids=str,
)
def test_an_option_that_requests_lack_acts_through_the_stand_in(options, of_model, stand_in_calls):
    ours, theirs = tiny_pair(batch_size=1)
    contexts = CONTEXTS[:2]
    without = generate(ours, contexts)
    if of_model:
        ours.model.generation_config.update(**options)
        options = {}
    assert generate(ours, contexts, **options) == generate(theirs, contexts, **options) != without
    assert stand_in_calls == [1, 1]


def test_a_patchs_defaults_and_a_misspelt_option_are_not_dropped():
    ours, _ = tiny_pair()
    with hf.patch(ours.model, repetition_penalty=3.0):
        patched = generate(ours)
    assert patched == generate(ours, repetition_penalty=3.0) != generate(ours)
    with pytest.raises(ValueError, match="top_q"):
        generate(ours, top_q=0.5)


def test_an_encoder_decoder_model_generates_and_stops_as_under_hf():
    ours, theirs = tiny_pair("bart")
    limit = {"max_length": 13}  # hf adds the batch's longest prompt to max_gen_toks
    free = generate(theirs, **limit)
    assert generate(ours) == generate(ours, **limit, max_gen_toks=3) == free
    until = [free[0][-1]]
    assert generate(ours, until=until) == generate(theirs, until=until, **limit) != free


@pytest.mark.parametrize("runner", ["plain", "packed"])
def test_a_row_leaves_the_batch_at_its_stop_string(runner, monkeypatch):
    def record(ids, *rest):  # a hook on the model would make pydecode keep every row
        shapes.append(ids.shape)
        return embed(ids, *rest)

    shapes, embed = [], torch.nn.functional.embedding
    monkeypatch.setenv("PYDECODE_RUNNER", runner)
    ours, theirs = tiny_pair(batch_size=8)
    free = generate(ours)
    stop = next(character for character in free[0][1:] if character.isalnum())
    expected = generate(theirs, until=[stop])
    monkeypatch.setattr(torch.nn.functional, "embedding", record)
    assert generate(ours, until=[stop]) == expected != free
    assert shapes[-1].numel() < shapes[1].numel() == len(CONTEXTS)


def test_samples_follow_the_seed_at_any_batch_size_and_repeats_differ():
    def sample(batch_size, torch_seed, **options):
        ours, _ = tiny_pair(batch_size=batch_size)
        torch.manual_seed(torch_seed)
        options |= {"do_sample": True, "temperature": 2.0, "top_n_sigma": 3.0}
        texts = generate(ours, CONTEXTS * 2, **options)
        assert generate(ours, CONTEXTS * 2, **options) == texts
        return texts

    texts = sample(1, 5)
    assert len(set(texts)) == len(texts)
    assert texts == sample(3, 5) == sample(8, 6, seed=5) != sample(8, 6)


def test_settings_that_cannot_apply_are_refused():
    with pytest.raises(ValueError, match="softmax_dtype must be float32"):
        tiny_pair(softmax_dtype="float16")
    with pytest.raises(ValueError, match="49 tokens, but max_length is 48"):
        ask(tiny_pair()[0], "loglikelihood", [("a", "z" * 49)])


def test_the_entry_point_names_the_registered_model():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["lm_eval.models"]["pydecode"]
    # The harness takes the two for one model only if the entry point names the defining module.
    assert value == f"{PydecodeLM.__module__}:{PydecodeLM.__name__}"
    assert EntryPoint("pydecode", value, "lm_eval.models").load() is get_model("pydecode")


@pytest.mark.parametrize(
    ("given", "model"),
    [([], "pydecode"), (["--model", "pydecode"], "pydecode"), (["--model=hf"], "hf")],
)
def test_the_command_hands_its_arguments_to_the_harness(given, model, tmp_path, monkeypatch):
    def stop_here(**arguments):
        seen.update(arguments)

    seen, before = {}, sys.argv
    write_tasks(tmp_path)
    manager = importlib.import_module("lm_eval.tasks").TaskManager
    only_local = functools.partialmethod(manager.__init__, include_defaults=False)
    monkeypatch.setattr(manager, "__init__", only_local)
    monkeypatch.setattr("lm_eval.evaluator.simple_evaluate", stop_here)
    monkeypatch.setattr("lm_eval.simple_evaluate", stop_here)
    flags = ["--tasks", "write", "--include_path", str(tmp_path), "--limit", "2"]
    assert main(["lm-eval", *given, *flags]) == 0
    assert (seen["model"], seen["tasks"], seen["limit"]) == (model, ["write"], 2)
    assert sys.argv is before


def test_the_command_says_how_to_install_the_harness(monkeypatch, capsys):
    class Absent:
        def find_spec(self, name, *where):
            if name == "lm_eval":
                raise ModuleNotFoundError(name=name)

    for name in [name for name in sys.modules if name.startswith("lm_eval")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, "pydecode.evaluate.harness")
    monkeypatch.setattr(sys, "meta_path", [Absent(), *sys.meta_path])
    assert main(["lm-eval", "--tasks", "write"]) == 1
    assert 'pip install ".[harness]"' in capsys.readouterr().err


@pytest.fixture(scope="module")
def distilgpt2():
    return PydecodeLM("distilbert/distilgpt2", device="cpu", batch_size=2)


@pytest.mark.models
def test_a_token_that_spans_the_join_is_scored(distilgpt2):
    pairs = [("She opened the win", "dow"), ("The capital is Par", "is, France")]
    for pair, found in zip(pairs, ask(distilgpt2, "loglikelihood", pairs), strict=True):
        ids = torch.tensor([distilgpt2.tokenizer.encode("".join(pair))])
        own = distilgpt2.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[:, 1:].T)
        assert found == (pytest.approx(own[2:].sum().item(), abs=1e-3), False)
        assert (
            evaluate.score(distilgpt2.model, distilgpt2.tokenizer, *pair)[0].tokens
            == ids[0, 3:].tolist()
        )


@pytest.mark.models
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(("end", "text"), [("8,", "9, 10,"), (807, ", 9, 10,")], ids=["text", "id"])
def test_stop_strings_count_only_after_the_thinking(distilgpt2, end, text, beams, monkeypatch):
    monkeypatch.setattr(distilgpt2, "think_end_token", end)
    options = {"until": [" 6", " 11"], "max_gen_toks": 40, "num_beams": beams}
    assert generate(distilgpt2, ["1, 2, 3, 4,"], **options) == [text]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_limit_and_the_text_are_those_of_complete(kind):
    tokenizer = vocabularies.sentencepiece()
    model = tiny_model(kind, vocab_size=len(tokenizer))
    model.generation_config.max_new_tokens = 30
    options = {"logit_bias": {tokenizer.convert_tokens_to_ids("▁cat"): 100}}
    ours = PydecodeLM(model, tokenizer=tokenizer, max_length=48, batch_size=4)
    expected = hf.complete(model, tokenizer, CONTEXTS, max_new_tokens=4, **options)
    assert generate(ours, max_gen_toks=4, **options) == [one.text for [one] in expected]
    assert expected[0][0].text == " cat cat cat cat"[kind == "t5" :]


@pytest.mark.filterwarnings("ignore:pydecode does not take over")
def test_a_call_that_transformers_runs_is_not_refused_for_the_models_own_defaults():
    ours, _ = tiny_pair(batch_size=1)
    expected, beams = generate(ours), generate(ours, num_beams=2)
    assert generate(ours, prompt_lookup_num_tokens=2) == expected
    ours.model.generate = functools.partial(type(ours.model).generate, ours.model)
    assert (generate(ours), generate(ours, num_beams=2)) == (expected, beams)
    assert generate(ours, do_sample=True, temperature=9.0) != expected
    with pytest.raises(ValueError, match=r"does not know presence_penalty\."):
        generate(ours, presence_penalty=1)


def test_a_schedule_finds_the_batch_size_again_as_requests_get_shorter(monkeypatch):
    def detect(requests, pos=0):
        lengths.append(len(requests[pos][1]))
        return 64 // lengths[-1]

    (ours, theirs), lengths = tiny_pair(batch_size="auto:4"), []
    monkeypatch.setattr(ours, "_detect_batch_size", detect)
    pairs = [("x" * length, "y") for length in range(1, 17)]
    found, expected = (ask(model, "loglikelihood", pairs) for model in (ours, theirs))
    assert [one for one, _ in found] == pytest.approx([one for one, _ in expected], abs=1e-4)
    assert lengths == [17, 13, 9, 5]


@pytest.mark.parametrize("kind", ["olmoe", "ministral"])
def test_scoring_calls_the_model_no_more_often_than_hf_does(kind):
    ours, _ = tiny_pair(kind, batch_size=8)
    hf.Model(ours.model).start([[5]])  # so the probe is over
    with reads(ours.model) as counts:
        ask(ours, "loglikelihood", [("x" * length, "y") for length in range(1, 33)])
    assert len(counts) <= 4


def test_an_activated_lora_is_on_and_offloaded_layers_are_fetched(tmp_path):
    peft, accelerate = (pytest.importorskip(name) for name in ("peft", "accelerate"))
    ours, theirs = tiny_pair()
    pairs = [(context + "#", " cat the") for context in CONTEXTS]

    def assert_agreement():
        found, expected = (ask(model, "loglikelihood", pairs) for model in (ours, theirs))
        assert [one for one, _ in found] == pytest.approx([one for one, _ in expected], abs=1e-4)

    invocation = ours.tokenizer.encode("#", add_special_tokens=False)
    adapter = {"target_modules": ["v_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(alora_invocation_tokens=invocation, **adapter)
    ours._model = theirs._model = peft.get_peft_model(ours.model, config).eval()
    assert_agreement()
    ours, theirs = tiny_pair()
    accelerate.cpu_offload(ours.model.lm_head, execution_device="cpu")
    assert_agreement()


def test_a_tasks_key_acts_or_is_refused_with_a_fix_that_a_task_can_make():
    pytest.importorskip("llguidance")
    ours, _ = tiny_pair()
    assert set(generate(ours, choices=["yes", "no"])) <= {"yes", "no"}
    with pytest.raises(ValueError, match="until"):
        generate(ours, stop=["."])
    with pytest.raises(ValueError, match="sets stopping_criteria itself"):
        generate(ours, stopping_criteria=[lambda ids, scores: True])
    with pytest.raises(ValueError, match="repeats"):
        generate(ours, num_return_sequences=2, temperature=1.0)


@pytest.mark.parametrize("source", ["patch", "config"])
def test_a_text_ends_before_an_eos_that_only_the_stand_in_knows(source):
    ours, theirs = tiny_pair()
    context = CONTEXTS[0]
    ids = torch.tensor([ours.tok_encode(context)])
    eos = ours.model.generate(ids, max_new_tokens=2, do_sample=False)[0, -1].item()
    [expected] = generate(ours, [context], eos_token_id=eos)
    [with_eos] = generate(theirs, [context], eos_token_id=eos)
    assert expected != with_eos
    if source == "patch":
        with hf.patch(ours.model, eos_token_id=eos):
            texts = generate(ours, [context])
    else:
        config = SamplingConfig(temperature=0, eos_token_id=eos)
        texts = generate(ours, [context], config=config, renormalize_logits=True)
    assert texts == [expected]
