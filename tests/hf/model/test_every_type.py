"""Whichever runner a type gets, its rows have the logits that the model gives them uncached."""

import collections

import pytest

from pydecode import hf
from tests.fresh_process import mostly_torch
from tests.hf.dropin.compare import VERSION, assert_same, ours, stock
from tests.hf.every_type import TYPES, tiny_or_none
from tests.hf.model.stepping import assert_rows_are_as_if_alone
from tests.hf.tiny import tiny_model

# The first is several windows long, and shares its beginning with the last.
PROMPTS = [list(range(5, 26)), [12], [5, 6, 7, 8, 9, 10, 15]]


def check_packed(model):
    assert_rows_are_as_if_alone(model, PROMPTS, runner="torch")
    for search in ({}, {"num_beams": 3}):
        try:
            expected = stock(model, **search)
        except Exception:  # transformers' own cache fails on a few types, at these sizes
            continue
        assert_same(ours(model, runner="packed", **search), expected)


@pytest.mark.slow
@mostly_torch
@pytest.mark.filterwarnings("ignore")
def test_every_type_gives_its_own_logits_and_most_are_packed():
    runners, failures = collections.Counter(), {}
    for model_type in TYPES:
        if (model := tiny_or_none(model_type)) is None:
            continue
        runners[name := hf.which_runner(model).name] += 1
        try:
            assert_rows_are_as_if_alone(model, PROMPTS)
            if name == "packed":
                check_packed(model)
        except Exception as error:
            failures[model_type] = name, repr(error)[:300]
    assert failures == {}
    assert runners["packed"] >= (80 if VERSION >= (5, 27) else 50), runners


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_grouped_heads_windows_caps_sinks_and_latent_attention_are_packed(model_type):
    model = tiny_or_none(model_type)
    assert_rows_are_as_if_alone(model, PROMPTS, runner="packed")
    check_packed(model)


@pytest.mark.parametrize("attention", ["eager", None])
def test_a_cap_counts_where_the_models_own_attention_has_it(attention):
    model = tiny_model("gemma2", attn_logit_softcapping=0.5, attn_implementation=attention)
    for runner in ("packed", "torch"):
        assert_rows_are_as_if_alone(model, PROMPTS, runner=runner)
