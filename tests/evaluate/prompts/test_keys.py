"""Each key of a config file, a config's keywords, a row or a batch request acts or is refused."""

import itertools
import json

import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.evaluate.prompts.loading import load
from tests.fresh_process import mostly_torch

pytestmark = mostly_torch

# It shows all that it is given.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments }}"
    "{% endfor %};{% endfor %}"
    "{{ reasoning_effort }}{{ 'fast' if enable_thinking is false }}>"
)
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
FAST = {"chat_template_kwargs": {"enable_thinking": False}}
HI = [{"role": "user", "content": "Hi"}]
PROMPTS = ["Hi", "Name a bird."]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    pytest.importorskip("transformers")
    model, tokenizer = runs.tiny_parts()
    tokenizer.chat_template = TEMPLATE
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer, folder


@pytest.fixture
def records(chatty, tmp_path):
    names = itertools.count()

    def make(prompts, config=None, output=None, **options):
        output = output or tmp_path / f"{next(names)}.jsonl"
        options = {"tokenizer": chatty[1], "progress": False, "max_new_tokens": 3, **options}
        evaluate.run(prompts, chatty[0], output, config, **options)
        return sorted(runs.read(output), key=lambda r: (r["index"], r["config"], r["sample"]))

    return make


@pytest.fixture
def command(chatty, printed, tmp_path):
    """Run a command with a file of these keys. Return the records of a run, or what is printed."""
    names = itertools.count()
    prompts = runs.write_jsonl(tmp_path / "prompts.jsonl", PROMPTS)

    def call(name, keys, *flags, status=0):
        (tmp_path / "c.json").write_text(json.dumps(keys))
        output = tmp_path / f"command {next(names)}"
        source = [prompts, "--output", output] if name == "run" else ["--prompt", "Hi"]
        shared = "--model", chatty[2], "--config", tmp_path / "c.json"
        out, errors = printed(name, *source, *shared, *flags, status=status)
        assert "warning" not in errors
        if status or name != "run":
            return errors if status else out
        made = sorted(runs.read(output), key=lambda record: (record["index"], record["sample"]))
        return [{k: v for k, v in record.items() if k != "stream"} for record in made]

    return call


def request(url="chat/completions", **body):
    return {"custom_id": "r", "method": "POST", "url": f"/v1/{url}", "body": body}


GREEDY = {"do_sample": False, "max_new_tokens": 4}


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({"num_beams": 3, "length_penalty": -2}, ["--num-beams", 3, "--length-penalty", -2]),
        ({"regex": "[0-9]{3}"}, ["--regex", "[0-9]{3}"]),
        (FAST, ["--chat-template-kwargs", '{"enable_thinking": false}']),
        ({"functions": [FUNCTION]}, ["--chat-template-kwargs", json.dumps({"tools": TOOLS})]),
        ({"instructions": "Be brief."}, ["--system", "Be brief."]),
        ({"chat": False, "token_healing": True}, ["--no-chat", "--token-healing"]),
        ({"logprobs": True, "top_logprobs": 2}, ["--top-logprobs", 2]),
        ({"logprobs": "both", "kept_tokens": True}, ["--logprobs", "both", "--kept-tokens"]),
    ],
    ids=lambda value: next(iter(value)),
)
def test_a_files_key_gives_the_records_of_its_flag(command, keys, flags):
    if "regex" in keys:
        pytest.importorskip("llguidance")
    expected = command("run", GREEDY, *flags)
    assert command("run", GREEDY | keys) == expected != command("run", GREEDY)
    if "logprobs" not in keys:
        assert command("generate", GREEDY | keys) == expected[0]["text"] + "\n"


def test_a_models_own_file_gives_what_transformers_makes_of_it(chatty, command):
    import torch
    import transformers

    keys = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "max_length": 21}
    stored = transformers.GenerationConfig(**keys, no_repeat_ngram_size=2, pad_token_id=1)
    made = command("run", stored.to_dict())
    for record in made:
        ids = torch.tensor([record["prompt_tokens"]])
        expected = chatty[0].generate(ids, generation_config=stored)[0].tolist()
        assert record["prompt_tokens"] + record["tokens"] == expected
    assert command("generate", stored.to_dict()) == made[0]["text"] + "\n"


def test_flags_override_a_files_beams_length_and_template_options(command):
    keys = {"num_beams": 3, "length_penalty": 2, "max_length": 99, "reasoning_effort": "low"}
    flags = ["--num-beams", 1, "--max-new-tokens", 4, "--chat-template-kwargs"]
    expected = command("run", GREEDY, flags[-1], '{"reasoning_effort": "high"}')
    made = command("run", {"do_sample": False, **keys}, *flags, '{"reasoning_effort": "high"}')
    assert made == expected


def test_a_prompt_that_fills_max_length_fails_alone(records):
    short, long = records(PROMPTS, {"c": {"max_length": 9}}, max_new_tokens=None)
    assert len(short["prompt_tokens"] + short["tokens"]) == 9
    assert "max_length=9 leaves no room" in long["error"]


