"""A call on text, turned into requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase as Tokenizer

from pydecode import _calls, _core
from pydecode._engine.request import Request
from pydecode._engine.resolve import Defaults, resolve
from pydecode._inputs.call_options import READERS
from pydecode._inputs.fields import as_ids
from pydecode._inputs.per_row import check_counts, token_rows
from pydecode._inputs.scalars import integer
from pydecode._inputs.spelling import TokenBytes, check_tokenizer
from pydecode._models import AnyModel, ModelPair, check_draft, check_model, is_stepped, read_prompts
from pydecode._rows.settings import Configs
from pydecode.config import SamplingConfig
from pydecode.dialects._libraries import TRANSFORMERS, refuse_lacking
from pydecode.hf._text.detokenize import Detokenizer, TextStream, stop_strings
from pydecode.hf._text.generation_config import named_settings
from pydecode.hf._text.prompts import EncodedPrompt, PromptEncoder, as_batch
from pydecode.hf._text.settings import MARKERS, encode_words, resolve_breakers, with_markers
from pydecode.hf.model import Model, _is_plain

_NGRAM = "encoder_no_repeat_ngram_size"
_BEYOND = [name for name in TRANSFORMERS.lacking if name != "guidance_scale"]


def with_runner_options(model: Any, runner: str | None, cache_mib: float | None) -> AnyModel:
    """Return any model as one that can be decoded, with these options on each of transformers'."""
    if isinstance(model, ModelPair):
        if runner is None and cache_mib is None:
            return model
        expert = with_runner_options(model.expert, runner, cache_mib)
        return model._with_models(expert, with_runner_options(model.amateur, runner, cache_mib))
    if _is_plain(model):
        runner = model._runner if runner is None else runner
        cache_mib = model._cache_mib if cache_mib is None else cache_mib
        model = model._architecture.model
    is_function = callable(model) and not isinstance(model, torch.nn.Module | Tokenizer)
    if not (is_stepped(model) or (is_function and not hasattr(model, "config"))):
        return Model(model, runner=runner, cache_mib=cache_mib)
    if runner is not None or cache_mib is not None:
        raise ValueError(
            "runner and cache_mib have no effect on a model of your own. Leave them out, or give "
            "them to a pydecode.hf.Model inside it."
        )
    return check_model(model)


