"""``pydecode info``."""

import argparse
import json

from pydecode.runtime import info

HELP = "Show the version, instruction set, OpenBLAS build and threads in use."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Print `pydecode.info`."""
    facts = info()
    if arguments.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        print(f"{name}: {shown}")
