"""The log-probability that a model gives to a text."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydecode import _core
from pydecode._engine.scoring import ScoredText
from pydecode._inputs.scalars import boolean, integer
from pydecode._inputs.spelling import check_tokenizer
from pydecode.logprobs import read_temperature

if TYPE_CHECKING:
    from pydecode.hf._model.architecture import Architecture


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
    prompts: Any,
    continuations: Any,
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
    >>> [[one.is_greedy for one in row] for row in scored]
    [[True, False], [False, True]]
    """
    from pydecode.evaluate._pairs import matched
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._model.route import Route
    from pydecode.hf._model.scorer import score_texts, scorer_for
    from pydecode.hf._text.joining import Ids, apart, decoder_opening, joined
    from pydecode.hf._text.prompts import PromptEncoder

    batch_size = integer("batch_size", batch_size, 1, 2**31)
    architecture, (texts, places) = Architecture(model), matched(prompts, continuations)
    encoder = PromptEncoder(check_tokenizer(tokenizer), boolean("chat", chat), chat_template_kwargs)
    encoder.context = architecture.context_length
    if (chat or chat_template_kwargs) and any(isinstance(prompt, Ids) for prompt, _ in texts):
        raise ValueError("chat and chat_template_kwargs have no effect on token ids. Drop them.")
    given = {
        "decoder_start_token_id": decoder_start_token_id,
        "forced_bos_token_id": forced_bos_token_id,
    }
    tokens = {k: integer(k, v, 0, _core.MAX_VOCAB) for k, v in given.items() if v is not None}
    if architecture.is_encoder_decoder:
        opening = decoder_opening(architecture, tokenizer, *map(tokens.get, given))
        pairs = list(apart(encoder, texts, opening, forced_bos_token_id is not None))
    elif tokens:
        raise ValueError(f"{next(iter(tokens))} is for encoder-decoder models. Leave it out.")
    else:
        pairs = list(joined(encoder, texts))
    for index, pair in enumerate(pairs):
        _check_readable(architecture, index, pair)
    scorer = scorer_for(Route(architecture, runner, cache_mib), read_temperature(temperature))
    found = {
        index: Score(pairs[index].continuation, logprobs, math.fsum(logprobs), is_greedy)
        for index, (logprobs, is_greedy) in score_texts(scorer, pairs, batch_size)
    }
    return [found[at] if isinstance(at, int) else [found[i] for i in at] for at in places]


def _check_readable(architecture: Architecture, index: int, pair: ScoredText) -> None:
    limit = architecture.context_length
    if limit is not None and (length := max(len(pair.decoder_ids), len(pair.encoder_ids))) > limit:
        raise ValueError(
            f"pair {index} needs the model to read {length} tokens, but it reads at most {limit}. "
            "Shorten the prompt, or score the text in pieces."
        )
    if architecture.is_encoder_decoder and not len(pair.prompt.ids):
        raise ValueError(f"prompt {index} is empty. The encoder needs at least one token.")
    decoded = [*pair.prompt.history.tolist(), *pair.continuation]
    for ids, vocab in (
        (pair.prompt.ids.tolist(), architecture.vocab_size),
        (decoded, architecture.target_vocab_size),
    ):
        if vocab is not None and (token := max(ids)) >= vocab:
            raise ValueError(
                f"pair {index} holds token {token}, but the model has only {vocab} tokens. "
                "Use the model's own tokenizer."
            )
