"""A search, seen as transformers' rectangular batch.

transformers gives each prompt a row for every beam or sample, from start to end: its slots. A
search has a row only for those that are live. Processors, stopping criteria, streamers and the
output go by slot, and so does the model unless rows may leave it.
"""

import dataclasses
import math
from typing import Any, cast

import numpy as np
import torch
import transformers
from packaging.version import Version

from pydecode._engine.beams import Beams
from pydecode._engine.outcomes import Progress
from pydecode._engine.request import Request, needs_only_tokens
from pydecode._engine.runner import NO_TOKENS, SequenceGroup
from pydecode._engine.samples import Sample, Samples
from pydecode._engine.team import torchs_team
from pydecode._inputs.arrays import Array, HostBuffer, like
from pydecode._inputs.logits import Logits, checked_output
from pydecode._rows import core
from pydecode._rows.beam_options import BeamOptions, candidates_per_beam
from pydecode._rows.settings import without_stages
from pydecode._rows.user_stages import with_row
from pydecode.hf._dropin.chain import build_chain
from pydecode.hf._dropin.feeding import PackedBatch
from pydecode.hf._dropin.job import Job
from pydecode.hf._internals import special_ids
from pydecode.hf._model.support import Freedom
from pydecode.sampling import process

_ADMITS_BY_SUM = Version(transformers.__version__).release >= (5, 24)


def decode(job: Job) -> Any:
    """Return what transformers' own loop does, for sampling and beams alike."""
    rectangle = _SampleSlots(job) if job.config.num_beams == 1 else _BeamSlots(job)
    with torchs_team():
        tokens, parents = rectangle.answer(rectangle.begin(job.runner))
    with job.runner.decoding():
        while len(tokens):
            with torchs_team():
                logits = checked_output(job.runner.advance(tokens, parents), len(tokens)).gathered()
                tokens, parents = rectangle.answer(logits)
            del logits  # before the model makes the next
    return rectangle.output()


class _Slots:
    """The `sequences` of all slots, and the slots of the search's rows and of the model's."""

    _search: Any

    def __init__(self, job: Job) -> None:
        self._job, self._on_host = job, HostBuffer()
        self.sequences = job.input_ids
        self._slots = self._live = self._in_model = np.arange(len(self.sequences))

    def begin(self, runner: Any) -> torch.Tensor:
        logits: torch.Tensor = runner.start(self.sequences)
        self._job.vocab = logits.shape[-1]
        self._chain = build_chain(self._job)
        requests = self._chain.core.requests
        self._start_search(requests)
        has_user_code = self._chain.before or self._job.calls_user_code
        has_user_code = has_user_code or any(request.calls_user_code for request in requests)
        if isinstance(runner, PackedBatch) and not has_user_code:
            only_draws = self._job.log.scores is None and needs_only_tokens(requests)
            runner.expect_no_user_code(only_draws=only_draws)
        return logits

    def answer(self, logits: torch.Tensor, /) -> tuple[Array, Array]:
        job, chain, device = self._job, self._chain, self.sequences.device
        if chain.before:
            scores = logits.to(device, torch.float32, copy=True)
            beams = job.config.num_beams > 1
            scores = self._masked(scores.log_softmax(-1) if beams else scores)
            logits = chain.before(self.sequences, scores)
        logits = self._on_host(logits)
        if job.log.scores is not None:
            scores = self._scores(logits)
            job.log.add_scores(scores.log_softmax(-1) if chain.renormalizes else scores)
        in_model = self._in_model
        rows = np.searchsorted(in_model, self._live)
        tokens, parents = self._step(logits if len(rows) == len(logits) else logits[rows], logits)
        if not len(self._live):
            return NO_TOKENS, NO_TOKENS
        # A processor in Python may keep something for each row.
        whole = len(self._live) == len(self._slots)
        if whole or chain.before or job.runner.freedom < Freedom.FULL:
            job.runner.ids = self.sequences
            self._in_model = self._slots
        else:
            job.runner.ids = self.sequences[self._live]
            self._in_model = self._live
        if chain.before or job.others:  # these may have edited the sequences
            tokens = self.sequences[:, -1].numpy(force=True)
        return tokens[self._in_model], np.searchsorted(in_model, parents[self._in_model])

    def _masked(self, scores: torch.Tensor) -> torch.Tensor:
        """Ban, in these scores of all slots, what the live rows' grammars do."""
        if any(one.constraint for one in self._job.requests):
            live = scores[self._live]
            scores[self._live] = process(live, mask=self._search.mask(live.shape))
        return scores

    def _extended(self, tokens: Array, parents: Array | slice) -> torch.Tensor:
        return torch.cat([self.sequences[parents], like(self.sequences, tokens[:, None])], dim=1)

    def _start_search(self, requests: list[Request]) -> None:
        raise NotImplementedError

    def _scores(self, logits: torch.Tensor) -> Any:
        raise NotImplementedError

    def _step(self, live: torch.Tensor, logits: torch.Tensor) -> tuple[Array, Array]:
        """Move the search and the sequences on, and return each slot's token and parent."""
        raise NotImplementedError


