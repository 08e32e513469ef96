"""A call on text, turned into the arguments of the decoding loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydecode.config import SamplingConfig
from pydecode.hf._breakers import resolve
from pydecode.hf._detokenize import Detokenizer
from pydecode.hf._prompts import encode_prompt, encode_words
from pydecode.hf._settings import ModelDefaults
from pydecode.hf._thinking import MARKERS, with_markers
from pydecode.hf._token_bytes import TokenBytes
from pydecode.hf.model import Model

StopFn = Callable[[int, list[int]], bool]


class Request:
    """The loop's `model`, `prompts`, `config` and `options`, and each prompt's detokenizer."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: list[Any],
        config: Any,
        *,
        max_new_tokens: int | Sequence[int] | None,
        stop: Any,
        chat: bool,
        chat_template_kwargs: Mapping[str, Any] | None,
        skip_special_tokens: bool,
        options: Mapping[str, Any],
    ) -> None:
        if isinstance(model, Model):
            model = model._architecture.model
        self.model = Model(model)
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise TypeError(
                f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}."
            )
        encoded = [
            encode_prompt(tokenizer, prompt, chat=chat, template_options=chat_template_kwargs or {})
            for prompt in prompts
        ]
        self.prompts = [prompt.ids for prompt in encoded]
        decoder_prompts = self.model.decoder_prompts(self.prompts)

        self.defaults = defaults = ModelDefaults(model, tokenizer)
        read_here = (*MARKERS, "dry_sequence_breakers")
        self.options = {name: value for name, value in options.items() if name not in read_here}
        vocab_size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)

        def finished(row: Any) -> Any:
            if isinstance(row, list | tuple):
                return [finished(SamplingConfig() if item is None else item) for item in row]
            if not isinstance(row, SamplingConfig):
                return row  # the loop's to refuse
            if "dry_sequence_breakers" in options:
                row = row.replace(dry_sequence_breakers=options["dry_sequence_breakers"])
            row = resolve(row, tokenizer, vocab_size=vocab_size)
            return defaults.with_eos(with_markers(row, tokenizer, options))

        self.config = finished(defaults.config(options) if config is None else config)
        if config is None:
            self.options |= defaults.beam_options(options)
        if (words := self.options.pop("force_words", None)) is not None:
            ids = self.options.get("force_words_ids")
            self.options["force_words_ids"] = [
                *(() if ids is None else ids),
                *encode_words(tokenizer, words),
            ]
        if max_new_tokens is None:
            histories = decoder_prompts or self.prompts
            max_new_tokens = [defaults.max_new_tokens(len(history)) for history in histories]
        self.options["max_new_tokens"] = max_new_tokens

        if "stop_strings" in self.options:  # the name in transformers
            if stop is not None:
                raise TypeError("stop and stop_strings are one argument: pass only one.")
            stop = self.options.pop("stop_strings")
        strings, sequences = _split_stops(defaults.stop_strings if stop is None else stop)
        token_bytes = TokenBytes(tokenizer)
        self.detokenizers = []
        for prompt in encoded:
            continues = prompt.continues and decoder_prompts is None
            lead = token_bytes.last_plain(prompt.ids, len(prompt.ids)) if continues else None
            self.detokenizers.append(
                Detokenizer(token_bytes, lead, strings, skip_special_tokens=skip_special_tokens)
            )
        if sequences:
            self.options["stop"] = sequences
        if strings:
            self.options["stop_fn"] = _stop_fn(self.detokenizers, options.get("stop_fn"))


def _split_stops(stop: Any) -> tuple[list[str], list[Any]]:
    """Separate the stop strings from the token sequences."""
    if not isinstance(stop, Iterable):
        raise TypeError(f"stop must be a string or a list of strings, got {stop!r}.")
    stops = [stop] if isinstance(stop, str) else list(stop)
    strings = [item for item in stops if isinstance(item, str)]
    if "" in strings:
        raise ValueError("a stop string must not be empty: it would match at once.")
    return strings, [item for item in stops if not isinstance(item, str)]


def _stop_fn(detokenizers: list[Detokenizer], callers: StopFn | None) -> StopFn:
    def stops(prompt: int, tokens: list[int]) -> bool:
        if callers is not None and callers(prompt, tokens):
            return True
        return detokenizers[prompt].ends_at_stop(tokens)

    return stops
