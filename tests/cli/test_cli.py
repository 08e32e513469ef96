import dataclasses
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import pydecode
from pydecode import cli

# No such folder exists, and an absolute path is never looked up on the Hub.
ABSENT = "/no/such/model"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = cli.main(arguments)
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Save a tiny chat model whose generation config is greedy."""
    from tests.hf import tiny, vocabularies

    folder = tmp_path_factory.mktemp("model")
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = vocabularies.TEMPLATE
    model = tiny.tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=128)
    model.generation_config.max_new_tokens = 16
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), model, tokenizer


@pytest.fixture
def generate(run, saved):
    return lambda *flags: run("generate", "--model", saved[0], "--prompt", "Hello", *flags)


def expected_output(saved, prompt="Hello", **options):
    _, model, tokenizer = saved
    [[result]] = pydecode.hf.complete(model, tokenizer, prompt, **{"chat": True} | options)
    assert result.text
    return result.text + "\n"


def assert_one_line(errors, message):
    assert re.fullmatch(f"pydecode: error: .*{message}.*\n", errors)


def test_info_shows_every_fact(run):
    status, output, _ = run("info")
    assert status == 0
    assert [line.partition(":")[0] for line in output.splitlines()] == list(pydecode.info())
    assert json.loads(run("info", "--json")[1])["version"] == pydecode.__version__


@pytest.mark.parametrize("name", cli._COMMANDS)
def test_each_commands_help_opens_with_an_example_that_parses(name, capsys):
    if name == "lm-eval":
        pytest.importorskip("lm_eval")
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    title, *lines = capsys.readouterr().out.partition("\n\n")[0].replace("\\\n", "").splitlines()
    assert (title, bool(lines)) == ("example:", True)
    for line in lines:
        assert cli._build_parser().parse_args(shlex.split(line)[1:]).command == name


def test_help_has_a_flag_for_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["generate", "--help"])
    flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    fields = dataclasses.fields(pydecode.SamplingConfig)
    assert {"--" + field.name.replace("_", "-") for field in fields} <= flags


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--seed", "7"], {"seed": 7}),
        (["--seed", "7", "--top-p", "0.5"], {"seed": 7, "top_p": 0.5}),
        (["--seed", "7", "--no-do-sample"], {}),
        (["--temperature", "0"], {}),
        (["--no-chat"], {"chat": False}),
        (["--frequency-penalty", "-2"], {"frequency_penalty": -2}),
        (["--max-new-tokens", "9"], {"max_new_tokens": 9}),
        (
            ["--chat-template-kwargs", '{"speaker": "x"}'],
            {"chat_template_kwargs": {"speaker": "x"}},
        ),
        (
            ["--system", "Hi"],
            {"prompt": [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Hello"}]},
        ),
    ],
)
def test_generate_prints_what_complete_returns(generate, saved, flags, options):
    seed = options.get("seed", "none (greedy decoding)")
    assert generate(*flags) == (0, expected_output(saved, **options), f"seed: {seed}\n")


@pytest.mark.parametrize("flags", [["--do-sample"], ["--temperature", "5"]])
def test_the_reported_seed_repeats_the_run(generate, flags):
    first = generate(*flags)
    seed = re.fullmatch(r"seed: (\d+)\n", first[2])[1]
    assert generate(*flags, "--seed", seed) == first
    assert generate(*flags)[1] != first[1]


def test_the_text_ends_before_a_stop_string(generate):
    text = generate()[1]
    stop = re.search("(?<=.)[A-Za-z]", text)[0]
    assert generate("--stop", "never", "--stop", stop)[1] == text.partition(stop)[0] + "\n"


def test_a_saved_config_replaces_the_models_own(generate, saved, tmp_path):
    config = pydecode.SamplingConfig(temperature=4)
    config.save(tmp_path / "hot.json")
    output = generate("--config", str(tmp_path / "hot.json"), "--seed", "1", "--top-k", "99")[1]
    assert output == expected_output(saved, config=config, seed=1, top_k=99)


@pytest.mark.parametrize("text", ["the cat", "the cat\n", "\ufeffthe cat\r\n"])
def test_a_dash_reads_the_prompt_from_stdin(generate, saved, monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    assert generate("--prompt", "-")[1] == expected_output(saved, "the cat")


def test_an_output_encoding_without_a_character_prints_a_stand_in(generate, saved, monkeypatch):
    [token] = saved[2].encode("é", add_special_tokens=False)
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", output)
    assert generate("--logit-bias", json.dumps({token: 100}), "--max-new-tokens", "2")[0] == 0
    assert output.buffer.getvalue() == b"??\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-p", "90"], "top_p must be between 0 and 1"),
        (["--top-k", "many"], "top.k.*many"),
        (["--temprature", "1"], "Did you mean --temperature"),
        (["--top_p=0.9"], "Did you mean --top-p"),
        (["--seed", "-1"], "--seed: must be a whole number"),
        (["--max-new-tokens", "0"], "1 or more"),
        (["--stop", ""], "must not be empty"),
        (["--chat-template-kwargs", "{"], "is not JSON"),
        (["--chat-template-kwargs", "[]"], "must be a JSON object"),
        (["--no-chat", "--system", "Hi"], "no effect with --no-chat"),
        (["--no-do-sample", "--top-p", "0.5"], "--top-p has no effect"),
        (["--config", "/no/such/file.json"], "/no/such/file.json"),
        (["--prompt", "\udcff"], "not valid text"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(run, flags, message):
    status, output, errors = run("generate", "--model", ABSENT, "--prompt", "Hello", *flags)
    assert (status, output) == (2, "")
    assert_one_line(errors, message)


@pytest.mark.parametrize("arguments", [[], ["generat"], ["generate", "--prompt", "Hello"]])
def test_an_incomplete_command_points_to_the_help(run, arguments):
    status, _, errors = run(*arguments)
    assert status == 2
    assert_one_line(errors, "--help")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", ABSENT], f"cannot load the model '{ABSENT}'"),
        (["--device", "abacus"], "the device 'abacus' is not available"),
        (["--prompt", "x" * 200], "128"),
        (["--suppress-tokens", "99999"], "99999"),
    ],
)
def test_what_the_model_cannot_do_is_an_error_in_one_line(generate, flags, message):
    status, output, errors = generate(*flags)
    assert (status, output) == (1, "")
    assert_one_line(errors.removeprefix("seed: none (greedy decoding)\n"), message)


def test_ctrl_c_ends_with_one_line(generate, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(pydecode.hf.Model, "advance", interrupt)
    status, _, errors = generate()
    assert status == 130
    assert errors.splitlines()[1:] == ["pydecode: error: interrupted"]


def test_a_traceback_is_there_when_asked_for(generate, monkeypatch):
    monkeypatch.setenv("PYDECODE_TRACEBACK", "1")
    with pytest.raises(OSError, match="cannot load"):
        generate("--model", ABSENT)


def test_a_closed_pipe_ends_with_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        command = [sys.executable, "-m", "pydecode", "info"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 141
    assert_one_line(done.stderr, "pipe was closed")


def test_a_missing_extra_says_what_to_install():
    code = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None;"
        "from pydecode.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "generate", "--model", ABSENT, "--prompt", "Hello"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert_one_line(done.stderr, re.escape('pip install ".[hf]"'))


@pytest.mark.models
def test_distilgpt2_streams_sampled_text_and_has_no_chat_template(run):
    pytest.importorskip("transformers")
    command = ["generate", "--model", "distilbert/distilgpt2", "--prompt", "1, 2, 3, 4,"]
    flags = ["--temperature", "0.1", "--seed", "0", "--stop", " 7"]
    assert run(*command, *flags) == (0, " 5, 6,\n", "seed: 0\n")
    assert_one_line(run(*command, "--system", "Hi")[2], "has no chat template")


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.2, "top_h": 0.9, "top_n_sigma": 2},
        {"epsilon_cutoff": 0.01, "eta_cutoff": 0.05},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"dynatemp_range": 0.9, "dynatemp_exponent": 9},
        {"mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0.5},
        {"adaptive_p_target": 0.01, "adaptive_p_decay": 0.5},
        {"dry_multiplier": 99, "dry_allowed_length": 1, "dry_sequence_breakers": ["\n"]},
        {"thinking_budget": 2, "thinking_start": "ant:", "thinking_end": "]"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_flags_of_a_sampler_act_as_its_keywords_do(generate, saved, settings):
    base = {"seed": 3, "logit_bias": {"70": 20 * ("dry_multiplier" in settings)}}  # for DRY, a rut
    flags = [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in (base | settings).items()
    ]
    expected = expected_output(saved, **base, **settings)
    assert generate(*flags)[:2] == (0, expected)
    assert expected != expected_output(saved, **base)


def test_a_preset_replaces_the_models_settings(generate, saved):
    expected = expected_output(saved, config=pydecode.SamplingConfig(top_p=0.95), seed=1)
    assert generate("--preset", "creative", "--seed", "1")[:2] == (0, expected)


def test_a_request_in_a_dialect_brings_its_seed_and_length(generate, saved, tmp_path):
    request = {"repeat_penalty": 2, "seed": 5, "n_predict": 6}
    (tmp_path / "request.json").write_text(json.dumps(request))
    flags = "--config", str(tmp_path / "request.json"), "--dialect", "llama.cpp"
    config = pydecode.SamplingConfig.from_dict(request, "llama.cpp")
    assert generate(*flags)[1] == expected_output(saved, config=config, seed=5, max_new_tokens=6)
    assert "seed: 8" in generate(*flags, "--seed", "8")[2]
    assert_one_line(generate(*flags[2:])[2], "needs that too")


def test_a_terminal_is_shown_control_characters_and_a_pipe_gets_them(generate, saved, monkeypatch):
    [escape] = saved[2].encode("\x1b", add_special_tokens=False)
    flags = "--logit-bias", json.dumps({escape: 100}), "--max-new-tokens", "2"
    assert generate(*flags)[1] == "\x1b\x1b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate(*flags)[1] == "\\x1b\\x1b\n"
    template = json.dumps({"chat_template": "{{ raise_exception('\x1b[2J') }}"})
    assert "\\x1b[2J" in generate("--chat-template-kwargs", template)[2]


@pytest.mark.parametrize(
    ("settings", "flags", "fix", "removed"),
    [
        ({"repeat_penalty": 1.1}, [], ["--dialect", "llama.cpp"], None),
        ({"banned_tokens": [5]}, [], ["--suppress-tokens", "5"], "banned_tokens"),
    ],
)
def test_an_error_names_a_flag_that_mends_it(generate, tmp_path, settings, flags, fix, removed):
    (path := tmp_path / "c.json").write_text(json.dumps(settings))
    assert fix[0] in generate("--config", str(path), *flags)[2]
    path.write_text(json.dumps({key: value for key, value in settings.items() if key != removed}))
    assert generate("--config", str(path), *flags, *fix)[0] == 0


def test_a_request_can_take_what_it_leaves_out_from_the_model(run, saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 16}')
    (tmp_path / "request.json").write_text('{"temperature": 5}')
    flags = ["generate", "--model", str(folder), "--prompt", "Hello", "--seed", "0"]
    flags += ["--config", str(tmp_path / "request.json"), "--dialect", "vllm"]
    assert run(*flags, "--model-defaults")[1] == expected_output(saved) != run(*flags)[1]


def test_a_length_limit_is_never_corrected_to_a_least_length(generate, saved):
    assert "--max-new-tokens" in generate("--max-length", "5")[2]
    for name in ("max_length", "max_tokens"):
        with pytest.raises(TypeError, match="The length limit is max_new_tokens"):
            pydecode.hf.complete(*saved[1:], "a", **{name: 5})


def test_the_list_that_an_error_suggests_can_be_typed(generate):
    assert 'such as [":"]' in generate("--dry-sequence-breakers", ":")[2]
    assert generate("--dry-sequence-breakers", '[":"]')[0] == 0


def test_advice_to_switch_sampling_off_names_the_flag_that_does(generate):
    search = "--num-beams", "2", "--force-word", "cat", "--do-sample"
    assert "Pass --no-do-sample." in generate(*search)[2]
    assert generate(*search, "--no-do-sample")[0] == 0


@pytest.mark.parametrize("flags", [[], ["--color"], ["--num-return-sequences", "2"]])
def test_a_draft_leaves_the_output_as_it_is(generate, saved, free_drafts, flags):
    status, *expected = generate("--seed", "0", *flags)
    assert status == 0
    for draft in ("lookup", saved[0]):
        assert generate("--seed", "0", "--draft", draft, *flags) == (0, *expected)
    assert free_drafts.accepted


def test_a_draft_that_is_no_model_is_named(generate):
    status, _, errors = generate("--draft", ABSENT)
    assert status == 1
    assert_one_line(errors, "draft must be 'lookup', 'self' or a model")
