"""Guidance and contrastive decoding: one runner that combines the logits of two sequences.

Both move the log-softmax of a main sequence away from that of a partner, which takes the same
tokens. Under guidance, the partner follows the negative prompt, in the same model. Under
contrastive decoding it follows the same prompt, in another model.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pydecode._engine.request import Request
from pydecode._engine.runner import ModelStep, NewSequences, Runner, SequenceGroup, Tally
from pydecode._inputs.arrays import Array, HostBuffer
from pydecode._inputs.logits import Logits
from pydecode.logprobs import guide
from pydecode.sampling import process

# In place of a row of logits, for a sequence that has no partner.
_NO_ROW = -1

# A function that does `Runner.queue`.
QueueOrder = Callable[[Sequence[Request], int | None], list[SequenceGroup]]


class Contrast(NamedTuple):
    """The two numbers of contrastive decoding."""

    alpha: float  # a token needs this share of the best one's probability under the expert
    beta: float  # how strongly the amateur counts

    def applied(self, expert: Logits, amateur: Logits) -> Array:
        """Return the contrasted logits."""
        if expert.shape != amateur.shape:
            raise ValueError(
                f"the expert has {expert.shape[-1]} logits and the amateur {amateur.shape[-1]}. "
                "They need one tokenizer. If only their padding differs, call "
                "resize_token_embeddings(len(tokenizer)) on both."
            )
        return guide(expert, amateur, [1 + self.beta] * len(expert), self.alpha)


class ContrastedLogits(Logits):
    """The logits of an expert and of an amateur, which `final` combines.

    If the user's code has stepped the two, `combined` is what it made of them.
    """

    __slots__ = ("amateur", "combined", "contrast", "expert")

    def __init__(
        self, expert: Logits, amateur: Logits, contrast: Contrast, combined: Logits | None = None
    ) -> None:
        shaped = expert if combined is None else combined
        super().__init__(shaped.source, shaped.rows)
        self.expert = expert
        self.amateur = amateur
        self.contrast = contrast
        self.combined = combined

    def select(self, places: Array) -> "ContrastedLogits":
        """Return the logits of the sequences at these places."""
        expert, amateur = self.expert.select(places), self.amateur.select(places)
        combined = None if self.combined is None else self.combined.select(places)
        return ContrastedLogits(expert, amateur, self.contrast, combined)

    def final(self, mask: Array | None) -> Logits:
        """Combine the two. Count from the best allowed token, or the mask might leave none."""
        depends_on_mask = mask is not None and self.contrast.alpha > 0
        if self.combined is not None and not depends_on_mask:
            return self.combined
        expert = self.expert.final(None)
        if depends_on_mask:
            expert = Logits(process(expert.gathered(), mask=mask))
        return Logits(self.contrast.applied(expert, self.amateur.final(None)))


class GuidedLogits(Logits):
    """A model's logits after the prompts and after the negative prompts, which `final` combines.

    The rows are selected before that, so that either all of them have guidance or none has.
    """

    __slots__ = ("negative", "negative_rows", "positive", "scales")

    def __init__(
        self, positive: Logits, negative: Logits, negative_rows: Array, scales: Array
    ) -> None:
        super().__init__(positive.source, positive.rows)
        self.positive = positive
        self.negative = negative
        self.negative_rows = negative_rows  # for each positive row: a row of `negative`, or _NO_ROW
        self.scales = scales

    def select(self, places: Array) -> Logits:
        """Return the logits of the sequences at these places."""
        positive = self.positive.select(places)
        negative_rows = self.negative_rows[places]
        if (negative_rows == _NO_ROW).all():
            return positive
        return GuidedLogits(positive, self.negative, negative_rows, self.scales[places])

    def final(self, mask: Array | None) -> Logits:
        """Combine the two, and keep the model's own logits beside the result."""
        assert (self.negative_rows != _NO_ROW).all()
        positive = self.positive.final(None)
        negative = self.negative.select(self.negative_rows).final(None)
        return Logits(guide(positive, negative, self.scales.tolist()), unguided=positive)


class _Partner(NamedTuple):
    sequence: object
    scale: float  # of guidance


def with_guidance(runner: Runner[Any]) -> "CombinedRunner":
    """Return a runner that also follows the `guidance` of sequences. Others pass through it."""
    return CombinedRunner(runner, runner, contrast=None, queue_order=runner.queue)


