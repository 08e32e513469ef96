"""A runner's sequences as a batch of numbered rows, for a caller that needs no scheduler."""

from collections.abc import Sequence
from typing import Any

from pydecode._engine.request import Prompt
from pydecode._engine.runner import ModelStep, NewSequences, Purpose, Runner
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits


class FixedBatch:
    """Rows that start together, and all take a token at each step. After an error it has none."""

    def __init__(self, runner: Runner[Any]) -> None:
        self._runner = runner
        self._sequences: list[object] = []
        self.purpose = Purpose.ANYTHING

    def start(self, prompts: Sequence[Array]) -> Logits:
        """Drop all rows, and return the logits of each prompt's next token."""
        self.close()
        return self.move_to(prompts)

    def move_to(self, prompts: Sequence[Array]) -> Logits:
        """Do `start`, but let the new rows reuse what they have in common with the old ones."""
        old_sequences = self._sequences
        self._sequences = []
        for prompt in prompts:
            self._sequences += self._runner.add(NewSequences(Prompt(prompt)))
        self._runner.drop(old_sequences)
        return self._step(after_user_code=True)

    def advance(self, tokens: Array, parents: Array, *, after_user_code: bool = True) -> Logits:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        self._sequences = self._runner.extend(self._sequences, tokens, parents)
        return self._step(after_user_code=after_user_code)

    def close(self) -> None:
        """Drop all rows."""
        self._runner.drop(self._sequences)
        self._sequences = []

    def _step(self, *, after_user_code: bool) -> Logits:
        step = ModelStep(self._sequences, purpose=self.purpose, after_user_code=after_user_code)
        try:
            return self._runner.step(step)
        except BaseException:
            self._sequences = []
            self._runner.clear()
            raise
