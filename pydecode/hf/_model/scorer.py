"""The runner for tokens that are given: it reads each row whole, and keeps no cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pydecode._engine.request import Prompt
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.output_layer import LOGITS_AT_ONCE, OutputLayer, Scored, from_logits
from pydecode.hf._model.support import can_pad

# What the decoder and the encoder read.
Row = tuple[tuple[int, ...], tuple[int, ...]]


class Scorer:
    """Scores by the cheapest route that gives the model's own logprobs."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        with torch.no_grad():
            self._layer = OutputLayer.probe(architecture)

    def score(self, prompts: Sequence[Prompt]) -> list[tuple[list[float], bool]]:
        """Return the logprobs of each prompt's given tokens, and whether they are the best ones.

        The longest prompts come first.
        """
        readers: dict[Row, list[Prompt]] = {}
        for prompt in prompts:
            readers.setdefault(prompt.read, []).append(prompt)
        scores = {}
        for rows in self._at_once(list(readers)):
            members = [(place, prompt) for place, row in enumerate(rows) for prompt in readers[row]]
            wanted = [(place, prompt.given or []) for place, prompt in members]
            with torch.no_grad():
                logprobs, greedy = self._run(rows, wanted)
            parts = torch.split(logprobs, [len(tokens) for _, tokens in wanted])
            for (_, prompt), part, is_greedy in zip(members, parts, greedy, strict=True):
                scores[prompt] = part.tolist(), is_greedy
        return [scores[prompt] for prompt in prompts]

    def _at_once(self, rows: list[Row]) -> Iterator[list[Row]]:
        """Split a batch where the model cannot be padded, or its logits would be too many."""
        may_pad = can_pad(self._architecture.inner)
        vocab = 0 if self._layer else self._architecture.vocab_size or 0
        part = rows[:1]
        for row in rows[1:]:
            fits = may_pad or list(map(len, row)) == list(map(len, part[0]))
            if not fits or (len(part) + 1) * len(part[0][0]) * vocab > 4 * LOGITS_AT_ONCE:
                yield part
                part = []
            part.append(row)
        yield part

    def _run(self, rows: list[Row], wanted: list[tuple[int, list[int]]]) -> Scored:
        """Score each of `wanted`: a row's place in the batch, and the tokens that end it."""
        architecture = self._architecture
        decoded, encoded = zip(*rows, strict=True)
        ids, mask = architecture.pad(decoded, left=False)
        # A causal model's pad id can lie outside its vocabulary, and any id will do.
        inputs: dict[str, Any] = {"input_ids": ids * mask, "attention_mask": mask}
        if architecture.is_encoder_decoder:
            source, mask = architecture.pad(encoded, left=False)
            inputs = {"input_ids": source, "attention_mask": mask, "decoder_input_ids": ids}
        # Columns count from the right, because prompt tuning puts positions of its own in front.
        ends = [len(row) - ids.shape[1] for row in decoded]
        places = [place for place, tokens in wanted for _ in tokens]
        columns = [ends[place] + at for place, tokens in wanted for at in range(-len(tokens), 0)]
        targets = torch.tensor([token for _, tokens in wanted for token in tokens])
        lengths = [len(tokens) for _, tokens in wanted]
        if self._layer is not None:
            hidden = self._layer.hidden_states(inputs)[places, columns]
            return self._layer.score(hidden, targets, lengths)

        logits = architecture.run(-min(columns), **inputs, use_cache=False).logits
        logprobs, greedy = [], []
        for (place, _), part in zip(wanted, torch.split(targets, lengths), strict=True):
            end = logits.shape[1] + ends[place]
            values, best = from_logits(logits[place, end - len(part) : end], part)
            logprobs.append(values)
            greedy.append(bool(best.all()))
        return torch.cat(logprobs), greedy