class _SampleSlots(_Slots):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        pad, _ = special_ids(job.config)
        if pad is None and job.pads:
            raise ValueError("rows may end at different lengths, so pad_token_id must be set.")
        self._pad = 0 if pad is None else int(pad)
        self._stopped = np.zeros(len(self._slots), bool)  # by the other criteria

    def _start_search(self, requests: list[Request]) -> None:
        if not self._job.notes.samples:
            requests = [
                dataclasses.replace(one, config=without_stages(one.config, greedy=True))
                for one in requests
            ]
        groups = [SequenceGroup(request, request.samples) for request in requests]
        self._search = Samples([Sample(group, n) for group in groups for n in group.samples])

    def _scores(self, logits: torch.Tensor) -> Any:
        step, live = self._chain.core, self._live
        if not self._job.notes.samples:
            return self._masked(step(self.sequences, logits))
        mask = self._search.mask((len(live), logits.shape[-1]))
        scores = logits.to(torch.float32, copy=True)
        scores[live] = like(logits, core.run(self._search.rows.write, logits[live], mask, False))
        # The search no longer follows a row that has ended, but transformers scores its padding.
        stages = (stage for one in step.requests for stage in one.config.order or ())
        follows_rows = any(callable(stage) and with_row(stage) for stage in stages)
        if (ended := np.setdiff1d(self._slots, live)).size and not follows_rows:
            scores[ended] = step.apply(self.sequences, logits[ended], ended)
        return scores

    def _step(self, live: torch.Tensor, logits: torch.Tensor) -> tuple[Array, Array]:
        job, search, slots = self._job, self._search, self._live
        _, going_on = search.choose(Logits(live), names=slots.tolist())
        outcomes, _ = search.take_ended()
        Progress(ended=outcomes).raise_any_error()
        self._live = slots[going_on]
        tokens = np.full(len(self._slots), self._pad)
        tokens[slots] = [event.token for _, event in search.events]
        self.sequences = self._extended(tokens, slice(None))
        if job.streamer is not None:
            job.streamer.put(torch.tensor(tokens))
        if job.others:
            self._stopped |= job.ended_by_others(self.sequences)
            kept = np.flatnonzero(~self._stopped[self._live])
            if job.pads or not len(kept):
                search.keep(kept.tolist())
                self._live = self._live[kept]
        return tokens, self._slots

    def output(self) -> Any:
        if self._job.streamer is not None:
            self._job.streamer.end()
        return self._job.log.output(self.sequences, self._job.feed.cache)


