"""Input past a limit of docs/reference.md is refused, in little memory, with its place."""

import csv
import functools
import json
import subprocess
import sys

import pytest

import pydecode
from pydecode import SamplingConfig
from pydecode.cli import main
from pydecode.evaluate._prompts.fields import RowKeys
from pydecode.evaluate._prompts.files import FileLayout, open_rows
from tests.evaluate import runs
from tests.fresh_process import linux_only, needs_plain_malloc

ABSENT = "/no/such/model"
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from pydecode.cli import main
sys.exit(main(sys.argv[1:]))
"""


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1)


def endless(path, start, chunk, *arguments):
    """Run the command under a cap of 2 GiB, on a file that is a pipe, and return its error."""
    path.symlink_to("/dev/stdin")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    command = [sys.executable, "-c", CAPPED, *map(str, arguments)]
    environment = runs.environment() | {"OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        process.stdin.write(start)
        with pytest.raises(BrokenPipeError):  # noqa: PT012  (it stops reading long before 1 GB)
            for _ in range(256):
                process.stdin.write(chunk * (2**20 // len(chunk)))
        return process.stderr.read().decode()


@linux_only
@needs_plain_malloc
@pytest.mark.parametrize(
    ("name", "start", "chunk", "message"),
    [
        ("p.jsonl", b'"a"\n{"prompt": "', b"x", "p.jsonl: line 2: it has more than 16777216"),
        ("p.txt", b"a\nb\n", b"x", "p.txt: line 3: it has more than 16777216"),
        ("p.csv", b'prompt\na\n"', b"x" * 63 + b"\n", "p.csv: line 3: the row has more than"),
        ("p.csv", b"prompt,", b"a,", "p.csv: line 1: it has more than 16777216"),
    ],
    ids=["JSONL", "text", "a CSV cell", "a CSV header"],
)
def test_a_line_with_no_end_is_refused(tmp_path, name, start, chunk, message):
    path = tmp_path / name
    arguments = "run", path, "--model", ABSENT, "--output", tmp_path / "out"
    assert message in endless(path, start, chunk, *arguments)


@linux_only
@needs_plain_malloc
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["generate", "--prompt", "-"], "the prompt has more than 16777216 characters"),
        (["generate", "--prompt", "a", "--config", "{}"], "file: a settings file can be at most"),
        (["explain", "--id", "a", "--record", "{}"], "file: line 1 is not a record"),
    ],
    ids=["stdin", "settings", "records"],
)
def test_other_input_with_no_end_is_refused(tmp_path, flags, message):
    run = {"format_version": 1, "seed": 0, "model": {}, "configs": {"c": {}}, "environments": []}
    (tmp_path / "file.run.json").write_text(json.dumps(run))
    arguments = [flag.format(tmp_path / "file") for flag in (*flags, "--model", ABSENT)]
    assert message in endless(tmp_path / "file", b"", b"x", *arguments)


@linux_only
@needs_plain_malloc
def test_a_runs_record_with_no_end_is_refused(tmp_path):
    (tmp_path / "out").touch()
    arguments = "explain", "--id", "a", "--record", tmp_path / "out"
    assert "at most 128 MiB" in endless(tmp_path / "out.run.json", b"", b"x", *arguments)


@pytest.mark.parametrize("depth", [600, 50_000])
def test_deep_json_is_refused_wherever_it_stands(tmp_path, depth, capsys):
    deep = "[" * depth + "1" + "]" * depth
    files = {
        "p.jsonl": f'{{"prompt": "a", "notes": {deep}}}',
        "p.csv": f"prompt,settings\na,{deep}",
        "c.json": f'{{"bad_words_ids": {deep}}}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    run = ["run", "--model", ABSENT, "--output", tmp_path / "out"]
    generate = ["generate", "--model", ABSENT, "--prompt", "a"]
    for arguments, place in [
        ([*run, tmp_path / "p.jsonl"], "p.jsonl: line 1"),
        ([*run, tmp_path / "p.csv"], "p.csv: line 2"),
        ([*generate, "--config", tmp_path / "c.json"], "c.json"),
        ([*generate, "--chat-template-kwargs", f'{{"a": {deep}}}'], "--chat-template-kwargs"),
        ([*generate, "--force-words-ids", deep], "--force-words-ids"),
    ]:
        assert main(list(map(str, arguments)))
        assert all(
            part in error for error in [capsys.readouterr().err] for part in (place, "200 levels")
        )


def test_deep_python_values_are_refused(tmp_path):
    circle = {"prompt": "a"}
    circle["self"] = [circle, circle]
    for call in [
        lambda: SamplingConfig.from_dict({"bad_words_ids": nested(600)}),
        lambda: pydecode.sample([0.0], temperature=nested(600)),
        lambda: pydecode.evaluate.run(
            [{"prompt": "a", "notes": nested(600)}], ABSENT, tmp_path / "o"
        ),
        lambda: pydecode.evaluate.run([circle], ABSENT, tmp_path / "o"),
    ]:
        with pytest.raises(ValueError, match="the most is 200 levels"):
            call()


def test_a_row_may_have_as_many_columns_as_a_spreadsheet_and_no_more(tmp_path):
    def rows(count):
        names = ["prompt", *map("c{}".format, range(count - 1))]
        (tmp_path / "p.csv").write_text(",".join(names) + "\n" + "a\n" * 2000)
        with open_rows(tmp_path / "p.csv", FileLayout(), RowKeys(["prompt"], ["prompt"])) as (
            _,
            found,
        ):
            return list(found)

    assert rows(16_384)[-1] == (2001, {"prompt": "a"})
    with pytest.raises(ValueError, match=r"p\.csv: line 1: there are more than 16384 columns"):
        rows(16_385)
    wide = dict.fromkeys(["prompt", *map(str, range(16_384))], "a")
    with pytest.raises(ValueError, match="item 0: it has more than 16384 fields"):
        pydecode.evaluate.run([wide], ABSENT, tmp_path / "out")


def test_two_open_csv_files_both_take_long_cells(tmp_path):
    (tmp_path / "p.csv").write_text("prompt\na\n" + "x" * 200_000)
    before = csv.field_size_limit()
    how = tmp_path / "p.csv", FileLayout(), RowKeys(["prompt"], ["prompt"])
    with open_rows(*how) as (_, first), open_rows(*how) as (_, second):
        assert next(first) == next(second)
        assert list(first) == list(second) == [(3, {"prompt": "x" * 200_000})]
    assert csv.field_size_limit() == before


@pytest.fixture(scope="module")
def parts():
    pytest.importorskip("transformers")
    from tests.hf.vocabularies import TEMPLATE

    model, tokenizer = runs.tiny_parts()
    tokenizer.chat_template = TEMPLATE
    return model, tokenizer


@pytest.mark.parametrize("count", [2**16 + 1, 10**12])
def test_every_entry_point_holds_the_limit_on_samples(parts, tmp_path, count):
    import torch

    (model, tokenizer), ids = parts, torch.tensor([[5]])
    options = {"num_return_sequences": count, "max_new_tokens": 1, "do_sample": True}
    run = functools.partial(pydecode.evaluate.run, model=ABSENT, output=tmp_path / "out")
    for call in [
        lambda: run(["a"], **options),
        lambda: run([{"prompt": "a", "n": count}]),
        lambda: pydecode.hf.generate(model, ids, **options),
        lambda: pydecode.hf.complete(model, tokenizer, "a", **options),
        lambda: pydecode.generate(pydecode.hf.Model(model), ids, **options),
    ]:
        with pytest.raises(ValueError, match="must be at most 65536"):
            call()
    with pytest.raises(ValueError, match="must be at most 4096"):
        pydecode.hf.generate(model, ids, num_beams=count)


@pytest.mark.parametrize("chat", [False, True])
def test_a_far_too_long_text_is_neither_tokenised_nor_recorded_whole(
    parts, tmp_path, chat, monkeypatch
):
    def short_only(self, text, *rest, **options):
        assert len(text) < 10_000
        return real(self, text, *rest, **options)

    (model, tokenizer), text = parts, "word " * 2**21
    real = type(tokenizer)._encode_plus
    monkeypatch.setattr(type(tokenizer), "_encode_plus", short_only)
    for call in [
        lambda: pydecode.hf.complete(*parts, ["a", text], chat=chat),
        lambda: pydecode.evaluate.score(*parts, text, "a", chat=chat),
        lambda: pydecode.evaluate.score(*parts, "a", text, chat=chat),
    ]:
        with pytest.raises(ValueError, match="far more than the model's context of 48 tokens"):
            call()
    options = {"tokenizer": tokenizer, "chat": chat, "max_new_tokens": 1}
    for written in (2, 0):
        summary = pydecode.evaluate.run([text, "a"], model, tmp_path / "out", **options)
        assert (summary.written, summary.failed) == (written, 1)
    assert "context of 48 tokens" in summary.first_error
    assert summary.output.stat().st_size < 5000


def test_the_limit_on_characters_holds_where_no_context_does(tmp_path):
    pytest.importorskip("transformers")
    parts, text = runs.tiny_parts("t5"), "x" * (2**24 + 1)
    for call in [
        lambda: pydecode.hf.complete(*parts, text),
        lambda: pydecode.hf.complete(*parts, "a", stop=[text[:-9], text[-9:]]),
        lambda: pydecode.evaluate.score(*parts, "a", text),
        lambda: pydecode.evaluate.run([text], ABSENT, tmp_path / "out"),
    ]:
        with pytest.raises(ValueError, match="more than 16777216 characters"):
            call()
