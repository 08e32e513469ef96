"""The lm-evaluation-harness model ``pydecode``, which importing this module registers."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pydecode._engine.request import Prompt, Request
from pydecode._engine.resolve import Defaults
from pydecode._engine.runner import Runner
from pydecode._engine.scheduler import Scheduler
from pydecode._engine.scoring import ScoredText
from pydecode._imports import needs_extra
from pydecode._inputs.call_options import GRAMMARS
from pydecode._inputs.fields import as_ids, read_word
from pydecode._inputs.runner_options import read_runner
from pydecode._inputs.spelling import ANCHOR, TokenBytes, encode_bare
from pydecode._rows import streams

_PACKAGES = ("torch", "transformers", "lm_eval", "accelerate", "peft")
with needs_extra("harness", "the harness model", *_PACKAGES):
    import torch
    from lm_eval.api.instance import Instance  # type: ignore[import, unused-ignore]
    from lm_eval.api.registry import register_model  # type: ignore[import, unused-ignore]
    from lm_eval.models import huggingface  # type: ignore[import, unused-ignore]
    from torch import Tensor
    from tqdm import tqdm  # type: ignore[import, unused-ignore]

    from pydecode.hf._dropin import bypass
    from pydecode.hf._dropin.entry import generate_with
    from pydecode.hf._dropin.stopping import StopsAfterThinking, StopStrings
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._model.route import Route
    from pydecode.hf._model.scorer import score_texts, scorer_for
    from pydecode.hf._text.detokenize import Detokenizer, stop_strings
    from pydecode.hf._text.joining import prompt_length

__all__ = ["PydecodeLM"]

# In the ids that `_model_generate` gives the harness, it stands for all that is no part of a text.
_NO_TOKEN = -1
# The options of generate() that are text, and so need a tokenizer.
_TEXT_OPTIONS = {"dry_sequence_breakers", "stop_strings", *GRAMMARS}

# What the harness asks to score: its key in the harness's cache, a context and a continuation.
_ScoringRequest: TypeAlias = tuple[tuple[str, str] | None, list[int], list[int]]


class _GenerateCall(NamedTuple):
    """One of the harness's batches, as a call of the stand-in for ``generate()``."""

    input_ids: Tensor
    attention_mask: Tensor | None  # only a subclass leaves it out
    options: dict[str, Any]
    implied: dict[str, object]  # the defaults for the keywords that pydecode adds
    history_length: int  # the number of columns that come before the new tokens


class _StandInResult(NamedTuple):
    """What ``generate()`` returns, and the EOS ids that it went by."""

    sequences: Tensor  # the prompts, the new tokens and padding
    eos: tuple[int, ...]


