"""An argument parser whose errors are one line."""

import argparse
import contextlib
import difflib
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


class Parser(argparse.ArgumentParser):
    """Raises `UsageError` in place of exiting, and suggests the nearest flag."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a similar flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """Raise `UsageError`."""
        raise UsageError(f"{message.rstrip('.')}. See '{self.prog} --help'.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown flags in the command's own parser, which knows the right ones."""
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flag = unknown[0].partition("=")[0]
            if near := difflib.get_close_matches(flag, self._option_string_actions, n=1):
                raise UsageError(f"unknown argument {flag}. Did you mean {near[0]}?")
            self.error(f"unknown argument {flag}")
        return namespace, unknown
