"""Small tokenizers of the common families, built in memory."""

import tokenizers
import transformers

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<turn>"]
WORDS = ["Hello", " world", " the", "EN", "D!", " cat", "  ", "é"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}:{{ message.content }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>{{ speaker | default('assistant') }}:"
    "{% endif %}"
)


def byte_level():
    """Like GPT-2's and Qwen's. Some tokens start or end in the middle of a character."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def spell(text):
        return splitter.pre_tokenize_str(text)[0][0]

    straddling = [spell("!😀")[:3], spell("😀😀")[2:6], spell("😀")[2:], spell("\ufffd")]
    pieces = [*sorted(splitter.alphabet()), *map(spell, WORDS), *straddling]
    backend = _backend(pieces)
    backend.pre_tokenizer = splitter
    backend.decoder = tokenizers.decoders.ByteLevel()
    return _wrap(backend)


def sentencepiece():
    """Like Llama 2's: spaces are part of words, the first is dropped, and bytes fill the gaps."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces += [word.replace(" ", "▁") for word in [*WORDS, *map(chr, range(32, 127)), "\ufffd"]]
    backend = _backend(pieces, byte_fallback=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return _wrap(backend)


def _backend(pieces, **options):
    scored = [(piece, -1.0) for piece in SPECIAL + pieces]
    return tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unk_id=3, **options))


def _wrap(backend):
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", pad_token="<pad>", eos_token="</s>"
    )
