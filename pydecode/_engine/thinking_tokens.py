"""The thinking markers that a tokenizer has, and where a prompt leaves a model among them."""

import re
from collections.abc import Mapping
from typing import Any

from pydecode._engine.request import Prompt
from pydecode._engine.thinking import FAMILIES, Markers, Thinking, tags_in
from pydecode._inputs.spelling import decode_verbatim, encode_within_text
from pydecode._inputs.tokenizer import Tokenizer, added_tokens
from pydecode.config import SamplingConfig

_CLOSING_TAG = re.compile(r"\W+/.*(think|thought|reason).*", re.IGNORECASE)
# What a chat template writes after its last control token, before the model's turn.
_TURN_HEADER = re.compile(r"\s*(assistant|model|ai)?:?\s*", re.IGNORECASE)
_MAX_MARKER_TOKENS = 16

# Parts of the regular expressions in a ``response_template``.
_WHITE_SPACE_PATTERN = re.compile(r"\\s\*|\\n\??")
_LITERAL_PATTERN = re.compile(r"(\\\W|[^\\.^$*+?{}\[\]|()])+")
_ESCAPED_CHARACTER = re.compile(r"\\(\W)")


class ThinkingTokens:
    """A tokenizer's thinking markers.

    Attributes
    ----------
    markers : tuple of Markers
        The known families that it has tokens for, its pairs of added tokens that are named like
        markers, and what its ``response_template`` declares.
    special : set of int
        The ids of its special tokens.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # By their text, the special and the added tokens.
        self._added_ids = dict(
            zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False)
        )
        self.special = set(self._added_ids.values())
        for token, entry in added_tokens(tokenizer).items():
            self._added_ids[entry.content] = token
            if entry.special:
                self.special.add(token)

        markers = [family for family in FAMILIES if self._has_tokens_for(family)]
        markers += self._added_pairs()
        declared = _declared_markers(tokenizer)
        if declared is not None:
            markers.append(declared)
        self.markers = tuple(dict.fromkeys(markers))

    def _has_tokens_for(self, family: Markers) -> bool:
        tags = tags_in(family.start + family.end + family.reply_start)
        return all(tag in self._added_ids for tag in tags)

    def _added_pairs(self) -> list[Markers]:
        """Return pairs of added tokens such as ``<mm:think>`` and ``</mm:think>``."""
        pairs = []
        for end in filter(_CLOSING_TAG.fullmatch, self._added_ids):
            start = end.replace("/", "", 1)
            if start in self._added_ids:
                pairs.append(Markers(start, end))
        return pairs

    def ids(self, marker: str) -> list[int]:
        """Return the tokens of a marker."""
        if marker in self._added_ids:
            return [self._added_ids[marker]]
        return encode_within_text(self.tokenizer, marker)

    def is_added(self, token: int) -> bool:
        """Say whether a token is an added one, and so no ordinary text."""
        return token in self._added_ids.values()

    def markers_of_config(self, config: SamplingConfig) -> list[Markers]:
        """Return the markers whose ids a config gives, as the tokenizer's family if they are."""
        if not config.thinking_start_ids or not config.thinking_end_ids:
            return []
        start = decode_verbatim(self.tokenizer, config.thinking_start_ids)
        end = decode_verbatim(self.tokenizer, config.thinking_end_ids)
        families = [
            family
            for family in self.markers
            if family.start.strip() == start.strip() and family.end == end
        ]
        if families:
            return families
        return [Markers(start, end)] if start and end else []


