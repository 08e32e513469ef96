"""Hypothesis on the Python surface: odd arrays, odd numbers and damaged pickles."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pydecode
from tests import oracle

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 70),
    st.sampled_from([2**31, 2**32, 2**63, 2**64 - 1, 2**64, -(2**63) - 1, 10**400]),
    st.floats(),
    st.text(max_size=3),
    st.binary(max_size=25),
)
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCALARS, inner, max_size=2)
)


@st.composite
def stored_oddly(draw, values):
    """Return an equal array with any byte order, alignment, axis order and steps."""
    dtype = values.dtype.newbyteorder(draw(st.sampled_from("<>")))
    axes = draw(st.permutations(range(values.ndim)))
    steps = [draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in axes]
    shape = [values.shape[axis] * abs(step) for axis, step in zip(axes, steps, strict=True)]
    offset = draw(st.integers(0, 3))
    memory = bytearray(b"\xff" * (offset + int(np.prod(shape)) * dtype.itemsize))  # NaN between
    array = np.ndarray(shape, dtype, memory, offset)[tuple(slice(None, None, s) for s in steps)]
    array = array.transpose(np.argsort(axes))
    array[...] = values
    array.flags.writeable = draw(st.booleans())
    return array


@quick
@given(st.data())
def test_how_an_array_is_stored_changes_nothing(data):
    rows = data.draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    shape = (*rows, data.draw(st.sampled_from([1, 5, 64, 131])))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    dtype = data.draw(st.sampled_from(["f2", "f4", "f8", "i2", "u2", "i8", "g"]))
    values = np.abs(rng.normal(size=shape) * 3).astype(dtype)
    allowed = (rng.random(shape) < 0.7) | (np.arange(shape[-1]) == 0)
    padded = np.pad(allowed, [(0, 0)] * len(rows) + [(0, -shape[-1] % 32)])
    packed = np.ascontiguousarray(np.packbits(padded, -1, "little")).view(np.int32)
    logits = data.draw(stored_oddly(values))
    mask = data.draw(stored_oddly(allowed) | stored_oddly(packed))

    tokens = pydecode.sample(logits, mask=mask, seed=3, top_p=0.9)
    assert np.shape(tokens) == rows
    for stream, index in enumerate(np.ndindex(rows)):
        row = oracle.Row(values[index], mask=allowed[index], seed=3, stream=stream, top_p=0.9)
        assert tokens[index] == row.token
    plain = values.astype(np.float32)
    assert np.array_equal(pydecode.log_softmax(logits), pydecode.log_softmax(plain))


FIELDS = [field.name for field in dataclasses.fields(pydecode.SamplingConfig)]
LOGITS = np.arange(16, dtype=np.float32).reshape(2, 8) % 5


def works_or_is_refused(call):
    """Return what a call gives, or None if it raises one of the two errors that the API has."""
    try:
        return call()
    except (TypeError, ValueError) as error:
        assert str(error)  # noqa: PT017
        return None


@settings(quick, max_examples=1000)
@given(
    st.sampled_from([*FIELDS, "seed", "stream", "step", "prompt", "generated", "mask"]), ANYTHING
)
def test_any_value_of_any_argument_gives_tokens_or_a_clear_error(name, value):
    tokens = works_or_is_refused(lambda: pydecode.sample(LOGITS, **{name: value}))
    assert tokens is None or ((tokens >= 0) & (tokens < 8)).all()


@settings(quick, max_examples=500)
@given(st.sampled_from(FIELDS), ANYTHING)
def test_a_config_that_is_accepted_survives_its_dict_and_its_pickle(name, value):
    config = works_or_is_refused(lambda: pydecode.SamplingConfig(**{name: value}))
    if config is not None:
        assert pydecode.SamplingConfig.from_dict(config.to_dict()) == config
        assert pickle.loads(pickle.dumps(config)) == config


@quick
@given(st.sampled_from(["accept", "rewind", "select", "step"]), ANYTHING)
def test_a_method_that_refuses_its_argument_leaves_the_sampler_as_it_was(method, value):
    sampler = pydecode.Sampler(prompt=[[1], [2, 3]], generated=[[4], [5]], seed=0)
    before = pickle.dumps(sampler)
    if not works_or_is_refused(lambda: [getattr(sampler, method)(value)]):
        assert pickle.dumps(sampler) == before


def running(kind):
    if kind == "Sampler":
        made = pydecode.Sampler(prompt=[[1], [2, 3]], seed=0, mirostat=2, repetition_penalty=1.1)
    else:
        made = pydecode.BeamSearch(
            [[1], [2, 3]],
            num_beams=2,
            max_new_tokens=4,
            eos_token_id=4,
            no_repeat_ngram_size=2,
            seed=0,
        )
    made.step(LOGITS)
    return made


@st.composite
def damaged(draw, value):
    """Return the value with one part of it replaced, removed or, in bytes, flipped."""
    if isinstance(value, bytes) and value and draw(st.integers(0, 4)):
        at = draw(st.integers(0, len(value) - 1))
        return value[:at] + bytes([value[at] ^ draw(st.integers(1, 255))]) + value[at + 1 :]
    if not isinstance(value, dict | list | tuple) or not value or not draw(st.integers(0, 9)):
        return draw(ANYTHING)
    parts = dict(value) if isinstance(value, dict) else list(value)
    key = draw(st.sampled_from(list(parts if isinstance(value, dict) else range(len(parts)))))
    if draw(st.integers(0, 9)):
        parts[key] = draw(damaged(parts[key]))
    else:
        del parts[key]
    return type(value)(parts)


@pytest.mark.parametrize("kind", ["Sampler", "BeamSearch"])
@settings(quick, max_examples=500)
@given(data=st.data())
def test_a_damaged_state_is_refused_or_runs_safely(kind, data):
    original = running(kind)
    state = data.draw(damaged(copy.deepcopy(original.__getstate__())))
    loaded = object.__new__(type(original))
    if works_or_is_refused(lambda: [loaded.__setstate__(state)]):
        for _ in range(3):
            rows = len(loaded.finished if kind == "Sampler" else loaded.sequences())
            works_or_is_refused(lambda rows=rows: loaded.step(LOGITS[[0] * rows]))
        again = pickle.loads(pickle.dumps(loaded))
        assert again.__getstate__() == loaded.__getstate__()
        if kind == "BeamSearch":
            assert len(loaded.results()) == len(state["prompts"])
