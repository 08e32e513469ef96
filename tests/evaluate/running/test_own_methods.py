"""A user's stage or model, and the other methods, in a run and in the commands."""

import functools
import json
import runpy

import numpy as np
import pytest

import pydecode
from pydecode import evaluate
from pydecode.evaluate._records import fingerprints
from tests.evaluate import runs
from tests.fresh_process import mostly_torch

pytest.importorskip("torch")
pytest.importorskip("transformers")

PROMPTS = [f"{'the cat ' * (i % 4)}{i} E" for i in range(8)]
STAGE = """
import numpy as np

COST = 3.0


def lowered(values, counts):
    return values - COST * np.array(counts)


def tiring(ids, values, row):
    counts = row.state.setdefault("counts", {})
    counts[ids[0]] = counts.get(ids[0], 0) + 1
    return lowered(values, [counts.get(token, 0) for token in ids])
"""


@pytest.fixture
def stage(tmp_path):
    (tmp_path / "mine.py").write_text(STAGE)
    return f"{tmp_path / 'mine.py'}:tiring"


@pytest.fixture
def call(printed):
    def call(*arguments, status=0):
        output, errors = printed(*arguments, status=status)
        return errors if status else output

    return call


@pytest.fixture
def command(folder, out, tmp_path):
    def command(*flags, prompts=PROMPTS):
        path = runs.write_jsonl(tmp_path / "prompts.jsonl", prompts)
        usual = "--model", folder, "--output", out, "--max-new-tokens", 8, "--seed", 1
        return ["run", path, *usual, *flags]

    return command


@mostly_torch
def test_a_stage_with_state_gives_the_same_tokens_at_any_batch_size_and_after_a_kill(
    call, command, stage, out, tmp_path
):
    arguments = command("--stage", stage, "--num-return-sequences", 16)
    process = runs.start_and_wait_for_records([*arguments, "--batch-size", 1], out, 2)
    process.kill()
    process.wait()
    assert out.read_bytes().count(b"\n") < 128
    call(*arguments)
    for size in (1, 32):
        call(*arguments, "--batch-size", size, "--output", tmp_path / str(size))
        assert runs.tokens(tmp_path / str(size)) == runs.tokens(out)
    call(*command("--num-return-sequences", 16, "--output", tmp_path / "plain"))
    assert runs.tokens(tmp_path / "plain") != runs.tokens(out)


def test_a_resume_notices_an_edit_and_a_record_loads_no_code(call, command, stage, out, tmp_path):
    file, arguments = tmp_path / "mine.py", command("--stage", stage, "--order", "tiring,top_k")
    call(*arguments)
    function, last = runs.read_run(out)["configs"]["default"]["order"]
    assert (function["function"], len(function["source"]), last) == ("tiring", 16, "top_k")
    explain = "explain", "--record", out, "--id", runs.read(out)[0]["id"], "--step", 5
    shown = call(*explain, "--stage", stage)
    assert "\ntiring " in shown
    assert "draws the recorded token" in shown

    file.write_bytes(
        b"\xef\xbb\xbf" + f"# Notes\n{STAGE}\nOTHER = 1\n".replace("\n", "\r\n").encode()
    )
    call(*arguments)
    for old, new in [("+ 1", "+ 2"), ("3.0", "4.0"), ("values - COST", "values + COST")]:
        file.write_text(f"{STAGE.replace(old, new)}#{new}")
        assert "source of the stage 'tiring' has changed" in call(*arguments, status=1)
    assert "edited since the run" in call(*explain, "--stage", stage, status=1)
    file.write_text("raise SystemExit('it was loaded')")
    assert "your function 'tiring'. Name its file" in call(*explain, status=1)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (STAGE.encode(), "tirign", "Did you mean 'tiring'"),
        (STAGE.encode(), "", "like mine.py:top_a"),
        (STAGE.encode("utf-16"), "tiring", "Save it as UTF-8"),
        (b"\n\ndef f(:", "f", "line 3"),
        (b"\nimport missing", "f", "line 2: ModuleNotFoundError"),
        (b"class F: pass", "F", "instance"),
        (None, "f", "there is no file"),
    ],
)
def test_a_stage_that_does_not_load_is_a_usage_error(call, command, tmp_path, text, name, message):
    if text is not None:
        (tmp_path / "mine.py").write_bytes(text)
    assert message in call(*command("--stage", f"{tmp_path / 'mine.py'}:{name}"), status=2)


