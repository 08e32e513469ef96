"""The lm-evaluation-harness model ``pydecode``, which importing this module registers."""

import collections
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from pydecode._engine.request import Prompt
from pydecode._engine.resolve import Defaults
from pydecode._engine.scoring import ScoredText
from pydecode._imports import needs_extra
from pydecode._inputs.call_options import GRAMMARS
from pydecode._inputs.fields import as_ids
from pydecode._inputs.runner_options import read_runner
from pydecode._inputs.spelling import TokenBytes
from pydecode._rows import streams
from pydecode.dialects._dialect import read_word

_PACKAGES = ("torch", "transformers", "lm_eval", "accelerate", "peft")
with needs_extra("harness", "the harness model", *_PACKAGES):
    import torch
    from lm_eval.api.registry import register_model  # type: ignore[import, unused-ignore]
    from lm_eval.models import huggingface  # type: ignore[import, unused-ignore]
    from tqdm import tqdm  # type: ignore[import, unused-ignore]

    from pydecode.hf._dropin.entry import generate_with
    from pydecode.hf._dropin.stopping import StopStrings
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._model.route import Route
    from pydecode.hf._model.scorer import score_texts, scorer_for
    from pydecode.hf._text.detokenize import Detokenizer, stop_strings
    from pydecode.hf._text.joining import prompt_length

