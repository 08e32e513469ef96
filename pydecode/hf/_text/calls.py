"""A call on text, turned into requests."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from pydecode import _calls, _core
from pydecode._engine.endings import Endings
from pydecode._engine.request import Prompt, Request
from pydecode._engine.resolve import Defaults, cannot_stream, resolve
from pydecode._inputs.arrays import Array
from pydecode._inputs.call_options import OPTIONS
from pydecode._inputs.fields import as_ids
from pydecode._inputs.per_row import check_counts, token_rows
from pydecode._inputs.spelling import TokenBytes
from pydecode._inputs.tokenizer import check_tokenizer
from pydecode._models import (
    SELF,
    AnyModel,
    Draft,
    ModelPair,
    check_draft,
    check_model,
    is_stepped,
    read_prompts,
)
from pydecode._rows.settings import Configs
from pydecode.config import SamplingConfig
from pydecode.dialects._libraries import TRANSFORMERS, refuse_lacking
from pydecode.hf._model.architecture import output_layer
from pydecode.hf._model.auto_draft import self_draft_notice
from pydecode.hf._text.detokenize import Detokenizer, TextStream, stop_strings
from pydecode.hf._text.generation_config import named_settings
from pydecode.hf._text.joining import Ids
from pydecode.hf._text.pairs import as_batch_with_ids
from pydecode.hf._text.prompts import Content, EncodedPrompt, PromptEncoder, as_batch
from pydecode.hf._text.settings import MARKERS, encode_words, resolve_breakers, with_markers
from pydecode.hf.model import Model, _is_plain
from pydecode.results import Token

_ENCODER_NGRAM = "encoder_no_repeat_ngram_size"
# Settings of transformers that no config can hold. `resolve` sees to the guidance.
_NOT_IN_A_CONFIG = [name for name in TRANSFORMERS.lacking if name != "guidance_scale"]
# `TextModel.to_tokens` writes these keywords into the config, as token ids.
_TEXT_SETTINGS = (*MARKERS, "dry_sequence_breakers")


def with_runner_options(model: Any, runner: str | None, cache_mib: float | None) -> AnyModel:
    """Return any model as one that can be decoded, with these options on each of transformers'."""
    has_options = runner is not None or cache_mib is not None
    if isinstance(model, ModelPair):
        if not has_options:
            return model
        expert = with_runner_options(model.expert, runner, cache_mib)
        amateur = with_runner_options(model.amateur, runner, cache_mib)
        return model._with_models(expert, amateur)
    if _is_plain(model):  # made anew, with the call's options over its own
        runner = model._runner if runner is None else runner
        cache_mib = model._cache_mib if cache_mib is None else cache_mib
        model = model._architecture.model
    if not (is_stepped(model) or _is_model_function(model)):
        return Model(model, runner=runner, cache_mib=cache_mib)
    if has_options:
        raise ValueError(
            "runner and cache_mib have no effect on a model of your own. Leave them out, or give "
            "them to a pydecode.hf.Model inside it."
        )
    return check_model(model)


def as_draft(draft: object) -> Draft:
    """Return a call's `draft` in a form that the engine takes."""
    if isinstance(draft, torch.nn.Module) and not is_stepped(draft):
        draft = Model(draft)
    return check_draft(draft)


def _is_model_function(model: object) -> bool:
    """Tell a user's function of token ids from the objects of transformers that can be called."""
    is_of_transformers = isinstance(model, torch.nn.Module | PreTrainedTokenizerBase)
    return callable(model) and not is_of_transformers and not hasattr(model, "config")


