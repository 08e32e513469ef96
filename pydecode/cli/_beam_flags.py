"""The flags of beam search."""

from __future__ import annotations

import argparse
import json
from typing import Any

from pydecode._beam_options import BEAM_ONLY, BeamOptions
from pydecode.cli._parser import UsageError

_EARLY_STOPPING = {"true": True, "false": False, "never": "never"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags. One that is not given is None."""
    add = parser.add_argument_group("beam search", "The model's own are the defaults.").add_argument
    add("--num-beams", type=int, metavar="N", help="more than 1 runs a beam search")
    add("--num-return-sequences", type=int, metavar="N", help="results for each prompt")
    add("--length-penalty", type=float, metavar="X", help="a score is the sum over length ** X")
    add("--length-norm", choices=("power", "gnmt"), help="gnmt uses (5 + length) / 6 as the length")
    add(
        "--early-stopping",
        nargs="?",
        const="true",
        type=str.lower,
        choices=_EARLY_STOPPING,
        help="true stops once enough sequences are finished; never, once none can beat them",
    )
    add(
        "--renormalize-logits",
        action=argparse.BooleanOptionalAction,
        help="normalise each row again after the edits",
    )
    add("--num-beam-groups", type=int, metavar="N", help="diverse search with this many groups")
    add("--diversity-penalty", type=float, metavar="X", help="the cost of another group's token")
    add(
        "--force-word",
        dest="force_words",
        action="append",
        nargs="+",
        metavar="TEXT",
        help="the text must hold this word or phrase, or one of these; may repeat",
    )
    add("--force-words-ids", type=json.loads, metavar="JSON", help="the same, like '[[1, 2], [3]]'")


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that the command line gives, checked as far as they go without a model."""
    names = ("num_beams", "num_return_sequences", "force_words", *BEAM_ONLY)
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if "early_stopping" in options:
        options["early_stopping"] = _EARLY_STOPPING[options["early_stopping"]]
    if options.get("num_beams", 1) != 1:
        known = {name: value for name, value in options.items() if name != "force_words"}
        if ("num_beam_groups" in known) != ("diversity_penalty" in known):
            # The model's config may hold the other of the two.
            known.pop("num_beam_groups", None)
            known.pop("diversity_penalty", None)
        try:
            BeamOptions(**known)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from error
    return options
