"""Taking a model and a sampler to step k of one generation."""

from collections.abc import Callable, Sequence

import numpy as np

from pydecode._engine.masks import mask_of
from pydecode._engine.request import Request
from pydecode._engine.runner import ModelStep, NewSequences, SequenceGroup
from pydecode._engine.runners.combined import ContrastedLogits, GuidedLogits, with_guidance
from pydecode._engine.samples import Sample
from pydecode._engine.team import torchs_team
from pydecode._explain.call import rows_of_next_step
from pydecode._explain.trace import Reshaping, Trace, trace
from pydecode._inputs.arrays import Array, read_logits
from pydecode._inputs.logits import Logits
from pydecode._models import AnyModel, open_runner
from pydecode.config import LAST_STAGES
from pydecode.sampler import Sampler
from pydecode.sampling import process


def _only_row(logits: Logits) -> Array:
    row: Array = read_logits(logits.gathered())[0]
    return row


class Position:
    """A request's first sample, decoded up to a step and stopped just before its draw.

    The tokens on the way are drawn, or are those `recorded` by a run. `watch` is given the position
    before each of those draws. With it, the text may end before the step, which is else an error.

    Attributes
    ----------
    logits : array, shape [vocab]
    sampler : Sampler
        It is about to draw from `logits`.
    strayed : int or None
        The first step at which the state of mirostat or adaptive-p could not follow the record.
    """

    logits: Array

    def __init__(
        self,
        model: AnyModel,
        request: Request,
        step: int,
        recorded: Sequence[int] = (),
        watch: Callable[["Position"], None] | None = None,
    ) -> None:
        self.request = request
        self.sampler = Sampler(
            request.core_config,
            prompt=[request.prompt.history],
            seed=request.seed,
            stream=request.stream,
            max_new_tokens=request.limit,
        )
        self.strayed: int | None = None
        self._sample = Sample(SequenceGroup(request, [0]), 0)
        self._recorded = recorded
        self._watch = watch
        if request.limit > 0:
            with torchs_team():
                has_arrived = self._walk(model, step)
            if has_arrived or watch is not None:
                return
        length = len(self._sample.tokens)
        raise ValueError(f"there is no step {step}: the text ends after {length} tokens.")

    def _walk(self, model: AnyModel, step: int) -> bool:
        """Decode up to the step, and say whether the text is that long."""
        request = self.request
        sample = self._sample
        runner = with_guidance(open_runner(model))
        sequences = runner.add(
            NewSequences(request.prompt, guidance=request.guidance, name="prompt 0")
        )
        while True:
            self._step_logits = runner.step(ModelStep(sequences))
            self._mask = mask_of([sample.cursor], None, self._step_logits.shape)
            self.logits = _only_row(self._step_logits.final(self._mask))
            if len(sample.tokens) == step:
                return True
            if self._watch is not None:
                self._watch(self)
            token = self._next_token()
            if sample.add(token).finish_reason is not None:
                return False
            sequences = runner.extend(sequences, np.array([token]), np.array([0]))

    def _next_token(self) -> int:
        """Move the sampler on by the token that it draws, or by the recorded one."""
        step = len(self._sample.tokens)
        # Only a draw moves the state of mirostat or adaptive-p on.
        drawn = int(self.sampler.step(self.logits[None], self._mask)[0])
        if not self._recorded or drawn == self._recorded[step]:
            return drawn
        self._replace_last_token(self._recorded[step])
        has_state = any(stage in LAST_STAGES for stage in self.request.config._stages_on())
        if has_state and self.strayed is None:
            self.strayed = step
        return self._recorded[step]

    def _replace_last_token(self, token: int) -> None:
        """Take the sampler's draw back, but not users' stages' state, which no draw affects."""
        memories = self.sampler._rows.each_memory()
        self.sampler.rewind(1)
        self.sampler.accept([token])
        self.sampler._rows.set_memories(memories)

    def traced(self, sampler: Sampler) -> Trace:
        """Return what this sampler, or a changed copy of it, does at the step."""
        request = self.request
        mask = None if self._mask is None else self._mask[0]
        mask_name = request.constraint.name if request.constraint else "mask"
        unguided = self._step_logits
        if isinstance(unguided, GuidedLogits):
            unguided = unguided.positive

        reshapings = []
        if isinstance(unguided, ContrastedLogits):
            expert = _only_row(unguided.expert.final(None))
            if mask is not None and unguided.contrast.alpha > 0:
                # Alpha counts from the best token that is allowed, so here the mask comes first.
                reshapings.append(Reshaping(mask_name, {}, expert))
                expert = process(expert, mask=mask)
                mask = None
            settings = {"alpha": unguided.contrast.alpha, "beta": unguided.contrast.beta}
            reshapings.append(Reshaping("contrastive", settings, expert))
        if request.guidance is not None:
            settings = {"guidance_scale": request.guidance.scale}
            reshapings.append(
                Reshaping("guidance_scale", settings, _only_row(unguided.final(None)))
            )
        rows = rows_of_next_step(sampler, row_count=1, row=0, settings={})
        return trace(
            rows, self.logits, mask, row_number=0, mask_name=mask_name, reshapings=reshapings
        )
