"""Greedy decoding and sampling."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pydecode import _core
from pydecode._arrays import Array, read_logits
from pydecode.errors import explain_rows
from pydecode.hf._dropin.core_step import processed
from pydecode.hf._dropin.job import Job


def run(job: Job) -> Any:
    """Return what transformers' ``_sample`` does."""
    if job.request.extras.length_norm != "power":
        raise ValueError("length_norm works only in a beam search. Pass num_beams too.")
    batch, stopping, record = job.batch, job.stopping, job.record
    sequences = job.input_ids
    device = sequences.device
    pad = _pad_token(job)
    limits = stopping.limits.repeat(job.prompts.copies)
    ended = np.zeros(len(sequences), bool)

    outputs, logits = batch.start(sequences)
    chooser = _Chooser(job, vocab=logits.shape[-1])
    with batch.decoding():
        while True:
            record.add_step(outputs, logits, device)
            del outputs
            tokens = np.full(len(sequences), pad)
            tokens[chooser.rows] = chooser.choose(sequences, logits)
            if stopping.pads:
                tokens[ended] = pad
            column = torch.from_numpy(tokens)
            sequences = torch.cat([sequences, column.to(device)[:, None]], dim=1)
            if job.streamer is not None:
                job.streamer.put(column.clone())

            ended |= limits <= sequences.shape[1] - job.prompts.width
            for eos in stopping.eos:
                ended |= tokens == eos
            if stopping.others:
                ended |= stopping.by_others(sequences, record.scores)
            if ended.all():
                break
            chooser.retire(ended if stopping.pads else np.zeros_like(ended))
            whole = len(chooser.rows) == len(sequences)
            outputs, logits = batch.advance(sequences if whole else sequences[chooser.rows])

    if job.streamer is not None:
        job.streamer.end()
    return record.result(sequences, batch.cache)


def _pad_token(job: Job) -> int:
    pad = job.config._pad_token_tensor
    if pad is None and job.stopping.pads:
        raise ValueError("rows may end at different lengths, so pad_token_id must be set.")
    return 0 if pad is None else int(pad)


class _Chooser:
    """Turns logits into tokens, for the `rows` of the full batch that the model still has."""

    def __init__(self, job: Job, vocab: int) -> None:
        self._job = job
        self._chain = job.chain(vocab)
        self.rows = np.arange(len(job.input_ids))
        self._ended = np.zeros(len(self.rows), bool)
        plan = self._chain.core.plan(self.rows, greedy=not job.request.samples)
        self._core = plan.add_to(_core.Rows(), len(self.rows))
        self._streams = plan.streams(len(self.rows))

    def choose(self, sequences: torch.Tensor, logits: torch.Tensor) -> Array:
        """Return a token for each row; any for one that has ended."""
        if self._chain.before:
            scores = logits.to(sequences.device, torch.float32, copy=True)
            logits = self._chain.before(sequences, scores)
        logits = logits.cpu()
        if self._job.record.scores is not None:
            self._job.record.add_scores(self._scores(sequences, logits).to(sequences.device))
        try:
            tokens: Array = self._core.draw(read_logits(logits), None, True)
        except _core.RowError as error:
            failures, vocab = error.args
            named = [(int(self.rows[row]), *rest) for row, *rest in failures]
            copies = self._job.prompts.copies
            configs = [config for config in self._chain.core.configs for _ in range(copies)]
            raise explain_rows(_core.RowError(named, vocab), configs) from None
        return tokens

    def _scores(self, sequences: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        step = self._chain.core
        if self._job.request.samples:
            # The core no longer follows a row that has ended, but transformers scores its padding.
            ended = np.flatnonzero(self._ended)
            scores = processed(self._core, logits.index_fill(0, torch.from_numpy(ended), 0))
            if ended.size:
                scores[ended] = step.apply(sequences, logits[ended], ended)
        else:
            scores = step(sequences, logits)
        return scores.log_softmax(-1) if self._chain.renormalizes else scores

    def retire(self, ended: Array) -> None:
        """Stop drawing for these rows of the full batch, and drop them if the model can."""
        self._ended = ended[self.rows]
        # A processor in Python may keep something for each row.
        if self._ended.any() and not self._chain.before and self._job.batch.can_drop_rows:
            kept = np.flatnonzero(~self._ended)
            self.rows, self._ended = self.rows[kept], self._ended[kept]
            self._core.select(kept.astype(np.uint64), self._streams[self.rows])
            self._job.batch.gather(kept, self._job.input_ids.device)
        self._core.set_finished(self._ended)
