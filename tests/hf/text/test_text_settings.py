"""Settings that are given as text: DRY's breakers and the thinking markers."""

import gc
import weakref

import pytest

import pydecode
from pydecode import SamplingConfig, hf
from tests.hf import vocabularies
from tests.hf.text.models import continuation, random_model


@pytest.fixture(params=[vocabularies.byte_level, vocabularies.sentencepiece])
def tokenizer(request):
    return request.param()


def resolved(tokenizer, *breakers, **options):
    config = SamplingConfig(dry_sequence_breakers=breakers)
    return hf.resolve_breakers(config, tokenizer, **options).dry_sequence_breakers


def texts(tokenizer, sequences):
    anchor = tokenizer.encode("a", add_special_tokens=False)
    return {tokenizer.decode([*anchor, *ids])[1:] for ids in sequences}


def test_a_breaker_is_every_token_that_contains_it(tokenizer):
    assert texts(tokenizer, resolved(tokenizer, "he")) == {" the"}
    assert texts(tokenizer, resolved(tokenizer, " ")) == {" ", "  ", " the", " cat", " world"}
    assert texts(tokenizer, resolved(tokenizer, "\n", "D")) == {"\n", "D", "D!"}


def test_a_breaker_that_no_token_contains_is_a_sequence_alone_and_after_a_space(tokenizer):
    sequences = resolved(tokenizer, "cat:")
    assert texts(tokenizer, sequences) == {"cat:", " cat:"}
    assert [len(ids) for ids in sequences] == [4, 2]


def test_breakers_given_as_ids_stay(tokenizer):
    assert resolved(tokenizer, [7, 8], 9, "he")[:2] == ((7, 8), (9,))


def test_a_token_added_later_is_found_unless_the_model_lacks_it(tokenizer):
    before, size = resolved(tokenizer, ":"), len(tokenizer)
    tokenizer.add_tokens(["user:"])
    assert resolved(tokenizer, ":") == (*before, (size,))
    assert resolved(tokenizer, ":", vocab_size=size) == before


def test_resolving_does_not_keep_a_tokenizer_alive():
    tokenizer = vocabularies.byte_level()
    resolved(tokenizer, "\n", "no such token")
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def stuck_model(tokenizer, text):
    """Make a model that says one token forever, unless a setting stops it."""
    model = random_model(tokenizer)
    [token] = continuation(tokenizer, text)

    def favour(module, args, output):
        output.logits[..., token] += 100

    model.register_forward_hook(favour)
    return model


def test_a_string_breaker_is_spared_by_dry_as_a_keyword_and_in_a_config(tokenizer):
    model = stuck_model(tokenizer, " cat")
    dry = {"temperature": 0, "dry_multiplier": 1000}
    spared = dry | {"dry_sequence_breakers": ["ca"]}

    def text(config=None, **settings):
        return "".join(
            hf.stream_text(model, tokenizer, "Hello", config, max_new_tokens=6, **settings)
        )

    assert text(**spared) == text(SamplingConfig(**spared)) == " cat" * 6
    assert text(**dry).startswith(" cat" * 3)
    assert not text(**dry).startswith(" cat" * 4)


def test_a_call_without_a_tokenizer_says_how_to_resolve_strings():
    with pytest.raises(ValueError, match="resolve_breakers"):
        pydecode.sample([0.0, 1.0], dry_multiplier=1, dry_sequence_breakers=["\n"])


def test_thinking_markers_can_be_text(tokenizer):
    markers = {"thinking_start": "[[", "thinking_end": "]]", "thinking_close": " so]]"}
    model = stuck_model(tokenizer, " cat")
    [[result]] = hf.complete(
        model, tokenizer, "Hello[[", thinking_budget=2, max_new_tokens=8, **markers
    )
    assert result.text == " cat cat so]] cat"


def test_thinking_markers_default_to_the_tokenizers_think_tokens(tokenizer):
    tokenizer.add_tokens(["<think>", "</think>"])
    model = stuck_model(tokenizer, " cat")
    config = SamplingConfig(temperature=0, thinking_budget=1)
    [[result]] = hf.complete(model, tokenizer, "Hello<think>", config, max_new_tokens=3)
    assert result.text == " cat</think> cat"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no <think> token"),
        ({"thinking_close": "]", "thinking_budget": None}, "no effect without thinking_budget"),
        ({"thinking_start": "[", "thinking_budget": None}, "needs thinking_end"),
        ({"thinking_start": "[", "thinking_start_ids": [7]}, "pass only one"),
        ({"thinking_start": [7]}, "Ids go in thinking_start_ids"),
        ({"thinking_start": ""}, "cannot spell"),
        ({"thinking_start": "[", "thinking_end": "]", "thinking_close": "so"}, "must end with ']'"),
    ],
)
def test_wrong_thinking_markers_are_refused(options, message):
    tokenizer = vocabularies.byte_level()
    with pytest.raises((TypeError, ValueError), match=message):
        hf.complete(random_model(tokenizer), tokenizer, "Hello", **{"thinking_budget": 2} | options)
