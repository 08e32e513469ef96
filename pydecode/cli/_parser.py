"""The parser of the command line, whose errors are one line."""

import argparse
import contextlib
import difflib
import textwrap
from collections.abc import Iterator
from typing import Any, NoReturn


class UsageError(Exception):
    """The command line is wrong."""


@contextlib.contextmanager
def usage(prefix: str = "") -> Iterator[None]:
    """Blame the command line for what the block refuses."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{prefix}{error}") from error


def flag(name: str) -> str:
    """Return the flag of a keyword."""
    return "--" + name.replace("_", "-")


def example_section(example: str) -> str:
    """Return what a command's help starts with."""
    return f"example:\n{textwrap.indent(example, '  ')}\n\n"


class Parser(argparse.ArgumentParser):
    """Raises `UsageError` in place of exiting, and suggests the nearest flag."""

    def __init__(self, example: str = "", **options: Any) -> None:
        # An abbreviation that works today would break when a similar flag is added.
        super().__init__(allow_abbrev=False, **options)
        self._example = example

    def known_flags(self) -> list[str]:
        """Return every spelling of its flags."""
        return list(self._option_string_actions)

    def format_help(self) -> str:
        """Open with the example."""
        return example_section(self._example) + super().format_help()

    def error(self, message: str) -> NoReturn:
        """Raise `UsageError`."""
        raise UsageError(f"{message.rstrip('.')}. See '{self.prog} --help'.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown flags in the command's own parser, which knows the right ones."""
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self._refuse(unknown[0].partition("=")[0])
        return namespace, unknown

    def _refuse(self, unknown_flag: str) -> NoReturn:
        # By their letters, --max-length and the like are nearest to their opposites.
        is_length_limit = unknown_flag in ("--max-length", "--max-tokens")
        meant = "--max-new-tokens" if is_length_limit else unknown_flag
        nearest = difflib.get_close_matches(meant, self.known_flags(), n=1)
        if nearest:
            raise UsageError(f"unknown argument {unknown_flag}. Did you mean {nearest[0]}?")
        self.error(f"unknown argument {unknown_flag}")
