"""Checks on what a release of pydecode stored: its format version, and that it is whole."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydecode._inputs.fields import unquote
from pydecode._inputs.scalars import show


def without_version(stored: object, newest: int, what: str) -> dict[str, Any]:
    """Check the format version of something that was stored, and return the rest of it."""
    if not isinstance(stored, Mapping):
        raise TypeError(f"{what} was not stored by pydecode, or is damaged.")
    rest = dict(stored)
    version = unquote(rest.pop("format_version", None))
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{what} has format version {show(version)}, and this pydecode reads versions up to "
            f"{newest}. If a newer release wrote it, upgrade."
        )
    return rest


@contextlib.contextmanager
def damaged(what: str) -> Iterator[None]:
    """Turn whatever goes wrong while reading a pickled state into one clear error."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the stored state of this {what} is damaged: {error}") from None