class PromptEnd:
    """The end of a prompt, which tells whether the model is thinking, or may begin to."""

    def __init__(self, tokens: ThinkingTokens, prompt: Prompt, config: SamplingConfig) -> None:
        self._tokens = tokens
        self._prompt = prompt
        self._config_markers = tokens.markers_of_config(config)

        # Only the last turn matters. It follows the last special token, but a marker may begin a
        # few tokens earlier, and have that one as a part.
        ids = prompt.history.tolist()
        turn = len(ids)
        while turn > 0 and ids[turn - 1] not in tokens.special:
            turn -= 1
        first = max(turn - _MAX_MARKER_TOKENS, 0)
        before_turn = decode_verbatim(tokens.tokenizer, ids[first:turn]) if turn > 0 else ""
        turn_text = decode_verbatim(tokens.tokenizer, ids[first:])[len(before_turn) :]
        self._text = before_turn + turn_text
        self._turn_start = len(before_turn)  # in `_text`

    def thinking(self) -> Thinking:
        """Return how the text that follows the prompt is to be read."""
        model_markers = (*self._config_markers, *self._tokens.markers)
        for markers in (*model_markers, *FAMILIES):
            if self._is_inside(markers):
                return Thinking(model_markers, opened=markers)
        # Once the prompt has closed the thinking, a marker in mid-line is only spoken of.
        text = self._text.rstrip()
        still_counting = [
            markers
            for markers in model_markers
            if markers.has_channels or not text.endswith(markers.end)
        ]
        return Thinking(tuple(still_counting))

    def expected_markers(self) -> Markers | None:
        """Return the markers that the model may begin its text with, if it is one that thinks."""
        if self._config_markers:
            markers: Markers | None = self._config_markers[0]
        elif self._opens_a_turn():
            markers = self._markers_of_chat_model()
        else:
            markers = None
        if markers is None:
            return None
        before_reply = markers.reply_start if markers.has_channels else markers.end
        is_in_reply = self._text.rstrip().endswith(before_reply)
        return None if is_in_reply else markers

    def _opens_a_turn(self) -> bool:
        """Say whether the model's turn comes next, also in a chat that was given as text or ids."""
        if not self._prompt.continues:
            return True
        if self._turn_start == 0:
            return False
        return _TURN_HEADER.fullmatch(self._text[self._turn_start :]) is not None

    def _markers_of_chat_model(self) -> Markers | None:
        for markers in self._tokens.markers:
            if markers.has_channels:
                return markers
        # Many models that never think have the tokens of one that does, so the template decides.
        template = self._prompt.chat_template
        if not template:
            template = str(getattr(self._tokens.tokenizer, "chat_template", None))
        for markers in (*self._tokens.markers, *FAMILIES):
            if not markers.has_channels and (markers.start in template or markers.end in template):
                return markers
        return None

    def _is_inside(self, markers: Markers) -> bool:
        """Say whether the prompt ends in open thinking, and does not just speak of a marker."""
        text = self._text
        marker_start = text.rfind(markers.start)
        if marker_start < 0:
            return False
        marker_end = marker_start + len(markers.start)
        if marker_end < self._turn_start or markers.end in text[marker_end:]:
            return False
        thoughts = text[marker_end:].strip()
        if not thoughts:
            return True
        # All of a new turn's opening is the template's, which tells it from a user's words.
        template = self._prompt.chat_template
        if self._prompt.new_turn and template is not None and thoughts not in template:
            return False
        return marker_start <= self._turn_start or text[marker_start - 1] == "\n"


def _declared_markers(tokenizer: Tokenizer) -> Markers | None:
    """Return the markers in a tokenizer's ``response_template``, which transformers 5 reads."""
    response_template = getattr(tokenizer, "response_template", None) or {}
    fields = response_template.get("fields", {})
    for name in ("reasoning_content", "thinking", "reasoning"):
        thinking_field = fields.get(name, {})
        start = _delimiter(thinking_field, "open")
        end = _delimiter(thinking_field, "close")
        if start and end:
            reply_field = fields.get("content", {})
            reply_start = _delimiter(reply_field, "open")
            reply_end = _delimiter(reply_field, "close") if reply_start else ""
            return Markers(start, end, reply_start=reply_start, reply_end=reply_end)
    return None


def _delimiter(field: Mapping[str, Any], side: str) -> str:
    """Return the text that opens or closes a field, or "" if that is a pattern of several texts."""
    texts = field.get(side)
    if texts:
        text = texts if isinstance(texts, str) else texts[0]
        return str(text).rstrip()
    pattern = _WHITE_SPACE_PATTERN.sub("", field.get(f"{side}_pattern", ""))
    if not _LITERAL_PATTERN.fullmatch(pattern):
        return ""
    return _ESCAPED_CHARACTER.sub(r"\1", pattern)
