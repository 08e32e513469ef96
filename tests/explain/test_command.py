"""``pydecode explain`` finds the step that ``generate`` and ``run`` took."""

import json
import re

import pytest

from tests.explain.conftest import STEPS

STATEFUL = "--mirostat", "2", "--mirostat-tau", "1", "--mirostat-eta", "1"


def drawn(output):
    return int(re.search(r"(\d+) +[\d,]+ +\S+ +\S+ +drawn\n", output)[1])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", ()),
        ("llama", ("--seed", 3, "--repetition-penalty", 2, "--forced-eos-token-id", 7)),
        ("llama", ("--seed", 3, *STATEFUL)),
        ("t5", ("--seed", 3, "--top-k", 50, "--top-p", 0.9)),
    ],
)
def test_a_prompts_steps_spell_the_text_of_generate(run, models, kind, flags):
    from transformers import AutoTokenizer

    call = "--model", models[kind], "--prompt", "Hello", "--max-new-tokens", 3, *flags
    tokens = [drawn(run("explain", *call, "--step", step)[1]) for step in range(3)]
    text = AutoTokenizer.from_pretrained(models[kind]).decode(tokens, skip_special_tokens=True)
    assert run("generate", *call)[1] == text + "\n"
    assert "the text ends after 3 tokens" in run("explain", *call, "--step", 3)[2]


def test_a_stop_string_ends_the_steps(run, models):
    from transformers import AutoTokenizer

    [z] = AutoTokenizer.from_pretrained(models["llama"]).encode("z", add_special_tokens=False)
    call = "explain", "--model", models["llama"], "--prompt", "a", "--logit-bias", f'{{"{z}": 99}}'
    assert "after 'zzz'" in run(*call, "--step", 3)[1]
    assert "ends after 2 tokens" in run(*call, "--step", 3, "--stop", "zz")[2]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", STATEFUL),
        ("llama", ("--adaptive-p-target", 0.2, "--xtc-probability", 0.5)),
        ("t5", ("--top-p", 0.9, "--no-repeat-ngram-size", 1)),
    ],
)
def test_a_records_steps_draw_its_tokens(run, record, kind, flags):
    output, last = record("--seed", 1, "--num-return-sequences", 2, *flags, kind=kind)
    for step in (0, 3, STEPS - 1):
        call = "--record", output, "--id", "b", "--sample", 1, "--step", step
        status, text, errors = run("explain", *call)
        assert (status, errors) == (0, "")
        assert drawn(text) == last["tokens"][step]
        assert "This step draws the recorded token" in text


def test_a_greedy_record_is_found_by_its_configs_name(run, record):
    output, _ = record("--preset", "factual", "--preset", "chat")
    call = "explain", "--record", output, "--id", "a", "--step", 2
    assert "factual" in run(*call)[2]
    text = run(*call, "--config-name", "factual")[1]
    assert "removed by temperature" in text
    assert "This step draws the recorded token" in text


def test_a_step_that_draws_another_token_says_so(run, record):
    output, last = record("--seed", 1, *STATEFUL)
    last["tokens"][1] ^= 1
    output.write_text(json.dumps(last) + "\n")
    call = "explain", "--record", output, "--id", "b", "--step"
    assert "does not draw the recorded token" in run(*call, 1)[1]
    assert "step 1 did not draw the recorded token" in run(*call, 2)[2]
    assert f"the record has {STEPS} tokens" in run(*call, STEPS)[2]


def test_a_beam_record_is_refused(run, record):
    output, _ = record("--num-beams", 2)
    assert "beam search" in run("explain", "--record", output, "--id", "a")[2]


def test_changed_settings_get_a_column_and_files_are_saved(run, record, tmp_path):
    pytest.importorskip("matplotlib")
    output, _ = record("--seed", 1)
    files = "--plot", tmp_path / "a.png", "--html", tmp_path / "a.html"
    shown = "--compare", '{"top_k": 1}', "--top", 2, "--token", "z"
    status, text, _ = run("explain", "--record", output, "--id", "a", *shown, *files)
    assert status == 0
    assert re.search(r"recorded +top_k=1\n.* drawn 100%\n.*\(top_k\)\n", text)
    assert "\n'z' " in text
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "drawn 100%" in (tmp_path / "a.html").read_text()
    assert run("explain", "--record", output, "--id", "a", "--plot", tmp_path / "a.doc")[0] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--prompt --record is required"),
        (("--prompt", "a", "--id", "a"), "--id needs --record"),
        (("--prompt", "a", "--step", "-1"), "0 or more"),
        (("--prompt", "a", "--compare", '{"top_p": 90}'), "pass 0.9"),
        (("--prompt", "a", "--html", "/no/such/folder/a.html"), "folder that exists"),
        (("--prompt", "a", "--no-do-sample", "--top-p", "0.5"), "no effect"),
        (("--record", "a"), "needs --id"),
        (("--record", "a", "--id", "a", "--seed", "1"), "a record has its own"),
        (("--record", "a", "--id", "a", "--top-p", "0.5"), "--compare"),
    ],
)
def test_wrong_flags_are_refused_before_the_model_loads(run, flags, message):
    status, _, errors = run("explain", "--model", "/no/such/model", *flags)
    assert status == 2
    assert message in errors
