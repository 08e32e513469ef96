"""``pydecode lm-eval``: the harness's own command, for releases that look for no plug-ins."""

import argparse
import importlib
import sys

from pydecode.cli._parser import example_section

HELP = "Run lm-evaluation-harness with the pydecode model. It takes the harness's arguments."
EXAMPLE = "pydecode lm-eval --model_args pretrained=distilbert/distilgpt2 --tasks lambada_openai"

# The harness's subcommands that take no model.
_WITHOUT_MODEL = ("ls", "validate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Collect every argument unread, ``--help`` too."""
    parser.add_argument("harness_arguments", nargs=argparse.REMAINDER)
    parser.prefix_chars = "\0"  # no argument can start with this, so none is taken for a flag


def run(arguments: argparse.Namespace) -> None:
    """Register the model, and hand over to the harness."""
    words = list(arguments.harness_arguments) or ["--help"]
    if words in (["--help"], ["-h"]):
        print(example_section(EXAMPLE), end="")
    importlib.import_module("pydecode.evaluate.harness")
    original_argv = sys.argv
    sys.argv = ["pydecode lm-eval", *_with_our_model(words)]
    try:
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    finally:
        sys.argv = original_argv


def _with_our_model(words: list[str]) -> list[str]:
    """Add ``--model pydecode`` at the front, so that a ``--model`` of the user's wins."""
    if words[0] in _WITHOUT_MODEL:
        return words
    if words[0] == "run":
        return ["run", "--model", "pydecode", *words[1:]]
    return ["--model", "pydecode", *words]
