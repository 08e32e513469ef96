"""The runners for tokens that are given: over a tree of prefixes, or on whole rows."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.runners.packing import PackedInput, PackedLogits
from pydecode._engine.runners.static import PaddedSize
from pydecode._engine.scoring import ScoredText, batches_by_prefix, read_in_tree
from pydecode._inputs.arrays import Array, Pending
from pydecode.head import head_logprobs
from pydecode.hf._model.architecture import LOGITS_AT_ONCE, Architecture
from pydecode.hf._model.kernels import borrowed, is_dense
from pydecode.hf._model.packed import OneLayerPool, PackedModel
from pydecode.hf._model.route import Route
from pydecode.hf._model.support import can_pad, has_hooks
from pydecode.logprobs import token_logprobs

# On the tiled route each continuation costs about one more row, to learn if it is greedy.
_TOKENS_WORTH_TILING = 8
# That also reads the weights a second time, which few rows do not repay.
_FEWEST_TILED = 128
# A token this likely is the best one, with room to spare for rounding.
_SURELY_BEST = math.log(0.51)

# Each given token gets a copy of the logits before it, so many at a time.
_ROWS_GATHERED = 32

# What the decoder and the encoder read.
Row = tuple[tuple[int, ...], tuple[int, ...]]
# Each token's logprob, and for each text whether all its tokens are the best ones.
Scored = tuple[Tensor, list[bool]]


class TextScore(NamedTuple):
    """The logprob of each token of a continuation, and whether all are the model's best ones."""

    logprobs: list[float]
    is_greedy: bool


class Scorer(Protocol):
    """What scores the texts of one call."""

    def scores(
        self, texts: Sequence[ScoredText], batch_size: int
    ) -> Iterator[tuple[ScoredText, TextScore]]:
        """Yield each text with its score, in any order. Each continuation has a token."""


def scorer_for(route: Route, temperature: float = 1.0) -> Scorer:
    """Return the scorer of one call."""
    if route.is_packed:
        return TreeScorer(route, temperature)
    return RowScorer(route.own, temperature)


def score_texts(
    scorer: Scorer, texts: Sequence[ScoredText], batch_size: int
) -> Iterator[tuple[int, TextScore]]:
    """Yield each text's place with its score, as soon as that is known."""
    place_of = {}
    for place, text in enumerate(texts):
        if text.continuation:
            place_of[text] = place
        else:
            yield place, TextScore([], is_greedy=True)
    for text, score in scorer.scores(list(place_of), batch_size):
        yield place_of[text], score


