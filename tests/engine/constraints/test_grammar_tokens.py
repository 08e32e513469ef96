"""A grammar binds the text that tokens give, whatever kind of tokenizer spells it."""

import functools
import gc
import json
import re
import weakref

import pytest
import transformers

from pydecode import hf
from tests.engine.constraints import grammars
from tests.engine.constraints.grammars import walks, written
from tests.hf import chats, vocabularies

KINDS = [
    vocabularies.byte_level,
    vocabularies.sentencepiece,
    grammars.prefix_space,
    grammars.unigram,
    grammars.wordpiece,
    grammars.slow,
]


@functools.cache
def with_added_tokens(kind):
    tokenizer = kind()
    tokenizer.add_tokens(grammars.ADDED)
    return tokenizer


@pytest.mark.parametrize("new_turn", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_random_walks_fit_by_pythons_re_and_by_the_tokenizers_own_decoding(kind, new_turn):
    tokenizer = with_added_tokens(kind)
    lead = [] if new_turn else tokenizer.encode("a", add_special_tokens=False)
    for pattern in (r"[0-9]{3}", r"The (cat|Café) is [a-z]{1,3}\.", r"(yes|no)( [^\n]{1,9})?"):
        for result in walks(tokenizer, new_turn=new_turn, regex=pattern):
            assert re.fullmatch(pattern, result.text)
            decoded = tokenizer.decode(
                lead + result.tokens[:-1], clean_up_tokenization_spaces=False
            )
            assert decoded == tokenizer.decode(lead) + result.text
    choices = ["yes", "No, thanks", "green heron"]
    found = walks(tokenizer, new_turn=new_turn, count=40, choices=choices)
    assert {result.text for result in found} == set(choices)


@pytest.mark.parametrize(
    ("pieces", "grammar"),
    [
        (["<answer>", "7", "</answer>"], {"regex": r"<answer>\d</answer>"}),
        (["7", " ", "</answer>", " ", "!"], {"regex": r"\d </answer> !"}),
        (["<answer>", "7"], {"choices": ["<answer>7", "<answer 8"]}),
        (["x", "heron", "s"], {"choices": ["xherons"]}),
        (['"', "<answer>", '"'], {"json_schema": {"enum": ["<answer>", "none"]}}),
        (['"', "<answer>", '"'], {"json_schema": {"type": "string"}}),
    ],
)
def test_an_added_token_is_allowed_where_its_text_fits(pieces, grammar):
    tokenizer = with_added_tokens(vocabularies.byte_level)
    result = written(tokenizer, "".join(pieces), **grammar)
    assert [tokenizer.decode([token]) for token in result.tokens[:-1]] == pieces


def test_an_added_token_is_banned_where_its_text_does_not_fit():
    tokenizer = with_added_tokens(vocabularies.byte_level)
    assert written(tokenizer, "<answer>", regex="[^<]*").text == ""
    short = {"type": "string", "maxLength": 3}
    assert written(tokenizer, '"<answer>"', json_schema=short).text == '"<an"'


@pytest.mark.parametrize(
    "kind", [vocabularies.byte_level, vocabularies.sentencepiece, grammars.slow]
)
def test_a_special_tokens_text_is_spelt_with_ordinary_tokens(kind):
    tokenizer = with_added_tokens(kind)
    for result in walks(tokenizer, count=2, json_schema={"const": {"</s>": "a <pad> b"}}):
        assert json.loads(result.text) == {"</s>": "a <pad> b"}
        assert set(result.tokens[:-1]).isdisjoint(tokenizer.all_special_ids)


def test_a_token_that_ends_rows_is_not_forced_within_the_text():
    tokenizer = with_added_tokens(vocabularies.byte_level)
    eos = tokenizer.convert_tokens_to_ids("<answer>")
    [result] = walks(tokenizer, count=1, regex="<answer>a", eos_token_id=eos)
    assert result.text == "<answer>a"


def test_a_token_that_becomes_special_is_no_longer_text():
    tokenizer = vocabularies.byte_level()
    assert len(written(tokenizer, "Hello", regex="[a-zH]+").tokens) == 2
    tokenizer.add_special_tokens({"mask_token": "Hello"})
    assert written(tokenizer, "Hello", regex="[a-zH]+").text == "Hello"


def test_a_regex_starts_no_match_that_the_vocabulary_cannot_finish():
    found = walks(with_added_tokens(grammars.unigram), regex=r"[a-y]\n|z")
    assert {result.text for result in found} == {"z"}


def test_whole_words_are_found_behind_a_long_common_start():
    choices = ["international", "internationally"]
    found = walks(grammars.word_level(), new_turn=True, choices=choices)
    assert {result.text for result in found} == set(choices)


@pytest.mark.parametrize(
    ("kind", "grammar", "message"),
    [
        (grammars.unigram, {"choices": ["yes", "a\nb"]}, r"holds 'a\\nb', which this tokenizer"),
        (grammars.unigram, {"json_schema": {"enum": ["yes", "a+b"]}}, r"a\+b.*cannot spell"),
        (grammars.unigram, {"json_schema": {"type": "object"}}, "cannot spell '{'"),
        (grammars.unigram, {"regex": r"[a-z]+\n"}, "cannot spell"),
        (grammars.word_ends, {"regex": "a"}, "change each other's text"),
        (grammars.endless, {"regex": " a"}, "Pass eos_token_id"),
    ],
)
def test_what_a_vocabulary_cannot_spell_is_refused(kind, grammar, message):
    with pytest.raises(ValueError, match=message):
        walks(kind(), **grammar)


def test_a_tokenizer_is_not_kept_alive_by_its_grammars():
    tokenizer = vocabularies.byte_level()
    walks(tokenizer, count=1, regex="Hello")
    alive = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert alive() is None


@pytest.mark.models
def test_t5_writes_its_own_translation_where_that_fits():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")

    def text(**grammar):
        prompt = "translate English to German: The house is old."
        options = {"max_new_tokens": 16, "num_beams": 1}
        return hf.complete(model, tokenizer, prompt, **options, **grammar)[0][0].text

    own = text()
    assert text(choices=[own, "Nein"]) == text(regex=r"[\w ]+\.") == own
    assert re.fullmatch("[0-9]{3}", text(regex="[0-9]{3}"))


def test_a_text_that_follows_only_bos_keeps_the_space_of_its_choice():
    tokenizer = vocabularies.sentencepiece()
    model = chats.Reciter(tokenizer, "")
    [[result]] = hf.complete(model, tokenizer, "<s>", choices=[" cat"], max_new_tokens=9)
    assert result.text == " cat"
