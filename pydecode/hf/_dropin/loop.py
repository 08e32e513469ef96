"""The stand-in's decoding loop: a search of pydecode's, shown as transformers' full batch.

transformers gives each prompt a row for every beam or sample, from start to end. That is the full
batch, and a row here is always one of those. Processors, stopping criteria, streamers and the
output see all rows. The search has only the live rows, and so has the model if rows may leave it.
"""

import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

from pydecode._engine.request import Request, needs_only_tokens
from pydecode._engine.team import torchs_team
from pydecode._inputs.arrays import Array, HostBuffer, like
from pydecode._inputs.logits import checked_output
from pydecode.hf._dropin.chain import build_chain
from pydecode.hf._dropin.prepared_call import PreparedCall
from pydecode.hf._dropin.translation import TranslationContext
from pydecode.sampling import process


class Continuations(NamedTuple):
    """Row r of the full batch is now what row ``parents[r]`` was, followed by ``tokens[r]``."""

    tokens: Array
    parents: Array


class DecodingLoop(abc.ABC):
    """What sampling and beam search have in common. An instance runs once."""

    def __init__(self, prepared: PreparedCall) -> None:
        self._prepared = prepared
        self._host_buffer = HostBuffer()
        self._sequences = prepared.input_ids  # of the full batch, with their prompts
        # These three hold numbers of rows, in rising order.
        self._all_rows = np.arange(len(self._sequences))
        self._live_rows = self._all_rows  # those that the search has
        self._model_rows = self._all_rows  # those that the model has

    def run(self) -> Tensor | ModelOutput:
        """Decode, and return what transformers' own loop does."""
        batch = self._prepared.batch
        with torchs_team():
            logits = batch.prefill(self._sequences)
            self._set_up(vocab=logits.shape[-1])
            continuations = self._choose(logits)
        with batch.decode_context():
            while len(self._live_rows):
                del logits  # before the model makes the next
                with torchs_team():
                    logits = self._run_model(continuations)
                    continuations = self._choose(logits)
        del logits
        return self._output()

    def _set_up(self, vocab: int) -> None:
        """Build the chain and start the search. Only the prefill tells the vocabulary's size."""
        prepared = self._prepared
        context = TranslationContext(
            prompts=prepared.prompts,
            requests=prepared.requests,
            vocab=vocab,
            all_eos=prepared.all_eos,
            do_sample=prepared.call.do_sample,
            penalize_padding=prepared.call.extras.penalize_padding,
        )
        self._eos = context.eos
        self._chain = build_chain(prepared.processors, prepared.call, context)
        requests = self._chain.in_core.requests
        self._start_search(requests)

        runs_user_code = (
            self._chain.in_python is not None
            or prepared.calls_user_code
            or any(request.calls_user_code for request in requests)
        )
        if not runs_user_code:
            only_draws = prepared.log.scores is None and needs_only_tokens(requests)
            prepared.batch.expect_no_user_code(only_draws=only_draws)

    def _choose(self, logits: Tensor) -> Continuations:
        """Given the logits of the model's rows, move the search and the sequences on by a token."""
        chain = self._chain
        log = self._prepared.log
        if chain.in_python is not None:
            scores = logits.to(self._sequences.device, torch.float32, copy=True)
            if self._prepared.config.num_beams > 1:
                scores = scores.log_softmax(-1)
            logits = chain.in_python(self._sequences, self._masked(scores))
        logits = self._host_buffer(logits)
        if log.scores is not None:
            scores = self._reported_scores(logits)
            log.add_scores(scores.log_softmax(-1) if chain.renormalizes else scores)

        live_logits = logits
        if len(self._live_rows) != len(logits):
            live_logits = logits[np.searchsorted(self._model_rows, self._live_rows)]
        return self._step_search(live_logits, logits)

    def _run_model(self, continuations: Continuations) -> Tensor:
        """Choose the rows that the model goes on with, and return their next logits."""
        batch = self._prepared.batch
        earlier_rows = self._model_rows
        all_are_live = len(self._live_rows) == len(self._all_rows)
        has_python_processor = self._chain.in_python is not None  # it may keep a state for each row
        if all_are_live or has_python_processor or not batch.rows_may_leave:
            self._model_rows = self._all_rows
            sequences = self._sequences
        else:
            self._model_rows = self._live_rows
            sequences = self._sequences[self._live_rows]

        tokens = continuations.tokens
        if has_python_processor or self._prepared.other_criteria:
            tokens = self._sequences[:, -1].numpy(force=True)  # they may have edited the sequences
        parents = np.searchsorted(earlier_rows, continuations.parents[self._model_rows])
        output = batch.decode_step(sequences, tokens[self._model_rows], parents)
        logits: Tensor = checked_output(output, len(parents)).gathered()
        return logits

    def _masked(self, scores: Tensor) -> Tensor:
        """Ban, in these scores of the full batch, what the live rows' grammars do."""
        if any(request.constraint for request in self._prepared.requests):
            live_scores = scores[self._live_rows]
            mask = self._grammar_mask(live_scores.shape)
            scores[self._live_rows] = process(live_scores, mask=mask)
        return scores

    def _extended(self, tokens: Array, parents: Array | slice) -> Tensor:
        """Return the sequences of rows `parents`, each followed by its token."""
        column = like(self._sequences, tokens[:, None])
        return torch.cat([self._sequences[parents], column], dim=1)

    @abc.abstractmethod
    def _start_search(self, requests: list[Request]) -> None:
        """Make the search, for requests that have their settings."""

    @abc.abstractmethod
    def _grammar_mask(self, logits_shape: tuple[int, ...]) -> Array | None:
        """Return the search's mask for the live rows."""

    @abc.abstractmethod
    def _reported_scores(self, logits: Tensor) -> Tensor:
        """Return this step's item of ``output_scores``, given the logits of the full batch."""

    @abc.abstractmethod
    def _step_search(self, live_logits: Tensor, model_logits: Tensor) -> Continuations:
        """Choose tokens for the live rows, and update `_sequences` and `_live_rows`."""

    @abc.abstractmethod
    def _output(self) -> Tensor | ModelOutput:
        """Return the result, once no row is live."""