def from_logits(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the logprob of each row's token, and whether it is the row's best."""
    tokens = tokens.to(logits.device)
    if logits.is_cpu:
        logprobs = token_logprobs(logits, tokens, temperature=temperature)
    else:  # copying the logits to the host would take longer than the model did
        scaled = logits.float() / temperature
        logprobs = -torch.nn.functional.cross_entropy(scaled, tokens, reduction="none")
        if logprobs.isnan().any():  # the core says what is wrong
            return from_logits(logits.cpu(), tokens, temperature)
    return logprobs.cpu(), (logits.argmax(dim=-1) == tokens).cpu()


class TreeScorer:
    """Reads each distinct prefix once."""

    def __init__(self, route: Route, temperature: float) -> None:
        self._route, self._temperature = route, temperature

    def scores(
        self, texts: Sequence[ScoredText], batch_size: int
    ) -> Iterator[tuple[ScoredText, TextScore]]:
        """Yield each text with its score. Those that do not fit in the KV cache come last."""
        budget = self._route.budget
        batches = (
            [text for text in batch if len(text.decoder_ids) <= budget]
            for batch in batches_by_prefix(texts, batch_size)
        )
        for held, logits in read_in_tree(self._route.packed_model(budget), budget, batches):
            yield from zip(held, self._from_tree(held, logits), strict=True)
        for text in texts:
            if len(text.decoder_ids) > budget:
                yield text, self._past_budget(text)

    def _past_budget(self, text: ScoredText) -> TextScore:
        """Score a text in one piece, so that no layer's keys and values have to be kept."""
        if not self._route.arithmetic.in_core:  # torch's attention on a pool would need more memory
            return self._row_scorer.score_batch([text])[0]
        tokens, targets = np.array(text.decoder_ids), torch.tensor(text.continuation)
        pool = OneLayerPool(len(tokens))
        model = PackedModel(self._route.own, pool, self._route.arithmetic)
        # From its second piece on, a model that allows it leaves logits to be computed in parts.
        model.defer(on=True)
        model.read(_whole_text(tokens[:1], wanted=1))
        logits = model.read(_whole_text(tokens, wanted=len(targets)))
        parts = (
            _computed(logits[first : first + model.most_wanted])
            for first in range(0, len(targets), model.most_wanted)
        )
        logprobs, best = _joined(parts, torch.split(targets, model.most_wanted), self._temperature)
        return TextScore(logprobs.tolist(), bool(best.all()))

    @functools.cached_property
    def _row_scorer(self) -> "RowScorer":
        return RowScorer(self._route.own, self._temperature)

    def _from_tree(self, texts: Sequence[ScoredText], packed: PackedLogits) -> list[TextScore]:
        lengths = [len(text.continuation) for text in texts]
        targets = torch.from_numpy(np.concatenate([text.continuation for text in texts]))
        logprobs, best = targets.float(), targets.bool()
        first_row = 0
        for chunk in packed.chunks:
            rows = packed.rows - first_row
            first_row += chunk.shape[0]
            in_chunk = np.flatnonzero((rows >= 0) & (rows < chunk.shape[0]))
            for first in range(0, len(in_chunk), _ROWS_GATHERED):
                places = in_chunk[first : first + _ROWS_GATHERED]
                logprobs[places], best[places] = from_logits(
                    chunk[rows[places]], targets[places], self._temperature
                )
            del chunk  # before the model makes the next
        return _listed(_by_text(logprobs, best, lengths), lengths)


def _whole_text(tokens: Array, wanted: int) -> PackedInput:
    """Return the piece of one sequence, so many of whose last tokens need logits."""
    places = np.arange(len(tokens), dtype=np.int32)
    return PackedInput(tokens, places, np.zeros_like(places), places, places[-wanted:])


def _computed(logits: Any) -> Any:
    return logits.computed() if isinstance(logits, Pending) else logits


class OutputLayer(NamedTuple):
    """A causal model whose logits are one linear layer's result, and nothing more."""

    body: Any
    head: torch.nn.Linear
    temperature: float = 1.0

    @classmethod
    def probe(cls, architecture: Architecture, temperature: float) -> Self | None:
        """Split a model, if the parts give the logits of its own forward, bit for bit.

        A tolerance would miss a soft cap, which changes small logits very little.
        """
        model = architecture.inner
        head = model.get_output_embeddings()
        body = getattr(model, "base_model", model)
        if architecture.is_encoder_decoder or type(head) is not torch.nn.Linear or body is model:
            return None
        # These act only in some rows, or fetch offloaded weights, and the parts would skip them.
        is_wrapped = any(has_hooks(one) or "forward" in vars(one) for one in (model, head))
        if is_wrapped or architecture.invocation:
            return None
        ids = architecture.tensor([[head.out_features * part // 7 for part in (1, 4, 2, 3)]])
        ids = ids[:, : architecture.context_length] % (architecture.vocab_size or head.out_features)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        own = architecture.run(0, **inputs, use_cache=False).logits
        layer = cls(body, head, temperature)
        try:
            logits = layer._logits(layer.hidden_states(inputs))
        except (AttributeError, RuntimeError, TypeError):  # the body's output doesn't fit the head
            return None
        return layer if torch.equal(logits.to(own), own) else None

    def hidden_states(self, inputs: dict[str, Tensor]) -> Any:
        """Run all of the model but its last layer."""
        return self.body(**inputs, use_cache=False, return_dict=True).last_hidden_state

    def score(self, hidden: Tensor, tokens: Tensor, lengths: list[int]) -> Scored:
        """Score one token for each row of `hidden`. The texts have these `lengths`."""
        weight = self.head.weight
        # A half-precision model rounds its logits, and the float32 tiles would not.
        exact = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        enough = len(tokens) >= max(_FEWEST_TILED, _TOKENS_WORTH_TILING * len(lengths))
        is_readable = weight.is_cpu and all(map(is_dense, self.head.parameters()))
        if not (is_readable and exact and enough):
            return _by_text(*self._through_logits(hidden, tokens), lengths)
        bias = None if self.head.bias is None else borrowed(self.head.bias)
        logprobs = head_logprobs(
            hidden, borrowed(weight), tokens, bias=bias, temperature=self.temperature
        )
        best = logprobs > _SURELY_BEST

        def settle(spans: list[Tensor]) -> None:
            """Settle what logprobs alone cannot, from the logits of as few rows as will do."""
            if rows := [row for span in spans for row in span[~best[span]].tolist()]:
                best[rows] = self._through_logits(hidden[rows], tokens[rows])[1]

        # The best token is at least as likely as the mean, so one below that rules a text out.
        possible = logprobs > math.log(0.99 / self.head.out_features)
        spans = [s for s in torch.split(torch.arange(len(tokens)), lengths) if possible[s].all()]
        # Nearly every other text fails at its least likely token. The rest get a full check.
        settle(worst := [span[logprobs[span].argmin()][None] for span in spans])
        settle([span for span, row in zip(spans, worst, strict=True) if best[row]])
        return _by_text(logprobs, best, lengths)

    def _through_logits(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        rows = max(LOGITS_AT_ONCE // self.head.out_features, 1)
        logits = map(self._logits, torch.split(hidden, rows))
        return _joined(logits, torch.split(tokens, rows), self.temperature)

    def _logits(self, hidden: Tensor) -> Tensor:
        weight = self.head.weight
        return torch.nn.functional.linear(hidden.to(weight.device), weight, self.head.bias)


def _joined(
    logits: Iterable[Tensor], tokens: Iterable[Tensor], temperature: float
) -> tuple[Tensor, Tensor]:
    found = map(from_logits, logits, tokens, itertools.repeat(temperature))
    logprobs, best = zip(*found, strict=True)
    return torch.cat(logprobs), torch.cat(best)


def _by_text(logprobs: Tensor, best: Tensor, lengths: list[int]) -> Scored:
    return logprobs, [bool(part.all()) for part in torch.split(best, lengths)]


def _listed(scored: Scored, lengths: list[int]) -> list[TextScore]:
    logprobs, are_greedy = scored
    pairs = zip(torch.split(logprobs, lengths), are_greedy, strict=True)
    return [TextScore(of_text.tolist(), is_greedy) for of_text, is_greedy in pairs]


def _row_of(text: ScoredText) -> Row:
    return text.decoder_ids, text.encoder_ids


def _padded_batches(texts: Sequence[ScoredText], batch_size: int) -> Iterator[list[ScoredText]]:
    """Yield batches of texts of like length. The longest come first, so a lack of memory shows."""

    def length_and_tokens(text: ScoredText) -> tuple[int, int, Row]:
        return len(text.decoder_ids), len(text.encoder_ids), _row_of(text)

    batch: list[ScoredText] = []
    size = PaddedSize()
    for text in sorted(texts, key=length_and_tokens, reverse=True):
        # Choices that differ only in their last token share a row.
        rows = 0 if batch and _row_of(text) == _row_of(batch[-1]) else 1
        length = len(text.prompt.ids) + len(text.continuation)
        size = size.plus(rows, length)
        if batch and (size.rows > batch_size or size.is_mostly_padding):
            yield batch
            batch, size = [], PaddedSize().plus(rows, length)
        batch.append(text)
    if batch:
        yield batch


class RowScorer:
    """Reads each row whole, and keeps no cache."""

    @torch.no_grad()
    def __init__(self, architecture: Architecture, temperature: float) -> None:
        self._architecture, self._temperature = architecture, temperature
        self._layer = OutputLayer.probe(architecture, temperature)

    def scores(
        self, texts: Sequence[ScoredText], batch_size: int
    ) -> Iterator[tuple[ScoredText, TextScore]]:
        """Yield each text with its score."""
        for batch in _padded_batches(texts, batch_size):
            yield from zip(batch, self.score_batch(batch), strict=True)

    @torch.no_grad()
    def score_batch(self, texts: Sequence[ScoredText]) -> list[TextScore]:
        """Score texts. The longest come first, and those that the model reads alike together."""
        scores: list[TextScore] = []
        for rows in self._at_once(list(dict.fromkeys(map(_row_of, texts)))):
            places = {row: place for place, row in enumerate(rows)}
            wanted = [
                (places[_row_of(text)], text.continuation)
                for text in texts
                if _row_of(text) in places
            ]
            lengths = [len(tokens) for _, tokens in wanted]
            scores += _listed(self._run(rows, wanted, lengths), lengths)
        return scores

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

    def _run(self, rows: list[Row], wanted: list[Any], lengths: list[int]) -> Scored:
        """Score each of `wanted`: a row's place in the batch, and the tokens that end it."""
        architecture = self._architecture
        decoded, encoded = zip(*rows, strict=True)
        ids, mask = architecture.pad(decoded, left=False)
        # A causal model's pad id can lie outside its vocabulary, and any id will do.
        inputs = {"input_ids": ids * mask, "attention_mask": mask}
        if architecture.is_encoder_decoder:
            source, mask = architecture.pad(encoded, left=False)
            inputs = {"input_ids": source, "attention_mask": mask, "decoder_input_ids": ids}
        # Columns count from the right, because prompt tuning puts positions of its own in front.
        ends = [(place, len(decoded[place]) - ids.shape[1], tokens) for place, tokens in wanted]
        spans = [(place, list(range(end - len(tokens), end))) for place, end, tokens in ends]
        targets = torch.tensor([token for _, tokens in wanted for token in tokens])
        if self._layer is None:
            keep = -min(columns[0] for _, columns in spans)
            logits = architecture.run(keep, **inputs, use_cache=False).logits
            parts = (logits[span] for span in spans)
            found = _joined(parts, torch.split(targets, lengths), self._temperature)
            return _by_text(*found, lengths)
        hidden = self._layer.hidden_states(inputs)
        return self._layer.score(torch.cat([hidden[span] for span in spans]), targets, lengths)
