"""The log-probability that a model gives to a text."""

from collections.abc import Mapping
from typing import Any

from pydecode._engine.scoring import Score

__all__ = ["Score", "score"]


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
    from pydecode.hf._model.route import Route
    from pydecode.hf._model.scorer import score_texts, scorer_for
    from pydecode.hf._text.scoring_calls import ScoringCall

    call = ScoringCall(
        model,
        tokenizer,
        prompts,
        continuations,
        batch_size=batch_size,
        chat=chat,
        chat_template_kwargs=chat_template_kwargs,
        temperature=temperature,
        decoder_start_token_id=decoder_start_token_id,
        forced_bos_token_id=forced_bos_token_id,
    )
    scorer = scorer_for(Route(call.architecture, runner, cache_mib), call.temperature)
    scores = score_texts(scorer, call.texts, call.batch_size)
    return call.results({call.texts[place]: score for place, score in scores})
