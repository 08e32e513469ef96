"""The log-probability that a model gives to a text."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydecode import _core
from pydecode._engine.scoring import ScoredText
from pydecode._inputs.scalars import boolean, integer
from pydecode._inputs.tokenizer import check_tokenizer
from pydecode.logprobs import read_temperature

if TYPE_CHECKING:
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._text.joining import TextPair
    from pydecode.hf._text.prompts import PromptEncoder


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely one continuation is.

    Attributes
    ----------
    tokens : list of int
        The tokens that hold any of the continuation.
    logprobs : list of float
        One for each token.
    logprob : float
        Their sum.
    is_greedy : bool
        Whether each token is the model's first choice.
    """

    tokens: list[int]
    logprobs: list[float]
    logprob: float
    is_greedy: bool


def score(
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
    runner: str | None = None,
    cache_mib: float | None = None,
) -> list[Any]:
    """Return the model's own logprobs of each continuation, after its prompt.

    Two texts are tokenised as one, with nothing put between them. A token that spans the join
    counts as the continuation's. Token ids are used as they are.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        A causal or encoder-decoder model. It runs as it is: on its device, in its dtype, and
        with dropout if it is in training mode.
    tokenizer : transformers.PreTrainedTokenizerBase
    prompts : str, list of dict, token ids, or a list of those
        Texts or conversations, as for `pydecode.hf.complete`. A single one serves every
        continuation. With ``""``, whole texts are scored, after BOS.
    continuations : str, token ids, or a list
        For each prompt a continuation, or a list of choices. A single one serves every prompt.
    batch_size : int
        The most texts that the model reads at once. Up to 16 choices count as one, where their
        prompt is read only once.
    chat : bool
        Send each text prompt through the chat template, as a user's message.
    chat_template_kwargs : dict, optional
        Passed to ``apply_chat_template``.
    temperature : float
        The logits are divided by it.
    decoder_start_token_id, forced_bos_token_id : int, optional
        The tokens that an encoder-decoder model's text follows, such as its language. By default
        they are the model's start, and those of the tokenizer's ``tgt_lang``.
    runner, cache_mib : optional
        As for `pydecode.hf.Model`.

    Returns
    -------
    list
        A `Score` for each continuation, and a list of them for each list of choices.

    Examples
    --------
    >>> from pydecode.evaluate import score
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> five, nine = score(model, tokenizer, "1, 2, 3, 4,", [" 5", " 9"])
    >>> five.logprob > nine.logprob, five.is_greedy, nine.is_greedy
    (True, True, False)
    >>> choices = [[" 5", " 9"], [" x", " d"]]
    >>> scored = score(model, tokenizer, ["1, 2, 3, 4,", "a, b, c,"], choices)
    >>> [[choice.is_greedy for choice in row] for row in scored]
    [[True, False], [False, True]]
    """
    # These import torch, which `import pydecode.evaluate` must not.
    from pydecode.evaluate._pairs import match_pairs
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._model.route import Route
    from pydecode.hf._model.scorer import score_texts, scorer_for
    from pydecode.hf._text.prompts import PromptEncoder

    batch_size = integer("batch_size", batch_size, 1, 2**31)
    architecture = Architecture(model)
    pairs, places = match_pairs(prompts, continuations)
    encoder = PromptEncoder(
        check_tokenizer(tokenizer),
        boolean("chat", chat),
        chat_template_kwargs,
        context=architecture.context_length,
    )
    texts = _encoded(architecture, encoder, pairs, decoder_start_token_id, forced_bos_token_id)
    for index, text in enumerate(texts):
        _check_readable(architecture, index, text)

    scorer = scorer_for(Route(architecture, runner, cache_mib), read_temperature(temperature))
    scores = {}
    for index, (logprobs, is_greedy) in score_texts(scorer, texts, batch_size):
        scores[index] = Score(texts[index].continuation, logprobs, math.fsum(logprobs), is_greedy)
    results: list[Score | list[Score]] = []
    for place in places:
        if isinstance(place, range):
            results.append([scores[index] for index in place])
        else:
            results.append(scores[place])
    return results


def _encoded(
    architecture: Architecture,
    encoder: PromptEncoder,
    pairs: list[TextPair],
    decoder_start_token_id: object,
    forced_bos_token_id: object,
) -> list[ScoredText]:
    """Tokenise the pairs for this kind of model, and refuse options that could have no effect."""
    from pydecode.hf._text import joining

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
