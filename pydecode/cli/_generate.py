"""``pydecode generate``."""

import argparse
import math
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from pydecode import _calls
from pydecode._display import colours
from pydecode._engine.drafts import can_draft
from pydecode._engine.request import Request
from pydecode._inputs.call_options import REPORTED
from pydecode.cli import _arguments, _flags
from pydecode.cli._parser import UsageError
from pydecode.cli._terminal import allow_any_character, harmless
from pydecode.results import Generation, Token

if TYPE_CHECKING:
    from pydecode.hf._text.calls import TextModel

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
    generation.add_argument(
        "--color",
        "--colour",
        action="store_true",
        help="colour each token by the model's probability for it",
    )
    _flags.add_call(generation)
    _flags.add_draft(generation)
    _flags.add_methods(parser)
    _flags.add_beams(parser)
    _flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, load the model, and print its text as it comes."""
    keywords = _arguments.call(arguments, arguments.config, arguments.preset)
    reported = [name for name in REPORTED if name in keywords]
    if reported:
        raise UsageError(
            f"--config asks for {' and '.join(reported)}, and generate prints only text. Remove "
            "that, or use pydecode run."
        )
    text_model, make_request = _arguments.request(arguments, keywords)
    request = make_request(logprobs="raw") if arguments.color else make_request()
    if arguments.draft is None and can_draft(request):
        draft_notice = text_model.draft_where_it_pays(most_steps=request.limit)
        if draft_notice is not None:
            print(draft_notice, file=sys.stderr)
    pieces: Iterable[str]
    if request.beams or len(request.samples) > 1:
        pieces = [_all_results(text_model, request, coloured=arguments.color)]
    else:
        pieces = _streamed(text_model, request, coloured=arguments.color)

    print(f"seed: {_describe_seed(request)}", file=sys.stderr)
    if arguments.color:
        print(colours.legend_for_terminal(), file=sys.stderr)
    allow_any_character("replace")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def _describe_seed(request: Request) -> str:
    if request.draws:
        return str(request.seed)
    return "none (beam search)" if request.beams else "none (greedy decoding)"


def _streamed(text_model: "TextModel", request: Request, *, coloured: bool) -> Iterator[str]:
    """Return the pieces of a request's only text. The model runs as they are read."""
    if not coloured:
        return map(_for_stdout, text_model.pieces(request, read_by_user=False))
    events = _calls.events(text_model.model, [request], draft=text_model.draft, read_by_user=False)
    return _in_colour(request, _steps_of_events(events))


def _all_results(text_model: "TextModel", request: Request, *, coloured: bool) -> str:
    """Decode a request to its end, and return its texts: numbered, if it asks for several."""
    [results] = _calls.results(text_model.model, [request], draft=text_model.draft)
    if not results:
        raise ValueError("no sequence meets the settings. Raise --max-new-tokens, or ban less.")
    if coloured:
        texts = ["".join(_in_colour(request, _steps_of_result(result))) for result in results]
    else:
        texts = [_for_stdout(result.text or "") for result in results]
    if len(request.samples) == 1:
        return texts[0]
    return "\n".join(f"--- {rank}\n{text}" for rank, text in enumerate(texts, 1))


def _for_stdout(text: str) -> str:
    """Escape control characters for a terminal. A pipe or a file gets the text as it is."""
    return harmless(text) if sys.stdout.isatty() else text


def _steps_of_events(events: Iterable[Token]) -> Iterator[tuple[int, float]]:
    for event in events:
        assert event.logprob is not None  # the request asks for them
        if event.finish_reason != "eos":
            yield event.token, event.logprob


def _steps_of_result(result: Generation) -> Iterable[tuple[int, float]]:
    tokens = result.tokens[:-1] if result.finish_reason == "eos" else result.tokens
    return zip(tokens, result.logprobs or (), strict=False)


def _in_colour(request: Request, steps: Iterable[tuple[int, float]]) -> Iterator[str]:
    """Yield a text in parts, given its tokens and their logprobs, each in its token's colour."""
    from pydecode.hf._text.detokenize import Detokenizer

    assert isinstance(request.prompt.reader, Detokenizer)
    for text, logprob in request.prompt.reader.scored(steps):
        yield colours.for_terminal(harmless(text), math.exp(logprob))
