"""What the samplers and the decoding loop return."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

from pydecode._display import colours
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array

# The reasons that pydecode gives. A `stop_fn` may name others.
FinishReason = Literal["eos", "stop", "length", "context", "repetition"]
# Given a prompt's index, the generated tokens and, if it asks, a `StopRow`, says whether the
# sequence ends there.
StopFn = Callable[..., object]

# Where a Generation keeps the function that gives a token's text. That holds a tokenizer and is no
# part of the value, so it is in a slot, which `vars`, copies and pickles leave out.
_TOKEN_TEXT_SLOT = "_token_text"


class Step(NamedTuple):
    """One step's tokens and their logprobs, and each row's best tokens with theirs."""

    tokens: ArrayLike
    logprobs: ArrayLike
    top_tokens: ArrayLike
    top_logprobs: ArrayLike


class Token(NamedTuple):
    """One new token of one sample. `finish_reason` is None until its last."""

    prompt: int
    sample: int
    token: int
    logprob: float | None
    finish_reason: str | None


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class StopRow:
    """What a `stop_fn` with a parameter named ``row`` knows of the sample that it is asked about.

    Such a function may return a str, which ends the sample and becomes its finish reason.

    Attributes
    ----------
    sample : int
        The sample's index among those of its prompt.
    logprobs : read-only float64 array
        One for each generated token, the newest included. They are the model's own, unless the call
        has ``logprobs="processed"``. Later steps leave the array as it is.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> def coin(rows):
    ...     return np.zeros((len(rows), 2))
    >>> def unlikely(prompt, tokens, row):
    ...     return "unlikely" if row.logprobs.sum() < np.log(0.1) else None
    >>> [[result]] = pydecode.generate(coin, [[0]], max_new_tokens=9, stop_fn=unlikely)
    >>> len(result.tokens), result.finish_reason
    (4, 'unlikely')
    """

    sample: int
    logprobs: Array


@dataclasses.dataclass(frozen=True)
class Generation:
    """One finished sequence. A notebook shows its tokens, coloured by their `logprobs`.

    Attributes
    ----------
    tokens : list of int
        The generated tokens, with the EOS token or stop sequence that ended them.
    finish_reason : str
        "eos", "stop", "length", "context", "repetition", or the one that a `stop_fn` has named.
    score : float or None
        Beam search's score; without replacement, the sequence's processed logprob.
    logprobs : list of float or None
        One for each token, if they were asked for.
    logprob : float or None
        Their sum.
    top_logprobs : list of dict or None
        For each token, the best candidates at its step: id to logprob, best first.
    text : str or None
        Filled in by the functions that have a tokenizer.
    processed_logprobs : list of float or None
        With ``logprobs="both"``, those of the distribution drawn from; `logprobs` are then raw.
    kept_tokens : list of int32 arrays, or None
        With ``kept_tokens=True``, for each step the ids that could be drawn, in ascending order.
    thinking, reply : str or None
        The two parts of `text`, without their markers. A text with no thinking is all reply, and
        one that ends inside its thinking has no reply.
    """

    __slots__ = ("__dict__", "__weakref__", _TOKEN_TEXT_SLOT)

    tokens: list[int]
    finish_reason: str
    score: float | None = None
    logprobs: list[float] | None = None
    logprob: float | None = None
    top_logprobs: list[dict[int, float]] | None = None
    text: str | None = None
    processed_logprobs: list[float] | None = dataclasses.field(default=None, repr=False)
    kept_tokens: list[Array] | None = dataclasses.field(default=None, repr=False, compare=False)
    thinking: str | None = dataclasses.field(default=None, repr=False, compare=False)
    reply: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def to_html(self) -> str:
        """Return what a notebook shows, as an HTML fragment in ASCII.

        Examples
        --------
        >>> from pydecode import Generation
        >>> 'title="#7: 50.0%"' in Generation([7], "length", logprobs=[-0.69315]).to_html()
        True
        """
        token_text = getattr(self, _TOKEN_TEXT_SLOT, None)
        spans = colours.of_tokens(self.tokens, self.logprobs, self.top_logprobs, token_text)
        notes = [f"finish reason: {self.finish_reason}"]
        if token_text is None and self.text is not None:  # the spans show only ids
            notes.append(f"text: {self.text!r}")
        if self.top_logprobs is None:
            missing = "rivals on hover" if self.logprobs else "colours, and rivals on hover"
            notes.append(f"for {missing}, pass logprobs='raw', top_logprobs=5")
        return colours.as_html(spans, note="; ".join(notes))

    def _repr_html_(self) -> str:
        return self.to_html()

    def _spelt_by(self, token_text: colours.TokenSpeller) -> Self:
        """Let `to_html` show each token's text in place of its id."""
        object.__setattr__(self, _TOKEN_TEXT_SLOT, token_text)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)
