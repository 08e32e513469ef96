"""The options of a call that give each request a constraint, guidance or an end to its loops."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from pydecode._engine.constraints.healing import healing_of
from pydecode._engine.endings import Loops
from pydecode._engine.grammar_binding import AskedGrammar, ReplyBinder
from pydecode._engine.request import Guidance, Request, check_ids, refuse_empty
from pydecode._inputs.arrays import Array
from pydecode._inputs.call_options import GRAMMARS, OPTIONS, one_grammar, switched_on
from pydecode._inputs.per_row import check_counts, flatten, is_scalar, token_rows
from pydecode._inputs.scalars import plain
from pydecode._inputs.tokenizer import Tokenizer, check_tokenizer

_Value = TypeVar("_Value")
# A model's generation config may switch these on. A call switches them off with None.
_OF_THE_MODEL = ("guidance_scale", "token_healing")


def with_methods(
    requests: list[Request], options: Mapping[str, object], model_settings: Mapping[str, Any]
) -> list[Request]:
    """Return the requests under a call's methods, and with its other options in `options`."""
    asked = {name: model_settings.get(name) for name in _OF_THE_MODEL} | dict(options)
    unused = {name: value for name, value in asked.items() if value is not None}
    if not unused:
        return requests
    tokenizer = unused.pop("tokenizer", None)

    grammar_options = {name: unused.pop(name) for name in GRAMMARS if name in unused}
    requests = _with_grammars(requests, grammar_options, tokenizer)

    if OPTIONS["token_healing"].check(unused.pop("token_healing", False)):
        checked_tokenizer = _needed_tokenizer("token_healing", tokenizer)
        requests = [_healed(request, checked_tokenizer) for request in requests]

    loop_sizes = OPTIONS["repetition_detection"].check(unused.pop("repetition_detection", {}))
    if loop_sizes:
        loops = Loops(**loop_sizes)
        requests = [dataclasses.replace(request, loops=loops) for request in requests]

    scale = unused.pop("guidance_scale", None)
    negative_prompt = unused.pop("negative_prompt", None)
    if scale is not None:
        requests = _with_guidance(requests, scale, negative_prompt)
    elif negative_prompt is not None:
        raise ValueError("negative_prompt has no effect without guidance_scale. Try 1.5.")

    others = switched_on({name: OPTIONS[name].check(value) for name, value in unused.items()})
    if others:
        requests = [dataclasses.replace(request, options=others) for request in requests]
    return requests


def _needed_tokenizer(needed_by: str, tokenizer: object) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(f"{needed_by} works on text, so it needs tokenizer= too.")
    return check_tokenizer(tokenizer)


def _one_per_request(name: str, values: Sequence[_Value], count: int) -> Sequence[_Value]:
    check_counts({name: len(values)}, count)
    return values


def _with_grammars(
    requests: list[Request], options: Mapping[str, object], tokenizer: object
) -> list[Request]:
    """Bind each request by its grammar. One that is read as text also learns of its thinking."""
    grammars = _grammar_of_each(options, len(requests))
    names = [grammar.option for grammar in grammars if grammar is not None]
    if not names and all(request.prompt.reader is None for request in requests):
        return requests
    binder = ReplyBinder(_needed_tokenizer(names[0] if names else "text", tokenizer))
    return list(map(binder.bound, requests, grammars))


def _grammar_of_each(options: Mapping[str, object], count: int) -> list[AskedGrammar | None]:
    """Return each request's grammar, given options that have one for all or one for each."""
    columns: dict[str, Sequence[object]] = {}
    for name, given in options.items():
        value = plain(given)
        if _is_a_list_of_grammars(name, value):
            columns[name] = _one_per_request(name, value, count)
        else:
            columns[name] = [value] * count
    grammars: list[AskedGrammar | None] = []
    for row in range(count):
        values = {name: column[row] for name, column in columns.items()}
        chosen = one_grammar(values)
        grammars.append(None if chosen is None else AskedGrammar(chosen, values[chosen]))
    return grammars


def _is_a_list_of_grammars(name: str, value: object) -> bool:
    if not isinstance(value, list | tuple):
        return False
    if name == "choices":  # a list of texts is one grammar
        return any(item is None or not is_scalar(item) for item in value)
    return True


def _healed(request: Request, tokenizer: Tokenizer) -> Request:
    """Take the last token off a prompt, and have the first new token begin with its text."""
    prompt = request.prompt
    if request.constraint is not None:
        raise ValueError(
            f"token_healing and {request.constraint.name} both say how the text begins. Keep one."
        )
    if prompt.start is not None:
        raise ValueError("token_healing needs a model that continues its prompt. Leave it out.")
    if len(prompt.ids) < 2 or not prompt.continues:
        return request
    last_token = int(prompt.ids[-1])
    healing = healing_of(tokenizer, last_token)
    if healing is None:
        return request
    reader = None if prompt.reader is None else prompt.reader.healed(prompt.ids.tolist())
    prompt = dataclasses.replace(prompt, ids=prompt.ids[:-1], healed=last_token, reader=reader)
    return dataclasses.replace(request, prompt=prompt, constraint=healing)


def _with_guidance(
    requests: list[Request], guidance_scale: object, negative_prompt: object
) -> list[Request]:
    """Return the requests with classifier-free guidance. Both options may be one per prompt."""
    scales: Sequence[object]
    if is_scalar(guidance_scale):
        scales = [guidance_scale] * len(requests)
    else:
        scales = _one_per_request("guidance_scale", flatten(guidance_scale), len(requests))
    negatives = _negative_prompts(requests, negative_prompt)

    guided = []
    for request, given_scale, negative in zip(requests, scales, negatives, strict=True):
        scale = 1 if given_scale is None else OPTIONS["guidance_scale"].check(given_scale)
        guidance = None
        if scale != 1:
            prompt = request.prompt
            refuse_empty("negative_prompt", negative)
            check_ids(negative, "negative_prompt", prompt.vocab, prompt.context, " Shorten it.")
            guidance = Guidance(scale, negative)
        guided.append(dataclasses.replace(request, guidance=guidance))
    return guided


def _negative_prompts(requests: list[Request], negative_prompt: object) -> Sequence[Array]:
    """Return the ids that each request is guided away from: by default, its last token."""
    if negative_prompt is None:
        return [request.prompt.ids[-1:] for request in requests]
    rows = token_rows("negative_prompt", negative_prompt) or [np.empty(0, np.int64)]
    if len(rows) == 1:
        return rows * len(requests)
    return _one_per_request("negative_prompt", rows, len(requests))
