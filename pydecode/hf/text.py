"""Generation from text or chat messages, to text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydecode import _calls
from pydecode.config import SamplingConfig
from pydecode.hf._text.calls import TextModel
from pydecode.hf._text.prompts import Content
from pydecode.results import Generation


def complete(
    model: object,
    tokenizer: object,
    prompts: Content | Iterable[Content],
    config: SamplingConfig | Sequence[SamplingConfig] | None = None,
    *,
    max_new_tokens: int | Sequence[int] | None = None,
    stop: str | Iterable[str | Sequence[int]] | None = None,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    skip_special_tokens: bool = True,
    batch_size: int | None = None,
    runner: str | None = None,
    cache_mib: float | None = None,
    draft: object = None,
    **options: Any,
) -> list[list[Generation]]:
    """Continue texts or answer conversations.

    Parameters
    ----------
    model : transformers.PreTrainedModel, or any that `pydecode.generate` takes
        A causal or encoder-decoder model. One of your own may have a ``generation_config``.
    tokenizer : transformers.PreTrainedTokenizerBase
        Its tokenizer.
    prompts : str, list of dict, list of int, or a list of those
        Texts, or conversations of ``{"role": ..., "content": ...}`` messages. A conversation
        goes through the chat template; if it ends with the assistant, that message is continued.
        Token ids are continued as they are.
    config : SamplingConfig, or one per prompt, optional
        Replaces the model's generation config. Without it, a model that is greedy by default
        stays greedy unless the call has `seed`, a stage's setting or ``do_sample=True``.
    max_new_tokens : int, or one per prompt, optional
        By default the model's own limit, or 256 if it has none.
    stop : str or list, optional
        Strings that end a row; the text ends before the first. The list may also hold token
        sequences, which stay in the text. By default the model's own stop strings.
    chat : bool
        Send each text through the chat template, as a user's message.
    chat_template_kwargs : dict, optional
        Passed to ``apply_chat_template``: ``tools``, ``enable_thinking``, ``chat_template``...
    skip_special_tokens : bool
        Leave special tokens out of the text. The EOS token that ends a row is always left out.
    batch_size : int, optional
        The most rows that run at once. By default, as many as `cache_mib` has room for.
    runner, cache_mib : optional
        As for `Model`.
    draft : "self", "lookup" or a model, optional
        As for `pydecode.generate`. A model must have the same tokenizer.
    **options
        Any other argument of `pydecode.generate`, and any setting. A row ends on the EOS ids of
        the config, the model and the tokenizer, unless ``eos_token_id`` is given here.
        Without `config`, ``num_beams`` and the other beam options start from the model's own.
        ``force_words`` is ``force_words_ids`` as text: words, or lists of alternative words.
        ``thinking_start``, ``thinking_end`` and ``thinking_close`` are those ids as text; the first
        two default to the tokenizer's own, such as ``<think>`` and ``</think>``.
        ``negative_prompt`` is a text or a conversation, or one per prompt, and is read as its
        prompt is. After ``token_healing``, `text` still holds only what follows the prompt.
        ``stop_after=n`` passes over the stop strings that the first n tokens complete.
        ``decoder_start_token_id`` and ``encoder_no_repeat_ngram_size`` are as in transformers.

    Returns
    -------
    list of list of Generation
        For each prompt its generations, whose `text` is the new text alone, with its `thinking`
        and its `reply` beside it. A single prompt is a batch of one.

    Examples
    --------
    >>> import pydecode
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> [[result]] = pydecode.hf.complete(model, tokenizer, "1, 2, 3, 4,", stop=" 7")
    >>> result.text, result.finish_reason
    (' 5, 6,', 'stop')
    """
    text_model = TextModel(model, tokenizer, runner, cache_mib, draft)
    requests = text_model.requests_to_complete(
        prompts,
        config,
        chat=chat,
        chat_template_kwargs=chat_template_kwargs,
        max_new_tokens=max_new_tokens,
        stop=stop,
        skip_special_tokens=skip_special_tokens,
        **options,
    )
    return _calls.results(text_model.model, requests, batch_size, text_model.draft)


def stream_text(
    model: object,
    tokenizer: object,
    prompt: Content,
    config: SamplingConfig | None = None,
    *,
    max_new_tokens: int | None = None,
    stop: str | Iterable[str | Sequence[int]] | None = None,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    skip_special_tokens: bool = True,
    runner: str | None = None,
    cache_mib: float | None = None,
    draft: object = None,
    **options: Any,
) -> Iterator[str]:
    """Yield the text of one generation as it is made.

    The arguments are those of `complete`, for one prompt and one sample, and the pieces join up
    to its `text`. A piece holds whole characters. Text that may be the start of a stop string
    waits until that is settled. Beam search cannot stream: for a model whose config asks for it,
    pass ``num_beams=1``.

    Examples
    --------
    >>> import pydecode
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> list(pydecode.hf.stream_text(model, tokenizer, "1, 2, 3, 4,", max_new_tokens=3))
    [' 5', ',', ' 6']
    """
    text_model = TextModel(model, tokenizer, runner, cache_mib, draft)
    request = text_model.request_to_stream(
        prompt,
        config,
        chat=chat,
        chat_template_kwargs=chat_template_kwargs,
        max_new_tokens=max_new_tokens,
        stop=stop,
        skip_special_tokens=skip_special_tokens,
        **options,
    )
    return text_model.pieces(request)
