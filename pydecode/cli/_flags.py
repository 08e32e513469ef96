"""The parser, whose errors are one line, and the flags that several commands have.

A flag that is not given is None, or absent if it is a setting.
"""

import argparse
import contextlib
import difflib
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from pydecode._inputs import json_files
from pydecode._inputs.call_options import READERS
from pydecode._inputs.fields import Switch, unquote
from pydecode._inputs.runner_options import RUNNERS
from pydecode._rows.settings import FIELDS
from pydecode.cli import _stages
from pydecode.contrastive import ALPHA, BETA
from pydecode.dialects._presets import PRESETS
from pydecode.dialects._translate import DIALECTS


class UsageError(Exception):
    """The command line is wrong."""


@contextlib.contextmanager
def usage(prefix: str = "") -> Iterator[None]:
    """Blame the command line for what the block refuses."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{prefix}{error}") from error


def opening(example: str) -> str:
    """Return what a command's help starts with."""
    return f"example:\n{textwrap.indent(example, '  ')}\n\n"


class Parser(argparse.ArgumentParser):
    """Raises `UsageError` in place of exiting, and suggests the nearest flag."""

    def __init__(self, example: str = "", **options: Any) -> None:
        # An abbreviation that works today would break when a similar flag is added.
        super().__init__(allow_abbrev=False, **options)
        self._example = example

    def format_help(self) -> str:
        """Open with the example."""
        return opening(self._example) + super().format_help()

    def error(self, message: str) -> NoReturn:
        """Raise `UsageError`."""
        raise UsageError(f"{message.rstrip('.')}. See '{self.prog} --help'.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown flags in the command's own parser, which knows the right ones."""
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flag = unknown[0].partition("=")[0]
            known = self._option_string_actions
            # By their letters, --max-length and the like are nearest to their opposites.
            word = "--max-new-tokens" if flag in ("--max-length", "--max-tokens") else flag
            if near := difflib.get_close_matches(word, known, n=1):
                raise UsageError(f"unknown argument {flag}. Did you mean {near[0]}?")
            self.error(f"unknown argument {flag}")
        return namespace, unknown


THINKING_MARKERS = {
    "thinking_start": "what opens the model's thinking (default: the tokenizer's, like <think>)",
    "thinking_end": "what closes it (default: the tokenizer's, like </think>)",
    "thinking_close": "forced when the budget is spent; it ends with --thinking-end",
}
EARLY_STOPPING = {"true": True, "false": False, "never": "never"}
ON_OR_OFF = argparse.BooleanOptionalAction


def flag(name: str) -> str:
    """Return the flag of a keyword."""
    return "--" + name.replace("_", "-")


def add_model(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    """Add ``--model`` and its options."""
    add = parser.add_argument_group("model").add_argument
    add("--model", required=required, metavar="NAME", help="a Hub name or a folder")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--device", default="cpu", help="a torch device, or auto for all GPUs (default: cpu)")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    what = "the type of the weights (default: auto, as saved)"
    add("--dtype", default="auto", choices=dtypes, help=what)
    add("--trust-remote-code", action="store_true", help="let the model run code of its own")
    what = "how to run the model; plain calls it as it is (default: auto)"
    add("--runner", choices=RUNNERS, help=what)


def model_options_given(arguments: argparse.Namespace) -> list[str]:
    """Return the flags of `add_model` that are not at their defaults."""
    add_model(parser := Parser(), required=False)
    defaults = vars(parser.parse_args([]))
    return [flag(name) for name, value in defaults.items() if getattr(arguments, name) != value]


def add_draft(group: argparse._ArgumentGroup) -> None:
    """Add ``--draft``."""
    what = "guess tokens ahead, from the text so far or with a smaller model; they stay the same"
    group.add_argument("--draft", metavar="lookup|NAME", help=what)


def add_chat(group: argparse._ArgumentGroup) -> None:
    """Add the flags of the chat template."""
    add = group.add_argument
    what = "send the prompt as a user's message (default: if the model has a chat template)"
    add("--chat", action=ON_OR_OFF, help=what)
    add("--system", metavar="TEXT", help="a system message to put first")
    what = """options of the chat template, like '{"enable_thinking": false}'"""
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help=what)


def add_call(group: argparse._ArgumentGroup, *, several: bool = False) -> None:
    """Add the flags of a call that are no settings. With `several`, configs come as lists."""
    add = group.add_argument
    add("--max-new-tokens", type=count, metavar="N", help="default: the model's limit, or 256")
    add("--stop", action="append", type=_stop, metavar="TEXT", help="end before this; may repeat")
    add("--seed", type=_seed, metavar="N", help="repeat a run; turns sampling on")
    what = "sample, or take the best token (default: as the model and the other flags say)"
    add("--do-sample", action=ON_OR_OFF, help=what)
    what = "the token that an encoder-decoder model's text follows, such as mBART's language"
    add("--decoder-start-token-id", type=index, metavar="ID", help=what)
    for name, what in THINKING_MARKERS.items():
        add(flag(name), metavar="TEXT", help=what)
    start = (group if several else group.add_mutually_exclusive_group()).add_argument
    action, also = ("append", "; may repeat") if several else ("store", "")
    what = f"start from a JSON file of settings, not the model's own{also}"
    start("--config", action=action, metavar="FILE", help=what)
    what = f"start from the settings for a task{also}"
    start("--preset", action=action, choices=PRESETS, help=what)
    add("--dialect", choices=DIALECTS, help="the library that --config was made for")
    what = "take what --config leaves out from the model, as vLLM's or llama.cpp's server does"
    add("--model-defaults", action="store_const", const=True, help=what)


def add_methods(parser: argparse.ArgumentParser) -> None:
    """Add the flags of structured output, guidance and the other methods."""
    group = parser.add_argument_group(
        "structured output", 'These need pip install ".[structured]".'
    )
    add = group.add_mutually_exclusive_group().add_argument
    what = "the text is JSON that fits this schema: a file, or the JSON itself"
    add("--json-schema", type=_reading(_schema), metavar="FILE", help=what)
    add("--regex", type=_reading(READERS["regex"]), help="the whole text matches this")
    what = "the text is one of these"
    add("--choices", "--choice", action="extend", nargs="+", metavar="TEXT", help=what)

    add = parser.add_argument_group("other methods").add_argument
    scale = _reading(lambda text: READERS["guidance_scale"](unquote(text)))
    add("--guidance-scale", type=scale, metavar="X", help="classifier-free guidance; 1 is off")
    what = "what guidance moves away from (default: the prompt's last token)"
    add("--negative-prompt", type=_reading(READERS["negative_prompt"]), metavar="TEXT", help=what)
    add("--amateur", metavar="NAME", help="contrastive decoding against this weaker model")
    for spec in (ALPHA, BETA):
        what = f"{spec.help} (default: {spec.default:g})"
        add(f"--contrastive-{spec.name}", type=_reading(spec.parse), metavar="X", help=what)
    what = "--no-replacement makes a prompt's samples differ in their tokens"
    add("--replacement", action=ON_OR_OFF, help=what)
    add("--token-healing", action=ON_OR_OFF, help="choose the prompt's last token again")
    what = """end a text that loops, like '{"max_pattern_size": 20, "min_count": 3}'"""
    loops = _reading(lambda text: READERS["repetition_detection"](_json(text)))
    add("--repetition-detection", type=loops, metavar="JSON", help=what)


def _reading(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keep the words of a refusal, which argparse would replace."""

    def reader(text: str) -> Any:
        try:
            return read(text)
        except (OSError, TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return reader


def _schema(text: str) -> Any:
    if text.lstrip().startswith(("{", "'{")):
        return READERS["json_schema"](text)
    if not Path(text).exists():
        raise FileNotFoundError(f"there is no file {text}")
    return READERS["json_schema"](json_files.read(text))


def add_beams(parser: argparse.ArgumentParser) -> None:
    """Add the flags of beam search."""
    add = parser.add_argument_group("beam search", "The model's own are the defaults.").add_argument
    add("--num-beams", type=int, metavar="N", help="more than 1 runs a beam search")
    add("--num-return-sequences", type=int, metavar="N", help="results for each prompt")
    add("--length-penalty", type=float, metavar="X", help="a score is the sum over length ** X")
    add("--length-norm", choices=("power", "gnmt"), help="gnmt uses (5 + length) / 6 as the length")
    what = "true stops once enough sequences are finished; never, once none can beat them"
    words: Any = {"type": str.lower, "choices": EARLY_STOPPING}
    add("--early-stopping", nargs="?", const="true", help=what, **words)
    add("--renormalize-logits", action=ON_OR_OFF, help="normalise each row again after the edits")
    add("--num-beam-groups", type=int, metavar="N", help="diverse search with this many groups")
    add("--diversity-penalty", type=float, metavar="X", help="the cost of another group's token")
    what = "the text must hold this word or phrase, or one of these; may repeat"
    add("--force-word", dest="force_words", action="append", nargs="+", metavar="TEXT", help=what)
    add("--force-words-ids", type=_json, metavar="JSON", help="the same, like '[[1, 2], [3]]'")


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Add one flag for each field of `SamplingConfig`."""
    stages = parser.add_argument_group("sampling stages", "Any of these turns sampling on.")
    others = parser.add_argument_group("other settings")
    for name, spec in FIELDS.items():
        add = (others if spec.stage is None else stages).add_argument
        what = spec.help.replace("%", "%%")
        form: Any = {"action": ON_OR_OFF} if isinstance(spec, Switch) else {"metavar": spec.metavar}
        add(flag(name), default=argparse.SUPPRESS, help=what, **form)
    what = "run this Python function as a stage: last, or where --order names it; may repeat"
    stages.add_argument(
        "--stage", action="append", type=_stages.load, metavar="FILE:NAME", help=what
    )


def count(text: str, least: int = 1) -> int:
    """Read a whole number."""
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more, got {text!r}")
    return int(text)


def index(text: str) -> int:
    """Read a whole number that may be 0."""
    return count(text, least=0)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        message = f"must be a whole number from 0 to 2**64 - 1, got {text!r}"
        raise argparse.ArgumentTypeError(message)
    return int(text)


def _stop(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _json(text: str) -> Any:
    try:
        return json_files.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from error


def json_object(text: str) -> dict[str, Any]:
    """Read a JSON object."""
    value = _json(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text}")
    return value
