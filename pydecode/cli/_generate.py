"""``pydecode generate``."""

import argparse
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from pydecode import _calls
from pydecode._display import colours
from pydecode._engine.request import Request
from pydecode._inputs.call_options import REPORTED
from pydecode.cli import _arguments, _flags
from pydecode.cli._terminal import allow_any_character, harmless
from pydecode.results import Generation

HELP = "Stream a model's text for one prompt."
EXAMPLE = """\
pydecode generate --model distilbert/distilgpt2 --prompt "The old lighthouse" --top-p 0.9"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    _flags.add_model(parser)
    prompt = parser.add_argument_group("prompt")
    prompt.add_argument("--prompt", required=True, metavar="TEXT", help="the text; - reads stdin")
    _flags.add_chat(prompt)
    generation = parser.add_argument_group("generation")
    what = "colour each token by the model's probability for it"
    generation.add_argument("--color", "--colour", action="store_true", help=what)
    _flags.add_call(generation)
    _flags.add_draft(generation)
    _flags.add_methods(parser)
    _flags.add_beams(parser)
    _flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, load the model, and print its text as it comes."""
    keywords = _arguments.call(arguments, arguments.config, arguments.preset)
    if asked := [name for name in REPORTED if name in keywords]:
        raise _flags.UsageError(
            f"--config asks for {' and '.join(asked)}, and generate prints only text. Remove that, "
            "or use pydecode run."
        )
    text, make = _arguments.request(arguments, keywords)
    request = make(logprobs="raw") if arguments.color else make()
    shown = harmless if sys.stdout.isatty() else str
    pieces: Iterable[str] = map(shown, text.pieces(request, read_by_user=False))
    if request.beams or len(request.samples) > 1:
        texts = (
            "".join(_coloured(request, _steps_of(one)))
            if arguments.color
            else shown(one.text or "")
            for one in _calls.results(text.model, [request], draft=text.draft)[0]
        )
        pieces = [_listed(list(texts), len(request.samples))]
    elif arguments.color:
        events = _calls.events(text.model, [request], draft=text.draft, read_by_user=False)
        steps = ((one.token, one.logprob) for one in events if one.finish_reason != "eos")
        pieces = _coloured(request, steps)
    unseeded = "none (beam search)" if request.beams else "none (greedy decoding)"
    print(f"seed: {request.seed if request.draws else unseeded}", file=sys.stderr)
    if arguments.color:
        print(colours.legend_for_terminal(), file=sys.stderr)
    allow_any_character("replace")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def _steps_of(result: Generation) -> Iterable[tuple[int, float]]:
    tokens = result.tokens[:-1] if result.finish_reason == "eos" else result.tokens
    return zip(tokens, result.logprobs or (), strict=False)


def _coloured(request: Request, steps: Iterable[tuple[int, Any]]) -> Iterator[str]:
    reader: Any = request.prompt.reader
    for text, logprob in reader.scored(steps):
        yield colours.for_terminal(harmless(text), math.exp(logprob))


def _listed(texts: list[str], asked: int) -> str:
    if not texts:
        raise ValueError("no sequence meets the settings. Raise --max-new-tokens, or ban less.")
    if asked == 1:
        return texts[0]
    return "\n".join(f"--- {rank}\n{text}" for rank, text in enumerate(texts, 1))
