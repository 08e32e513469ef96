"""A text whose tokens are coloured by their probability."""

import codecs
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pydecode._display.tables import fragment, quoted_for_html
from pydecode._display.wording import percent, printable, quoted

# Gives the bytes that ``tokens[index]`` adds to a text.
PackedInput = Callable[[Sequence[int], int], bytes]


class Shade(NamedTuple):
    """The colour of the probabilities from `least` up, in a page and in a terminal."""

    least: float
    label: str
    css: str  # translucent, so that light and dark text can both be read on it
    ansi: int


_SHADES = (
    Shade(0.75, "75% or more", "#2a78d655", 111),
    Shade(0.25, "25% to 75%", "#2ab8d630", 195),
    Shade(0.05, "5% to 25%", "#f2cc0d4d", 229),
    Shade(0.01, "1% to 5%", "#f5820a73", 215),
    Shade(0.0, "under 1%", "#e0283c8c", 203),
)
_LINE_BREAK = "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n"


class Span(NamedTuple):
    """What a token adds to the text, its probability if that is known, and the lines on hover."""

    piece: bytes
    probability: float | None
    hover: list[str]


def _shade(probability: float) -> Shade:
    return next((shade for shade in _SHADES if probability >= shade.least), _SHADES[-1])


def for_terminal(text: str, probability: float) -> str:
    """Colour a text that holds no control character but tabs and line breaks."""
    start = f"\x1b[38;5;16;48;5;{_shade(probability).ansi}m"  # black on it, in any theme
    return "\n".join(line and f"{start}{line}\x1b[0m" for line in text.split("\n"))


def legend_for_terminal() -> str:
    """Return one line that says what the colours mean."""
    return " ".join(for_terminal(f" {shade.label} ", shade.least) for shade in _SHADES)


def of_tokens(
    tokens: Sequence[int],
    logprobs: Sequence[float] | None,
    tops: Sequence[Mapping[int, float]] | None,
    piece: PackedInput | None,
) -> Iterator[Span]:
    """Yield the span of each token. With no `piece` to spell them, they show their ids."""
    so_far: list[int] = []

    def spelt(token: int) -> bytes:
        so_far[-1] = token
        return b"" if piece is None else piece(so_far, len(so_far) - 1)

    def line(token: int, logprob: float | None) -> str:
        name = quoted(token, _text_of(spelt(token)))
        return name if logprob is None else f"{name}: {percent(math.exp(logprob))}"

    for step, token in enumerate(tokens):
        so_far.append(token)
        logprob = None if logprobs is None else logprobs[step]
        rivals = [line(*best) for best in (tops[step] if tops else {}).items() if best[0] != token]
        hover = [line(token, logprob), *["rivals:"] * bool(rivals), *rivals]
        probability = None if logprob is None else math.exp(logprob)
        yield Span(spelt(token) or f" #{token}".encode(), probability, hover)


def _text_of(piece: bytes) -> str | bytes | None:
    try:
        return piece.decode() or None
    except UnicodeDecodeError:
        return piece


def as_html(spans: Iterable[Span], *, prompt: str = "", note: str = "") -> str:
    """Return a fragment in ASCII: the prompt, the tokens, what the colours mean, and a note."""
    spans = list(_whole_characters(spans))
    text = f'<span style="opacity:0.65">{_shown(prompt)}</span>' * bool(prompt)
    text += "".join(map(_span, spans))
    keys = [_coloured(shade.label, shade, "padding:0 4px") for shade in _SHADES]
    keys = keys if any(span.probability is not None for span in spans) else []
    below = " ".join([*keys, quoted_for_html(printable(note))])
    style = "font-family:monospace;line-height:1.7;white-space:pre-wrap;overflow-wrap:anywhere"
    return fragment(f'<p style="{style}">{text}</p>\n<p style="font-size:85%">{below}</p>\n')


def _whole_characters(spans: Iterable[Span]) -> Iterator[Span]:
    """Join the tokens that share a character. Its probability is that of them all."""
    utf8, held = codecs.getincrementaldecoder("utf-8")("replace"), None
    for span in spans:
        if held is None:
            held = span
        else:
            both = span.probability and held.probability and span.probability * held.probability
            held = Span(held.piece + span.piece, both, [*held.hover, "", *span.hover])
        utf8.decode(span.piece)
        if not utf8.getstate()[0]:
            yield held
            held = None
    yield from [held] if held else ()


def _span(span: Span) -> str:
    hover = "&#10;".join(quoted_for_html(printable(line)) for line in span.hover)
    shade = None if span.probability is None else _shade(span.probability)
    text = _shown(span.piece.decode(errors="replace"), _LINE_BREAK)
    return _coloured(text, shade, "border-radius:3px", f' title="{hover}"')


def _coloured(markup: str, shade: Shade | None, style: str, attributes: str = "") -> str:
    colour = "" if shade is None else f"background-color:{shade.css};"
    return f'<span style="{colour}{style}"{attributes}>{markup}</span>'


def _shown(text: str, line_break: str = "\n") -> str:
    lines = ("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    return quoted_for_html(line_break.join(lines))