@pytest.mark.parametrize(
    ("source", "old", "new", "differs"),
    [
        ("f = (lambda ids, values: values * 2, 'size=1')[0]", "size=1", "size=22", False),
        ("f = (lambda ids, values: values * 2, 'size=1')[0]", "* 2", "* 33", True),
        ("f, g = lambda a, b: b * 2, lambda a, b: b * 3", "f, g", "g,  f", True),
        ("def make(a):\n return lambda ids, values: a\nf = make([1])", "[1]", "[22]", True),
        ("def g(ids, values, a): pass\nf = functools.partial(g, a=1)", "a=1", "a=22", True),
        ("A = np.ones(3)\n@functools.cache\ndef f(ids, values): A", "ones", "zeros", True),
        ("log = [1]\ndef f(ids, values): log.append(1)", "[1]", "[1, 1]", False),
        ("n = 1\ndef f(ids, values):\n global n\n n += 5", "n = 1", "n = 22", False),
        (
            "class F:\n def __init__(s, x): s.a = x\n def __call__(s): s.a\nf = F(1)",
            "1",
            "22",
            True,
        ),
        (
            "class F:\n def __init__(s): s.a = 0\n def __call__(s): s.a += 1\nf = F()",
            "F()",
            "F();f()",
            False,
        ),
        ("class F:\n def g(s): 1\n def __call__(s): s.g()\nf = F().__call__", "1", "22", True),
        *(
            (f"import enum, fractions, types\n{holder}\ndef f(ids, values): C.t", "1", "22", True)
            for holder in (
                "class C: t = 1",
                "class C: _t = [1]",
                "class B: t = 1\nclass C(B): pass",
                "class C(enum.Enum): t = 1",
                "class B: __slots__ = ('t',)\nC = B(); C.t = 1",
                "C = types.SimpleNamespace(t=1)",
                "C = fractions.Fraction(1, 3)",
                "import pydantic\nclass B(pydantic.BaseModel): t: int\nC = B(t=1)",
                "class B:\n def __init__(s, t): s.put(t)\n def put(s, t): s.t = t\nC = B(1)",
                "import torch\nclass B(torch.nn.Module):\n def p(s): s._t = 0\nC = B(); C._t = 1",
            )
        ),
        (
            "class F:\n def g(s): s.a = 1\n def __call__(s): s.g()\nf = F()",
            "F()",
            "F();f()",
            False,
        ),
    ],
)
def test_a_hash_follows_what_a_function_depends_on(tmp_path, source, old, new, differs):
    hashes = []
    for name, text in [("a.py", source), ("b.py", source), ("c.py", source.replace(old, new))]:
        (tmp_path / name).write_text(f"import functools, numpy as np\n{text}\n")
        hashes.append(fingerprints.of_code(runpy.run_path(str(tmp_path / name))["f"]))
    assert hashes[0] == hashes[1]
    assert (hashes[0] != hashes[2]) == differs


def test_a_function_with_no_source_has_a_hash_too():
    one, same, other = (eval(f"lambda ids, values: values * {n}") for n in (2, 2, 3))
    assert fingerprints.of_code(one) == fingerprints.of_code(same) != fingerprints.of_code(other)


class Sharpened:
    def __init__(self, model, power):
        self.inner, self.by = pydecode.hf.Model(model), power

    def start(self, prompts):
        self.rows = len(prompts)
        return self.inner.start(prompts) * self.by

    def advance(self, tokens, parents):
        return self.inner.advance(tokens, parents) * self.by


def test_a_model_of_ones_own_runs_resumes_and_is_told_from_another(parts, out, tmp_path, call):
    model, tokenizer = parts
    run = functools.partial(evaluate.run, tokenizer=tokenizer, seed=0, max_new_tokens=5, top_k=0)
    own = Sharpened(model, 2)
    run(PROMPTS[:3], own, out)
    assert (run(PROMPTS, own, out).written, runs.read_run(out)["model"]["name"]) == (
        5,
        "Sharpened",
    )
    run(PROMPTS, model, tmp_path / "plain", temperature=0.5)
    assert runs.tokens(out) == runs.tokens(tmp_path / "plain")
    for other in (Sharpened(model, 3), Sharpened(runs.tiny_parts("llama")[0], 2)):
        with pytest.raises(ValueError, match=r"model\.fingerprint"):
            run(PROMPTS, other, out)
    identifier = runs.read(out)[0]["id"]
    assert "model of your own" in call("explain", "--record", out, "--id", identifier, status=1)


LOOPS = '{"max_pattern_size": 2, "min_count": 2}'


