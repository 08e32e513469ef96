"""The lm-evaluation-harness model ``pydecode``, which importing this module registers."""

import collections
import warnings
from typing import Any

import numpy as np

from pydecode._engine.request import Prompt
from pydecode._engine.resolve import Defaults
from pydecode._engine.scheduler import scores
from pydecode._imports import needs_extra
from pydecode._inputs.runner_options import read_runner
from pydecode._rows import streams
from pydecode.dialects._dialect import read_word

_PACKAGES = ("torch", "transformers", "lm_eval", "accelerate", "peft")
with needs_extra("harness", "the harness model", *_PACKAGES):
    import torch
    import transformers
    from lm_eval.api.registry import register_model  # type: ignore[import, unused-ignore]
    from lm_eval.models.huggingface import HFLM  # type: ignore[import, unused-ignore]
    from tqdm import tqdm  # type: ignore[import, unused-ignore]

    import pydecode.hf
    from pydecode.hf._model.architecture import Architecture
    from pydecode.hf._model.route import Route
    from pydecode.hf._model.scorer import scorer_for

__all__ = ["PydecodeLM"]


@register_model("pydecode")
class PydecodeLM(HFLM):  # type: ignore[misc]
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

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Return each request's generated text. The same requests and seed give the same texts."""
        self._times_sampled.clear()
        try:
            self._route = self._new_route()
            return list(super().generate_until(requests, disable_tqdm=disable_tqdm))
        finally:
            self._route = None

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
        if options["do_sample"]:
            # The streams of one large batch, so that a prompt's repeats differ.
            attended = zip(context, options["attention_mask"].bool(), strict=True)
            prompts = [ids[mask].tolist() for ids, mask in attended]
            noise = streams.of_batch(prompts, len(prompts), seen=self._times_sampled)
            options = {"seed": torch.initial_seed(), "stream": noise, **options}
        elif not options.get("temperature"):
            options.pop("temperature", None)
        options.setdefault("penalize_padding", False)
        options.setdefault("runner", self._route or self._runner)
        if defaults.num_beams(None, options.get("num_beams")) > 1:
            # Ending single beams at a stop string would be another search than the harness's.
            with pydecode.hf.patch(self.model):
                return super()._model_generate(context, max_length, stop, **options)
        start = context.shape[1] if self.backend == "causal" else 1
        with self._autocast():
            return pydecode.hf.generate(
                self.model,
                input_ids=context,
                max_length=max_length,
                stopping_criteria=[_StopStrings(self.tokenizer, stop, start)],
                pad_token_id=self.tokenizer.pad_token_id,
                use_cache=True,
                **options,
            )

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        if self.backend != "causal":
            # Every position of a decoder is scored, so no logits could be saved.
            return list(super()._loglikelihood_tokens(requests, disable_tqdm, override_bs))
        if not requests:
            return []
        pairs = [self._truncated(context, tokens) for _, context, tokens in requests]
        batch_size = self.batch_size
        if batch_size == "auto":
            longest = max(requests, key=lambda request: len(request[1]) + len(request[2]))
            batch_size = override_bs or self._detect_batch_size([longest])
        answers = [(0.0, True)] * len(pairs)
        with self._autocast():
            scored = scores(scorer_for(self._new_route()), pairs, batch_size)
            hidden = disable_tqdm or self.rank != 0
            for index, logprobs, is_greedy in tqdm(scored, "Scoring", len(pairs), disable=hidden):
                answers[index] = (sum(logprobs, 0.0), is_greedy)
                if (key := requests[index][0]) is not None:  # a rolling window has none
                    self.cache_hook.add_partial("loglikelihood", key, answers[index])
        return answers

    def _truncated(self, context: list[int], tokens: list[int]) -> Prompt:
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
        return Prompt(np.array(context[-room:] or [self.prefix_token_id]), given=list(tokens))

    def _autocast(self) -> torch.autocast:
        dtype = getattr(self, "mixed_precision_dtype", None)
        return torch.autocast(torch.device(self.device).type, dtype, enabled=dtype is not None)


class _StopStrings(transformers.StoppingCriteria):
    """Ends each row at its own stop string; the harness's criterion waits for the whole batch."""

    def __init__(self, tokenizer: Any, stops: list[str], start: int) -> None:
        self._tokenizer, self._start = tokenizer, start
        self._stops = [stop for stop in stops if stop]
        # A token holds at least a byte. One more keeps a space that decoding drops at the start.
        self._reach = max((len(stop.encode()) for stop in self._stops), default=0) + 1

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        tails = self._tokenizer.batch_decode(input_ids[:, self._start :][:, -self._reach :])
        ended = [any(stop in tail for stop in self._stops) for tail in tails]
        return torch.tensor(ended, device=input_ids.device)
