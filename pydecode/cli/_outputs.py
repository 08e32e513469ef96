"""The files that a flag names for a command to write."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from pydecode.cli._parser import UsageError, flag
from pydecode.evaluate._records.files import run_path


def path(text: str) -> Path:
    """Read the name of a file to write."""
    named = Path(text)
    if text == "-" or named.is_dir() or not named.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, got {text!r}")
    return named


def check(arguments: argparse.Namespace, names: Iterable[str], read: Iterable[str | None]) -> None:
    """Refuse a plot of no known format, and a file that a run, or the command itself, needs."""
    if arguments.plot is not None:
        from pydecode._display.figures import FORMATS

        if arguments.plot.suffix[1:].lower() not in FORMATS:
            raise UsageError(f"--plot must end in .png, .svg or .pdf, got {arguments.plot}.")
    kept = [Path(one) for one in read if one is not None]
    for name in names:
        if (named := getattr(arguments, name)) is None:
            continue
        real = named.resolve()
        of_a_run = real.exists() and (run_path(real).exists() or real.name.endswith(".run.json"))
        linked = real.exists() and any(one.exists() and real.samefile(one) for one in kept)
        if of_a_run or linked or real in map(Path.resolve, kept) or real.suffix == ".py":
            raise UsageError(
                f"{flag(name)} would replace {named}, which is code, belongs to a run or is named "
                "by another flag. Name a new file."
            )
        kept.append(named)
