"""Whichever runner a type gets, its rows share calls, and have their uncached logits."""

import collections

import pytest
import transformers

import pydecode
from pydecode import hf
from tests.fresh_process import mostly_torch
from tests.hf.dropin.compare import VERSION, assert_same, ours, stock
from tests.hf.every_type import TYPES, tiny_model_of_type
from tests.hf.model.stepping import assert_runners_give_uncached_logits
from tests.hf.tiny import tiny_model, uncached_logits
from tests.hf.work import reads

# The first is several windows long, and shares its beginning with the last.
PROMPTS = [list(range(5, 26)), [12], [5, 6, 7, 8, 9, 10, 15]]
EQUAL_PROMPTS = [[5 + row, 30 + row] for row in range(16)]
NEW_TOKENS = 3

# The types that transformers itself cannot build or run as a tiny model, and why. Any other such
# type fails its test. The list is for this release and later ones, since CI runs these tests on the
# newest. In an older release, such a type is skipped with its error.
LISTED_SINCE = (5, 27)
KNOWN_SKIPS = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its text model",
    "gemma4_assistant": "it drafts from another model's KV cache, and reads no token ids",
    "gemma4_unified_assistant": "it drafts from another model's KV cache, and reads no token ids",
    "musicgen": "AutoModelForCausalLM gives its audio decoder the config of the whole model",
    "musicgen_melody": "AutoModelForCausalLM gives its audio decoder the config of the whole model",
}
SEARCHES = ({}, {"num_beams": 3})


def skip_or_fail(model_type, error):
    """End the test of a type on which transformers fails by itself."""
    problem = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if model_type in KNOWN_SKIPS:
        pytest.skip(f"{model_type}: {KNOWN_SKIPS[model_type]}")
    if VERSION < LISTED_SINCE:
        pytest.skip(f"{model_type}: {problem}")
    pytest.fail(
        f"transformers {transformers.__version__} cannot build or run a tiny {model_type}, so "
        f"pydecode is untested on it ({problem}). Add the settings that it needs to "
        "EXTRA_SETTINGS in tests/hf/every_type.py. If none will do, add it to KNOWN_SKIPS in "
        "tests/hf/model/test_every_type.py, with the cause."
    )


def check_packed(model_type, model, runner):
    assert_runners_give_uncached_logits(model, [runner, "torch"], PROMPTS)
    for search in SEARCHES:
        try:
            expected = stock(model, **search)
        except Exception as error:
            skip_or_fail(model_type, error)
        assert_same(ours(model, runner="packed", **search), expected)


def check_calls(model):
    """Count the calls for rows of equal length. ``generate()`` needs one for each new token."""
    limits = [1, *[NEW_TOKENS] * (len(EQUAL_PROMPTS) - 1)]  # so the others move up
    options = {"temperature": 0, "max_new_tokens": limits, "eos_token_id": [], "logprobs": "raw"}
    with reads(model) as lookups:
        [last] = pydecode.generate(hf.Model(model), EQUAL_PROMPTS, **options)[-1]
    with reads(model) as lookups_of_one_call:
        logits = uncached_logits(model, EQUAL_PROMPTS[-1], last.tokens[:-1])
    assert 0 < len(lookups) <= 1.5 * NEW_TOKENS * len(lookups_of_one_call)
    assert len(last.tokens) == NEW_TOKENS
    assert last.logprobs[-1] == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-3)


@pytest.fixture(scope="module")
def runner_of_type():
    """Give a dict in which the tests note each type's runner, so that none is built twice."""
    return {}


@pytest.mark.slow
@mostly_torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", TYPES)
def test_every_type_gives_its_own_logits_in_few_calls(model_type, runner_of_type):
    try:
        model = tiny_model_of_type(model_type)
    except Exception as error:
        skip_or_fail(model_type, error)
    runner_of_type[model_type] = hf.which_runner(model).name  # which runs the probes
    check_calls(model)
    if runner_of_type[model_type] == "packed":
        check_packed(model_type, model, runner=None)
    else:
        assert_runners_give_uncached_logits(model, [None], PROMPTS)


@pytest.mark.slow
@mostly_torch
@pytest.mark.filterwarnings("ignore")
def test_most_types_are_packed(runner_of_type):
    for model_type in set(TYPES) - runner_of_type.keys():
        try:
            model = tiny_model_of_type(model_type)
        except Exception:  # the type's own test reports that
            continue
        runner_of_type[model_type] = hf.which_runner(model).name
    counts = collections.Counter(runner_of_type.values())
    assert counts["packed"] >= (101 if VERSION >= (5, 27) else 50), counts


@pytest.mark.skipif(VERSION < LISTED_SINCE, reason="there any such type is skipped")
def test_a_type_that_transformers_cannot_build_is_skipped_only_if_that_is_known():
    error = KeyError("full_attention")
    with pytest.raises(pytest.skip.Exception, match="gemma3n: its vision tower needs timm"):
        skip_or_fail("gemma3n", error)
    with pytest.raises(
        BaseException, match=r"tiny novel.*full_attention.*EXTRA_SETTINGS"
    ) as raised:
        skip_or_fail("novel", error)
    assert raised.type is pytest.fail.Exception


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_grouped_heads_windows_caps_sinks_and_latent_attention_are_packed(model_type):
    check_packed(model_type, tiny_model_of_type(model_type), runner="packed")


@pytest.mark.parametrize("attention", ["eager", None])
def test_a_cap_counts_where_the_models_own_attention_has_it(attention):
    model = tiny_model("gemma2", attn_logit_softcapping=0.5, attn_implementation=attention)
    assert_runners_give_uncached_logits(model, ["packed", "torch"], PROMPTS)
