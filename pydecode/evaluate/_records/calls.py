"""The `calls` of a program's record, whose prompts are stored as differences.

A conversation sends its whole history with each call. So a stored prompt is a list of pieces, each
either new token ids or a stretch of an earlier call: of its prompt followed by its tokens.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pydecode._inputs.arrays import Array, common_length
from pydecode.evaluate._records.schema import CUT_OFF, PromptPiece, Record

# Earlier calls are indexed in blocks of so many tokens. A stretch of twice that is always found.
_BLOCK = 8


class PromptDiffer:
    """Turns the prompts of one record's calls into pieces. It is given the calls in their order."""

    def __init__(self) -> None:
        self._sequences: list[Array] = []
        # The latest call that has a block, and where it has it first.
        self._places: dict[bytes, tuple[int, int]] = {}

    def add(self, prompt: Array, tokens: Sequence[int]) -> list[PromptPiece]:
        """Return the pieces of the next call's prompt, and let later ones refer to that call."""
        sequence = np.concatenate([prompt.astype(np.int32), np.array(tokens, np.int32)])
        pieces = self._pieces(sequence[: len(prompt)])
        call = len(self._sequences)
        self._sequences.append(sequence)
        for start in reversed(range(0, len(sequence) - _BLOCK + 1, _BLOCK)):
            self._places[sequence[start : start + _BLOCK].tobytes()] = call, start
        return pieces

    def _pieces(self, prompt: Array) -> list[PromptPiece]:
        pieces: list[PromptPiece] = []
        covered = position = 0
        while self._places and position + _BLOCK <= len(prompt):
            place = self._places.get(prompt[position : position + _BLOCK].tobytes())
            if place is None:
                position += 1
                continue
            call, start = place
            earlier = self._sequences[call]
            before = common_length(prompt[covered:position][::-1], earlier[:start][::-1])
            after = common_length(prompt[position:], earlier[start:])
            if covered < position - before:
                pieces.append({"ids": prompt[covered : position - before].tolist()})
            pieces.append({"call": call, "start": start - before, "stop": start + after})
            covered = position = position + after
        if covered < len(prompt):
            pieces.append({"ids": prompt[covered:].tolist()})
        return pieces


def call_prompts(record: Mapping[str, Any]) -> list[list[int]]:
    """Return the token ids that the model read in each call of a program's record.

    Parameters
    ----------
    record : dict
        A line of the output of a run with a `program`.

    Returns
    -------
    list of list of int
        One prompt for each item of the record's ``calls``.

    Examples
    --------
    >>> from pydecode.evaluate import call_prompts
    >>> first = {"prompt_pieces": [{"ids": [5, 6]}], "tokens": [7]}
    >>> second = {"prompt_pieces": [{"call": 0, "start": 0, "stop": 3}, {"ids": [8]}], "tokens": []}
    >>> call_prompts({"calls": [first, second]})
    [[5, 6], [5, 6, 7, 8]]
    """
    calls = record.get("calls")
    if not isinstance(calls, list):
        raise ValueError("this record has no calls, as no program made it. Read its prompt_tokens.")
    prompts: list[list[int]] = []
    for call in calls:
        prompt: list[int] = []
        for piece in call["prompt_pieces"]:
            if piece.get("ids") is not None:  # a table gives each piece the keys of both kinds
                prompt += piece["ids"]
            else:
                earlier = [*prompts[piece["call"]], *calls[piece["call"]]["tokens"]]
                prompt += earlier[piece["start"] : piece["stop"]]
        prompts.append(prompt)
    return prompts


def tokens_spent(record: Record) -> int:
    """Count the tokens that the model generated for a record."""
    return sum(len(generation["tokens"]) for generation in _generations(record))


def was_cut_off(record: Record) -> bool:
    """Say whether a record's text, or any that its program asked for, hit a limit."""
    return any(generation.get("finish_reason") in CUT_OFF for generation in _generations(record))


def _generations(record: Record) -> Iterable[Mapping[str, Any]]:
    """Return a program's calls of `complete`, or else the record itself."""
    if "calls" not in record:
        return [record]
    return [call for call in record["calls"] if call["kind"] == "complete"]
