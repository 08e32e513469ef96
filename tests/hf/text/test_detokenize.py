import random

import pytest
import transformers

from pydecode._inputs.spelling import TokenBytes
from pydecode.hf._text.detokenize import Detokenizer, stop_strings
from tests.hf import vocabularies

FRAGMENTS = [
    *vocabularies.WORDS,
    "😀",
    "日本語",
    "\ufffd",
    " ",
    "\n",
    " .",
    "a",
    "!",
    "END",
    "<turn>",
]
REAL = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]


@pytest.fixture(
    scope="module",
    params=[
        "byte_level",
        "sentencepiece",
        *(pytest.param(n, marks=pytest.mark.models) for n in REAL),
    ],
)
def tokenizer(request):
    if request.param in REAL:
        return transformers.AutoTokenizer.from_pretrained(request.param)
    return getattr(vocabularies, request.param)()


def reader(tokenizer, stops=(), lead=None, **options):
    return Detokenizer(TokenBytes(tokenizer), lead, stop_strings(stops), **options)


def decode(tokenizer, tokens, **options):
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options)


def random_rows(tokenizer, count):
    rng = random.Random(0)
    for _ in range(count):
        text = "Hello" + "".join(rng.choices(FRAGMENTS, k=12))
        yield tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("skip", [True, False])
def test_text_equals_the_tokenizers_own_decoding(tokenizer, skip):
    detokenizer = reader(tokenizer, skip_special_tokens=skip)
    for tokens in random_rows(tokenizer, 100):
        assert detokenizer.text(tokens) == decode(tokenizer, tokens, skip_special_tokens=skip)


def test_a_continuation_keeps_the_space_that_joins_it_to_the_prompt(tokenizer):
    prompt = tokenizer.encode("Hello", add_special_tokens=False)
    rest = tokenizer.encode("Hello world", add_special_tokens=False)[len(prompt) :]
    assert reader(tokenizer, lead=prompt[-1]).text(rest) == " world"


def test_a_row_stops_at_the_first_token_whose_whole_text_holds_a_stop_string(tokenizer):
    stops = ["END", "😀!", "\n\n", "a c", "語é"]
    detokenizer = reader(tokenizer, stops, skip_special_tokens=False)
    stopped = 0
    for tokens in random_rows(tokenizer, 100):
        for count in range(1, len(tokens) + 1):
            text = decode(tokenizer, tokens[:count])
            found = [text.find(stop) for stop in stops if stop in text]
            assert detokenizer.ends_at_stop(tokens[:count]) == bool(found)
            if found:
                assert detokenizer.text(tokens) == text[: min(found)]
                stopped += 1
                break
    assert stopped > 30


def test_any_tokens_of_a_byte_level_vocabulary_read_as_the_tokenizer_reads_them():
    tokenizer = vocabularies.byte_level()
    detokenizer = reader(tokenizer, skip_special_tokens=False)
    rng = random.Random(0)
    for _ in range(200):
        tokens = rng.choices(range(len(tokenizer)), k=20) + tokenizer.encode(".")
        assert detokenizer.text(tokens) == decode(tokenizer, tokens)


def test_a_tokenizer_of_plain_bytes_gives_whole_characters():
    tokenizer = transformers.ByT5Tokenizer()
    assert reader(tokenizer).text(tokenizer.encode("né 😀")) == "né 😀"


def test_ids_beyond_the_tokenizer_have_no_text(tokenizer):
    tokens = tokenizer.encode("Hello world", add_special_tokens=False)
    assert reader(tokenizer).text([*tokens[:-1], len(tokenizer) + 5, tokens[-1]]) == "Hello world"


@pytest.mark.parametrize("family", [vocabularies.byte_level, vocabularies.sentencepiece])
@pytest.mark.parametrize("text", ["Hello world", "\ufffd", "😀", "<turn>"])
def test_decoding_work_per_token_does_not_grow_with_the_text(family, text, monkeypatch):
    tokenizer = family()
    tokens = tokenizer.encode(text * 300)
    decoded = []
    real = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **kw: decoded.extend(ids) or real(ids, **kw)
    )
    detokenizer = reader(tokenizer, ["END"])
    detokenizer.text(tokens)
    assert not any(detokenizer.ends_at_stop(tokens[: end + 1]) for end in range(len(tokens)))
    assert len(decoded) < 40 * len(tokens)
