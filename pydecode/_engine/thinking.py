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
_UTF8_DECODER = codecs.getincrementaldecoder("utf-8")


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
        """Whether a marker opens the reply too."""
        return bool(self.reply_start)

    @property
    def max_line_breaks(self) -> int:
        """How many line breaks a grammar allows before the reply."""
        return 0 if self.has_channels else MAX_LINE_BREAKS

    @functools.cached_property
    def reply_header(self) -> re.Pattern[bytes]:
        """What opens a reply: `reply_start`, in which Harmony may name the reply's format.

        Without channels the pattern is empty, and so matches anywhere.
        """
        message = re.escape("<|message|>")
        message_with_format = rf"(?: ?<\|constrain\|>\w*)?{message}"
        pattern = re.escape(self.reply_start).replace(message, message_with_format)
        return re.compile(pattern.encode())

    @functools.cached_property
    def signature(self) -> re.Pattern[bytes]:
        """The markers that show a text to be of this family.

        An `end` with no start closes thinking that the prompt opened, and matches as the group
        "end". With channels it ends any message, so the reply's header takes its place.
        """
        start = re.escape(self.start.encode())
        if self.has_channels:
            return re.compile(start + b"|" + self.reply_header.pattern)
        end = re.escape(self.end.encode())
        return re.compile(start + b"|(?P<end>" + end + b")")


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

# Most texts have none of these, and one search tells. A group's name cannot come twice in it.
_ANY_SIGNATURE = re.compile(
    b"|".join(markers.signature.pattern.replace(b"?P<end>", b"?:") for markers in FAMILIES)
)


def tags_in(markers: str) -> list[str]:
    """Return the parts of some markers that a tokenizer may have as tokens."""
    return _TAG.findall(markers)


class SplitText(NamedTuple):
    """A text's thinking and its reply. Each is None if the text has none."""

    thinking: str | None
    reply: str | None


class _Sections(NamedTuple):
    """Where a text has its thinking and its reply. A list is empty if it has none."""

    thinking: list[slice]
    reply: list[slice]


class _MarkerMatch(NamedTuple):
    """The first marker of a family in a text."""

    family: Markers
    position: int
    is_end: bool  # so all that precedes it is thinking