@register_model("pydecode")
class PydecodeLM(huggingface.HFLM):  # type: ignore[misc]
    """The harness's ``hf`` model, with pydecode choosing and scoring the tokens.

    It takes that model's arguments, and loads, tokenises and truncates as it does. `runner` is as
    for `pydecode.hf.Model`.

    Examples
    --------
    >>> from lm_eval.api.instance import Instance
    >>> from transformers import AutoModelForCausalLM
    >>> from pydecode.evaluate.harness import PydecodeLM
    >>> model = PydecodeLM(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> request = Instance("generate_until", {}, ("1, 2, 3, 4,", {"until": [" 7"]}), 0)
    >>> model.generate_until([request], disable_tqdm=True)
    [' 5, 6,']
    """

    def __init__(self, *args: Any, runner: str | None = None, **options: Any) -> None:
        self._runner_option = read_runner(runner)
        if options.get("softmax_dtype") not in (None, "float32", torch.float32):
            raise ValueError(
                f"softmax_dtype must be float32, got {options['softmax_dtype']}: pydecode "
                "normalises in float32. Leave it out."
            )
        super().__init__(*args, **{**options, "softmax_dtype": torch.float32})
        self._opens_a_turn = False
        self._times_sampled: collections.Counter[int] = collections.Counter()  # by prompt hash
        self._max_lengths_of_tasks: set[int | None] = set()
        # These last for one `generate_until`. So each batch reuses the KV cache of the prompt
        # before it, as far as the two begin alike.
        self._route: Route | None = None
        self._runner: Runner[Any] | None = None  # of the batches that are requests
        self._token_bytes: TokenBytes | None = None

    # Generating. The harness sorts, batches, truncates and caches, and calls `_model_generate`.

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Return a conversation as text. An answer to it begins a text of its own."""
        self._opens_a_turn = add_generation_prompt
        return str(super().apply_chat_template(chat_history, add_generation_prompt))

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> Any:
        """Return the text of some tokens. Generated ones read as in `pydecode.hf.complete`."""
        if self._token_bytes is None or not isinstance(tokens, list):
            return super().tok_decode(tokens, skip_special_tokens)
        reader = Detokenizer(self._token_bytes, self._lead_token)
        return reader.text([token for token in tokens if token >= 0], mark_cut=True)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Return each request's generated text. The same requests and seed give the same texts."""
        options_of_each = [request.args[1] for request in requests]
        for options in options_of_each:
            _check_task_options(options)
        self._times_sampled.clear()
        self._max_lengths_of_tasks = {options.get("max_length") for options in options_of_each}
        try:
            self._route = self._new_route()
            return list(super().generate_until(requests, disable_tqdm=disable_tqdm))
        finally:
            self._route = None
            self._runner = None
            self._token_bytes = None

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], **options: Any
    ) -> Tensor:
        call = self._generate_call(context, max_length, options)
        reader = self._stop_reader(stop)
        criterion = StopStrings(reader, call.history_length)
        with self._autocast():
            if self._route is None:
                # A subclass has a generate_until of its own, and expects what generate() returns.
                return self._run_stand_in(call, criterion, stop).sequences
            requests = bypass.as_requests(
                self._route, call.input_ids, call.attention_mask, call.options, call.implied
            )
            if requests is not None:
                new_tokens = self._run_requests(requests, reader)
            else:
                sequences, eos = self._run_stand_in(call, criterion, stop)
                new_tokens = criterion.new_tokens(sequences, eos)
        return _as_batch_of_ids(new_tokens, call.history_length).to(context.device)

    def _generate_call(
        self, context: Tensor, max_length: int, task_options: dict[str, Any]
    ) -> _GenerateCall:
        """Return the call that gives a batch what its prompts would each get alone under ``hf``."""
        options = {"pad_token_id": self.tokenizer.pad_token_id, "use_cache": True, **task_options}
        mask = options.pop("attention_mask", None)
        implied: dict[str, object] = {"penalize_padding": False}

        options["do_sample"] = self._samples(options)
        if options["do_sample"]:
            # The streams of one large batch, so that a prompt's repeats differ.
            prompts = [ids[row != 0].tolist() for ids, row in zip(context, mask, strict=True)]
            implied["stream"] = streams.of_batch(prompts, len(prompts), seen=self._times_sampled)
            implied["seed"] = torch.initial_seed()
        elif not options.get("temperature"):
            options.pop("temperature", None)

        history_length = context.shape[1]
        if self.backend != "causal":
            history_length = 1  # the decoder's start
            # The harness pads on the left, which moves BART's positions.
            tokens_first = mask.argsort(dim=1, descending=True, stable=True)
            context = context.gather(1, tokens_first)
            mask = mask.gather(1, tokens_first)

        options["max_length"] = None
        if max_length in self._max_lengths_of_tasks:
            options["max_new_tokens"] = max_length - history_length
        else:  # the harness has added the prompts' width, also where an encoder reads them
            options["max_new_tokens"] = max_length - context.shape[1]
        if not _TEXT_OPTIONS.isdisjoint(options):
            options["tokenizer"] = self.tokenizer
        return _GenerateCall(context, mask, options, implied, history_length)

    def _samples(self, options: dict[str, Any]) -> bool:
        stored = self.model.generation_config.to_diff_dict()
        if not options.get("temperature"):  # to the harness, that means greedy by default
            stored["do_sample"] = False
        asked = options | {"do_sample": read_word(options.get("do_sample"))}
        return Defaults(stored=stored, as_transformers=True).should_sample(None, asked)

    def _stop_reader(self, stop: list[str]) -> Detokenizer:
        """Return what finds a batch's stop strings. From now on, `tok_decode` reads as it does."""
        token_bytes = self._token_bytes
        if token_bytes is None:
            token_bytes = TokenBytes(self.tokenizer)
            # A continuation is read as if after a word, so that it keeps its first space.
            continues = self.backend == "causal" and not self._opens_a_turn
            self._lead_token = encode_bare(self.tokenizer, ANCHOR)[-1] if continues else None
            if self._route is not None:
                self._token_bytes = token_bytes
        stops = stop_strings(string for string in stop if string)
        if self._think_end is None:
            return Detokenizer(token_bytes, self._lead_token, stops)
        return StopsAfterThinking(token_bytes, self._lead_token, stops, self._think_end)

    @property
    def _think_end(self) -> str | int | None:
        think_end = getattr(self, "think_end_token", None)
        return None if think_end == "" else think_end

    def _run_requests(self, requests: list[Request], reader: Detokenizer) -> list[list[int]]:
        """Return each request's tokens, without an EOS."""
        if self._runner is None:
            self._route = self._new_route()  # the old one may hold the stand-in's KV cache
            self._runner = bypass.runner_of(self._route)
        requests = [
            dataclasses.replace(request, prompt=dataclasses.replace(request.prompt, reader=reader))
            for request in requests
        ]
        new_tokens = {}
        for progress in Scheduler(self._runner, user_code_between_steps=False).run(requests):
            progress.raise_any_error()
            for outcome in progress.ended:
                [generation] = outcome.generations
                tokens = generation.tokens
                has_eos = generation.finish_reason == "eos"
                new_tokens[outcome.request] = tokens[:-1] if has_eos else tokens
        return [new_tokens[request] for request in requests]

    def _run_stand_in(
        self, call: _GenerateCall, criterion: StopStrings, stop: list[str]
    ) -> _StandInResult:
        self._runner = None  # so that only one KV cache is held at a time
        defaults = Defaults(stored=self.model.generation_config.to_diff_dict())
        num_beams = defaults.num_beams(None, call.options.get("num_beams"))
        if num_beams > 1 and self._think_end is None:
            # Ending single beams at a stop string would be another search than the harness's.
            rows, width = call.input_ids.shape
            criteria = huggingface.stop_sequences_criteria(self.tokenizer, stop, width, rows)
        else:
            criteria = [criterion]
        options = call.options | {"input_ids": call.input_ids, "stopping_criteria": criteria}
        if call.attention_mask is not None:
            options["attention_mask"] = call.attention_mask
        implied = call.implied | {"runner": self._route or self._runner_option}
        sequences: Tensor = generate_with(self.model, (), options, implied)
        # The call has added any EOS ids of a patch or of a `config` to the options.
        eos = options.get("eos_token_id", self.model.generation_config.eos_token_id)
        return _StandInResult(sequences, as_ids(eos))

    # Scoring

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Give the continuation a token that spans the join. The harness would lose its text."""
        if self.backend != "causal":
            return super()._encode_pair(context, continuation)  # type: ignore[no-any-return]
        whole = self.tok_encode(context + continuation)
        cut = prompt_length(self.tokenizer, self.tok_encode(context.rstrip()), whole)
        return whole[:cut], whole[cut:]

    def _loglikelihood_tokens(
        self,
        requests: list[_ScoringRequest],
        disable_tqdm: bool = False,
        override_bs: int | None = None,
    ) -> list[tuple[float, bool]]:
        if self.backend != "causal":
            # Every position of a decoder is scored, so no logits could be saved.
            return list(super()._loglikelihood_tokens(requests, disable_tqdm, override_bs))
        if not requests:
            return []
        texts = [self._truncated(context, continuation) for _, context, continuation in requests]
        answers = [(0.0, True)] * len(texts)
        hides_bar = disable_tqdm or self.rank != 0
        with self._autocast(), tqdm(desc="Scoring", total=len(texts), disable=hides_bar) as bar:
            scorer = scorer_for(self._new_route())
            for places, batch_size in self._by_batch_size(requests, override_bs):
                for index, score in score_texts(scorer, [texts[p] for p in places], batch_size):
                    place = places[index]
                    answers[place] = sum(score.logprobs, 0.0), score.is_greedy
                    cache_key, _, _ = requests[place]
                    if cache_key is not None:  # a rolling window has none
                        self.cache_hook.add_partial("loglikelihood", cache_key, answers[place])
                    bar.update()
        return answers

    def _by_batch_size(
        self, requests: list[_ScoringRequest], override: int | None
    ) -> Iterator[tuple[list[int], int]]:
        """Yield the places of some requests, with the batch size for those.

        ``batch_size="auto:n"`` finds it n times, as the requests get shorter.
        """
        fixed_size = override if self.batch_size == "auto" else self.batch_size
        if fixed_size:
            yield list(range(len(requests))), fixed_size
            return
        lengths = [len(context) + len(continuation) for _, context, continuation in requests]
        longest_first = sorted(range(len(requests)), key=lambda place: -lengths[place])
        part_length = math.ceil(len(requests) / self.batch_schedule)
        for first in range(0, len(requests), part_length):
            batch_size = self._detect_batch_size([requests[longest_first[first]]])
            if batch_size == self.max_batch_size:  # it can grow no more
                yield longest_first[first:], batch_size
                return
            yield longest_first[first : first + part_length], batch_size

    def _truncated(self, context: list[int], continuation: list[int]) -> ScoredText:
        """Drop the start of a context that is too long. The last token is never read."""
        room = self.max_length + 1 - len(continuation)
        if room < 1:
            raise ValueError(
                f"a continuation has {len(continuation)} tokens, but max_length is "
                f"{self.max_length}."
            )
        if len(context) > room:
            warnings.warn(
                f"some requests exceed max_length={self.max_length}, and lose their first tokens.",
                stacklevel=1,
            )
        prompt_ids = context[-room:] or [self.prefix_token_id]
        return ScoredText(Prompt(np.array(prompt_ids)), list(continuation))

    # For both

    def _new_route(self) -> Route:
        with self._autocast():
            return Route(Architecture(self.model), self._runner_option)

    def _autocast(self) -> torch.autocast:
        dtype = getattr(self, "mixed_precision_dtype", None)
        return torch.autocast(torch.device(self.device).type, dtype, enabled=dtype is not None)


def _check_task_options(options: dict[str, object]) -> None:
    """Refuse the options of ``generate()`` whose effect the harness would lose."""
    if "stop" in options:
        raise ValueError("the harness calls its stop strings until. Rename stop.")
    if options.get("stopping_criteria"):
        raise ValueError("the harness sets stopping_criteria itself. Use until, or max_gen_toks.")
    if options.get("num_return_sequences") not in (None, 1):
        raise ValueError(
            "the harness takes one text for each request. Leave out num_return_sequences, "
            "and set the task's repeats."
        )


def _as_batch_of_ids(new_tokens: Sequence[list[int]], first_column: int) -> Tensor:
    """Return each row's tokens where the harness looks for them, amid `_NO_TOKEN`."""
    width = first_column + max(map(len, new_tokens))
    ids = np.full((len(new_tokens), width), _NO_TOKEN, np.int64)
    for row, tokens in enumerate(new_tokens):
        ids[row, first_column : first_column + len(tokens)] = tokens
    return torch.from_numpy(ids)
