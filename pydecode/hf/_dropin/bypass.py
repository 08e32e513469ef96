"""A call of ``generate()`` as requests for the scheduler, if they can express it exactly.

This is for a caller that wants only each prompt's tokens, as the harness model does. It goes by
lists of what is known to be safe, so an option that is new to pydecode reaches the stand-in, which
applies it or refuses it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from pydecode._engine.request import Prompt, Request
from pydecode._engine.runner import Runner
from pydecode._models import open_runner
from pydecode._rows.settings import FIELDS
from pydecode.hf import _internals
from pydecode.hf._dropin import routing
from pydecode.hf._dropin.call import StandInCall
from pydecode.hf._dropin.chain import as_greedy, build_chain
from pydecode.hf._dropin.extras import STOCK_FIELDS, Extras
from pydecode.hf._dropin.padded_prompts import PaddedPrompts
from pydecode.hf._dropin.translation import TranslationContext
from pydecode.hf._model import obstacles, support
from pydecode.hf._model.architecture import output_layer
from pydecode.hf._model.route import Route
from pydecode.hf._model.twin_obstacles import is_stock_code
from pydecode.hf.model import Model

# The fields of a generation config that may have any value.
_FREE_FIELDS = {
    # These become logits processors, which must then all translate.
    *FIELDS,
    "sequence_bias",
    # These are read here.
    *("do_sample", "max_new_tokens", "decoder_start_token_id", "bos_token_id"),
    # These change nothing, beside `max_new_tokens` and with one beam.
    *("max_length", "length_penalty", "early_stopping"),
    *("transformers_version", "_from_model_config"),
}
# Any other must be None or False, or have this value.
_NEUTRAL_VALUES = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}


def as_requests(
    route: Route,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    options: Mapping[str, Any],
    implied: Mapping[str, object],
) -> list[Request] | None:
    """Return a request for each prompt, or None if the call needs the stand-in.

    On `runner_of(route)`, they get the tokens that `generate_with` gives with these `options` and
    `implied` keywords. The options must say `do_sample` and `max_new_tokens`.
    """
    # Without a mask, transformers would guess one from the pad id.
    if attention_mask is None or not _runs_as_in_stand_in(route):
        return None
    model = route.original.inner
    stock_options = dict(options)
    tokenizer = stock_options.pop("tokenizer", None)
    extras = Extras(model, (), stock_options, reserved=(), implied={**implied, "runner": route})
    if extras.runner is not route or extras.penalize_padding:
        return None
    config = _generation_config(model, stock_options)
    if config is None:
        return None

    call = StandInCall(model, extras, tokenizer)
    if route.original.is_encoder_decoder:
        start = _decoder_start(config)
        if start is None or not obstacles.is_padded_on_the_left(attention_mask.flip(1)):
            return None
        padded = PaddedPrompts(torch.full((len(input_ids), 1), start, device="cpu"), None)
        prompts = [
            dataclasses.replace(prompt, is_start_given=True)
            for prompt in padded.unpadded(input_ids, attention_mask)
        ]
    else:
        if not obstacles.is_padded_on_the_left(attention_mask):
            return None
        padded = PaddedPrompts(input_ids, attention_mask)
        prompts = padded.unpadded(None, None)
    config.max_length = padded.width + config.max_new_tokens
    if not _lengths_fit(route, config, padded.width, input_ids.shape[1]):
        return None
    return _translated(call, config, padded, prompts)


def runner_of(route: Route) -> Runner[Any]:
    """Return a runner for requests that `as_requests` gave. It may serve several calls in turn."""
    return open_runner(_ModelOnRoute(route))


class _ModelOnRoute(Model):
    """A model that keeps one route, and so makes its twin only once for all batches."""

    def __init__(self, route: Route) -> None:
        super().__init__(route.original.model)
        self._kept_route = route

    def _route(self) -> Route:
        return self._kept_route


def _runs_as_in_stand_in(route: Route) -> bool:
    """Say whether a runner does all that the model's own ``generate()`` would, and as fast."""
    model = route.original.inner
    has_stock_generate = (
        model is route.original.model  # no wrapper is around it
        and "generate" not in vars(model)  # which a patch's defaults would be in
        and getattr(type(model), "generate", None) is GenerationMixin.generate
        and is_stock_code(GenerationMixin.generate)
        and not _internals.has_own_loop(model)
    )
    if not has_stock_generate or _internals.syncs_gpus(model, {}):
        return False
    if model.training or support.is_watched(model):
        return False
    if not _internals.has_stock_input_preparation(model):
        return False
    # Other models may not be padded.
    return route.is_packed or support.row_independence(model) is support.RowIndependence.FULL


def _generation_config(model: Any, stock_options: Mapping[str, object]) -> GenerationConfig | None:
    """Return the call's generation config, unless it or the model's asks for more than settings."""
    if not stock_options.keys() <= STOCK_FIELDS:
        return None
    config: GenerationConfig = _internals.generation_config(model, stock_options)
    of_model = model.generation_config.to_diff_dict().keys() & STOCK_FIELDS
    for name in (stock_options.keys() | of_model) - _FREE_FIELDS:
        value = getattr(config, name)
        if name in _NEUTRAL_VALUES:
            if value != _NEUTRAL_VALUES[name]:
                return None
        elif value is not None and value is not False:
            return None
    return config


def _decoder_start(config: GenerationConfig) -> int | None:
    """Return the token that a decoder starts from, if there is one for all prompts."""
    start = config.decoder_start_token_id
    if start is None:
        start = config.bos_token_id
    return start if isinstance(start, int) else None


def _lengths_fit(
    route: Route, config: GenerationConfig, history_length: int, input_length: int
) -> bool:
    """Say whether no limit is crossed. Past one, transformers warns, raises or just goes on."""
    context = route.original.context_length
    if context is not None and max(input_length, config.max_length) > context:
        return False
    min_length = max(config.min_length or 0, history_length + (config.min_new_tokens or 0))
    return bool(min_length <= config.max_length and config.max_new_tokens > 0)


def _translated(
    call: StandInCall, config: GenerationConfig, padded: PaddedPrompts, prompts: list[Prompt]
) -> list[Request] | None:
    """Return requests with the call's settings, unless some processor has to run in Python."""
    vocab = getattr(output_layer(call.model), "out_features", None)
    if vocab is None:
        return None
    routing.warn_if_untested()
    config = call.without_extras(config)
    processors = _internals.logits_processors(call.model, config, padded.width)
    _, eos_ids = _internals.special_ids(config)
    all_eos = [] if eos_ids is None else eos_ids.tolist()
    limit = np.array(config.max_new_tokens)
    context = TranslationContext(
        prompts=padded,
        requests=call.requests(prompts, config, limit, has_eos=bool(all_eos)),
        vocab=vocab,
        all_eos=all_eos,
        do_sample=call.do_sample,
        penalize_padding=False,
    )
    chain = build_chain(processors, call, context)
    if chain.in_python is not None:
        return None
    # The chain's prompts hold only the history, without what an encoder reads.
    requests = [
        dataclasses.replace(request, prompt=prompt)
        for request, prompt in zip(chain.in_core.requests, prompts, strict=True)
    ]
    return requests if call.do_sample else as_greedy(requests)