class _BeamSlots(_Slots):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.config.low_memory:
            raise ValueError("transformers no longer has low_memory=True. Leave it out.")
        self._beams = job.config.num_beams
        self._live = self._slots[:: self._beams]
        self._trail = [self._live]  # for each step, the slots of the search's rows

    def _start_search(self, requests: list[Request]) -> None:
        chain, given = self._chain, cast(BeamOptions, requests[0].beams)
        known: Any = {"normalized": bool(chain.before), "renormalize_logits": chain.renormalizes}
        options = dataclasses.replace(given, admit_by_sum=_ADMITS_BY_SUM, **known)
        requests = [dataclasses.replace(request, beams=options) for request in requests]
        self._search = Beams([SequenceGroup(request, request.samples) for request in requests])

    def _scores(self, logits: torch.Tensor) -> Any:
        scores = logits if self._chain.before else self._masked(logits.float().log_softmax(-1))
        return self._chain.core(self.sequences, scores)

    def _step(self, live: torch.Tensor, logits: torch.Tensor) -> tuple[Array, Array]:
        stops = self._stops if self._job.others else None
        chosen, rows = self._search.choose(Logits(live), stops=stops)
        prompts = self._live[rows] // self._beams
        tokens, parents = np.zeros_like(self._slots), self._slots.copy()
        slots = prompts * self._beams + _rank_in_group(prompts)
        tokens[slots], parents[slots] = chosen, self._live[rows]
        self._live = slots
        self._trail.append(slots)
        if 0 < len(slots) < len(self._slots):
            self._fill_spare_slots(tokens, parents, logits)
        self.sequences = self._extended(tokens, parents)
        return tokens, parents

    def _fill_spare_slots(self, tokens: Array, parents: Array, logits: torch.Tensor) -> None:
        """Give the slots without a beam a sequence that a constraint in Python can accept."""
        spare = np.setdiff1d(self._slots, self._live)
        first = spare - spare % self._beams
        has_beam = np.isin(first, self._live)
        copies, best = spare[has_beam], first[has_beam]
        tokens[copies], parents[copies] = tokens[best], parents[best]
        if self._chain.before and (done := spare[~has_beam]).size:
            scores, eos = logits[done], self._job.eos
            scores[:, eos] = scores[:, eos].clamp(max=torch.finfo(scores.dtype).min)
            tokens[done] = scores.argmax(-1).numpy()

    def _stops(self, rows: Array, tokens: Array) -> Array:
        """Ask the stopping criteria about candidates, with as many for each prompt."""
        job, slots = self._job, self._live[rows]
        prompts = slots // self._beams
        ranks = _rank_in_group(prompts)
        each = max(candidates_per_beam(job.all_eos) * self._beams, ranks.max(initial=0) + 1)
        places = prompts * each + ranks
        parents = np.repeat(self._slots[:: self._beams], each)
        last = np.zeros(len(parents), np.int64)
        parents[places], last[places] = slots, tokens
        ended: Array = job.ended_by_others(self._extended(last, parents))[places]
        return ended

    def output(self) -> Any:
        job = self._job
        finished = self._search._finished(range(job.prompts.count))
        each = job.config.num_return_sequences
        longest = max((len(nodes) for found in finished for *_, nodes in found), default=0)
        pad, eos = special_ids(job.config)
        # transformers pads with EOS when the pad id is 0.
        tokens = np.full((len(finished) * each, longest), -1 if eos is None else int(pad or eos[0]))
        indices = np.full(tokens.shape, -1, np.int32)
        scores = np.full(len(tokens), -math.inf, np.float32)
        for prompt, found in enumerate(finished):
            for row, (score, _, nodes) in enumerate(found, start=prompt * each):
                tokens[row, : len(nodes)] = nodes["token"]
                indices[row, : len(nodes)] = [self._trail[i][r] for i, r in enumerate(nodes["row"])]
                scores[row] = score
        ids = self.sequences
        return job.log.output(
            like(ids, np.hstack([job.prompts.ids.repeat(each, axis=0), tokens])),
            job.feed.cache,
            sequences_scores=like(ids, scores) if job.config.output_scores else None,
            beam_indices=like(ids, indices),
        )


def _rank_in_group(groups: Array) -> Array:
    """Return each item's place among its equals, in a sorted array."""
    ranks: Array = np.arange(len(groups)) - np.searchsorted(groups, groups)
    return ranks
