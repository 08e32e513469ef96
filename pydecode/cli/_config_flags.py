"""The flags that start from other settings than the model's own."""

from __future__ import annotations

import argparse
from typing import Any

from pydecode import _config_files
from pydecode.cli._parser import UsageError
from pydecode.config import SamplingConfig
from pydecode.dialects import call_arguments
from pydecode.dialects._presets import PRESETS
from pydecode.dialects._translate import DIALECTS, of_file


def add_arguments(group: argparse._ArgumentGroup, *, several: bool = False) -> None:
    """Add the flags. One that is not given is None. With `several`, the first two give lists."""
    start = group if several else group.add_mutually_exclusive_group()
    action, also = ("append", "; may repeat") if several else ("store", "")
    start.add_argument(
        "--config",
        action=action,
        metavar="FILE",
        help=f"start from a JSON file of settings, not the model's own{also}",
    )
    start.add_argument(
        "--preset", action=action, choices=PRESETS, help=f"start from the settings for a task{also}"
    )
    group.add_argument("--dialect", choices=DIALECTS, help="the library that --config was made for")


def load(arguments: argparse.Namespace, settings: dict[str, Any]) -> SamplingConfig | None:
    """Return the config that the flags name, with `settings` laid over it.

    A file's seed, length limit, stop strings and number of samples fill the `arguments` that
    were not given.
    """
    if arguments.config is None:
        if arguments.dialect is not None:
            raise UsageError("--dialect says how to read --config, so it needs that too.")
        if arguments.preset is None:
            return None
        return SamplingConfig.preset(arguments.preset).replace(**settings)
    try:
        mapping = _config_files.read(arguments.config)
        dialect = arguments.dialect or of_file(arguments.config, mapping)
        with _config_files.blame(arguments.config):
            config = SamplingConfig.from_dict(mapping, dialect)
            call = call_arguments(mapping, dialect)
        for name, value in call.items():
            if getattr(arguments, name) is None:
                setattr(arguments, name, value)
        return config.replace(**settings)
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"--config: {error}") from error
