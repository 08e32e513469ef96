"""Nothing of a run is lost, stale or overwritten."""

import copy
import datetime
import errno
import fcntl
import json
import os
import resource
import signal

import pytest

from pydecode import evaluate
from pydecode.cli import main
from tests.evaluate import runs

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.hf import vocabularies  # noqa: E402
from tests.hf.dropin.compare import replaced  # noqa: E402

PROMPTS = [f"cat {number}" for number in range(20)]


@pytest.fixture(scope="module")
def parts():
    return runs.tiny_parts(max_position_embeddings=128)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(runs.save_tiny_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def run(parts, out):
    def call(prompts=PROMPTS, output=out, failed=0, **options):
        usual = {"tokenizer": parts[1], "seed": 1, "max_new_tokens": 2, "batch_size": 4}
        summary = evaluate.run(prompts, parts[0], output, **usual | options)
        assert summary.failed == failed, summary.first_error
        return summary

    return call


def at_each_read(function):
    """Show a function the ids that any model reads."""
    real = torch.embedding
    return replaced(torch, "embedding", lambda *a: function(a[1]) or real(*a))


def save_by_renaming(path):
    path.with_name("draft").write_bytes(path.read_bytes())
    path.with_name("draft").replace(path)


@pytest.mark.parametrize(
    "meddle",
    [save_by_renaming, os.unlink, lambda path: path.write_bytes(b"")],
    ids=["saved", "deleted", "emptied"],
)
def test_a_run_stops_when_its_output_is_changed_under_it_and_then_resumes(
    run, out, tmp_path, meddle
):
    def once(ids):
        if not done and out.read_bytes():
            done.append(meddle(out))

    done = []
    with at_each_read(once), pytest.raises(OSError, match=r"out\.jsonl was .* during the run"):
        run()
    run()
    run(output=tmp_path / "whole")
    assert runs.tokens(out) == runs.tokens(tmp_path / "whole")


@pytest.mark.parametrize("now", [{"answer": "5"}, {}, {"answer": "4", "level": 1}])
def test_an_edit_of_what_a_prompt_carries_along_is_refused_by_name(run, out, now):
    usual = {"prompt": "2+2", "weight": float("nan"), "pair": (1, {2: 3})}
    run([usual | {"answer": "4"}])
    assert run([usual | {"answer": "4"}]).written == 0
    before = out.read_bytes()
    with pytest.raises(ValueError, match=r"whose '(answer|level)' was .* and is now"):
        run([usual | now])
    assert out.read_bytes() == before


def test_a_tokenizer_that_now_gives_other_tokens_is_refused(run, out):
    run(PROMPTS[:2])
    other = vocabularies.byte_level()
    other.backend_tokenizer.post_processor = pytest.importorskip(
        "tokenizers"
    ).processors.ByteLevel()
    with pytest.raises(ValueError, match="the model read other tokens"):
        run(tokenizer=other)
    assert len(runs.read(out)) == 2


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "from the file's time"])
def test_a_template_that_tells_the_date_is_told_that_of_the_runs_start(run, out, parts, is_stored):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = "{{ strftime_now('%Y %S.%f') }} {{ messages[0].content }}"
    run(["a"], tokenizer=tokenizer)
    if not is_stored:
        stored = json.loads((path := out.with_name("out.jsonl.run.json")).read_text())
        began = datetime.datetime.fromisoformat(stored.pop("began")).timestamp()
        path.write_text(json.dumps(stored))
        os.utime(path, (began, began))
    run(["a", "b"], tokenizer=tokenizer)
    first, second = (record["prompt_tokens"] for record in runs.read(out))
    assert first[:-1] == second[:-1]
    assert tokenizer.decode(first).startswith("20")


def test_no_two_prompts_share_an_index_after_one_is_added_at_the_top(run, out):
    run(["b", "c", "d"], num_return_sequences=2)
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[:3]))
    before = {(record["prompt"], record["index"]) for record in runs.read(out)}
    run(["a", "b", "c", "d"], num_return_sequences=2)
    after = {(record["prompt"], record["index"]) for record in runs.read(out)}
    assert before < after
    assert sorted(index for _, index in after) == [0, 1, 2, 3]


ERRORS = [
    MemoryError(),
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_a_prompt_that_runs_out_of_memory_fails_alone(run, parts, out, tmp_path, error):
    def short_of_memory(ids):
        if (ids == parts[1].convert_tokens_to_ids("~")).sum() > 50:
            raise copy.copy(error)  # whose traceback would outlive the test

    with at_each_read(short_of_memory):
        summary = run([*PROMPTS, {"id": "big", "prompt": "~" * 99}], failed=1)
    assert (summary.records, summary.failed) == (21, 1)
    assert summary.first_error.startswith("'big': out of memory")
    run(output=tmp_path / "others")
    assert runs.tokens(tmp_path / "others").items() < runs.tokens(out).items()


@pytest.mark.parametrize("runner", ["packed", "plain"])
def test_a_batch_that_runs_out_of_memory_is_tried_with_fewer_rows(run, out, tmp_path, runner):
    def short_of_memory(ids):
        if ids.numel() > 20:
            raise MemoryError

    options = {"runner": runner, "num_return_sequences": 30, "batch_size": 64, "temperature": 9}
    run(PROMPTS[:3], output=tmp_path / "roomy", **options)
    with at_each_read(short_of_memory):
        assert not run(PROMPTS[:3], **options).failed
    assert runs.tokens(out) == runs.tokens(tmp_path / "roomy")


def test_a_file_in_the_place_of_the_runs_record_is_left_alone(run, out):
    (beside := out.with_name("out.jsonl.run.json")).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match=r"out\.jsonl\.run\.json would be replaced"):
        run()
    assert beside.read_text() == '{"mine": 1}'


