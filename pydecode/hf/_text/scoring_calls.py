"""A call of `score`, turned into texts in tokens, and their scores into its result."""

import math
from collections.abc import Mapping
from typing import Any

from pydecode import _core
from pydecode._engine.scoring import Score, ScoredText
from pydecode._inputs.scalars import boolean, integer
from pydecode._inputs.tokenizer import check_tokenizer
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.text_scores import TextScore
from pydecode.hf._text import joining
from pydecode.hf._text.joining import TextPair
from pydecode.hf._text.pairs import match_pairs
from pydecode.hf._text.prompts import PromptEncoder
from pydecode.logprobs import read_temperature


class ScoringCall:
    """A call that has been checked. `pydecode.evaluate.score` describes the arguments."""

    def __init__(
        self,
        model: object,
        tokenizer: object,
        prompts: object,
        continuations: object,
        *,
        batch_size: int = 16,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        temperature: float = 1.0,
        decoder_start_token_id: int | None = None,
        forced_bos_token_id: int | None = None,
    ) -> None:
        self.batch_size = integer("batch_size", batch_size, 1, 2**31)
        self.architecture = Architecture(model)
        pairs, self._places = match_pairs(prompts, continuations)
        encoder = PromptEncoder(
            check_tokenizer(tokenizer),
            boolean("chat", chat),
            chat_template_kwargs,
            context=self.architecture.context_length,
        )
        self.texts = _encoded(
            self.architecture, encoder, pairs, decoder_start_token_id, forced_bos_token_id
        )
        for index, text in enumerate(self.texts):
            _check_readable(self.architecture, index, text)
        self.temperature = read_temperature(temperature)

    def results(self, scores: Mapping[ScoredText, TextScore]) -> list[Any]:
        """Return a `Score` for each continuation, and a list of them for each list of choices."""
        of_texts = []
        for text in self.texts:
            logprobs, is_greedy = scores[text]
            of_texts.append(Score(text.continuation, logprobs, math.fsum(logprobs), is_greedy))
        results: list[Score | list[Score]] = []
        for place in self._places:
            if isinstance(place, range):
                results.append([of_texts[index] for index in place])
            else:
                results.append(of_texts[place])
        return results


def _encoded(
    architecture: Architecture,
    encoder: PromptEncoder,
    pairs: list[TextPair],
    decoder_start_token_id: object,
    forced_bos_token_id: object,
) -> list[ScoredText]:
    """Tokenise the pairs for this kind of model, and refuse options that could have no effect."""
    has_ids = any(isinstance(pair.prompt, joining.Ids) for pair in pairs)
    if has_ids and (encoder.chat or encoder.options):
        raise ValueError("chat and chat_template_kwargs have no effect on token ids. Drop them.")
    start = _optional_token("decoder_start_token_id", decoder_start_token_id)
    forced_bos = _optional_token("forced_bos_token_id", forced_bos_token_id)
    if architecture.is_encoder_decoder:
        return joining.encode_for_encoder_decoder(
            encoder, pairs, architecture, start=start, forced_bos=forced_bos
        )
    if start is not None or forced_bos is not None:
        name = "forced_bos_token_id" if start is None else "decoder_start_token_id"
        raise ValueError(f"{name} is for encoder-decoder models. Leave it out.")
    return joining.encode_for_causal_model(encoder, pairs)


def _optional_token(name: str, value: object) -> int | None:
    return None if value is None else integer(name, value, 0, _core.MAX_VOCAB)


def _check_readable(architecture: Architecture, index: int, text: ScoredText) -> None:
    """Refuse a pair that is too long for the model, or has ids that the model lacks."""
    limit = architecture.context_length
    length = max(len(text.decoder_ids), len(text.encoder_ids))
    if limit is not None and length > limit:
        raise ValueError(
            f"pair {index} needs the model to read {length} tokens, but it reads at most {limit}. "
            "Shorten the prompt, or score the text in pieces."
        )
    if architecture.is_encoder_decoder and not len(text.prompt.ids):
        raise ValueError(f"prompt {index} is empty. The encoder needs at least one token.")
    _check_ids(index, text.prompt.ids.tolist(), architecture.vocab_size)
    decoder_ids = [*text.prompt.history.tolist(), *text.continuation]
    _check_ids(index, decoder_ids, architecture.target_vocab_size)


def _check_ids(index: int, ids: list[int], vocab: int | None) -> None:
    if vocab is not None and max(ids) >= vocab:
        raise ValueError(
            f"pair {index} holds token {max(ids)}, but the model has only {vocab} tokens. "
            "Use the model's own tokenizer."
        )