class TextModel:
    """A model with its tokenizer, which turns a call on text into requests.

    `seed` and `forgiving` are an entry point's, as `Defaults` describes them.

    Attributes
    ----------
    model, draft
        In the forms that the engine takes.
    lead : Model or None
        The transformers model that settings come from, if there is one: of a pair, the expert.
    context : int or None
        The most tokens that the model can read.
    defaults : Defaults
        What the model and the tokenizer give a call that is silent.
    """

    def __init__(
        self,
        model: object,
        tokenizer: object,
        runner: str | None = None,
        cache_mib: float | None = None,
        draft: object = None,
        *,
        seed: int | None = None,
        forgiving: bool = False,
    ) -> None:
        self.model = with_runner_options(model, runner, cache_mib)
        self.draft = as_draft(draft)
        self.context: int | None = getattr(self.model, "context_length", None)
        self.tokenizer = check_tokenizer(tokenizer)
        self._token_bytes = TokenBytes(self.tokenizer)

        expert = self.model
        while isinstance(expert, ModelPair):
            expert = expert.expert
        self.lead = expert if isinstance(expert, Model) else None
        self._num_logits = _num_logits(expert)
        self._generation_config = named_settings(
            expert if self.lead is None else self.lead._architecture.model
        )
        # The model and the tokenizer often know different EOS ids.
        eos_of_model = as_ids(self._generation_config.get("eos_token_id"))
        eos = self._with_logits(eos_of_model + as_ids(self.tokenizer.eos_token_id))
        self._drop_idle_settings(has_eos=bool(eos))
        self.defaults = Defaults(
            stored=self._generation_config, eos=eos, seed=seed, forgiving=forgiving
        )

    def draft_where_it_pays(self, most_steps: float) -> str | None:
        """Turn on the self-draft if a command should, and then return the line that says so."""
        if not isinstance(self.model, Model):
            return None
        notice = self_draft_notice(self.model._route(), most_steps)
        if notice is not None:
            self.draft = SELF
        return notice

    def _with_logits(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Drop the ids that the model cannot give."""
        return tuple(token for token in ids if 0 <= token < (self._num_logits or _core.MAX_VOCAB))

    def _drop_idle_settings(self, *, has_eos: bool) -> None:
        """Take out of the generation config what transformers would pass over."""
        settings = self._generation_config
        for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
            if name in settings:
                settings[name] = self._with_logits(as_ids(settings[name]))
        if "bad_words_ids" in settings:  # it never bans an EOS id in this way
            lone_eos = [[token] for token in settings.get("eos_token_id", ())]
            words = settings["bad_words_ids"]
            settings["bad_words_ids"] = [word for word in words if word not in lone_eos]
        if not has_eos:  # a least length only holds back the EOS ids
            settings.pop("min_length", None)
            settings.pop("min_new_tokens", None)

    def give_default(self, name: str, value: object) -> None:
        """Go on as if the model's generation config had this setting, unless it has its own."""
        self._generation_config.setdefault(name, value)

    def encoder(self, chat: bool, template_kwargs: Mapping[str, Any] | None) -> PromptEncoder:
        """Return what tokenises the prompts of a call."""
        return PromptEncoder(self.tokenizer, chat, template_kwargs, context=self.context)

    def stops(self, stop: object) -> list[Any]:
        """Return a call's stop strings and token sequences, or else the model's."""
        if stop is None:
            stop = self._generation_config.get("stop_strings", ())
        if not isinstance(stop, Iterable):
            raise TypeError(f"stop must be a string or a list of strings, got {stop!r}.")
        return [stop] if isinstance(stop, str) else list(stop)

    def to_tokens(self, config: SamplingConfig, keywords: Mapping[str, Any]) -> SamplingConfig:
        """Turn the settings that are text into tokens: a config's, and the call's over them."""
        if "dry_sequence_breakers" in keywords:
            config = config.replace(dry_sequence_breakers=keywords["dry_sequence_breakers"])
        config = resolve_breakers(config, self.tokenizer, vocab_size=self._num_logits)
        return with_markers(config, self.tokenizer, keywords)

    def requests_to_complete(
        self,
        prompts: Content | Iterable[Content],
        config: Configs = None,
        *,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> list[Request]:
        """Return the requests of a call of `complete`."""
        encoder = self.encoder(chat, chat_template_kwargs)
        encoded = [
            _encoded(encoder, prompt, f"prompt {index}")
            for index, prompt in enumerate(as_batch_with_ids(prompts))
        ]
        return self.requests(encoded, config, **keywords)

    def request_to_stream(
        self,
        prompt: Content,
        config: SamplingConfig | None = None,
        *,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> Request:
        """Return the request of a call of `stream_text`."""
        prompts = as_batch_with_ids(prompt)
        if len(prompts) != 1:
            raise ValueError(f"stream_text takes one prompt, got {len(prompts)}. Use complete.")
        num_samples = keywords.get("num_return_sequences", 1)
        if num_samples != 1:
            raise ValueError(
                f"num_return_sequences must be 1 in a stream, got {num_samples}. Use complete."
            )
        encoded = _encoded(self.encoder(chat, chat_template_kwargs), prompts[0], "the prompt")
        [request] = self.requests([encoded], config, **keywords)
        if request.beams:
            raise cannot_stream("stream_text", "Use complete", request.beams)
        return request

    def requests(
        self, encoded: Sequence[EncodedPrompt], config: Configs = None, **keywords: Any
    ) -> list[Request]:
        """Return the requests of a call. `complete` describes the keywords.

        The options that need the tokenizer are taken out of `keywords` here, or turned into token
        ids. `resolve` gets the rest.
        """
        model_settings = self.defaults.model_settings(config)
        stop_texts, stop_after = self._take_stop_strings(keywords)
        generation_config, ngram_size = self._take_stock_settings(keywords, model_settings)
        self._encode_forced_words(keywords, model_settings)
        rows = token_rows("prompts", [prompt.ids for prompt in encoded])
        if keywords.get("negative_prompt") is not None:
            keywords["negative_prompt"] = _negative_ids(keywords["negative_prompt"], encoded)
        starts = self._decoder_starts(keywords.pop("decoder_start_token_id", None), len(rows))
        skip_special_tokens = keywords.pop("skip_special_tokens", True)
        prompts = [
            self._with_reader(prompt, text, stop_texts, stop_after, skip_special_tokens)
            for prompt, text in zip(read_prompts(self.model, rows, starts), encoded, strict=True)
        ]

        defaults = dataclasses.replace(
            self.defaults,
            stored=generation_config,
            to_tokens=functools.partial(self.to_tokens, keywords=keywords),
        )
        rest = {name: value for name, value in keywords.items() if name not in _TEXT_SETTINGS}
        requests = resolve(prompts, config, defaults, tokenizer=self.tokenizer, **rest)
        if not ngram_size:
            return requests
        return [
            dataclasses.replace(request, encoder_no_repeat_ngram_size=ngram_size)
            for request in requests
        ]

    def _take_stop_strings(self, keywords: dict[str, Any]) -> tuple[Endings, int]:
        """Return a call's stop strings and `stop_after`. Leave its token sequences in `stop`."""
        stop = keywords.get("stop")
        if "stop_strings" in keywords:  # the name in transformers
            if stop is not None:
                raise TypeError("stop and stop_strings are one argument: pass only one.")
            stop = keywords.pop("stop_strings")
        stops = self.stops(stop)
        keywords["stop"] = [item for item in stops if not isinstance(item, str)]
        strings = stop_strings(item for item in stops if isinstance(item, str))
        stop_after = OPTIONS["stop_after"].check(keywords.pop("stop_after", None) or 0)
        if stop_after and not strings:
            raise ValueError("stop_after has no effect without a stop string. Leave it out.")
        return strings, stop_after

    def _take_stock_settings(
        self, keywords: dict[str, Any], model_settings: Mapping[str, Any]
    ) -> tuple[dict[str, Any], int]:
        """Take those of `_NOT_IN_A_CONFIG`. A call may pass them to switch off the model's.

        Return the generation config without them, and the size of the encoder's banned n-grams,
        which is the only one of them that can be on.
        """
        of_call = {name: keywords.pop(name) for name in _NOT_IN_A_CONFIG if name in keywords}
        generation_config = {
            name: value
            for name, value in self._generation_config.items()
            if name not in of_call and name != _ENCODER_NGRAM
        }
        ngram_size = of_call.pop(_ENCODER_NGRAM, model_settings.get(_ENCODER_NGRAM))
        refuse_lacking(of_call, "the call", "Leave it out")
        return generation_config, OPTIONS[_ENCODER_NGRAM].check(ngram_size or 0)

    def _encode_forced_words(
        self, keywords: dict[str, Any], model_settings: Mapping[str, Any]
    ) -> None:
        """Add `force_words` to the call's `force_words_ids`, or else to the model's."""
        words = keywords.pop("force_words", None)
        if words is None:
            return
        ids = keywords.get("force_words_ids")
        if ids is None:
            ids = model_settings.get("force_words_ids", ())
        keywords["force_words_ids"] = [*ids, *encode_words(self.tokenizer, words)]

    def _decoder_starts(self, decoder_start_token_id: object, count: int) -> Array | None:
        if self.lead is not None:
            return self.lead._architecture.read_starts(decoder_start_token_id, count)
        if decoder_start_token_id is not None:
            raise ValueError("decoder_start_token_id is for a transformers model. Leave it out.")
        return None

    def _with_reader(
        self,
        prompt: Prompt,
        encoded: EncodedPrompt,
        stops: Endings,
        stop_after: int,
        skip_special_tokens: bool,
    ) -> Prompt:
        """Return a prompt that knows how the tokens that follow it read as text."""
        # A token's text can depend on the token before it, unless it opens a new text.
        previous_token = None
        if encoded.continues and prompt.start is None:
            previous_token = self._token_bytes.last_plain(encoded.ids, len(encoded.ids))
        reader = Detokenizer(
            self._token_bytes,
            previous_token,
            stops,
            stop_after=stop_after,
            skip_special_tokens=skip_special_tokens,
        )
        return dataclasses.replace(
            prompt, reader=reader, new_turn=previous_token is None, chat_template=encoded.template
        )

    def pieces(self, request: Request, *, read_by_user: bool = True) -> Iterator[str]:
        """Decode a request of one sample, and yield its text as it becomes certain."""
        events = _calls.events(self.model, [request], draft=self.draft, read_by_user=read_by_user)
        return text_pieces(request, events)


def text_pieces(request: Request, events: Iterable[Token]) -> Iterator[str]:
    """Yield the text of a request's one sample, as its tokens make it certain."""
    assert isinstance(request.prompt.reader, Detokenizer)
    stream = TextStream(request.prompt.reader)
    for event in events:
        piece = "" if event.finish_reason == "eos" else stream.push(event.token)
        if piece:
            yield piece
    last_piece = stream.finish()
    if last_piece:
        yield last_piece


def _encoded(encoder: PromptEncoder, prompt: object, name: str) -> EncodedPrompt:
    """Tokenise a text or a conversation. Token ids are continued as they are."""
    if not isinstance(prompt, Ids):
        return encoder.encode(prompt, name)
    if encoder.chat or encoder.options:
        raise ValueError(
            f"{name} is token ids, which take no chat template. Leave out chat and "
            "chat_template_kwargs."
        )
    encode_negative = functools.partial(encoder.encode, name="negative_prompt")
    return EncodedPrompt(prompt.tokens, continues=True, encode_negative=encode_negative)


def _num_logits(model: AnyModel) -> int | None:
    """Return how many logits a model gives, which may not be the number of ids that it reads."""
    if not isinstance(model, Model):
        return getattr(model, "vocab_size", None)
    inner = model._architecture.model
    in_config = getattr(inner.config.get_text_config(decoder=True), "vocab_size", None)
    return getattr(output_layer(inner), "out_features", in_config)


def _negative_ids(negative_prompt: object, encoded: Sequence[EncodedPrompt]) -> list[list[int]]:
    """Return the ids of one negative prompt, or of one for each, read as each prompt was."""
    given = [negative_prompt]
    if isinstance(negative_prompt, list | tuple):  # one conversation, or several prompts
        given = as_batch(negative_prompt)
    contents = [OPTIONS["negative_prompt"].check(content) for content in given]
    if len(contents) == 1:
        contents *= len(encoded)
    check_counts({"negative_prompt": len(contents)}, len(encoded))
    return [
        prompt.encode_negative(content).ids
        for prompt, content in zip(encoded, contents, strict=True)
    ]
