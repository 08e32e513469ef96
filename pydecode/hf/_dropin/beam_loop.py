"""Beam search.

transformers gives each prompt `num_beams` rows from start to end: its slots. The core has a row
for each live beam only. Sequences, scores and beam indices go by slot, and so does the model
unless rows may leave it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version

from pydecode._arrays import Array
from pydecode._beam_options import BeamOptions
from pydecode._beam_tree import BeamTree
from pydecode.hf._dropin.job import Job

_ADMITS_BY_SUM = Version(transformers.__version__).release >= (5, 24)


def run(job: Job) -> Any:
    """Return what transformers' ``_beam_search`` does."""
    if job.config.low_memory:
        raise ValueError("transformers no longer has low_memory=True. Leave it out.")
    options = _options(job)
    batch, device = job.batch, job.input_ids.device
    outputs, logits = batch.start(job.input_ids)
    search = _Search(job, options, vocab=logits.shape[-1])
    while True:
        job.record.add_step(outputs, logits, device)
        del outputs
        parents = search.step(logits)
        if not search.tree.rows:
            return _result(job, search)
        batch.gather(parents, device)
        outputs, logits = batch.advance(search.sequences[search.in_model])


def _options(job: Job) -> BeamOptions:
    config, request = job.config, job.request
    given = {name: getattr(config, name) for name in ("length_penalty", "early_stopping")}
    return BeamOptions(
        num_beams=config.num_beams,
        num_return_sequences=config.num_return_sequences,
        length_norm=request.extras.length_norm,
        do_sample=request.samples,
        admit_by_sum=_ADMITS_BY_SUM,
        **{name: value for name, value in (given | request.search).items() if value is not None},
    )


class _Search:
    """The core's search, and where its rows are among the slots."""

    def __init__(self, job: Job, options: BeamOptions, vocab: int) -> None:
        self._job = job
        self._beams = options.num_beams
        self._chain = job.chain(vocab)
        options.normalized = bool(self._chain.before)
        options.renormalize_logits = self._chain.renormalizes
        self.sequences = job.input_ids
        # The slots that the model has, and for each step those of the core's rows.
        self.in_model = np.arange(len(self.sequences))
        self.live = [self.in_model[:: self._beams]]
        self.tree = BeamTree(self._chain.core.plan(self.live[0]), options)

    def step(self, logits: torch.Tensor) -> Array:
        """Advance the beams, and return the parents of the model's next rows."""
        job, chain, device = self._job, self._chain, self.sequences.device
        if chain.before:
            logits = chain.before(self.sequences, logits.to(device, torch.float32).log_softmax(-1))
        logits = logits.cpu()
        if job.record.scores is not None:
            scores = logits if chain.before else logits.float().log_softmax(-1)
            scores = chain.core(self.sequences, scores)
            scores = scores.log_softmax(-1) if chain.renormalizes else scores
            job.record.add_scores(scores.to(device))

        live = self.live[-1]
        rows = np.searchsorted(self.in_model, live)
        tokens, parents = self.tree.step(
            logits if len(rows) == len(logits) else logits[rows],
            stops=self._stops if job.stopping.others else None,
        )
        return self._fill_slots(tokens, live[parents], logits) if len(tokens) else parents

    def _fill_slots(self, tokens: Array, parents: Array, logits: torch.Tensor) -> Array:
        beams, count = self._beams, len(self.sequences)
        prompts = parents // beams
        live = prompts * beams + _rank_in_group(prompts)
        self.live.append(live)
        all_parents, all_tokens = np.arange(count), np.zeros(count, np.int64)
        all_parents[live], all_tokens[live] = parents, tokens
        in_model = self.in_model
        if len(live) == count or (not self._chain.before and self._job.batch.can_drop_rows):
            self.in_model = live
        else:
            self._fill_spare_slots(all_tokens, all_parents, logits)
        column = torch.from_numpy(all_tokens).to(self.sequences.device)[:, None]
        self.sequences = torch.cat([self.sequences[all_parents], column], dim=1)
        return np.searchsorted(in_model, all_parents[self.in_model])

    def _fill_spare_slots(self, tokens: Array, parents: Array, logits: torch.Tensor) -> None:
        """Give the slots without a beam a sequence that a constraint in Python can accept."""
        live = self.live[-1]
        spare = np.setdiff1d(np.arange(len(tokens)), live)
        first = spare - spare % self._beams
        has_beam = np.isin(first, live)
        copies, best = spare[has_beam], first[has_beam]
        tokens[copies], parents[copies] = tokens[best], parents[best]
        if self._chain.before and (done := spare[~has_beam]).size:
            scores = logits[done]
            eos = [token for token in self._job.stopping.eos if token < scores.shape[1]]
            scores[:, eos] = scores[:, eos].clamp(max=torch.finfo(scores.dtype).min)
            tokens[done] = scores.argmax(-1).numpy()

    def _stops(self, rows: Array, tokens: Array) -> Array:
        """Ask the stopping criteria about candidates, with as many for each prompt."""
        job = self._job
        slots = self.live[-1][rows]
        prompts = slots // self._beams
        ranks = _rank_in_group(prompts)
        each = max(max(2, 1 + len(job.stopping.eos)) * self._beams, ranks.max(initial=0) + 1)
        places = prompts * each + ranks
        parents = np.repeat(np.arange(job.prompts.count) * self._beams, each)
        last = np.zeros(len(parents), np.int64)
        parents[places], last[places] = slots, tokens
        column = torch.from_numpy(last).to(self.sequences.device)[:, None]
        candidates = torch.cat([self.sequences[parents], column], dim=1)
        ended: Array = job.stopping.by_others(candidates, job.record.scores)[places]
        return ended


def _rank_in_group(groups: Array) -> Array:
    """Return each item's place among its equals, in a sorted array."""
    ranks: Array = np.arange(len(groups)) - np.searchsorted(groups, groups)
    return ranks


def _result(job: Job, search: _Search) -> Any:
    config, prompts = job.config, job.prompts
    finished = search.tree.finished()
    each = config.num_return_sequences
    longest = max((len(one.nodes) for found in finished for one in found), default=0)
    tokens = np.full((prompts.count * each, longest), _filler(config))
    indices = np.full(tokens.shape, -1, np.int32)
    scores = np.full(len(tokens), -math.inf, np.float32)
    for prompt, found in enumerate(finished):
        for row, (score, _, nodes) in enumerate(found, start=prompt * each):
            tokens[row, : len(nodes)] = nodes["token"]
            indices[row, : len(nodes)] = [search.live[i][r] for i, r in enumerate(nodes["row"])]
            scores[row] = score
    sequences = np.hstack([prompts.ids.repeat(each, axis=0), tokens])
    device = job.input_ids.device
    return job.record.result(
        torch.from_numpy(sequences).to(device),
        job.batch.cache,
        sequences_scores=torch.from_numpy(scores).to(device) if config.output_scores else None,
        beam_indices=torch.from_numpy(indices).to(device),
    )


def _filler(config: Any) -> int:
    """Return what transformers pads its results with: EOS when the pad id is 0."""
    pad, eos = config._pad_token_tensor, config._eos_token_tensor
    return -1 if eos is None else int(pad or eos[0])
