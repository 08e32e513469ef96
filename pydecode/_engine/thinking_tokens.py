"""The thinking markers that a tokenizer has, and where a prompt leaves a model among them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydecode._engine.request import Prompt
from pydecode._engine.thinking import FAMILIES, Markers, Thinking, tags_in
from pydecode._inputs.spelling import added_tokens, spelt
from pydecode.config import SamplingConfig

_CLOSING_TAG = re.compile(r"\W+/.*(think|thought|reason).*", re.IGNORECASE)
# What a chat template writes after its last control token, before the model's turn.
_TURN_HEADER = re.compile(r"\s*(assistant|model|ai)?:?\s*", re.IGNORECASE)
# No marker has more tokens than this.
_MARKER_TOKENS = 16


class ThinkingTokens:
    """A tokenizer's `own` markers: those that it declares, and those that it has tokens for."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = added_tokens(tokenizer)
        self._ids = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        self.special = {*self._ids.values(), *(id for id, token in added.items() if token.special)}
        self._ids |= {token.content: id for id, token in added.items()}
        found = [*filter(self._has_tokens, FAMILIES), *self._pairs(), *_declared(tokenizer)]
        self.own = tuple(dict.fromkeys(found))

    def _has_tokens(self, markers: Markers) -> bool:
        tags = tags_in(markers.start + markers.end + markers.reply_start)
        return all(tag in self._ids for tag in tags)

    def _pairs(self) -> Iterator[Markers]:
        """Yield added tokens such as ``<mm:think>`` and ``</mm:think>``."""
        for end in filter(_CLOSING_TAG.fullmatch, self._ids):
            if (start := end.replace("/", "", 1)) in self._ids:
                yield Markers(start, end)

    def ids(self, marker: str) -> list[int]:
        """Return the tokens of a marker."""
        return [self._ids[marker]] if marker in self._ids else spelt(self.tokenizer, marker)

    def is_added(self, token: int) -> bool:
        """Say whether a token is an added one, and so no ordinary text."""
        return token in self._ids.values()

    def after(self, prompt: Prompt, config: SamplingConfig) -> Thinking:
        """Return how the text that follows a prompt is to be read."""
        own = (*self._named_by(config), *self.own)
        earlier, last = self._last_stretch(prompt.history.tolist())
        # All of a new turn's opening is the template's, which tells it from a user's words.
        template = prompt.chat_template if prompt.new_turn else None
        for markers in (*own, *FAMILIES):
            if _is_open(markers, earlier, last, template):
                return Thinking(own, markers)
        # Once the prompt has closed the thinking, a marker in mid-line is only spoken of.
        ending = (earlier + last).rstrip()
        return Thinking(
            tuple(one for one in own if one.reply_start or not ending.endswith(one.end))
        )

    def opening(self, prompt: Prompt, config: SamplingConfig) -> Markers | None:
        """Return the markers that the model may begin its text with, if it is one that thinks."""
        earlier, last = self._last_stretch(prompt.history.tolist())
        thinkers = self._named_by(config)
        if not prompt.continues or (earlier and _TURN_HEADER.fullmatch(last)):
            template = prompt.chat_template or str(getattr(self.tokenizer, "chat_template", None))
            thinkers += [markers for markers in self.own if markers.reply_start]
            # Many models that never think have the tokens of one that does.
            for markers in (*self.own, *FAMILIES):
                if not markers.reply_start and (
                    markers.start in template or markers.end in template
                ):
                    thinkers.append(markers)
        if not thinkers:
            return None
        markers = thinkers[0]
        is_in_reply = (earlier + last).rstrip().endswith(markers.reply_start or markers.end)
        return None if is_in_reply else markers

    def _named_by(self, config: SamplingConfig) -> list[Markers]:
        if not (config.thinking_start_ids and config.thinking_end_ids):
            return []
        start, end = self._decode(config.thinking_start_ids), self._decode(config.thinking_end_ids)
        known = [one for one in self.own if (one.start.strip(), one.end) == (start.strip(), end)]
        return known or ([Markers(start, end)] if start and end else [])

    def _last_stretch(self, prompt: Sequence[int]) -> tuple[str, str]:
        """Return the few tokens up to a prompt's last special one, and all that follow, as text."""
        cut = len(prompt)
        while cut and prompt[cut - 1] not in self.special:
            cut -= 1
        first = max(cut - _MARKER_TOKENS, 0)
        earlier = self._decode(prompt[first:cut]) if cut else ""
        return earlier, self._decode(prompt[first:])[len(earlier) :]

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def _is_open(markers: Markers, earlier: str, last: str, template: str | None) -> bool:
    """Say whether a prompt ends inside a section. One that only speaks of a marker does not."""
    text = earlier + last
    place = text.rfind(markers.start)
    after = place + len(markers.start)
    if place < 0 or after < len(earlier) or markers.end in text[after:]:
        return False
    thoughts = text[after:].strip()
    if not thoughts:
        return True
    if template is not None and thoughts not in template:
        return False
    return place <= len(earlier) or text[place - 1] == "\n"


def _declared(tokenizer: Any) -> list[Markers]:
    """Return the markers in a tokenizer's ``response_template``, which transformers 5 reads."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for name in ("reasoning_content", "thinking", "reasoning"):
        start, end = (_literal(fields.get(name, {}), key) for key in ("open", "close"))
        if start and end:
            reply_start = _literal(fields.get("content", {}), "open")
            reply_end = _literal(fields.get("content", {}), "close") if reply_start else ""
            return [Markers(start, end, reply_start=reply_start, reply_end=reply_end)]
    return []


def _literal(field: Mapping[str, Any], key: str) -> str:
    """Return the text of a field's delimiter, unless it is a pattern that several texts fit."""
    if text := field.get(key):
        return str(text if isinstance(text, str) else text[0]).rstrip()
    pattern = re.sub(r"\\s\*|\\n\??", "", field.get(f"{key}_pattern", ""))
    if not re.fullmatch(r"(\\\W|[^\\.^$*+?{}\[\]|()])+", pattern):
        return ""
    return re.sub(r"\\(\W)", r"\1", pattern)