class TextModel:
    """A `model`, its tokenizer, and the `defaults` that they and an entry point give.

    `lead` is the transformers model that those come from, as a `Model`, if there is one.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        runner: str | None = None,
        cache_mib: float | None = None,
        draft: Any = None,
        **entry_point: Any,
    ) -> None:
        self.model = with_runner_options(model, runner, cache_mib)
        lead: Any = self.model
        self.draft = check_draft(
            Model(draft) if isinstance(draft, torch.nn.Module) and not is_stepped(draft) else draft
        )
        while isinstance(lead, ModelPair):
            lead = lead.expert
        self.lead = lead if isinstance(lead, Model) else None
        self.context = getattr(self.model, "context_length", None)
        self.tokenizer = check_tokenizer(tokenizer)
        self._token_bytes = TokenBytes(tokenizer)
        self._vocab = getattr(lead, "vocab_size", None)
        if self.lead is not None:
            lead = self.lead._architecture.model
            own_size = getattr(lead.config.get_text_config(decoder=True), "vocab_size", None)
            self._vocab = getattr(lead.get_output_embeddings(), "out_features", own_size)
        self._stored = stored = named_settings(lead)
        # The two often know different EOS ids.
        eos = self._with_logits(as_ids(stored.get("eos_token_id")) + as_ids(tokenizer.eos_token_id))
        for name in {"eos_token_id", "suppress_tokens", "begin_suppress_tokens"} & stored.keys():
            stored[name] = self._with_logits(as_ids(stored[name]))
        if "bad_words_ids" in stored:  # transformers never bans an EOS id in this way
            alone = [[token] for token in stored.get("eos_token_id", ())]
            stored["bad_words_ids"] = [ids for ids in stored["bad_words_ids"] if ids not in alone]
        for name in () if eos else ("min_length", "min_new_tokens"):
            stored.pop(name, None)
        self.defaults = Defaults(stored=stored, eos=eos, **entry_point)

    def _with_logits(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Drop the ids that a model cannot give, which transformers passes over too."""
        return tuple(token for token in ids if 0 <= token < (self._vocab or _core.MAX_VOCAB))

    def give_default(self, name: str, value: Any) -> None:
        """Go on as if the model's generation config had this setting, unless it has its own."""
        self._stored.setdefault(name, value)

    def encoder(self, chat: bool, options: Any) -> PromptEncoder:
        """Return what tokenises the prompts of a call."""
        return PromptEncoder(self.tokenizer, chat, options, context=self.context)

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
        config = resolve_breakers(config, self.tokenizer, vocab_size=self._vocab)
        return with_markers(config, self.tokenizer, keywords)

    def requests(
        self,
        encoded: Sequence[EncodedPrompt],
        config: Configs = None,
        *,
        stop: Any = None,
        stop_after: Any = None,
        skip_special_tokens: bool = True,
        decoder_start_token_id: Any = None,
        force_words: Any = None,
        negative_prompt: Any = None,
        **keywords: Any,
    ) -> list[Request]:
        """Return the requests of a call. `complete` describes the keywords."""
        if "stop_strings" in keywords:  # the name in transformers
            if stop is not None:
                raise TypeError("stop and stop_strings are one argument: pass only one.")
            stop = keywords.pop("stop_strings")
        stops = self.stops(stop)
        strings = stop_strings(item for item in stops if isinstance(item, str))
        after = integer("stop_after", stop_after or 0, 0, _core.MAX_HISTORY)
        if after and not strings:
            raise ValueError("stop_after has no effect without a stop string. Leave it out.")
        # The call may switch off what the model has and a config cannot hold.
        beyond = {name: keywords.pop(name) for name in _BEYOND if name in keywords}
        stored = {k: v for k, v in self._stored.items() if k not in (*beyond, _NGRAM)}
        ngram = beyond.pop(_NGRAM, self.defaults.own(config).get(_NGRAM)) or 0
        refuse_lacking(beyond, "the call", "Leave it out")
        if force_words is not None:
            if (ids := keywords.get("force_words_ids")) is None:
                ids = self.defaults.own(config).get("force_words_ids", ())
            keywords["force_words_ids"] = [*ids, *encode_words(self.tokenizer, force_words)]

        rows = token_rows("prompts", [one.ids for one in encoded])
        if negative_prompt is not None:
            keywords["negative_prompt"] = _negatives(negative_prompt, encoded)
        starts = None
        if self.lead is not None:
            starts = self.lead._architecture.read_starts(decoder_start_token_id, len(rows))
        elif decoder_start_token_id is not None:
            raise ValueError("decoder_start_token_id is for a transformers model. Leave it out.")
        prompts = read_prompts(self.model, rows, starts)
        reader = partial(Detokenizer, stop_after=after, skip_special_tokens=skip_special_tokens)
        for index, (ids, continues, _, template) in enumerate(encoded):
            follows = continues and prompts[index].start is None
            lead = self._token_bytes.last_plain(ids, len(ids)) if follows else None
            own = reader(self._token_bytes, lead, strings)
            prompts[index] = replace(
                prompts[index], reader=own, new_turn=lead is None, chat_template=template
            )
        defaults = replace(
            self.defaults, stored=stored, to_tokens=partial(self.to_tokens, keywords=keywords)
        )
        rest = {k: v for k, v in keywords.items() if k not in (*MARKERS, "dry_sequence_breakers")}
        sequences = [item for item in stops if not isinstance(item, str)]
        requests = resolve(
            prompts, config, defaults, stop=sequences, tokenizer=self.tokenizer, **rest
        )
        size = integer(_NGRAM, ngram, 0, _core.MAX_HISTORY)
        return (
            [replace(one, encoder_no_repeat_ngram_size=size) for one in requests]
            if size
            else requests
        )

    def pieces(self, request: Request, *, read_by_user: bool = True) -> Iterator[str]:
        """Decode a request of one sample, and yield its text as it becomes certain."""
        assert isinstance(request.prompt.reader, Detokenizer)
        text = TextStream(request.prompt.reader)
        events = _calls.events(self.model, [request], draft=self.draft, read_by_user=read_by_user)
        for event in events:
            if event.finish_reason != "eos" and (piece := text.push(event.token)):
                yield piece
        if piece := text.finish():
            yield piece


def _negatives(given: Any, encoded: Sequence[EncodedPrompt]) -> list[list[int]]:
    """Return the ids of one negative prompt, or of one for each, read as each prompt was."""
    contents = as_batch(given) if isinstance(given, list | tuple) else [given]
    contents = list(map(READERS["negative_prompt"], contents))
    contents *= len(encoded) if len(contents) == 1 else 1
    check_counts({"negative_prompt": len(contents)}, len(encoded))
    return [
        one.encode_negative(content).ids for one, content in zip(encoded, contents, strict=True)
    ]