@pytest.mark.parametrize("notes", [b"my notes", b'{"id": 1, "prompt": "a"}'])
def test_a_last_line_that_is_no_part_of_a_record_is_not_cut(run, out, notes):
    run(["a"])
    out.write_bytes(before := out.read_bytes() + notes)
    with pytest.raises(ValueError, match="line 2 is not a record"):
        run(["a"])
    assert out.read_bytes() == before
    out.write_bytes(before.replace(notes, b'{"id\0\0'))
    assert run(["a", "b"]).records == len(runs.read(out)) == 2


def test_without_locks_a_run_still_leaves_a_second_ones_records_alone(run, out, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    def second_run_writes(ids):
        out.write_bytes(whole)

    run(PROMPTS[:2])
    whole = out.read_bytes()
    out.write_bytes(whole[:-9])
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with (
        at_each_read(second_run_writes),
        pytest.warns(UserWarning, match="cannot lock"),
        pytest.raises(OSError, match="edited during the run"),
    ):
        run(PROMPTS[:2])
    assert out.read_bytes() == whole


def test_a_dash_is_no_output(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="must be a file"):
        run(output="-")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["out.jsonl", "out.jsonl.run.json", "link", "other.jsonl"])
def test_explain_replaces_no_file_of_a_run(folder, out, tmp_path, target, capsys):
    for output in (out, tmp_path / "other.jsonl"):
        evaluate.run([{"id": 1, "prompt": "a"}], folder, output, max_new_tokens=1)
    (tmp_path / "link").hardlink_to(out)
    before = (tmp_path / target).read_bytes()
    assert (
        main(["explain", "--record", str(out), "--id", "1", "--html", str(tmp_path / target)]) == 2
    )
    assert "would replace" in capsys.readouterr().err
    assert (tmp_path / target).read_bytes() == before


@pytest.fixture
def little_room():
    """Let no file of this process grow past a size, which is how a full disk looks to it."""
    before, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("size", "notes", "message"),
    [
        (100, 0, r"cannot write .*out\.jsonl\.run\.json: File too large"),
        (16000, 1000, r"cannot write .*out\.jsonl: File too large"),
        (4000, 10**6, "in the temporary folder .* set TMPDIR"),
    ],
    ids=["the run's record", "the records", "the temporary folder"],
)
def test_a_lack_of_room_names_the_place_and_the_run_then_resumes(
    run, little_room, size, notes, message
):
    prompts = [{"prompt": prompt, "notes": "x" * notes} for prompt in PROMPTS]
    little_room(size)
    try:
        with pytest.raises(OSError, match=message):
            run(prompts)
    finally:
        little_room(None)
    assert run(prompts).records == 20


def as_of_the_first_release(out):
    stored = json.loads((path := out.with_name("out.jsonl.run.json")).read_text())
    stored.pop("began", None)
    del stored["tokenizer"]
    del stored["environments"][0]["runner"]
    path.write_text(json.dumps(stored))


@pytest.mark.filterwarnings("ignore:the model may round")
def test_a_run_whose_date_is_lost_is_refused_with_a_fix_that_works(run, out):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = "{{ strftime_now('%Y') }} {{ messages[0].content }}"
    run(["a"], tokenizer=tokenizer)
    began = json.loads((path := out.with_name("out.jsonl.run.json")).read_text())["began"]
    as_of_the_first_release(out)
    os.utime(path, (10**9, 10**9))
    with pytest.raises(ValueError, match=r'taken to be 2001-09-0.*add "began": "YYYY-MM-DD"'):
        run(["a", "b"], tokenizer=tokenizer)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"began": began[:10]}))
    assert run(["a", "b"], tokenizer=tokenizer).written == 1
    first, second = (record["prompt_tokens"] for record in runs.read(out))
    assert first[:-1] == second[:-1]


@pytest.mark.filterwarnings("ignore:the model may round")
@pytest.mark.parametrize("field", ["enable_thinking", "skip_special_tokens"])
def test_a_field_that_was_once_passed_over_is_named_with_a_fix_that_works(run, out, field):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = "{{ enable_thinking }} {{ messages[0].content }}"
    moved = {"prompt": "a", "metadata": {field: False}}
    run([moved], tokenizer=tokenizer)
    as_of_the_first_release(out)
    with pytest.raises(ValueError, match=f"passed over its '{field}'. Move that into 'metadata'"):
        run([{"prompt": "a", field: False}], tokenizer=tokenizer)
    assert run([moved, "b"], tokenizer=tokenizer).written == 1


def test_a_row_without_stop_strings_runs_beside_those_that_hold_theirs_back(run):
    assert not run(["a", {"prompt": "b", "stop": []}], stop="x", stop_after=1).failed


def test_an_empty_stop_after_is_stored_as_none(run):
    run(["a"], stop="x", stop_after="")
    assert run(["a", "b"], stop="x").written == 1
