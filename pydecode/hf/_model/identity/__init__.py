"""All that decides a torch model's logits: its weights, its settings, and code that was added.

What only tells where the model came from, or how it was loaded, is left out. Run records store
these results, and a run resumes only if they are equal, so their keys, order and hashes are fixed.
"""

from pydecode.hf._model.identity.code import added_code, is_library
from pydecode.hf._model.identity.names import names_by_id
from pydecode.hf._model.identity.settings import (
    active_adapters,
    autocast_name,
    built_by,
    extra_attributes,
    flat_settings,
    settings_of,
)
from pydecode.hf._model.identity.weights import hash_weights

__all__ = [
    "active_adapters",
    "added_code",
    "autocast_name",
    "built_by",
    "extra_attributes",
    "flat_settings",
    "hash_weights",
    "is_library",
    "names_by_id",
    "settings_of",
]
