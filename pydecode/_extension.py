"""Explains an import of the source tree before it is built."""

import importlib.util
from pathlib import Path

if importlib.util.find_spec("pydecode._core") is None:
    raise ImportError(
        f"pydecode was imported from {Path(__file__).parent}, a source tree whose C core is not "
        "built. Run `pip install -e .` in the folder above it, or, to use an installed copy, start "
        "Python from another folder."
    )