@pytest.mark.parametrize(
    ("flags", "options", "line"),
    [
        (["--p-less"], {"p_less": True}, "p_less=True"),
        (["--regex", "[a-z]{9}"], {"regex": "[a-z]{9}"}, "regex"),
        (["--choices", "yes", "no"], {"choices": ["yes", "no"]}, "choices"),
        (
            ["--json-schema", '{"type": "boolean"}'],
            {"json_schema": {"type": "boolean"}},
            "json_schema",
        ),
        (["--token-healing"], {"token_healing": True}, "token_healing"),
        (
            ["--guidance-scale", 3, "--negative-prompt", "cat"],
            {"guidance_scale": 3, "negative_prompt": "cat"},
            "guidance_scale=3",
        ),
        (
            ["--repetition-detection", LOOPS, "--top-k", 1],
            {"repetition_detection": json.loads(LOOPS), "top_k": 1},
            "top_k=1",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_method_is_the_same_everywhere_and_is_recorded_and_explained(
    call, command, parts, folder, out, flags, options, line
):
    [[expected]] = pydecode.hf.complete(*parts, PROMPTS[1], seed=1, max_new_tokens=8, **options)
    one = "--model", folder, "--prompt", PROMPTS[1], "--seed", 1, "--max-new-tokens", 8, *flags
    assert call("generate", *one) == f"{expected.text}\n"
    assert f"\n{line}" in call("explain", *one)

    call(*command(*flags, prompts=PROMPTS[1:2]))
    [record], stored = runs.read(out), runs.read_run(out)["configs"]["default"]
    assert (record["text"], record["finish_reason"]) == (expected.text, expected.finish_reason)
    assert options.keys() <= stored.keys()
    call(*command(*flags, prompts=PROMPTS[1:2]))
    assert "other settings" in call(*command(prompts=PROMPTS[1:2]), status=1)
    for step in (0, len(record["tokens"]) - 1):
        shown = call("explain", "--record", out, "--id", record["id"], "--step", step)
        assert f"\n{line}" in shown or (step and line == "token_healing")
        assert "draws the recorded token" in shown

    out.unlink()
    call(*command(prompts=[{"prompt": PROMPTS[1], "settings": options}]))
    [record] = runs.read(out)
    assert (record["text"], record["settings"].keys()) == (expected.text, options.keys())
    assert "draws the recorded token" in call("explain", "--record", out, "--id", record["id"])


def test_a_rows_own_fields_stay_metadata(call, command, out):
    data = {"choices": ["A"], "regex": "B", "negative_prompt": "C", "p_less": True, "p_loss": 1}
    data |= {"replacement": False, "token_healing": True}
    call(*command(prompts=[{"id": 0, "prompt": "the E"} | data]))
    [with_data] = runs.read(out)
    out.unlink()
    call(*command(prompts=[{"id": 0, "prompt": "the E"}]))
    assert with_data == runs.read(out)[0] | {"metadata": data}
    for misplaced in ({"guidance_scale": 2}, {"response_format": {"type": "json_object"}}):
        rows = [{"prompt": "a"} | misplaced]
        assert "only inside 'settings'" in call(*command(prompts=rows), status=1)
    rows = [{"prompt": "a"}, {"prompt": "a", "settings": {"regex": "("}}]
    assert "line 2" in call(*command(prompts=rows), status=1)


def test_a_rows_grammar_replaces_the_runs_and_a_request_file_gives_one(
    call, command, out, tmp_path
):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    (tmp_path / "request.json").write_text(json.dumps({"response_format": schema}))
    rows = [{"id": 0, "prompt": "a"}, {"id": 1, "prompt": "b", "settings": {"choices": ["x"]}}]
    call(*command("--config", tmp_path / "request.json", "--dialect", "openai", prompts=rows))
    assert {record["id"]: record["text"] for record in runs.read(out)} == {0: "7", 1: "x"}


def test_distinct_samples_resume_and_are_explained(call, command, parts, out):
    arguments = command("--no-replacement", "--num-return-sequences", 4, "--temperature", 0.1)
    call(*arguments, "--batch-size", 2)
    whole, records = runs.tokens(out), runs.read(out)
    assert len({(key[0], *tokens) for key, tokens in whole.items()}) == 32
    runs.write_jsonl(out, records[:6])
    call(*arguments)
    assert runs.tokens(out) == whole
    shown = call("explain", "--record", out, "--id", records[0]["id"], "--sample", 3, "--step", 2)
    assert "no single step draws it" in shown
    assert "drawn" not in shown


def test_the_commands_contrast_two_models(call, command, parts, out, tmp_path):
    amateur = runs.save_tiny_model(tmp_path / "amateur", model_type="llama")
    flags = "--amateur", amateur, "--contrastive-beta", 2
    call(*command(*flags, prompts=PROMPTS[:1]))
    model = pydecode.Contrastive(parts[0], runs.tiny_parts("llama")[0], beta=2)
    [[expected]] = pydecode.hf.complete(model, parts[1], PROMPTS[0], seed=1, max_new_tokens=8)
    [record] = runs.read(out)
    assert record["tokens"] == expected.tokens
    shown = call("explain", "--record", out, "--id", record["id"], "--step", 3)
    assert "\nalpha=0.1, beta=2" in shown
    assert "draws the recorded token" in shown
    assert "contrastive_beta was 2.0" in call(*command(*flags[:2], prompts=PROMPTS[:1]), status=1)
    assert "without --amateur" in call(*command(*flags[2:]), status=2)


def test_records_hold_both_logprobs_and_the_kept_tokens(call, command, out):
    call(*command("--logprobs", "both", "--kept-tokens", "--top-k", 3))
    for record in runs.read(out):
        assert [len(ids) for ids in record["kept_tokens"]] == [3] * len(record["tokens"])
        assert all(map(list.__contains__, record["kept_tokens"], record["tokens"]))
        assert np.greater(record["processed_logprobs"], record["logprobs"]).all()


@pytest.mark.parametrize("failure", ["row.generated[-1]", "int('x')"])
def test_a_stage_that_fails_is_named_with_its_line(call, command, tmp_path, failure):
    (file := tmp_path / "mine.py").write_text(f"def f(ids, values, row):\n    {failure}\n")
    said = call(*command("--stage", f"{file}:f"), status=1)
    assert f"This is from the stage f, {file}, line 2." in said
