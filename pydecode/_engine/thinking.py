"""Telling a model's thinking from its reply. Marks, turns and grammars all go by this.

Texts are UTF-8 here, with their special tokens written out.
"""

import codecs
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

# The line breaks that a grammar allows between the thinking and the reply.
MAX_LINE_BREAKS = 2
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|◁[^◁▷]+▷")


@dataclasses.dataclass(frozen=True)
class Markers:
    """How a family of models sets its thinking apart.

    A family with channels marks its reply too. It writes `start`, the thinking, `end`,
    `next_message`, `reply_start`, the reply and `reply_end`.
    """

    start: str
    end: str
    next_message: str = ""
    reply_start: str = ""
    reply_end: str = ""

    @property
    def has_channels(self) -> bool:
        """Whether the reply is marked too."""
        return bool(self.reply_start)

    @functools.cached_property
    def reply_header(self) -> re.Pattern[bytes]:
        """What opens a reply on a channel. Harmony may name the reply's format in it."""
        message = re.escape("<|message|>")
        pattern = re.escape(self.reply_start).replace(
            message, rf"(?: ?<\|constrain\|>\w*)?{message}"
        )
        return re.compile(pattern.encode())

    @functools.cached_property
    def telling(self) -> re.Pattern[bytes]:
        """The markers that show a text to be of this family.

        An `end` with no start closes a section that the prompt opened. With channels it ends any
        message, and so tells nothing.
        """
        start, end = re.escape(self.start.encode()), re.escape(self.end.encode())
        other = self.reply_header.pattern if self.reply_start else b"(?P<end>" + end + b")"
        return re.compile(start + b"|" + other)


