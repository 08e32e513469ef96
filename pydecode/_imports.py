"""Clear errors for the imports that fail: of a tree that is not built, or of a missing extra."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

PACKAGE_FOLDER = f"{Path(__file__).parent}{os.sep}"

if importlib.util.find_spec("pydecode._core") is None:
    raise ImportError(
        f"pydecode was imported from {Path(__file__).parent}, a source tree whose C core is not "
        "built. Run `pip install -e .` in the folder above it, or, to use an installed copy, start "
        "Python from another folder."
    )


@contextlib.contextmanager
def needs_extra(extra: str, feature: str, *packages: str) -> Iterator[None]:
    """Say which extra a feature needs, if the block cannot import one of these packages.

    With no `packages`, any module that is missing counts.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if packages and error.name not in packages:
            raise
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}, which is not installed. "
            f'In a clone of pydecode, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
