"""Tokenizers of more kinds, and models that probe a grammar."""

import string

import numpy as np
import tokenizers
import transformers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from pydecode import hf
from tests.hf import vocabularies

LETTERS = [*string.ascii_letters, *string.digits, *'.,!-"é']
WORDS = ["the", "cat", "yes", "no", "green"]
ADDED = [
    AddedToken("<answer>", normalized=False),
    AddedToken("</answer>", lstrip=True, rstrip=True, normalized=False),
    AddedToken("heron", single_word=True, normalized=False),
]


def _wrap(backend, **special):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", **special or {"eos_token": "</s>"}
    )


def unigram():
    """Like T5's: no bytes fill the gaps, and text is normalised and split at white space."""
    pieces = ["<unk>", "</s>", "▁", *LETTERS, *WORDS, *(f"▁{word}" for word in WORDS), "▁a"]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.normalizer = normalizers.NFKD()
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    backend.decoder = decoders.Metaspace()
    return _wrap(backend)


def wordpiece():
    """Like BERT's, which has no EOS."""
    pieces = ["<unk>", "[SEP]", *LETTERS, *WORDS, *(f"##{letter}" for letter in LETTERS)]
    ids = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="<unk>"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return _wrap(backend, sep_token="[SEP]")


def word_level():
    """Its words cannot be taken apart."""
    words = ["<unk>", "</s>", "a", "international", "internationally", "no"]
    ids = {word: token for token, word in enumerate(words)}
    backend = tokenizers.Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _wrap(backend)


def endless():
    """Without any token that could end a text."""
    backend = tokenizers.Tokenizer(models.WordLevel({"<unk>": 0, "a": 1}, unk_token="<unk>"))
    return _wrap(backend, pad_token="<unk>")


def word_ends():
    """Like GPT-1's: a token says whether a space follows."""
    pieces = ["<unk>", "</s>", *LETTERS, *(f"{letter}</w>" for letter in LETTERS)]
    ids = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(ids, [], end_of_word_suffix="</w>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.BPEDecoder()
    return _wrap(backend)


def prefix_space():
    """Byte-level, but it puts a space before a text and lowers its case."""
    tokenizer = vocabularies.byte_level()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


def slow():
    """ByT5's, which is written in Python."""
    return transformers.ByT5Tokenizer(extra_ids=2)


class Writer:
    """A model that wants to write a text in the longest tokens, and then to end."""

    def __init__(self, tokenizer, text, eos):
        self.text, self.eos, self.vocab_size = text, eos, len(tokenizer)
        self.pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]

    def start(self, prompts):
        self.written = ""
        return self._logits()

    def advance(self, tokens, parents):
        self.written += self.pieces[tokens[0]]
        return self._logits()

    def _logits(self):
        rest = self.text.removeprefix(self.written) if self.text.startswith(self.written) else ""
        logits = [
            20 + len(piece) if piece and rest.startswith(piece) else 0 for piece in self.pieces
        ]
        logits[self.eos] = 10
        return np.array([logits], np.float32)


def written(tokenizer, text, **grammar):
    """Return what a model that wants this text gets to write."""
    model = Writer(tokenizer, text, tokenizer.eos_token_id)
    options = {"max_new_tokens": 60, "temperature": 0}
    [[result]] = hf.complete(model, tokenizer, "a", **options, **grammar)
    return result


def walks(tokenizer, *, new_turn=False, count=12, bias=None, **grammar):
    """Return the texts that end, of some seeded random walks through a grammar's masks."""

    def flat(rows):
        return np.zeros((len(rows), len(tokenizer) + 3), np.float32)

    tokenizer.chat_template = "{{ messages[0].content }}"
    options = {"seed": 0, "num_return_sequences": count, "max_new_tokens": 80, "logit_bias": bias}
    [results] = hf.complete(flat, tokenizer, "a", chat=new_turn, **options, **grammar)
    ended = [result for result in results if result.finish_reason == "eos"]
    assert ended
    return ended