__all__ = ["PydecodeLM"]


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
        self._runner = read_runner(runner)
        if options.get("softmax_dtype") not in (None, "float32", torch.float32):
            raise ValueError(
                f"softmax_dtype must be float32, got {options['softmax_dtype']}: pydecode "
                "normalises in float32. Leave it out."
            )
        super().__init__(*args, **{**options, "softmax_dtype": torch.float32})
        self._route: Route | None = None  # while one lasts, batches share its last prompt
        self._times_sampled: collections.Counter[int] = collections.Counter()
        self._reader: Detokenizer | None = None  # of the texts that are being generated
        self._own_lengths: set[Any] = set()
        self._opens_a_turn = False

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """Return a conversation as text. An answer to it begins a text of its own."""
        self._opens_a_turn = add_generation_prompt
        return str(super().apply_chat_template(chat_history, add_generation_prompt))

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> Any:
        """Return the text of some tokens. Generated ones read as in `pydecode.hf.complete`."""
        if self._reader is None or not isinstance(tokens, list):
            return super().tok_decode(tokens, skip_special_tokens)
        return self._reader.text([token for token in tokens if token >= 0], mark_cut=True)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Return each request's generated text. The same requests and seed give the same texts."""
        for options in (request.args[1] for request in requests):
            if "stop" in options:
                raise ValueError("the harness calls its stop strings until. Rename stop.")
            if options.get("num_return_sequences") not in (None, 1):
                raise ValueError(
                    "the harness takes one text for each request. Leave out num_return_sequences, "
                    "and set the task's repeats."
                )
        self._times_sampled.clear()
        self._own_lengths = {request.args[1].get("max_length") for request in requests}
        try:
            self._route = self._new_route()
            return list(super().generate_until(requests, disable_tqdm=disable_tqdm))
        finally:
            self._route = self._reader = None

    def _new_route(self) -> Route:
        with self._autocast():
            return Route(Architecture(self.model), self._runner)

    def _model_generate(
        self, context: Any, max_length: int, stop: list[str], **options: Any
    ) -> Any:
        stored = self.model.generation_config.to_diff_dict()
        if not options.get("temperature"):  # to the harness, that means greedy by default
            stored["do_sample"] = False
        defaults = Defaults(stored=stored, as_transformers=True)
        asked = options | {"do_sample": read_word(options.get("do_sample"))}
        options["do_sample"] = defaults.samples(None, asked)
        implied: dict[str, Any] = {"penalize_padding": False, "runner": self._route or self._runner}
        if options["do_sample"]:
            # The streams of one large batch, so that a prompt's repeats differ.
            attended = zip(context, options["attention_mask"].bool(), strict=True)
            prompts = [ids[mask].tolist() for ids, mask in attended]
            noise = streams.of_batch(prompts, len(prompts), seen=self._times_sampled)
            implied |= {"seed": torch.initial_seed(), "stream": noise}
        elif not options.get("temperature"):
            options.pop("temperature", None)
        if self.backend != "causal":  # the harness pads on the left, which moves BART's positions
            order = options["attention_mask"].argsort(dim=1, descending=True, stable=True)
            context = context.gather(1, order)
            options["attention_mask"] = options["attention_mask"].gather(1, order)
        start = context.shape[1] if self.backend == "causal" else 1
        # The harness adds the prompts' width to the limit, also where an encoder reads them.
        limit = max_length - (start if max_length in self._own_lengths else context.shape[1])
        own = criteria = self._stop_strings(stop, start)
        if defaults.num_beams(None, options.get("num_beams")) > 1 and own.after is None:
            # Ending single beams at a stop string would be another search than the harness's.
            rows, width = context.shape
            criteria = huggingface.stop_sequences_criteria(self.tokenizer, stop, width, rows)
        options |= {"input_ids": context, "max_length": None, "max_new_tokens": limit}
        options["stopping_criteria"] = [own] if criteria is own else criteria
        options = {"pad_token_id": self.tokenizer.pad_token_id, "use_cache": True, **options}
        if options.keys() & {"dry_sequence_breakers", "stop_strings", *GRAMMARS}:
            options["tokenizer"] = self.tokenizer
        with self._autocast():
            ids = generate_with(self.model, (), options, implied)
        if self._route is None:  # a subclass has a generate_until of its own
            return ids
        eos = as_ids(options.get("eos_token_id", stored.get("eos_token_id")))
        return own.texts_alone(ids, eos)

    def _stop_strings(self, stop: list[str], start: int) -> StopStrings:
        if self._reader is None:
            spelling = TokenBytes(self.tokenizer)
            continues = self.backend == "causal" and not self._opens_a_turn
            word = self.tokenizer.encode("a", add_special_tokens=False)
            self._reading = spelling, word[-1] if continues else None
            self._reader = Detokenizer(*self._reading) if self._route else None
        reader = Detokenizer(*self._reading, stop_strings(filter(None, stop)))
        return StopStrings(reader, start, getattr(self, "think_end_token", None))

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Give the continuation a token that spans the join. The harness would lose its text."""
        if self.backend != "causal":
            return super()._encode_pair(context, continuation)  # type: ignore[no-any-return]
        whole = self.tok_encode(context + continuation)
        cut = prompt_length(self.tokenizer, self.tok_encode(context.rstrip()), whole)
        return whole[:cut], whole[cut:]

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        if self.backend != "causal":
            # Every position of a decoder is scored, so no logits could be saved.
            return list(super()._loglikelihood_tokens(requests, disable_tqdm, override_bs))
        if not requests:
            return []
        pairs = [self._truncated(context, tokens) for _, context, tokens in requests]
        answers = [(0.0, True)] * len(pairs)
        hidden = disable_tqdm or self.rank != 0
        with self._autocast(), tqdm(desc="Scoring", total=len(pairs), disable=hidden) as bar:
            scorer = scorer_for(self._new_route())
            for places, size in self._parts(requests, override_bs):
                texts = [pairs[place] for place in places]
                for index, (logprobs, is_greedy) in score_texts(scorer, texts, size):
                    answers[places[index]] = answer = (sum(logprobs, 0.0), is_greedy)
                    if (key := requests[places[index]][0]) is not None:  # a rolling window has none
                        self.cache_hook.add_partial("loglikelihood", key, answer)
                    bar.update()
        return answers

    def _parts(self, requests: list[Any], size: int | None) -> Iterator[tuple[list[int], int]]:
        """Yield places of requests, and their batch size, which ``auto:n`` finds n times."""
        if fixed := size if self.batch_size == "auto" else self.batch_size:
            yield list(range(len(requests))), fixed
            return
        order = sorted(range(len(requests)), key=lambda p: -len(requests[p][1] + requests[p][2]))
        each = math.ceil(len(order) / self.batch_schedule)
        for first in range(0, len(order), each):
            if (found := self._detect_batch_size([requests[order[first]]])) == self.max_batch_size:
                yield order[first:], found
                return
            yield order[first : first + each], found

    def _truncated(self, context: list[int], tokens: list[int]) -> ScoredText:
        """Drop the start of a context that is too long. The last token is never read."""
        room = self.max_length + 1 - len(tokens)
        if room < 1:
            raise ValueError(
                f"a continuation has {len(tokens)} tokens, but max_length is {self.max_length}."
            )
        if len(context) > room:
            warnings.warn(
                f"some requests exceed max_length={self.max_length}, and lose their first tokens.",
                stacklevel=1,
            )
        return ScoredText(Prompt(np.array(context[-room:] or [self.prefix_token_id])), list(tokens))

    def _autocast(self) -> torch.autocast:
        dtype = getattr(self, "mixed_precision_dtype", None)
        return torch.autocast(torch.device(self.device).type, dtype, enabled=dtype is not None)
