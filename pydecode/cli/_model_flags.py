"""The flags that say which model to load, and how."""

from __future__ import annotations

import argparse
import sys
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--model`` and its options."""
    group = parser.add_argument_group("model")
    group.add_argument("--model", required=True, metavar="NAME", help="a Hub name or a folder")
    group.add_argument("--revision", help="a branch, tag or commit on the Hub")
    group.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    group.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="the type of the weights (default: auto, as saved)",
    )
    group.add_argument(
        "--trust-remote-code", action="store_true", help="let the model run code of its own"
    )


def load(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """Return the model and its tokenizer. This is slow: check all other arguments first."""
    from pydecode.hf import _loading

    if not sys.stderr.isatty():
        _loading.silence_progress_bars()
    return _loading.load(
        arguments.model,
        revision=arguments.revision,
        device=arguments.device,
        dtype=arguments.dtype,
        trust_remote_code=arguments.trust_remote_code,
    )