class CombinedRunner:
    """Runs each main sequence in `main`, and its partner in `other`.

    With a `contrast`, every sequence has a partner. Without one, `other` is `main`, and only those
    with guidance have. Its handles are those of the main sequences.
    """

    def __init__(
        self,
        main: Runner[Any],
        other: Runner[Any],
        contrast: Contrast | None,
        queue_order: QueueOrder,
    ) -> None:
        self._main = main
        self._other = other
        self._contrast = contrast
        self._queue_order = queue_order
        self._partners: dict[object, _Partner] = {}  # by the main sequence
        self._main_buffer = HostBuffer()
        self._other_buffer = HostBuffer()

    def stay_open(self, tally: Tally) -> None:
        """Have both runners do so, and count the work of both."""
        self._main.stay_open(tally)
        self._other.stay_open(tally)

    def queue(self, requests: Sequence[Request], batch_size: int | None) -> list[SequenceGroup]:
        """Return the requests in the order that suits both runners."""
        return self._queue_order(requests, batch_size)

    def make_room_for(self, new: NewSequences, rows: int) -> bool:
        """Say whether these fit, and their partners too."""
        if self._contrast is not None:
            return self._main.make_room_for(new, rows) and self._other.make_room_for(new, rows)
        if new.guidance is None:
            return self._main.make_room_for(new, rows + len(self._partners))
        partners = len(self._partners) + new.reserved_rows
        partner_tokens = len(new.guidance.negative) + sum(map(len, new.generated))
        return self._main.make_room_for(new._replace(extra_tokens=partner_tokens), rows + partners)

    def make_room(self, spare_tokens: int) -> bool:
        """Say whether both runners have."""
        if self._contrast is not None and not self._other.make_room(spare_tokens):
            return False
        return self._main.make_room(spare_tokens)

    def most_tokens_with_drafts(self, batch_size: int | None) -> int:
        """Allow drafts only under guidance, where they are for the sequences that have none."""
        if self._contrast is not None:
            return 0
        return self._main.most_tokens_with_drafts(batch_size)

    def add(self, new: NewSequences) -> list[object]:
        """Take in sequences, and give each its partner."""
        if self._contrast is not None:
            partners = self._other.add(new)
        elif new.guidance is not None:
            prompt = dataclasses.replace(new.prompt, ids=new.guidance.negative)
            # A pair counts as one row of the batch.
            partners = self._other.add(new._replace(prompt=prompt, reserved_rows=0))
        else:
            return self._main.add(new)
        try:
            sequences = self._main.add(new)
        except BaseException:
            self._other.drop(partners)
            raise
        scale = 1.0 if new.guidance is None else new.guidance.scale
        for sequence, partner in zip(sequences, partners, strict=True):
            self._partners[sequence] = _Partner(partner, scale)
        return sequences

    def step(self, step: ModelStep[object]) -> Logits:
        """Return logits whose `final` is the combination."""
        if self._contrast is not None:
            return self._contrasted_step(step, self._contrast)
        if self._partners and any(sequence in self._partners for sequence in step.sequences):
            return self._guided_step(step)
        return self._main.step(step)

    def _contrasted_step(self, step: ModelStep[object], contrast: Contrast) -> Logits:
        # Either model may be the user's code, which could change the other.
        partners = [self._partners[sequence].sequence for sequence in step.sequences]
        expert = self._main.step(ModelStep(step.sequences, after_user_code=True))
        amateur = self._other.step(ModelStep(partners, after_user_code=True))
        return ContrastedLogits(
            expert.on_host(self._main_buffer), amateur.on_host(self._other_buffer), contrast
        )

    def _guided_step(self, step: ModelStep[object]) -> Logits:
        """Run the main sequences and their partners in one call of the model."""
        count = len(step.sequences)
        sequences = list(step.sequences)
        negative_rows = np.full(count, _NO_ROW)
        scales = np.ones(count)
        for place, sequence in enumerate(step.sequences):
            partner = self._partners.get(sequence)
            if partner is not None:
                negative_rows[place] = len(sequences)
                scales[place] = partner.scale
                sequences.append(partner.sequence)
        drafts = list(step.drafts)
        if drafts:
            drafts += [[] for _ in sequences[count:]]
        both = self._main.step(ModelStep(sequences, drafts, after_user_code=step.after_user_code))
        if isinstance(both, ContrastedLogits) and both.contrast.alpha > 0:
            raise ValueError(
                "guidance_scale needs every token's logit after the negative prompt, and "
                "contrastive decoding bans most. Keep one of them, or set its alpha to 0."
            )
        both = both.on_host(self._main_buffer)
        return GuidedLogits(both.select(np.arange(count)), both, negative_rows, scales)

    def extend(self, sequences: Sequence[object], tokens: Array, parents: Array) -> list[object]:
        """Continue sequences and their partners alike. Either all of them have one, or none has."""
        continuations = self._main.extend(sequences, tokens, parents)
        if sequences[0] not in self._partners:
            return continuations
        partners = [self._partners.pop(sequence) for sequence in sequences]
        extended = self._other.extend([partner.sequence for partner in partners], tokens, parents)
        for sequence, partner, parent in zip(
            continuations, extended, parents.tolist(), strict=True
        ):
            self._partners[sequence] = _Partner(partner, partners[parent].scale)
        return continuations

    def with_logits(self, sequences: Sequence[object]) -> list[int]:
        """Return the main runner's answer. A partner is always as far as its main sequence."""
        return self._main.with_logits(sequences)

    def drop(self, sequences: Sequence[object]) -> None:
        """Free these sequences and their partners."""
        self._main.drop(sequences)
        partnered = [sequence for sequence in sequences if sequence in self._partners]
        self._other.drop([self._partners.pop(sequence).sequence for sequence in partnered])

    def clear(self) -> None:
        """Free all sequences."""
        self._partners.clear()
        self._main.clear()
        self._other.clear()
