"""Work grows no faster than the job. These tests count it, and time nothing."""

import sys
import tracemalloc

import numpy as np
import pytest

import pydecode
from pydecode import _core

LOGITS = np.random.default_rng(0).normal(size=(1, 20_000)).astype(np.float32)


def lines_run(function):
    """Count the lines of Python that a call runs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


class Fixed:
    """A model with state, so that no step needs the whole sequence."""

    def start(self, prompts):
        return LOGITS[:, :50].repeat(len(prompts), axis=0)

    def advance(self, tokens, parents):
        return self.start(tokens)


def test_a_long_setting_is_read_once_however_many_rows_differ_in_another():
    def sample(rows, bias):
        options = {"logit_bias": dict.fromkeys(range(2000), bias), "bad_words_ids": [[1, 2]] * 2000}
        temperatures = np.linspace(0.5, 1.5, rows)
        pydecode.sample(LOGITS.repeat(rows, axis=0), temperature=temperatures, **options)

    assert lines_run(lambda: sample(64, 1.0)) < 1.5 * lines_run(lambda: sample(2, 2.0))


@pytest.mark.parametrize("rows", [1000, 3000])
def test_a_repeated_call_compiles_no_settings_again(rows, monkeypatch):
    def sample():
        pydecode.sample(np.zeros((rows, 4)), temperature=np.linspace(0.5, 1.5, rows))

    sample()
    monkeypatch.delattr(_core, "Settings")
    assert lines_run(sample) < 60 * rows


def test_the_number_of_stop_sequences_does_not_count_in_a_step():
    def per_step(count):
        stop = [[100 + one, 7] for one in range(count)]
        short, long = (
            lines_run(lambda n=n: pydecode.generate(Fixed(), [[0]], max_new_tokens=n, stop=stop))
            for n in (100, 200)
        )
        return long - short

    assert per_step(2000) < 1.2 * per_step(1) + 2000


class Writes:
    """A model that writes one text, whose other tokens are far behind."""

    def __init__(self, text):
        self.rows = iter(np.eye(50, dtype=np.float32)[text] * 99)

    def start(self, prompts):
        return np.tile(next(self.rows), (len(prompts), 1))

    def advance(self, tokens, parents):
        return self.start(tokens)


def fibonacci_word(length):
    """No pattern comes four times in a row in it, but patterns of many sizes nearly do."""
    shorter, word = [0], [0, 1]
    while len(word) < length:
        shorter, word = word, word + shorter
    return word[:length]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("text", "count", "waits"),
    [
        (np.random.default_rng(0).integers(50, size=2000), 2, False),
        (fibonacci_word(2000), 4, False),
        ([7] * 2000, 2, True),
    ],
    ids=["random", "nearly loops", "loops before min_new_tokens"],
)
def test_loop_detection_grows_with_the_text(text, count, waits, beams):
    def lines(length):
        sizes = {"min_pattern_size": 8, "max_pattern_size": length, "min_count": count}
        options = {"repetition_detection": sizes, "max_new_tokens": length, "num_beams": beams}
        options |= {"min_new_tokens": length, "eos_token_id": 49} if waits else {}
        results = []
        work = lines_run(lambda: results.extend(pydecode.generate(Writes(text), [[0]], **options)))
        assert results[0][0].tokens == list(text[:length])
        return work

    # The pattern sizes double 4 times in the short text, and 7 times in the long one.
    assert lines(2000) < 8 * 7 / 4 * lines(250)


def test_a_stop_fn_costs_each_group_of_beams_only_its_own_candidates():
    def lines(groups):
        options = {"num_beams": groups, "num_beam_groups": groups, "diversity_penalty": 1.0}
        options |= {"max_new_tokens": 3, "stop_fn": lambda prompt, tokens: False}
        return lines_run(lambda: pydecode.generate(Fixed(), [[0]], **options))

    assert lines(256) < 9 * lines(32)


def test_beams_are_extended_and_not_traced_back_at_each_step(monkeypatch):
    def mask(owners, rows):
        seen.append(rows)

    seen, traced, real = [], [], pydecode.BeamSearch._path
    monkeypatch.setattr(pydecode.BeamSearch, "_path", lambda *a: traced.append(1) or real(*a))
    options = {"num_beams": 4, "mask_fn": mask, "stop_fn": lambda prompt, tokens: False}
    [[best]] = pydecode.generate(Fixed(), [[0]], max_new_tokens=100, **options)
    assert len(traced) < 10
    assert seen[-1][0].tolist() == [0, *best.tokens[:-1]]


def test_a_mask_fn_gets_its_rows_without_a_list_read_again_at_each_step(monkeypatch):
    def counted(real):
        def convert(given, *rest, **options):
            parts = given if real.__name__ == "concatenate" else [given]
            read.extend(len(part) for part in parts if isinstance(part, list))
            return real(given, *rest, **options)

        return convert

    read, seen = [], []
    for name in ("array", "asarray", "concatenate"):
        monkeypatch.setattr(np, name, counted(getattr(np, name)))
    options = {"max_new_tokens": 500, "mask_fn": lambda owners, rows: seen.append(rows[0])}
    [[found]] = pydecode.generate(Fixed(), [[0]], **options)
    assert sum(read) < 10 * 500
    assert seen[-1].tolist() == [0, *found.tokens[:-1]]


def test_a_prompts_samples_read_its_logits_where_they_lie():
    options = {"max_new_tokens": 1, "num_return_sequences": 256, "seed": 0}
    tracemalloc.start()
    try:
        [samples] = pydecode.generate(lambda rows: LOGITS, [[0]], stream=0, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * LOGITS.nbytes
    expected = pydecode.sample(LOGITS.repeat(256, axis=0), seed=0, stream=np.arange(256) << 32)
    assert [one.tokens[0] for one in samples] == expected.tolist()


@pytest.mark.parametrize("picks", [[1], [-1], [[0]], [0.0]])
def test_the_core_reads_no_row_that_is_not_there(picks):
    rows = pydecode.Sampler(prompt=[[0]])._rows
    with pytest.raises(ValueError, match="picks must be"):
        rows.draw((LOGITS, np.array(picks)), None, False)


@pytest.fixture(scope="module")
def parts():
    pytest.importorskip("transformers")
    from tests.evaluate import runs

    return runs.tiny_parts(max_position_embeddings=512)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_number_of_stop_strings_does_not_count_in_a_step(parts, beams):
    def per_step(count):
        options = {
            "stop": [f"<{one}>" for one in range(count)],
            "num_beams": beams,
            "eos_token_id": [],
        }
        short, long = (
            lines_run(lambda n=n: pydecode.hf.complete(*parts, "a", max_new_tokens=n, **options))
            for n in (10, 30)
        )
        return long - short

    per_step(1)
    assert per_step(5000) < 1.2 * per_step(1)


def test_a_packed_prompts_samples_share_its_logits(parts):
    import torch

    sizes = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(result.shape[:1] if isinstance(result, torch.Tensor) else ())
            return result

    with Sizes():
        pydecode.hf.complete(*parts, "a", max_new_tokens=1, num_return_sequences=777, seed=0)
    assert sizes
    assert 777 not in sizes


def test_a_runs_long_setting_is_not_read_again_for_each_prompts_seed(parts, tmp_path):
    def lines(count, words):
        rows = [{"prompt": "a", "seed": n, "max_tokens": 1 + n % 2} for n in range(count)]
        options = {"tokenizer": parts[1], "bad_words_ids": [[1, 2]] * words}
        output = tmp_path / f"{count} {words}"
        return lines_run(lambda: pydecode.evaluate.run(rows, parts[0], output, **options))

    lines(1, 2)
    assert lines(40, 2000) - lines(20, 2000) < 1.2 * (lines(40, 1) - lines(20, 1))
