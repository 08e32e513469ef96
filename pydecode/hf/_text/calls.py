"""A call on text, turned into requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydecode._engine import scheduler
from pydecode._engine.request import Request
from pydecode._engine.resolve import Defaults, resolve
from pydecode._engine.runner import read_prompts
from pydecode._inputs.fields import as_ids
from pydecode._inputs.per_row import token_rows
from pydecode._inputs.spelling import TokenBytes, check_tokenizer
from pydecode._rows.settings import Configs
from pydecode.config import SamplingConfig
from pydecode.hf._text.detokenize import Detokenizer, TextStream
from pydecode.hf._text.prompts import EncodedPrompt
from pydecode.hf._text.settings import MARKERS, encode_words, resolve_breakers, with_markers
from pydecode.hf.model import Model


class TextModel:
    """A model's `runner`, its tokenizer, and the `defaults` that they and an entry point give."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        runner: str | None = None,
        cache_mib: float | None = None,
        **entry_point: Any,
    ) -> None:
        if isinstance(model, Model):
            runner = model._runner if runner is None else runner
            cache_mib = model._cache_mib if cache_mib is None else cache_mib
            model = model._architecture.model
        self.model, self.runner = model, Model(model, runner=runner, cache_mib=cache_mib)
        self.tokenizer = check_tokenizer(tokenizer)
        self._token_bytes = TokenBytes(tokenizer)
        config = model.generation_config.to_diff_dict()
        self._stored = {name: value for name, value in config.items() if value is not None}
        # The two often know different EOS ids.
        eos = as_ids(self._stored.get("eos_token_id")) + as_ids(tokenizer.eos_token_id)
        self.defaults = Defaults(stored=self._stored, eos=eos, **entry_point)

    def stops(self, stop: Any) -> list[Any]:
        """Return a call's stop strings and token sequences, or else the model's."""
        stop = self._stored.get("stop_strings", ()) if stop is None else stop
        if not isinstance(stop, Iterable):
            raise TypeError(f"stop must be a string or a list of strings, got {stop!r}.")
        return [stop] if isinstance(stop, str) else list(stop)

    def to_tokens(self, config: SamplingConfig, keywords: Mapping[str, Any]) -> SamplingConfig:
        """Turn the settings that are text into tokens: a config's, and the call's over them."""
        if "dry_sequence_breakers" in keywords:
            config = config.replace(dry_sequence_breakers=keywords["dry_sequence_breakers"])
        vocab_size = getattr(self.model.config.get_text_config(decoder=True), "vocab_size", None)
        config = resolve_breakers(config, self.tokenizer, vocab_size=vocab_size)
        return with_markers(config, self.tokenizer, keywords)

    def requests(
        self,
        encoded: Sequence[EncodedPrompt],
        config: Configs = None,
        *,
        stop: Any = None,
        skip_special_tokens: bool = True,
        force_words: Any = None,
        **keywords: Any,
    ) -> list[Request]:
        """Return the requests of a call. `complete` describes the keywords."""
        if "stop_strings" in keywords:  # the name in transformers
            if stop is not None:
                raise TypeError("stop and stop_strings are one argument: pass only one.")
            stop = keywords.pop("stop_strings")
        stops = self.stops(stop)
        strings = [item for item in stops if isinstance(item, str)]
        if "" in strings:
            raise ValueError("a stop string must not be empty: it would match at once.")
        if force_words is not None:
            if (ids := keywords.get("force_words_ids")) is None:
                ids = self.defaults.own(config).get("force_words_ids", ())
            keywords["force_words_ids"] = [*ids, *encode_words(self.tokenizer, force_words)]

        prompts = read_prompts(self.runner, token_rows("prompts", [one.ids for one in encoded]))
        reader = partial(Detokenizer, self._token_bytes, skip_special_tokens=skip_special_tokens)
        for index, (ids, continues) in enumerate(encoded):
            follows = continues and prompts[index].start is None
            lead = self._token_bytes.last_plain(ids, len(ids)) if follows else None
            prompts[index] = replace(prompts[index], reader=reader(lead, strings))
        defaults = replace(self.defaults, to_tokens=lambda one: self.to_tokens(one, keywords))
        rest = {k: v for k, v in keywords.items() if k not in (*MARKERS, "dry_sequence_breakers")}
        sequences = [item for item in stops if not isinstance(item, str)]
        return resolve(prompts, config, defaults, stop=sequences, **rest)

    def pieces(self, request: Request) -> Iterator[str]:
        """Decode a request of one sample, and yield its text as it becomes certain."""
        assert isinstance(request.prompt.reader, Detokenizer)
        text = TextStream(request.prompt.reader)
        for event in scheduler.events(self.runner, [request]):
            if event.finish_reason != "eos" and (piece := text.push(event.token)):
                yield piece
        if piece := text.finish():
            yield piece
