"""An argument parser whose errors are one line."""

from __future__ import annotations

import argparse
import difflib
from typing import Any, NoReturn


class UsageError(Exception):
    """The command line is wrong."""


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
