"""The hash by which a run's record knows a model, a tokenizer or a user's code."""

import hashlib


def digest(value: object) -> str:
    """Return a short hash of a value's text. Stored runs hold these, so it never changes."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]
