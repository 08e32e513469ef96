"""A length limit that counts the prompt too, as the ``max_length`` of transformers does."""

import dataclasses

from pydecode._engine.request import Request


def within(request: Request, max_length: int) -> Request:
    """Return a request whose limit is what its prompt leaves of `max_length`."""
    used = len(request.prompt.history)
    if used >= max_length:
        raise ValueError(
            f"the prompt has {used} tokens, so max_length={max_length} leaves no room for more. "
            "Raise it, or pass max_new_tokens."
        )
    return dataclasses.replace(request, max_new_tokens=max_length - used)
