"""Stop strings as the harness model follows them: in a request, or as a stopping criterion."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from pydecode._engine.endings import Endings
from pydecode._inputs.spelling import TokenBytes
from pydecode.hf._text.detokenize import Detokenizer, stop_strings


class StopsAfterThinking(Detokenizer):
    """A reader whose stop strings count only after the text or the token `think_end`.

    So a model's thinking, which that closes, never ends its answer. `ends_at_stop` must be asked
    after each token.
    """

    def __init__(
        self, token_bytes: TokenBytes, lead: int | None, stops: Endings, think_end: str | int
    ) -> None:
        super().__init__(token_bytes, lead, stops)
        self._think_end = think_end
        # The tokens that have completed `think_end` in some row. A row with none is still thinking,
        # which is much cheaper to see than its whole text is to read.
        self._closing_tokens: set[int] = set()
        self._think_end_finder = None
        if isinstance(think_end, int):
            self._closing_tokens.add(think_end)
        else:
            self._think_end_finder = Detokenizer(token_bytes, lead, stop_strings([think_end]))

    def ends_at_stop(self, tokens: Sequence[int]) -> bool:
        """Say whether the last token completes a stop string, and the answer holds one."""
        if self._think_end_finder is not None and self._think_end_finder.ends_at_stop(tokens):
            self._closing_tokens.add(tokens[-1])
        if not super().ends_at_stop(tokens) or self._closing_tokens.isdisjoint(tokens):
            return False
        answer = self._answer(list(tokens)).lstrip()  # the harness strips it too
        return self.first_stop(answer, len(answer)) is not None

    def _answer(self, tokens: list[int]) -> bytes:
        """Return the text after the last `think_end`, or nothing if there is none."""
        if isinstance(self._think_end, int):
            answer_length = tokens[::-1].index(self._think_end)
            return self._bytes_from(tokens, len(tokens) - answer_length)
        _, think_end, answer = self._bytes_from(tokens, 0).rpartition(self._think_end.encode())
        return answer if think_end else b""

    def _bytes_from(self, tokens: list[int], first: int) -> bytes:
        return b"".join(self.piece(tokens, index) for index in range(first, len(tokens)))


class StopStrings(transformers.StoppingCriteria):
    """Ends each row by itself, at a stop string of `reader`. New tokens begin at column `start`."""

    def __init__(self, reader: Detokenizer, start: int) -> None:
        self._reader = reader
        self._start = start

    def __call__(self, input_ids: Tensor, scores: object, **options: object) -> Any:
        rows = input_ids[:, self._start :].numpy(force=True)
        # A memoryview gives Python's own integers, and copies nothing.
        have_ended = [self._reader.ends_at_stop(row.data) for row in rows]
        return torch.tensor(have_ended, device=input_ids.device)

    def new_tokens(self, sequences: Tensor, eos: Collection[int]) -> list[list[int]]:
        """Return each finished row's tokens: before its EOS, or up to its stop string's last."""
        return [self._until_end(row, eos) for row in sequences[:, self._start :].tolist()]

    def _until_end(self, row: list[int], eos: Collection[int]) -> list[int]:
        tokens: list[int] = []
        for token in row:
            if token in eos:
                break
            tokens.append(token)
            if self._reader.ends_at_stop(tokens):
                break
        return tokens
