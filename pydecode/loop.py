"""Decoding token ids with any model, for a whole result or token by token."""

from collections.abc import Callable, Iterator
from typing import Any

from pydecode import _calls
from pydecode._engine.request import MaskFn as MaskFn
from pydecode._engine.resolve import cannot_stream, resolve
from pydecode._inputs.per_row import token_rows
from pydecode._models import AnyModel, check_model, read_prompts
from pydecode._rows.settings import Configs
from pydecode.results import Generation, Token


def generate(
    model: AnyModel,
    prompts: Any,
    config: Configs = None,
    *,
    max_new_tokens: Any,
    batch_size: int | None = None,
    draft: Any = None,
    on_token: Callable[[Token], object] | None = None,
    **options: Any,
) -> list[list[Generation]]:
    """Continue each prompt until it ends.

    Parameters
    ----------
    model : function or object
        A function from a list of token-id arrays to ``[rows, vocab]`` logits, or an object with
        ``start(prompts)`` and ``advance(tokens, parents)``, such as `pydecode.hf.Model`.
    prompts : token ids per prompt
        Lists of any lengths, or an array padded with negative ids.
    config : SamplingConfig, or one per prompt, optional
    max_new_tokens : int, or one per prompt
    batch_size : int, optional
        The most rows that run at once. Each sample or beam is a row, and a prompt's beams stay
        together. By default there is no limit.
    draft : "self", "lookup" or a model, optional
        Guess the next tokens, and read them in the same step. That saves steps, and changes no
        token. The guesses come from a 4-bit copy of a `pydecode.hf.Model`, from the row's own
        history, or from a smaller model of either kind.
    on_token : function, optional
        Called with each event of `stream`. Beam search has none, and refuses it.
    **options
        Any setting, and the following.

    Other Parameters
    ----------------
    num_beams : int
        More than 1 runs a `BeamSearch`, whose other options are then accepted too.
    do_sample : bool, optional
        False is greedy or plain beam search, and leaves aside the stages in `config`. By default
        it samples when `num_beams` is 1.
    num_return_sequences : int
        How many results each prompt gets. Asking for more samples leaves the first as they were.
    replacement : bool
        False makes a prompt's samples distinct, by stochastic beam search.
    seed, stream : int, or one per prompt, optional
        As for `sample`.
    stop : list of token sequences, optional
        A row ends once its generated tokens end with one of them.
    stop_fn : function, optional
        ``stop_fn(prompt_index, generated_tokens)`` says whether a row ends there. With a third
        parameter named ``row`` it also gets a `StopRow`, and may return its own finish reason.
    mask_fn : function, optional
        ``mask_fn(prompt_indices, sequences)`` returns the mask of the live rows, or None.
    repetition_detection : dict, optional
        A row ends once a pattern of `min_pattern_size` to `max_pattern_size` tokens has come
        `min_count` times in a row. Those are the keys.
    guidance_scale : float, or one per prompt, optional
        Classifier-free guidance. 1 is off.
    negative_prompt : token ids, or a list for each prompt, optional
        What guidance moves away from. By default, the prompt's last token alone.
    json_schema, regex, choices : optional
        What the text must fit; each may be one per prompt. They need `tokenizer`.
    token_healing : bool
        Choose the prompt's last token again, among those that begin with its text. The first
        generated token then replaces it. This needs `tokenizer`.
    tokenizer : transformers.PreTrainedTokenizerBase, optional
    logprobs : {"raw", "processed", "both"}, optional
        Report each token's logprob: the model's own, or under the distribution drawn from.
    top_logprobs : int
        With `logprobs`, also report this many of the best tokens at each step.
    kept_tokens : bool
        Report the ids that could be drawn at each step.

    Returns
    -------
    list of list of Generation
        The results of each prompt.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> def count_up(rows):
    ...     return np.eye(5)[[(row[-1] + 1) % 5 for row in rows]] * 50
    >>> results = pydecode.generate(count_up, [[0], [3]], max_new_tokens=3, eos_token_id=4)
    >>> [(result.tokens, result.finish_reason) for [result] in results]
    [([1, 2, 3], 'length'), ([4], 'eos')]
    """
    checked = read_prompts(check_model(model), token_rows("prompts", prompts))
    requests = resolve(checked, config, max_new_tokens=max_new_tokens, on_token=on_token, **options)
    return _calls.results(model, requests, batch_size, draft)


def stream(
    model: AnyModel,
    prompts: Any,
    config: Configs = None,
    *,
    max_new_tokens: Any,
    batch_size: int | None = None,
    draft: Any = None,
    **options: Any,
) -> Iterator[Token]:
    """Yield each token as it is drawn. The arguments are those of `generate`.

    The model runs only as far as the events are read.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> def count_up(rows):
    ...     return np.eye(5)[[(row[-1] + 1) % 5 for row in rows]] * 50
    >>> for event in pydecode.stream(count_up, [[0]], max_new_tokens=2):
    ...     print(event.token, event.finish_reason)
    1 None
    2 length
    """
    checked = read_prompts(check_model(model), token_rows("prompts", prompts))
    requests = resolve(checked, config, max_new_tokens=max_new_tokens, **options)
    if requests and requests[0].beams:
        raise cannot_stream("stream", "Use generate", requests[0].beams)
    return _calls.events(model, requests, batch_size, draft)
