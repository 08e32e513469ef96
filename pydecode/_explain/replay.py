"""Taking a model and a sampler to step k of one generation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pydecode._stepping import Prompts, SteppedModel
from pydecode._streams import default_streams, read_seed
from pydecode.config import LAST_STAGES, SamplingConfig
from pydecode.sampler import Sampler


class Position(NamedTuple):
    """A step's logits, and the sampler that is about to draw from them."""

    logits: Any
    sampler: Sampler
    strayed: int | None  # the first step at which a stage's state could not follow the record


def walk_to(
    step: int,
    model: SteppedModel,
    prompt: Sequence[int],
    config: SamplingConfig,
    *,
    seed: int,
    max_new_tokens: int,
    stream: int | None = None,
    recorded: Sequence[int] | None = None,
    stop_fn: Callable[[int, list[int]], bool] | None = None,
) -> Position:
    """Generate `step` tokens as the decoding loop does, or follow those that were `recorded`."""
    prompts = Prompts(model, [np.array(prompt, np.int64)], np.array(max_new_tokens, np.uint64))
    sampler = Sampler(
        config,
        prompt=prompts.histories,
        seed=seed,
        stream=default_streams(prompts.identities, 1, read_seed(seed))
        if stream is None
        else stream,
        max_new_tokens=prompts.limits,
    )
    stateful = not set(LAST_STAGES).isdisjoint(config._stages_on())
    strayed = None
    logits = model.start(prompts.inputs)
    for done in range(step + 1):
        so_far = sampler.generated[0]
        if sampler.finished[0] or (done and stop_fn and stop_fn(0, so_far.tolist())):
            raise ValueError(f"there is no step {step}: the text ends after {done} tokens.")
        if done:
            logits = model.advance(so_far[-1:], np.zeros(1, np.int64))
        if done == step:
            break
        # Only a draw moves the state of mirostat or adaptive-p on.
        token = int(sampler.step(logits)[0])
        if recorded is not None and token != recorded[done]:
            sampler.rewind(1)
            sampler.accept([recorded[done]])
            strayed = done if stateful and strayed is None else strayed
    return Position(logits, sampler, strayed)
