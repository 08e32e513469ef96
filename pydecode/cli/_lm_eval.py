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
    given = list(arguments.harness_arguments) or ["--help"]
    if given in (["--help"], ["-h"]):
        print(example_section(EXAMPLE), end="")
    importlib.import_module("pydecode.evaluate.harness")
    if given[0] not in _WITHOUT_MODEL:
        # The user's own --model comes later, and so wins.
        start = 1 if given[0] == "run" else 0
        given[start:start] = ["--model", "pydecode"]
    before, sys.argv = sys.argv, ["pydecode lm-eval", *given]
    try:
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    finally:
        sys.argv = before
