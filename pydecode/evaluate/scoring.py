"""The log-probability that a model gives to a text."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pydecode._engine.request import Prompt
from pydecode._engine.scheduler import scores
from pydecode._inputs.scalars import boolean, integer, show
from pydecode._inputs.spelling import check_tokenizer

if TYPE_CHECKING:
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._text.prompts import Content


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
    model: Any,
    tokenizer: Any,
    prompts: Content | Iterable[Content],
    continuations: str | Iterable[str],
    *,
    batch_size: int = 16,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[Score]:
    """Return the model's own logprobs of each continuation, after its prompt.

    The two are tokenised as one text, with nothing put between them. A token that spans the join
    counts as the continuation's.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        A causal or encoder-decoder model. It runs as it is: on its device, in its dtype, and
        with dropout if it is in training mode.
    tokenizer : transformers.PreTrainedTokenizerBase
    prompts : str, list of dict, or a list of those
        Texts or conversations, as for `pydecode.hf.complete`. A single one serves every
        continuation. With ``""``, whole texts are scored, after BOS.
    continuations : str or list of str
        One for each prompt. A single string serves every prompt.
    batch_size : int
        The most texts that the model reads at once.
    chat : bool
        Send each text prompt through the chat template, as a user's message.
    chat_template_kwargs : dict, optional
        Passed to ``apply_chat_template``.

    Returns
    -------
    list of Score
        One for each pair, in the order given.

    Examples
    --------
    >>> from pydecode.evaluate import score
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> five, nine = score(model, tokenizer, "1, 2, 3, 4,", [" 5", " 9"])
    >>> five.logprob > nine.logprob, five.is_greedy, nine.is_greedy
    (True, True, False)
    """
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._model.scorer import Scorer
    from pydecode.hf._text.joining import apart, joined
    from pydecode.hf._text.prompts import Encoder, as_batch

    batch_size = integer("batch_size", batch_size, 1, 2**31)
    architecture, texts = Architecture(model), _matched(as_batch(prompts), continuations)
    encoder = Encoder(check_tokenizer(tokenizer), boolean("chat", chat), chat_template_kwargs)
    if architecture.is_encoder_decoder:
        pairs = list(apart(encoder, texts, architecture.decoder_start()))
    else:
        pairs = list(joined(encoder, texts))
    for index, pair in enumerate(pairs):
        _check_readable(architecture, index, pair)
    found = {
        index: Score(pairs[index].given or [], logprobs, math.fsum(logprobs), is_greedy)
        for index, logprobs, is_greedy in scores(Scorer(architecture), pairs, batch_size)
    }
    return [found[index] for index in range(len(pairs))]


def _matched(batch: list[Any], continuations: Any) -> list[tuple[Any, str]]:
    if isinstance(continuations, str):
        return [(prompt, continuations) for prompt in batch]
    if isinstance(continuations, Mapping | bytes) or not isinstance(continuations, Iterable):
        raise TypeError(
            f"continuations must be text or a list of texts, got {show(continuations)}."
        )
    texts = list(continuations)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"continuation {index} must be text, got {show(text)}.")
    if len(batch) == 1:
        batch *= len(texts)
    if len(batch) != len(texts):
        raise ValueError(
            f"there are {len(batch)} prompts and {len(texts)} continuations. Give one "
            "continuation for each prompt, or a single prompt."
        )
    return list(zip(batch, texts, strict=True))


def _check_readable(architecture: Architecture, index: int, pair: Prompt) -> None:
    limit, vocab = architecture.context_length, architecture.vocab_size
    if limit is not None and (length := max(map(len, pair.read))) > limit:
        raise ValueError(
            f"pair {index} needs the model to read {length} tokens, but it reads at most {limit}. "
            "Shorten the prompt, or score the text in pieces."
        )
    if architecture.is_encoder_decoder and not len(pair.ids):
        raise ValueError(f"prompt {index} is empty. The encoder needs at least one token.")
    if vocab is not None and (token := max(*pair.identity.tolist(), *pair.given or (), 0)) >= vocab:
        raise ValueError(
            f"pair {index} holds token {token}, but the model has only {vocab} tokens. "
            "Use the model's own tokenizer."
        )
