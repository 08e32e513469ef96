"""A tokenizer that the user's other threads cannot disturb.

A fast tokenizer keeps the truncation and the padding of its last call in its backend. So a tool
that truncates on one thread would cut a prompt that is being encoded on another, and lose its own.
"""

import copy
from typing import Any

from pydecode._inputs.tokenizer import Tokenizer, TokenizerCache, check_tokenizer
from pydecode.hf import _internals


def own_tokenizer(tokenizer: object) -> Tokenizer:
    """Return a tokenizer as it is now, with a backend of its own if it has any."""
    given = check_tokenizer(tokenizer)
    if _internals.TOKENIZER_BACKEND not in getattr(given, "__dict__", ()):
        return given
    twin = _TWINS.get(given)
    backend = vars(twin)[_internals.TOKENIZER_BACKEND]
    vars(twin).update(vars(given) | {_internals.TOKENIZER_BACKEND: backend})
    return twin


def _with_new_backend(tokenizer: Any) -> Tokenizer:
    twin: Tokenizer = object.__new__(type(tokenizer))
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.encode_special_tokens = tokenizer.backend_tokenizer.encode_special_tokens
    vars(twin)[_internals.TOKENIZER_BACKEND] = backend
    return twin


def _backend_version(tokenizer: Any) -> object:
    """Return what changes with a backend's tokens, or with any of its steps."""
    backend = tokenizer.backend_tokenizer
    steps = backend.normalizer, backend.pre_tokenizer, backend.decoder
    added = len(backend.get_added_tokens_decoder()), tokenizer.all_special_tokens
    return backend, added, list(map(str, steps)), repr(backend.post_processor)


_TWINS = TokenizerCache(_with_new_backend, _backend_version)
