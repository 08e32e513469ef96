"""Beam search, on transformers' full batch. A prompt's live beams are the first of its rows."""

import dataclasses
import math

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers.utils.generic import ModelOutput

from pydecode._engine.beams import Beams
from pydecode._engine.request import Request
from pydecode._engine.runner import SequenceGroup
from pydecode._inputs.arrays import Array, like
from pydecode._inputs.logits import Logits
from pydecode._rows.beam_options import candidates_per_beam
from pydecode.hf._dropin.loop import Continuations, DecodingLoop
from pydecode.hf._dropin.prepared_call import PreparedCall
from pydecode.hf._internals import special_ids

_ADMITS_BY_SUM = Version(transformers.__version__).release >= (5, 24)


class BeamLoop(DecodingLoop):
    """Stands in for transformers' beam search."""

    def __init__(self, prepared: PreparedCall) -> None:
        super().__init__(prepared)
        if prepared.config.low_memory:
            raise ValueError("transformers no longer has low_memory=True. Leave it out.")
        self._num_beams: int = prepared.config.num_beams
        self._live_rows = self._all_rows[:: self._num_beams]  # each prompt starts as one beam
        self._live_rows_by_step = [self._live_rows]

    def _start_search(self, requests: list[Request]) -> None:
        assert requests[0].beams is not None
        options = dataclasses.replace(
            requests[0].beams,
            admit_by_sum=_ADMITS_BY_SUM,
            normalized=self._chain.in_python is not None,  # which was given logprobs
            renormalize_logits=self._chain.renormalizes,
        )
        requests = [dataclasses.replace(request, beams=options) for request in requests]
        self._search = Beams([SequenceGroup(request, request.samples) for request in requests])

    def _grammar_mask(self, logits_shape: tuple[int, ...]) -> Array | None:
        return self._search.mask(logits_shape)

    def _reported_scores(self, logits: Tensor) -> Tensor:
        if self._chain.in_python is None:  # otherwise they are masked logprobs already
            logits = self._masked(logits.float().log_softmax(-1))
        return self._chain.in_core(self._sequences, logits)

    def _step_search(self, live_logits: Tensor, model_logits: Tensor) -> Continuations:
        stops = self._candidates_that_end if self._prepared.other_criteria else None
        beam_tokens, parent_beams = self._search.choose(Logits(live_logits), stops=stops)
        parent_rows = self._live_rows[parent_beams]
        prompts = parent_rows // self._num_beams
        self._live_rows = prompts * self._num_beams + _rank_among_equals(prompts)
        self._live_rows_by_step.append(self._live_rows)

        tokens = np.zeros_like(self._all_rows)
        parents = self._all_rows.copy()
        tokens[self._live_rows] = beam_tokens
        parents[self._live_rows] = parent_rows
        if 0 < len(self._live_rows) < len(self._all_rows):
            self._fill_spare_rows(tokens, parents, model_logits)
        self._sequences = self._extended(tokens, parents)
        return Continuations(tokens, parents)

    def _fill_spare_rows(self, tokens: Array, parents: Array, model_logits: Tensor) -> None:
        """Give the rows without a beam a sequence that a constraint in Python can accept."""
        spare_rows = np.setdiff1d(self._all_rows, self._live_rows)
        first_rows = spare_rows - spare_rows % self._num_beams  # of their prompts
        prompt_is_live = np.isin(first_rows, self._live_rows)

        # While their prompt goes on, they copy its best beam.
        copies = spare_rows[prompt_is_live]
        tokens[copies] = tokens[first_rows[prompt_is_live]]
        parents[copies] = parents[first_rows[prompt_is_live]]

        # After that, they take their best token, which is an EOS only if nothing else is allowed.
        done_rows = spare_rows[~prompt_is_live]
        if self._chain.in_python is not None and done_rows.size:
            scores = model_logits[done_rows]
            lowest = torch.finfo(scores.dtype).min
            scores[:, self._eos] = scores[:, self._eos].clamp(max=lowest)
            tokens[done_rows] = scores.argmax(-1).numpy()

    def _candidates_that_end(self, beams: Array, tokens: Array) -> Array:
        """Ask the stopping criteria about candidates: each a live beam, followed by a token.

        The criteria expect equally many candidates for each prompt, so fillers are added.
        """
        rows = self._live_rows[beams]
        prompts = rows // self._num_beams
        ranks = _rank_among_equals(prompts)
        as_in_transformers = candidates_per_beam(self._prepared.all_eos) * self._num_beams
        per_prompt = max(as_in_transformers, ranks.max(initial=0) + 1)
        places = prompts * per_prompt + ranks

        all_parents = np.repeat(self._all_rows[:: self._num_beams], per_prompt)
        all_tokens = np.zeros(len(all_parents), np.int64)
        all_parents[places] = rows
        all_tokens[places] = tokens
        candidates = self._extended(all_tokens, all_parents)
        ended: Array = self._prepared.ended_by_other_criteria(candidates)[places]
        return ended

    def _output(self) -> Tensor | ModelOutput:
        prepared = self._prepared
        per_prompt = prepared.config.num_return_sequences
        # By their rows in the output. A prompt may have fewer results than were asked for.
        scores = np.full(prepared.prompts.count * per_prompt, -math.inf, np.float32)
        paths: dict[int, Array] = {}
        for prompt, results in enumerate(self._search._finished(range(prepared.prompts.count))):
            for row, (score, _, nodes) in enumerate(results, start=prompt * per_prompt):
                scores[row] = score
                paths[row] = nodes

        longest = max(map(len, paths.values()), default=0)
        tokens = np.full((len(scores), longest), self._output_padding())
        beam_indices = np.full(tokens.shape, -1, np.int32)
        for row, nodes in paths.items():
            tokens[row, : len(nodes)] = nodes["token"]
            beam_indices[row, : len(nodes)] = [
                self._live_rows_by_step[step][beam] for step, beam in enumerate(nodes["row"])
            ]
        sequences = np.hstack([prepared.prompts.ids.repeat(per_prompt, axis=0), tokens])
        sequences_scores = like(self._sequences, scores) if prepared.config.output_scores else None
        return prepared.log.output(
            like(self._sequences, sequences),
            prepared.stepper.cache,
            sequences_scores=sequences_scores,
            beam_indices=like(self._sequences, beam_indices),
        )

    def _output_padding(self) -> int:
        """Return what transformers fills short results up with."""
        pad_id, eos_ids = special_ids(self._prepared.config)
        if eos_ids is None:
            return -1
        if pad_id is None or int(pad_id) == 0:  # it takes a pad id of 0 for none
            return int(eos_ids[0])
        return int(pad_id)


def _rank_among_equals(values: Array) -> Array:
    """Return each item's place among its equals, in a sorted array."""
    ranks: Array = np.arange(len(values)) - np.searchsorted(values, values)
    return ranks
