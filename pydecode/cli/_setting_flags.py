"""One flag for each field of `SamplingConfig`."""

from __future__ import annotations

import argparse
from typing import Any

from pydecode._fields import specs
from pydecode.cli._parser import UsageError
from pydecode.config import SamplingConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags. One that is not given is absent from the parsed arguments."""
    stages = parser.add_argument_group("sampling stages", "Any of these turns sampling on.")
    others = parser.add_argument_group("other settings")
    for name, spec in specs(SamplingConfig).items():
        (others if spec.stage is None else stages).add_argument(
            flag(name),
            default=argparse.SUPPRESS,
            metavar=spec.metavar,
            help=spec.help.replace("%", "%%"),
        )


def flag(name: str) -> str:
    """Return the flag of a setting."""
    return "--" + name.replace("_", "-")


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the command line gives, checked."""
    settings = {}
    for name, spec in specs(SamplingConfig).items():
        if name in arguments:
            try:
                settings[name] = spec.parse(getattr(arguments, name))
            except (TypeError, ValueError) as error:
                raise UsageError(f"{flag(name)}: {error}") from error
    try:
        SamplingConfig(**settings)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
    return settings
