"""A text whose tokens are coloured by their probability."""

import codecs
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pydecode._display.tables import ascii_html, fragment, printable_html
from pydecode._display.wording import percent, printable, quoted, token_text

# Given ``tokens`` and ``index``, returns the bytes that ``tokens[index]`` adds to the text.
TokenSpeller = Callable[[Sequence[int], int], bytes]


class Shade(NamedTuple):
    """The colour of a range of probabilities, in a page and in a terminal."""

    min_probability: float
    label: str
    css: str  # translucent, so that light and dark text can both be read on it
    ansi: int  # one of a terminal's 256 colours


_SHADES = (
    Shade(0.75, "75% or more", "#2a78d655", 111),
    Shade(0.25, "25% to 75%", "#2ab8d630", 195),
    Shade(0.05, "5% to 25%", "#f2cc0d4d", 229),
    Shade(0.01, "1% to 5%", "#f5820a73", 215),
    Shade(0.0, "under 1%", "#e0283c8c", 203),
)
_VISIBLE_LINE_BREAK = "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n"


class Span(NamedTuple):
    """What a token adds to the text, its probability if that is known, and its tooltip's lines."""

    utf8: bytes
    probability: float | None
    tooltip: list[str]


def _shade_of(probability: float) -> Shade:
    for shade in _SHADES:
        if probability >= shade.min_probability:
            return shade
    return _SHADES[-1]


def for_terminal(text: str, probability: float) -> str:
    """Colour a text that holds no control character but tabs and line breaks."""
    start = f"\x1b[38;5;16;48;5;{_shade_of(probability).ansi}m"  # black on it, in any theme
    lines = [f"{start}{line}\x1b[0m" if line else "" for line in text.split("\n")]
    return "\n".join(lines)


def legend_for_terminal() -> str:
    """Return one line that says what the colours mean."""
    return " ".join(for_terminal(f" {shade.label} ", shade.min_probability) for shade in _SHADES)


def of_tokens(
    tokens: Sequence[int],
    logprobs: Sequence[float] | None,
    top_logprobs: Sequence[Mapping[int, float]] | None,
    speller: TokenSpeller | None,
) -> Iterator[Span]:
    """Yield the span of each token. With no `speller`, tokens show their ids."""
    earlier_tokens: list[int] = []

    def spell(token: int) -> bytes:
        """Return what a token would add after the earlier ones, which it can depend on."""
        if speller is None:
            return b""
        earlier_tokens.append(token)
        utf8 = speller(earlier_tokens, len(earlier_tokens) - 1)
        earlier_tokens.pop()
        return utf8

    def tooltip_line(token: int, logprob: float | None) -> str:
        name = quoted(token, token_text(spell(token)))
        return name if logprob is None else f"{name}: {percent(math.exp(logprob))}"

    for step, token in enumerate(tokens):
        logprob = None if logprobs is None else logprobs[step]
        top_tokens = top_logprobs[step] if top_logprobs else {}
        rivals = [tooltip_line(rival, top_tokens[rival]) for rival in top_tokens if rival != token]
        tooltip = [tooltip_line(token, logprob)]
        if rivals:
            tooltip += ["rivals:", *rivals]
        probability = None if logprob is None else math.exp(logprob)
        yield Span(spell(token) or f" #{token}".encode(), probability, tooltip)
        earlier_tokens.append(token)


def as_html(spans: Iterable[Span], *, prompt: str = "", note: str = "") -> str:
    """Return a fragment in ASCII: the prompt, the tokens, what the colours mean, and a note."""
    spans = list(_whole_characters(spans))
    text = "".join(map(_span_html, spans))
    if prompt:
        text = f'<span style="opacity:0.65">{_text_html(prompt)}</span>{text}'
    legend = []
    if any(span.probability is not None for span in spans):
        legend = [_coloured(shade.label, shade, "padding:0 4px") for shade in _SHADES]
    caption = " ".join([*legend, printable_html(note)])
    style = "font-family:monospace;line-height:1.7;white-space:pre-wrap;overflow-wrap:anywhere"
    return fragment(f'<p style="{style}">{text}</p>\n<p style="font-size:85%">{caption}</p>\n')


def _whole_characters(spans: Iterable[Span]) -> Iterator[Span]:
    """Join the spans of tokens that share the bytes of one character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    unfinished: Span | None = None
    for span in spans:
        unfinished = span if unfinished is None else _joined(unfinished, span)
        decoder.decode(span.utf8)
        undecoded_bytes, _ = decoder.getstate()
        if not undecoded_bytes:
            yield unfinished
            unfinished = None
    if unfinished is not None:
        yield unfinished


def _joined(first: Span, second: Span) -> Span:
    """Return one span for two tokens in a row, with their joint probability."""
    probability = None
    if first.probability is not None and second.probability is not None:
        probability = first.probability * second.probability
    return Span(first.utf8 + second.utf8, probability, [*first.tooltip, "", *second.tooltip])


def _span_html(span: Span) -> str:
    tooltip = "&#10;".join(map(printable_html, span.tooltip))
    shade = None if span.probability is None else _shade_of(span.probability)
    text = _text_html(span.utf8.decode(errors="replace"), _VISIBLE_LINE_BREAK)
    return _coloured(text, shade, "border-radius:3px", f' title="{tooltip}"')


def _coloured(markup: str, shade: Shade | None, style: str, attributes: str = "") -> str:
    colour = "" if shade is None else f"background-color:{shade.css};"
    return f'<span style="{colour}{style}"{attributes}>{markup}</span>'


def _text_html(text: str, line_break: str = "\n") -> str:
    """Escape a text, but let its tabs and line breaks act."""
    lines = ["\t".join(map(printable, line.split("\t"))) for line in text.split("\n")]
    return ascii_html(line_break.join(lines))
