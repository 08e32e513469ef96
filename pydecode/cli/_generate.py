"""``pydecode generate``."""

from __future__ import annotations

import argparse
import io
import json
import secrets
import sys
from collections.abc import Iterable
from typing import Any

from pydecode._fields import specs
from pydecode.cli import _beam_flags, _config_flags, _model_flags, _setting_flags
from pydecode.cli._parser import UsageError
from pydecode.config import SamplingConfig
from pydecode.results import Generation

HELP = "Stream a model's text for one prompt."
_THINKING_MARKERS = {
    "thinking_start": "what opens a section for --thinking-budget (default: <think>)",
    "thinking_end": "what closes one (default: </think>)",
    "thinking_close": "forced when the budget is spent; it ends with --thinking-end",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    _model_flags.add_arguments(parser)
    prompt = parser.add_argument_group("prompt")
    prompt.add_argument("--prompt", required=True, metavar="TEXT", help="the text; - reads stdin")
    add_chat_arguments(prompt)
    generation = parser.add_argument_group("generation")
    add_call_arguments(generation)
    _config_flags.add_arguments(generation)
    _beam_flags.add_arguments(parser)
    _setting_flags.add_arguments(parser)


def add_chat_arguments(prompt: argparse._ArgumentGroup) -> None:
    """Add the flags of the chat template."""
    prompt.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send the prompt as a user's message (default: if the model has a chat template)",
    )
    prompt.add_argument("--system", metavar="TEXT", help="a system message to put first")
    prompt.add_argument(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="""options of the chat template, like '{"enable_thinking": false}'""",
    )


def add_call_arguments(run: argparse._ArgumentGroup) -> None:
    """Add the flags of a call that are no settings."""
    run.add_argument(
        "--max-new-tokens", type=_count, metavar="N", help="default: the model's limit, or 256"
    )
    run.add_argument(
        "--stop", action="append", type=_stop, metavar="TEXT", help="end before this; may repeat"
    )
    run.add_argument("--seed", type=_seed, metavar="N", help="repeat a run; turns sampling on")
    run.add_argument(
        "--do-sample",
        action=argparse.BooleanOptionalAction,
        help="sample, or take the best token (default: as the model and the other flags say)",
    )
    for name, what in _THINKING_MARKERS.items():
        run.add_argument(_setting_flags.flag(name), metavar="TEXT", help=what)


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, load the model, and print its text as it comes."""
    settings = _setting_flags.given_settings(arguments)
    config = _config_flags.load(arguments, settings)
    search = _beam_flags.given_options(arguments)
    _refuse_conflicts(arguments, settings)
    text = _read_prompt(arguments.prompt)
    model, tokenizer = _model_flags.load(arguments)

    from pydecode.hf import complete, stream_text
    from pydecode.hf._settings import ModelDefaults

    if config is None:
        intent = {**settings, **search, "seed": arguments.seed, "do_sample": arguments.do_sample}
        defaults = ModelDefaults(model, tokenizer)
        config = defaults.config(intent).replace(**settings)
        search |= defaults.beam_options(intent)
    elif search.get("num_beams", 1) > 1:
        search["do_sample"] = bool(arguments.do_sample)
    elif arguments.do_sample is False:
        config = config.replace(temperature=0)
    greedy = config.temperature == 0 or search.get("do_sample") is False
    beams = search.get("num_beams", 1) > 1
    seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
    call = model, tokenizer, _as_prompt(text, arguments, tokenizer), config
    options = {
        "max_new_tokens": arguments.max_new_tokens,
        "stop": arguments.stop,
        "chat_template_kwargs": arguments.chat_template_kwargs,
        "seed": seed,
        **{name: getattr(arguments, name) for name in _THINKING_MARKERS},
        **search,
        **settings,
    }
    if beams or search.get("num_return_sequences", 1) != 1:
        pieces = _listed(complete(*call, **options)[0], search.get("num_return_sequences", 1))
    else:
        pieces = stream_text(*call, **options)
    unseeded = "none (beam search)" if beams else "none (greedy decoding)"
    print(f"seed: {unseeded if greedy else seed}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def _listed(results: list[Generation], asked: int) -> Iterable[str]:
    if not results:
        raise ValueError("no sequence meets the settings. Raise --max-new-tokens, or ban less.")
    if asked == 1:
        return [results[0].text or ""]
    return ["\n".join(f"--- {rank}\n{result.text}" for rank, result in enumerate(results, 1))]


def _refuse_conflicts(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    if arguments.chat is False and _has_chat_options(arguments):
        raise UsageError("--system and --chat-template-kwargs have no effect with --no-chat.")
    plain_beams = arguments.do_sample is None and (arguments.num_beams or 1) > 1
    if arguments.do_sample is False or plain_beams:
        cause = (
            "--num-beams. Drop it, or add --do-sample"
            if plain_beams
            else "--no-do-sample. Drop one"
        )
        for name, value in settings.items():
            agrees = value is None or (name, value) == ("temperature", 0)
            if specs(SamplingConfig)[name].stage is not None and not agrees:
                raise UsageError(f"{_setting_flags.flag(name)} has no effect with {cause}.")


def _has_chat_options(arguments: argparse.Namespace) -> bool:
    return arguments.system is not None or arguments.chat_template_kwargs is not None


def _read_prompt(argument: str) -> str:
    text = argument
    if argument == "-":
        # echo and editors end a text with a line break, which would change its continuation.
        text = sys.stdin.read().removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not valid text. Save or type it as UTF-8.") from None
    return text


def _as_prompt(text: str, arguments: argparse.Namespace, tokenizer: Any) -> Any:
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if not (arguments.chat or _has_chat_options(arguments)):
        if arguments.chat is False or not has_template:
            return text
    elif not has_template and "chat_template" not in (arguments.chat_template_kwargs or {}):
        raise UsageError(
            f"{arguments.model} has no chat template. "
            "Leave out --chat, --system and --chat-template-kwargs."
        )
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    return [*system, {"role": "user", "content": text}]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, got {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 0 to 2**64 - 1, got {text!r}"
        )
    return int(text)


def _stop(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text}")
    return value
