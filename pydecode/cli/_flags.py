"""The flags that several commands have. Those of a call's options follow from their declarations.

A flag that is not given is None, or absent if it is a setting.
"""

import argparse
from collections.abc import Callable
from typing import Any, TypeVar

from pydecode._inputs import option_kinds
from pydecode._inputs.call_options import options_about
from pydecode._inputs.fields import Switch
from pydecode._inputs.option_kinds import CallOption, Topic
from pydecode._inputs.runner_options import RUNNERS
from pydecode._rows.settings import FIELDS
from pydecode.cli import _stages
from pydecode.cli._parser import Parser, flag
from pydecode.contrastive import ALPHA, BETA
from pydecode.dialects._presets import PRESETS
from pydecode.dialects._translate import DIALECTS

ON_OR_OFF = argparse.BooleanOptionalAction
_Value = TypeVar("_Value")


def argument_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Return a `type` for argparse that keeps the words of a refusal, which it would replace."""

    def parse_argument(text: str) -> _Value:
        try:
            return parse(text)
        except (OSError, TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_argument


count = argument_type(option_kinds.parse_count)
index = argument_type(option_kinds.parse_index)


def flagged_options(*topics: Topic) -> dict[str, CallOption]:
    """Return the options of some topics that have a flag, by name."""
    options = options_about(*topics).items()
    return {name: option for name, option in options if option.help is not None}


def options_given(arguments: argparse.Namespace, *topics: Topic) -> dict[str, Any]:
    """Return the keywords that the flags of some topics give. A command may lack some of them."""
    keywords = {}
    for name, option in flagged_options(*topics).items():
        parsed = getattr(arguments, name, None)
        if parsed is not None:
            keywords[name] = option.from_flag(parsed)
    return keywords


def add_options(group: argparse._ArgumentGroup, *topics: Topic) -> None:
    """Add the flags of the options of some topics."""
    for name, option in flagged_options(*topics).items():
        syntax = option.syntax or option.flag_syntax()
        parse = syntax.parse
        if parse is not None and parse not in (int, float):  # argparse has words for those two
            parse = argument_type(parse)
        keywords: dict[str, Any] = {
            "action": ON_OR_OFF if syntax.action == "on_or_off" else syntax.action,
            "type": parse,
            "metavar": syntax.metavar,
            "nargs": syntax.nargs,
            "const": syntax.const,
            "choices": syntax.choices,
            "default": syntax.default,
        }
        group.add_argument(
            *(syntax.spellings or [flag(name)]),
            dest=name,
            help=_as_help(option.help or ""),
            # An action refuses the keywords that it has no use for, even as None.
            **{keyword: value for keyword, value in keywords.items() if value is not None},
        )


def _as_help(text: str) -> str:
    return text.replace("%", "%%")  # argparse formats a help with %


def add_model(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    """Add ``--model`` and its options."""
    group = parser.add_argument_group("model")
    group.add_argument("--model", required=required, metavar="NAME", help="a Hub name or a folder")
    group.add_argument("--revision", help="a branch, tag or commit on the Hub")
    group.add_argument(
        "--device", default="cpu", help="a torch device, or auto for all GPUs (default: cpu)"
    )
    group.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="the type of the weights (default: auto, as saved)",
    )
    group.add_argument(
        "--trust-remote-code", action="store_true", help="let the model run code of its own"
    )
    group.add_argument(
        "--runner",
        choices=RUNNERS,
        help="how to run the model; plain calls it as it is (default: auto)",
    )


def model_options_given(arguments: argparse.Namespace) -> list[str]:
    """Return the flags of `add_model` that are not at their defaults."""
    parser = Parser()
    add_model(parser, required=False)
    defaults = vars(parser.parse_args([]))
    return [flag(name) for name, value in defaults.items() if getattr(arguments, name) != value]


def add_draft(group: argparse._ArgumentGroup) -> None:
    """Add ``--draft``."""
    group.add_argument(
        "--draft",
        metavar="self|lookup|none|NAME",
        help="guess tokens ahead with a 4-bit copy, the text so far or a smaller model; they stay "
        "the same (default: self, where it pays)",
    )


def draft_given(arguments: argparse.Namespace) -> str | None:
    """Return the `draft` that ``--draft`` asks for, if the command has that flag."""
    draft: str | None = getattr(arguments, "draft", None)
    return None if draft == "none" else draft


def add_chat(group: argparse._ArgumentGroup) -> None:
    """Add the flags of the chat template."""
    add_options(group, Topic.CHAT)


def add_call(group: argparse._ArgumentGroup, *, several: bool = False) -> None:
    """Add the flags of any generation, and those that say which settings it starts from.

    With `several`, ``--config`` and ``--preset`` may repeat, and come as lists.
    """
    add_options(group, Topic.GENERATION)
    if several:
        sources, action, note = group, "append", "; may repeat"
    else:
        sources, action, note = group.add_mutually_exclusive_group(), "store", ""
    sources.add_argument(
        "--config",
        action=action,
        metavar="FILE",
        help=f"start from a JSON file of settings, not the model's own{note}",
    )
    sources.add_argument(
        "--preset", action=action, choices=PRESETS, help=f"start from the settings for a task{note}"
    )
    group.add_argument("--dialect", choices=DIALECTS, help="the library that --config was made for")
    group.add_argument(
        "--model-defaults",
        action="store_const",
        const=True,
        help="take what --config leaves out from the model, as vLLM's or llama.cpp's server does",
    )


def add_methods(parser: argparse.ArgumentParser) -> None:
    """Add the flags of structured output, guidance, contrastive decoding and the other methods."""
    grammars = parser.add_argument_group(
        "structured output", 'These need pip install ".[structured]".'
    )
    add_options(grammars.add_mutually_exclusive_group(), Topic.GRAMMAR)

    others = parser.add_argument_group("other methods")
    add_options(others, Topic.GUIDANCE)
    others.add_argument(
        "--amateur", metavar="NAME", help="contrastive decoding against this weaker model"
    )
    for spec in (ALPHA, BETA):
        others.add_argument(
            f"--contrastive-{spec.name}",
            type=argument_type(spec.parse),
            metavar="X",
            help=f"{spec.help} (default: {spec.default:g})",
        )
    add_options(others, Topic.METHOD)


def add_beams(parser: argparse.ArgumentParser) -> None:
    """Add the flags of beam search."""
    group = parser.add_argument_group("beam search", "The model's own are the defaults.")
    add_options(group, Topic.SEARCH, Topic.BEAM)


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Add one flag for each field of `SamplingConfig`, and ``--stage``."""
    stages = parser.add_argument_group("sampling stages", "Any of these turns sampling on.")
    others = parser.add_argument_group("other settings")
    for name, spec in FIELDS.items():
        group = others if spec.stage is None else stages
        syntax: dict[str, Any]
        syntax = {"action": ON_OR_OFF} if isinstance(spec, Switch) else {"metavar": spec.metavar}
        group.add_argument(
            flag(name), default=argparse.SUPPRESS, help=_as_help(spec.help), **syntax
        )
    stages.add_argument(
        "--stage",
        action="append",
        type=_stages.load,
        metavar="FILE:NAME",
        help="run this Python function as a stage: last, or where --order names it; may repeat",
    )