@dataclasses.dataclass(frozen=True)
class Thinking:
    """What is known of a text's thinking before the text is written.

    Attributes
    ----------
    model_markers : tuple of Markers
        The model's markers, which count anywhere. Those of other `FAMILIES` count only at the
        start of a line, as a reply may speak of them.
    opened : Markers or None
        The markers of the thinking that the prompt leaves open.
    has_grammar : bool
        A grammar binds the reply, so nothing within that is a marker.
    """

    model_markers: tuple[Markers, ...] = ()
    opened: Markers | None = None
    has_grammar: bool = False

    def parts(self, text: bytes, shown: Sequence[bool] | None = None) -> SplitText:
        """Return a text's thinking and its reply, made of the bytes that are `shown`."""
        sections = self._sections(text)
        reply = "".join(_decode_span(text, span, shown) for span in sections.reply)
        if not sections.thinking:
            return SplitText(thinking=None, reply=reply if sections.reply else None)
        thoughts = [_decode_span(text, span, shown).strip() for span in sections.thinking]
        if not self.has_grammar:
            reply = reply.lstrip()
        return SplitText(thinking="\n\n".join(thoughts), reply=reply or None)

    def _sections(self, text: bytes) -> _Sections:
        """Find the thinking and the reply in a generated text."""
        if self.opened is not None:
            return self._split(text, self.opened, starts_inside=True)
        families = self.model_markers
        if _ANY_SIGNATURE.search(text):
            families += FAMILIES
        matches = []
        for family in families:
            match = self._first_marker(text, family)
            if match is not None:
                matches.append(match)
        if not matches:
            return _Sections(thinking=[], reply=self._unmarked_reply(text))

        def rank(match: _MarkerMatch) -> tuple[int, bool]:
            # Of two families that start alike, it is the one whose reply is there.
            lacks_reply = match.family.reply_header.search(text) is None
            return match.position, lacks_reply

        first = min(matches, key=rank)
        return self._split(text, first.family, starts_inside=first.is_end)

    def _first_marker(self, text: bytes, family: Markers) -> _MarkerMatch | None:
        """Find the first of a family's markers that counts."""
        is_the_models = family in self.model_markers
        if self.has_grammar:  # which leaves room for thinking only at the start
            match = family.signature.match(text.removeprefix(b"\n"))
            if not is_the_models or match is None or match.lastgroup == "end":
                return None
            return _MarkerMatch(family, position=0, is_end=False)
        for match in family.signature.finditer(text):
            if is_the_models or _starts_a_line(text, match.start()):
                return _MarkerMatch(family, match.start(), is_end=match.lastgroup == "end")
        return None

    def _unmarked_reply(self, text: bytes) -> list[slice]:
        """Return the reply of a text with no thinking. The prompt may have opened its channel."""
        stop = len(text)
        if self.has_grammar:
            return [slice(0, stop)]
        for markers in self.model_markers:
            stop = _find_or_stop(text, markers.reply_end, 0, stop)
            if markers.has_channels:
                for tag in tags_in(markers.start):
                    if tag.encode() in text[:stop]:
                        return []  # the text is on another channel, as a tool call is
        return [slice(0, stop)]

    def _split(self, text: bytes, markers: Markers, *, starts_inside: bool) -> _Sections:
        """Go through a text from marker to marker, in and out of the thinking."""
        sections = _Sections(thinking=[], reply=[])
        position = 0
        is_inside = starts_inside
        while position <= len(text):
            if is_inside:
                stop = _find_or_stop(text, markers.end, position, len(text))
                sections.thinking.append(slice(position, stop))
                position = stop + len(markers.end.encode())
            else:
                stop = self._next_start(text, markers, position)
                reply = self._reply_within(text, markers, position, stop)
                if reply is not None:
                    sections.reply.append(reply)
                position = stop + len(markers.start.encode())
            is_inside = not is_inside
        return sections

    def _next_start(self, text: bytes, markers: Markers, position: int) -> int:
        """Return where the thinking next opens from `position` on, or else the text's end."""
        start = _find_or_stop(text, markers.start, position, len(text))
        if self.has_grammar:
            return start if text[:start] in (b"", b"\n") else len(text)
        is_closed = text.find(markers.end.encode(), start) >= 0
        comes_at_once = not text[position:start].strip()
        if markers in self.model_markers or is_closed or comes_at_once:
            return start
        while start < len(text) and not _starts_a_line(text, start):
            start = _find_or_stop(text, markers.start, start + 1, len(text))
        return start

    def _reply_within(self, text: bytes, markers: Markers, start: int, stop: int) -> slice | None:
        """Return the reply in a stretch that is no thinking, or None if it is another channel."""
        header = markers.reply_header.search(text, start, stop)
        if header is None:
            return None
        start = header.end()
        if not self.has_grammar:
            return slice(start, _find_or_stop(text, markers.reply_end, start, stop))
        for _ in range(markers.max_line_breaks):
            if text.startswith(b"\n", start, stop):
                start += 1
        return slice(start, stop)


def _decode_span(text: bytes, span: slice, shown: Sequence[bool] | None) -> str:
    """Decode the `shown` bytes of a span, without a last character that the length limit cut."""
    data = text[span]
    if shown is not None:
        data = bytes(itertools.compress(data, shown[span]))
    return _UTF8_DECODER("replace").decode(data, final=False)


def _starts_a_line(text: bytes, position: int) -> bool:
    line_start = text.rfind(b"\n", 0, position) + 1
    return not text[line_start:position].strip()


def _find_or_stop(text: bytes, marker: str, start: int, stop: int) -> int:
    """Return where a marker first stands between two positions, or else `stop`."""
    if not marker:
        return stop
    position = text.find(marker.encode(), start, stop)
    return stop if position < 0 else position