THINK = Markers("<think>", "</think>")
FAMILIES = (
    THINK,
    Markers("<thinking>", "</thinking>"),
    Markers("<thought>", "</thought>"),  # EXAONE
    Markers("<seed:think>", "</seed:think>"),
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("◁think▷", "◁/think▷"),  # Kimi-VL
    Markers("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Markers("<|channel>thought", "<channel|>"),  # Gemma 4
    Markers(  # Apriel
        "<|begin_assistant|>\nHere are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        reply_end="[END FINAL RESPONSE]",
    ),
    Markers(  # Harmony, as in gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        reply_start="<|channel|>final<|message|>",
        reply_end="<|end|>",
    ),
    Markers(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        next_message="<|start|>assistant",
        reply_start=" to=user<|message|>",
        reply_end="<|eot|>",
    ),
    Markers(  # Solar
        "<|think|>",
        "<|end|>",
        next_message="<|begin|>assistant",
        reply_start="<|content|>",
        reply_end="<|end|>",
    ),
    Markers(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        next_message="<|message_model|>",
        reply_start="<|content_text|>",
        reply_end="<|end_message|>",
    ),
    Markers(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        reply_start="<|open|>response<|sep|>",
        reply_end="<|close|>response<|sep|>",
    ),
    Markers(  # Command A
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        reply_start="<|START_RESPONSE|>",
        reply_end="<|END_RESPONSE|>",
    ),
    Markers(  # Cohere's later models
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        reply_start="<|START_TEXT|>",
        reply_end="<|END_TEXT|>",
    ),
)


# Most texts have none of these, and one search tells.
_ANY_FAMILY = re.compile(
    b"|".join(markers.telling.pattern.replace(b"?P<end>", b"?:") for markers in FAMILIES)
)


def tags_in(markers: str) -> list[str]:
    """Return the parts of some markers that a tokenizer may have as tokens."""
    return _TAG.findall(markers)


class SplitText(NamedTuple):
    """A text's thinking and its reply. Each is None if the text has none."""

    thinking: str | None
    reply: str | None


Parts = SplitText  # RENAMED


class _Sections(NamedTuple):
    """Where a text has its thinking and its reply. A list is empty if it has none."""

    thinking: list[slice]
    reply: list[slice]


@dataclasses.dataclass(frozen=True)
class Thinking:
    """What is known of a text's thinking before the text is written.

    Attributes
    ----------
    own : tuple of Markers
        The model's markers, which count anywhere. Those of other `FAMILIES` count only at the
        start of a line, as a reply may speak of them.
    opened : Markers or None
        Those of the section that the prompt leaves open.
    has_grammar : bool
        A grammar binds the reply, so nothing within that is a marker.
    """

    own: tuple[Markers, ...] = ()
    opened: Markers | None = None
    has_grammar: bool = False

    @property
    def model_markers(self) -> tuple[Markers, ...]:  # RENAMED
        """The model's markers."""
        return self.own

    def parts(self, text: bytes, shown: Sequence[bool] | None = None) -> SplitText:
        """Return a text's thinking and its reply, made of the bytes that are `shown`."""

        def read(span: slice) -> str:
            kept = text[span]
            if shown is not None:
                kept = bytes(itertools.compress(kept, shown[span]))
            # This leaves out a last character that the length limit cut short.
            return codecs.getincrementaldecoder("utf-8")("replace").decode(kept)

        sections = self._sections(text)
        reply = "".join(map(read, sections.reply))
        if not sections.thinking:
            return SplitText(None, reply if sections.reply else None)
        thinking = "\n\n".join(read(span).strip() for span in sections.thinking)
        if not self.has_grammar:
            reply = reply.lstrip()
        return SplitText(thinking, reply or None)

    def _sections(self, text: bytes) -> _Sections:
        """Find the thinking and the reply in a generated text."""
        if self.opened is not None:
            return self._split(text, self.opened, is_inside=True)
        families = (*self.own, *FAMILIES) if _ANY_FAMILY.search(text) else self.own
        matches = ((self._first_marker(text, markers), markers) for markers in families)
        found = [(match, markers) for match, markers in matches if match is not None]
        if not found:
            return _Sections([], self._unmarked_reply(text))
        # Of two families that start alike, it is the one whose reply is there.
        match, markers = min(
            found, key=lambda pair: (pair[0].start(), not pair[1].reply_header.search(text))
        )
        return self._split(text, markers, is_inside=match.lastgroup == "end")

    def _unmarked_reply(self, text: bytes) -> list[slice]:
        """Return a text's reply, whose channel the prompt may have opened. Another one has none."""
        stop = len(text)
        for markers in () if self.has_grammar else self.own:
            stop = _before(text, markers.reply_end, 0, stop)
            headers = tags_in(markers.start) if markers.reply_start else []
            if any(tag.encode() in text[:stop] for tag in headers):
                return []
        return [slice(0, stop)]

    def _first_marker(self, text: bytes, markers: Markers) -> re.Match[bytes] | None:
        """Find the first of a family's markers that counts."""
        if self.has_grammar:
            match = markers.telling.match(text.removeprefix(b"\n")) if markers in self.own else None
            return None if match and match.lastgroup == "end" else match
        for match in markers.telling.finditer(text):
            if markers in self.own or _starts_a_line(text, match.start()):
                return match
        return None

    def _split(self, text: bytes, markers: Markers, is_inside: bool) -> _Sections:
        thoughts: list[slice] = []
        others: list[slice] = []
        place = 0
        while place <= len(text):
            if is_inside:
                stop = _before(text, markers.end, place, len(text))
                thoughts.append(slice(place, stop))
                place = stop + len(markers.end.encode())
            else:
                stop = self._next_start(text, markers, place)
                others.append(slice(place, stop))
                place = stop + len(markers.start.encode())
            is_inside = not is_inside
        replies = [self._reply_within(text, span, markers) for span in others]
        return _Sections(thoughts, [span for span in replies if span is not None])

    def _next_start(self, text: bytes, markers: Markers, place: int) -> int:
        """Return where the thinking next opens, or else the text's end."""
        start = _before(text, markers.start, place, len(text))
        if self.has_grammar:
            return start if text[:start] in (b"", b"\n") else len(text)
        is_closed = text.find(markers.end.encode(), start) >= 0
        if markers in self.own or is_closed or not text[place:start].strip():
            return start
        while start < len(text) and not _starts_a_line(text, start):
            start = _before(text, markers.start, start + 1, len(text))
        return start

    def _reply_within(self, text: bytes, span: slice, markers: Markers) -> slice | None:
        """Return the reply in a stretch that is no thinking. Another channel holds none."""
        header = markers.reply_header.search(text, span.start, span.stop)
        if header is None:
            return None
        start = header.end()
        if self.has_grammar:
            for _ in range(0 if markers.reply_start else MAX_LINE_BREAKS):
                if text.startswith(b"\n", start, span.stop):
                    start += 1
            return slice(start, span.stop)
        return slice(start, _before(text, markers.reply_end, start, span.stop))


def _starts_a_line(text: bytes, place: int) -> bool:
    line_start = text.rfind(b"\n", 0, place) + 1
    return not text[line_start:place].strip()


def _before(text: bytes, marker: str, start: int, stop: int) -> int:
    """Return where a marker first stands between two places, or else the second."""
    place = text.find(marker.encode(), start, stop) if marker else -1
    return stop if place < 0 else place