@pytest.mark.parametrize(
    ("name", "keys", "flags", "cause"),
    [
        ("run", {"beam_width": 4}, [], "beam_width"),
        ("run", {"beam_width": 4}, ["--dialect", "transformers"], "beam_width"),
        ("run", {"echo": True}, ["--dialect", "openai"], "echo"),
        ("run", {"num_beams": 2, "top_p": 0.5}, [], "top_p=0.5 has no effect with num_beams"),
        ("generate", {"system": "S"}, ["--no-chat"], "system has no effect"),
        ("generate", {"n_probs": 2}, ["--dialect", "llama.cpp"], "top_logprobs"),
        ("explain", {"num_beams": 2}, [], "num_beams"),
    ],
)
def test_a_files_key_that_cannot_act_is_named(command, name, keys, flags, cause):
    assert cause in command(name, keys, *flags, status=2)


def test_explain_reads_a_files_template_options_and_lists_its_top_logprobs(command):
    flags = "--chat-template-kwargs", '{"enable_thinking": false}', "--top", 12
    expected = command("explain", {"seed": 0}, *flags)
    assert command("explain", {"seed": 0, "top_logprobs": 12, **FAST}) == expected


def test_a_file_with_do_sample_is_cut_to_50_tokens_only_in_the_dialect_of_transformers(command):
    keys = {"do_sample": True, "temperature": 50, "max_new_tokens": 1, "kept_tokens": True}
    assert len(command("run", keys)[0]["kept_tokens"][0]) > 200
    assert len(command("run", keys, "--dialect", "transformers")[0]["kept_tokens"][0]) == 50


def test_configs_with_their_own_template_options_resume_also_when_one_is_left_out(
    chatty, records, out
):
    configs = {"fast": FAST, "slow": {"top_logprobs": 2}}
    records(["Hi"], {"fast": FAST}, out)
    records(["Hi"], {"slow": configs["slow"]}, out)
    fast, slow = records(["Hi"], configs, out)
    assert [chatty[1].decode(r["prompt_tokens"]) for r in (fast, slow)] == ["u:Hi;fast>", "u:Hi;>"]
    assert ("top_logprobs" in fast, len(slow["top_logprobs"][0])) == (False, 2)
    with pytest.raises(ValueError, match=r"fast\.chat_template_kwargs"):
        records(["Hi"], {"fast": {}}, out)


@pytest.mark.parametrize(
    "row",
    [
        request(messages=HI, logprobs=True, top_logprobs=3),
        request("responses", input="Hi", top_logprobs=3),
        request("completions", prompt="Hi", logprobs=3),
        {"messages": HI, "top_logprobs": 3.0},
        {"messages": HI, "settings": {"top_logprobs": 3}},
        {"messages": HI, "extra_body": {"n_probs": "3"}},
    ],
)
def test_a_row_gets_the_top_logprobs_that_it_asks_for_and_no_other_row_does(chatty, records, row):
    from tests.hf.tiny import uncached_logits

    asked, other = records([row, {"prompt": "Ho", "top_logprobs": [{"1": -2.0}]}])
    assert len(asked["top_logprobs"]) == 3
    for step, best in enumerate(asked["top_logprobs"]):
        logits = uncached_logits(chatty[0], asked["prompt_tokens"], asked["tokens"][:step])
        assert list(map(int, best)) == (-logits).argsort()[:3].tolist()
    assert "top_logprobs" not in other


CALL = {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "1", "output": "3"}
SPOKEN = [("human", "Hi"), ("function_call", json.dumps(CALL)), ("observation", "3")]
SHAREGPT = [{"from": speaker, "value": text} for speaker, text in SPOKEN]


@pytest.mark.parametrize(
    ("row", "read"),
    [
        (request(messages=HI, extra_body=FAST), "u:Hi;fast>"),
        ({"prompt": "Hi", **FAST}, "u:Hi;fast>"),
        ({"prompt": "Hi", "enable_thinking": 0}, "u:Hi;fast>"),
        (request(messages=HI, functions=[{"name": "add"}]), "add;u:Hi;>"),
        (request(messages=HI, tools=TOOLS, tool_choice="none"), "u:Hi;>"),
        (request(messages=HI, instructions="S"), "s:S;u:Hi;>"),
        (request("responses", input="Hi", reasoning={"effort": "low"}), "u:Hi;low>"),
        (
            request(
                "responses", input=[*HI, CALL, OUTPUT], tools=[{"type": "function", **FUNCTION}]
            ),
            "add;u:Hi;a:add{};t:3;>",
        ),
        (
            {"conversations": SHAREGPT, "system": "S", "tools": json.dumps(TOOLS)},
            "add;s:S;u:Hi;a:add{};t:3;>",
        ),
        ({"prompt": "Hi", "reasoning": "As 1 < 2", "functions": ["f"], "suffix": "}"}, "u:Hi;>"),
    ],
)
def test_the_model_reads_what_a_row_asks_for(chatty, records, row, read):
    [record] = records([row])
    assert (record["error"], chatty[1].decode(record["prompt_tokens"])) == (None, read)


