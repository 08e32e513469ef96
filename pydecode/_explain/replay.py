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
    """A request's first sample, stopped after `step` tokens: drawn ones, or those `recorded`.

    `sampler` is about to draw from `logits`. `strayed` is the first step at which a stage's state
    could not follow the record. `watch` is given the position before each draw on the way, and the
    text may then end first.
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
        request, sample = self.request, self._sample
        runner = with_guidance(open_runner(model))
        new = NewSequences(request.prompt, guidance=request.guidance, name="prompt 0")
        sequences = runner.add(new)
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
        memories = self.sampler._rows.each_memory()  # a function's does not depend on the draw
        self.sampler.rewind(1)
        self.sampler.accept([self._recorded[step]])
        self.sampler._rows.set_memories(memories)
        has_state = not set(LAST_STAGES).isdisjoint(self.request.config._stages_on())
        if has_state and self.strayed is None:
            self.strayed = step
        return self._recorded[step]

    def traced(self, sampler: Sampler) -> Trace:
        """Return what this sampler, or a changed copy of it, does at the step."""
        request = self.request
        mask = None if self._mask is None else self._mask[0]
        mask_name = request.constraint.name if request.constraint else "mask"
        of_model = self._step_logits
        if isinstance(of_model, GuidedLogits):
            of_model = of_model.positive

        earlier = []
        if isinstance(of_model, ContrastedLogits):
            expert = _only_row(of_model.expert.final(None))
            if mask is not None and of_model.contrast.alpha > 0:  # it counts from what is allowed
                earlier.append(Reshaping(mask_name, {}, expert))
                expert, mask = process(expert, mask=mask), None
            settings = {"alpha": of_model.contrast.alpha, "beta": of_model.contrast.beta}
            earlier.append(Reshaping("contrastive", settings, expert))
        if request.guidance is not None:
            settings = {"guidance_scale": request.guidance.scale}
            earlier.append(Reshaping("guidance_scale", settings, _only_row(of_model.final(None))))
        rows = rows_of_next_step(sampler, 1, 0, {})
        return trace(rows, self.logits, mask, 0, mask_name, earlier)
