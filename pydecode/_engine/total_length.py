"""``max_length``: a length limit that counts the prompt too, as that of transformers does.

A prompt's length is only known once it is resolved. So a call is resolved with the keywords of
`without_max_length`, and each request is then cut to size by `within_max_length`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydecode._engine.request import Request


def without_max_length(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's keywords, with any ``max_length`` as a bound on the new tokens."""
    keywords = dict(options)
    if "max_length" in keywords:
        keywords["max_new_tokens"] = keywords.pop("max_length")
    return keywords


def within_max_length(request: Request, options: Mapping[str, Any]) -> Request:
    """Return a request whose limit is what its prompt leaves of any ``max_length``."""
    if "max_length" not in options:
        return request
    max_length, prompt_length = options["max_length"], len(request.prompt.history)
    if prompt_length >= max_length:
        raise ValueError(
            f"the prompt has {prompt_length} tokens, so max_length={max_length} leaves no room for "
            "more. Raise it, or pass max_new_tokens."
        )
    return dataclasses.replace(request, max_new_tokens=max_length - prompt_length)