def test_a_row_has_a_search_and_stop_ids_of_its_own(records):
    plain, beams = records(["Hi"]) + records(["Hi"], num_beams=3)
    rows = [
        {"prompt": "Hi", "num_beams": 3},
        request(messages=HI, stop_token_ids=plain["tokens"][:1]),
    ]
    searched, stopped = records(rows)
    assert (searched["tokens"], searched["score"]) == (beams["tokens"], beams["score"])
    assert (stopped["tokens"], stopped["finish_reason"]) == (plain["tokens"][:1], "eos")


def test_a_request_that_restates_every_default_gives_the_bare_ones_record(records):
    defaults = {
        **dict.fromkeys(["logprobs", "stream", "echo", "use_beam_search", "ignore_eos"], False),
        **dict.fromkeys(["top_logprobs", "min_tokens", "priority", "presence_penalty"], 0),
        **dict.fromkeys(["n", "best_of", "length_penalty", "guidance_scale"], 1),
        **dict.fromkeys(["tools", "stop_token_ids", "bad_words", "include"], ()),
        **dict.fromkeys(["parallel_tool_calls", "store", "spaces_between_special_tokens"], True),
        "add_special_tokens": False,
        "thinking_token_budget": -1,
        "suffix": None,
        "regex": "",
        "negative_prompt": "",
        "user": "u",
        "tool_choice": "none",
        "modalities": ["text"],
        "text": {"verbosity": "medium"},
    }
    [bare] = records([request(messages=HI)])
    [full] = records([json.loads(json.dumps(request(messages=HI, **defaults)))])
    assert (full["prompt_tokens"], full["tokens"]) == (bare["prompt_tokens"], bare["tokens"])


def test_a_request_has_no_data_so_the_keys_that_a_row_carries_along_act_in_it():
    keys = {"token_healing": True, "p_less": True, "max_length": 9}
    [(_, _, options, metadata)] = load([request(messages=HI, **keys, n=2, best_of=2, min_tokens=1)])
    assert (options, metadata) == (keys | {"num_return_sequences": 2, "min_new_tokens": 1}, {})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (request(messages=HI, colour="red"), "no setting 'colour'"),
        (request("completions", prompt="a", echo=True), "echo=True"),
        (request("completions", prompt="a", suffix="b"), "suffix='b'"),
        (request("completions", prompt="a", best_of=3), "best_of=3"),
        (request(messages=HI, tools=TOOLS, tool_choice="required"), "tool_choice"),
        (request(messages=HI, top_logprobs="many"), "top_logprobs must be"),
        (request(messages=HI, tools=["hammer"]), "tools must be"),
        (request("responses", input="a", tools=[{"type": "web_search"}]), "web_search"),
        (request("responses", input="a", prompt={"id": "p"}), "both 'input' and 'prompt'"),
        (request("responses", input=[{"type": "item_reference", "id": "i"}]), "item_reference"),
        (request("responses", input=[CALL | {"name": None}]), "needs 'name'"),
        (request(messages=HI, chat_template_kwargs={"chat_template": "{{ 1 }}"}), "cannot differ"),
        ({"prompt": "a", "echo": True}, "echo=True.* If it is data"),
        ({"prompt": "a", "max_length": 9}, "max_length is read only inside 'settings'"),
        ({"prompt": "a", "tools": '[{"name": "add"'}, "tools must be"),
        ({"prompt": "a", "tools": TOOLS[0]}, "tools must be a list"),
        ({"prompt": "a", "top_logprobs": 1, "settings": {"logprobs": 2}}, "given twice"),
        ({"prompt": "a", "extra_body": {"ignore_eos": True}}, "ignore_eos"),
        ({"conversations": [{"from": "function_call", "value": "add()"}]}, "must be JSON"),
    ],
)
def test_a_rows_key_that_cannot_act_is_named_before_the_model_loads(row, cause):
    with pytest.raises(ValueError, match=cause):
        load([row])


@pytest.mark.parametrize(
    "keys",
    [
        {"logprobs": True, "top_logprobs": 2},
        {"token_healing": True},
        {"functions": [FUNCTION]},
        {"instructions": "S"},
    ],
    ids=str,
)
def test_records_that_only_carried_a_key_along_name_it_when_it_acts(records, out, keys):
    carried = records([request(messages=HI, metadata=keys)], output=out)
    beside = out.with_name(f"{out.name}.run.json")
    run = json.loads(beside.read_text())
    del run["tokenizer"]  # as in the runs of that time
    beside.write_text(json.dumps(run))
    with pytest.raises(ValueError, match=f"passed over its '{list(keys)[-1]}'"):
        records([request(messages=HI, **keys)], output=out)
    assert runs.read(out) == carried


def test_records_that_have_the_top_logprobs_which_their_request_asks_for_resume(records, out):
    made = records([request(messages=HI, metadata={"top_logprobs": 2})], output=out, top_logprobs=2)
    assert records([request(messages=HI, top_logprobs=2)], output=out, top_logprobs=2) == made


def test_a_seed_that_a_float_may_have_rounded_is_refused(tmp_path):
    with pytest.raises(ValueError, match="may have lost its last digits"):
        evaluate.run([{"prompt": "a", "seed": float(2**60)}], "no model", tmp_path / "out")
