"""``pydecode info``."""

import argparse
import json

from pydecode.cli import _arguments, _flags
from pydecode.cli._parser import UsageError
from pydecode.runtime import info

HELP = "Show the version, instruction set, OpenBLAS build and threads in use, and a model's runner."
EXAMPLE = "pydecode info --model distilbert/distilgpt2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _flags.add_model(parser, required=False)


def run(arguments: argparse.Namespace) -> None:
    """Print `pydecode.info`."""
    facts: dict[str, object] = dict(info())
    if arguments.model is not None:
        model = _arguments.load(arguments).lead
        assert model is not None
        choice = model._route().choice
        facts |= {"runner": choice.name, "kernels": choice.kernels, "reason": choice.reason}
        if choice.fix:
            facts["fix"] = choice.fix
    elif idle_flags := _flags.model_options_given(arguments):
        raise UsageError(f"{idle_flags[0]} has no effect without --model.")
    if arguments.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        print(f"{name}: {shown}")
