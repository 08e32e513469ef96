"""The files that a flag names for a command to write."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from pydecode.cli._parser import UsageError, flag
from pydecode.evaluate._records.files import run_path


def path(text: str) -> Path:
    """Read the name of a file to write."""
    file = Path(text)
    if text == "-" or file.is_dir() or not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, got {text!r}")
    return file


def check(
    arguments: argparse.Namespace, names: Iterable[str], inputs: Iterable[str | None]
) -> None:
    """Refuse a plot of no known format, and a file that a run, or the command itself, needs.

    `names` are those of the flags that name an output, and `inputs` the files that are read.
    """
    if arguments.plot is not None:
        from pydecode._display.figures import FORMATS

        if arguments.plot.suffix[1:].lower() not in FORMATS:
            raise UsageError(f"--plot must end in .png, .svg or .pdf, got {arguments.plot}.")
    in_use = [Path(file) for file in inputs if file is not None]
    for name in names:
        output = getattr(arguments, name)
        if output is None:
            continue
        target = output.resolve()
        is_in_use = any(_is_same_file(target, file) for file in in_use)
        if is_in_use or _belongs_to_a_run(target) or target.suffix == ".py":
            raise UsageError(
                f"{flag(name)} would replace {output}, which is code, belongs to a run or is named "
                "by another flag. Name a new file."
            )
        in_use.append(output)


def _is_same_file(target: Path, other: Path) -> bool:
    """Compare a resolved path with another. Either may not exist yet, or be a hard link."""
    if target == other.resolve():
        return True
    return target.exists() and other.exists() and target.samefile(other)


def _belongs_to_a_run(file: Path) -> bool:
    return file.exists() and (run_path(file).exists() or file.name.endswith(".run.json"))
