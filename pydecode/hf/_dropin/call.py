"""What is known of a call of the stand-in before it decodes, and the requests that follow."""

import copy
import dataclasses
import functools
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from pydecode._engine.request import Prompt, Request
from pydecode._engine.resolve import resolve
from pydecode._inputs.arrays import Array
from pydecode._inputs.runner_options import INSISTING_RUNNERS
from pydecode._inputs.tokenizer import Tokenizer
from pydecode._rows.settings import FIELDS
from pydecode.dialects._dialect import is_greedy
from pydecode.hf._dropin.extras import Extras
from pydecode.hf._model import support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.forward_wrappers import WrapperAutocast
from pydecode.hf._model.route import Route
from pydecode.hf._model.twin import KernelTwin


@dataclasses.dataclass
class StandInCall:
    """A call of ``generate()``. The fields with a default are filled in as it is prepared."""

    model: Any  # a module of any kind that has GenerationMixin
    extras: Extras
    tokenizer: Tokenizer | None
    do_sample: bool = False
    returns_activations: bool = False  # attentions or hidden states
    returns_cache: bool = False
    # The options of a diverse or constrained beam search.
    beam_variant: dict[str, object] = dataclasses.field(default_factory=dict)
    # The model's inputs before they were repeated for beams or samples.
    unrepeated_inputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    encoder_ids: Tensor | None = None
    user_processors: list[object] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def route(self) -> Route | None:
        """How the model can be run, if it reads token ids."""
        runner = self.extras.runner
        if isinstance(runner, Route):  # the caller shares one among its batches
            return runner
        try:
            architecture = Architecture(self.model)
        except Exception:  # it reads no ids, or it is built in a way of its own
            if runner in INSISTING_RUNNERS:
                raise
            return None
        return Route(architecture, runner)

    @functools.cached_property
    def twin_or_model(self) -> Any:
        """A twin of the model that has the core's kernels if the call allows it, or the model."""
        if self.route is None:
            return self.model
        if self.returns_activations or support.is_watched(self.model):
            self.route.refuse_if_kernels_are_needed("the model's activations are read")
            return self.model
        if self._has_activations_as_inputs() and WrapperAutocast(self.route.original).dtype:
            self.route.refuse_if_kernels_are_needed("the call's inputs may need its autocast")
            return self.model
        twin = self.route.accelerated_for_stand_in.model
        return twin if isinstance(twin, KernelTwin) else self.model

    def _has_activations_as_inputs(self) -> bool:
        """Say whether the call brings a cache or embeddings, which have a dtype of their own."""
        inputs = self.unrepeated_inputs
        tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
        return support.has_cache(inputs) or any(map(Tensor.is_floating_point, tensors))

    def without_extras(self, generation_config: GenerationConfig) -> GenerationConfig:
        """Return the config that transformers is to build processors from, and set `do_sample`.

        It lacks the settings that pydecode has taken over.
        """
        config = copy.copy(generation_config)
        if config.min_new_tokens is not None or "min_new_tokens" in self.extras.names:
            config.min_length = None  # it is overridden, and only says the same again
        for name in self.extras.names:
            setattr(config, name, None)
        if not config.do_sample:
            self.extras.refuse_stages()
        elif is_greedy({"temperature": config.temperature}):  # which transformers would refuse
            config.do_sample = False
        elif config.temperature is not None:
            config.temperature = FIELDS["temperature"].clean(config.temperature)
        self.do_sample = bool(config.do_sample)
        return config

    def requests(
        self, prompts: list[Prompt], config: GenerationConfig, limits: Array, *, has_eos: bool
    ) -> list[Request]:
        """Return a request for each prompt, as yet with no settings: `build_chain` adds those.

        `limits` holds the most new tokens, for all prompts or for each.
        """
        beam_options: dict[str, object] = {}
        if config.num_beams > 1:
            beam_options["length_penalty"] = config.length_penalty
            beam_options["early_stopping"] = config.early_stopping
        elif self.extras.length_norm != "power":
            raise ValueError("length_norm works only in a beam search. Pass num_beams too.")
        requests = resolve(
            prompts,
            max_new_tokens=limits,
            num_beams=config.num_beams,
            do_sample=self.do_sample,
            num_return_sequences=config.num_return_sequences,
            seed=self.extras.next_seed() if self.do_sample else 0,
            stream=self.extras.stream,
            length_norm=self.extras.length_norm,
            tokenizer=self.tokenizer,
            **self.extras.methods,
            **beam_options,
            **self.beam_variant,
        )
        if not has_eos and any(request.constraint for request in requests):
            raise ValueError("structured output ends with an EOS token. Pass eos_token_id too.")
        return requests
