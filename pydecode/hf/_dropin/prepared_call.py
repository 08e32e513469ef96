"""A call as transformers has prepared it: its prompts, its stopping criteria and its requests."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import transformers
from torch import Tensor
from transformers.utils.generic import ModelOutput

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._dropin.batches import FusedBatch, ModelBatch, PackedBatch, PreparedBatch
from pydecode.hf._dropin.call import StandInCall
from pydecode.hf._dropin.output import StepLog
from pydecode.hf._dropin.padded_prompts import PaddedPrompts
from pydecode.hf._internals import StockStepper
from pydecode.hf._model import obstacles
from pydecode.hf._model.route import Route
from pydecode.hf._model.row_batches import FusedRows, fused_rows
from pydecode.hf._model.seq2seq import FusedTwin
from pydecode.hf._model.slowdowns import Obstacle

# Arguments of transformers' loops that are no inputs of the model, and have been seen to already.
_UNUSED_ARGUMENTS = ("synced_gpus", "tokenizer", "assistant_tokenizer", "assistant_model")


class PreparedCall:
    """The arguments of one of transformers' own decoding loops, as pydecode's loop needs them.

    Attributes
    ----------
    config
        The generation config, with all defaults filled in.
    all_eos : list of int
        The EOS ids, of which some may have no logit.
    other_criteria
        The stopping criteria other than EOS and the length limit. They run in Python.
    pads_ended_rows : bool
        Whether a row that has ended gets padding. If not, it goes on until all have ended.
    batch : ModelBatch
        What runs the model.
    """

    def __init__(self, call: StandInCall, input_ids: Tensor, arguments: dict[str, Any]) -> None:
        self.call = call
        self.input_ids = input_ids
        self.streamer = arguments.pop("streamer", None)
        self.config = arguments.pop("generation_config")
        self.processors = arguments.pop("logits_processor")
        criteria = arguments.pop("stopping_criteria")
        for name in _UNUSED_ARGUMENTS:
            arguments.pop(name, None)
        model_inputs = arguments  # all that is left

        copies = max(self.config.num_beams, self.config.num_return_sequences)
        mask = model_inputs.get("attention_mask")
        if call.model.config.is_encoder_decoder:
            decoder_mask = model_inputs.get("decoder_attention_mask")
            self.prompts = PaddedPrompts(input_ids, decoder_mask, copies)
            unpadded = self.prompts.unpadded(call.encoder_ids, mask)
            encoder_outputs = model_inputs.get("encoder_outputs")
        else:
            self.prompts = PaddedPrompts(input_ids, mask, copies)
            unpadded = self.prompts.unpadded(None, None)
            encoder_outputs = None
        self.log = StepLog(self.config, encoder_outputs, input_ids.device)
        self.stepper = StockStepper(call.model, self.config, model_inputs)

        self.all_eos: list[int] = []
        self.other_criteria = transformers.StoppingCriteriaList()
        limits = self._sort_criteria(criteria)
        self.requests = call.requests(unpadded, self.config, limits, has_eos=bool(self.all_eos))
        # transformers pads only if some criterion knows of an EOS. pydecode's own endings do too.
        self.pads_ended_rows = (
            any(hasattr(criterion, "eos_token_id") for criterion in criteria)
            or call.extras.limits is not None
            or "repetition_detection" in call.extras.methods
        )
        self.batch = self._choose_batch()

    def _sort_criteria(self, criteria: Iterable[transformers.StoppingCriteria]) -> Array:
        """Fill in `all_eos` and `other_criteria`, and return the prompts' limits of new tokens."""
        limit = _core.MAX_HISTORY
        for criterion in criteria:
            # Only by the exact type, since a subclass may do anything.
            if type(criterion) is transformers.EosTokenCriteria:
                self.all_eos += criterion.eos_token_id.reshape(-1).tolist()
            elif type(criterion) is transformers.MaxLengthCriteria:
                new_tokens = max(1, int(criterion.max_length) - self.prompts.width)
                limit = min(limit, new_tokens)
            else:
                self.other_criteria.append(criterion)
        limit_of_each = self.call.extras.limits
        return np.array(limit) if limit_of_each is None else np.minimum(limit_of_each, limit)

    def _choose_batch(self) -> ModelBatch:
        """Return a packed or fused batch if the model and the call allow, or transformers' own."""
        route = self.call.route
        if route is not None and route.is_packed:
            obstacle = self._packing_obstacle()
            if obstacle is None:
                rows = []
                for request in self.requests:
                    rows += [request.prompt.ids] * self.prompts.copies
                return PackedBatch(route.packed_batch, rows)
            route.refuse_if_packed_is_needed(obstacle.cause)
            route.warn_if_slower(obstacle)
        elif route is not None:
            route.warn_if_slower()
        if route is not None and (fused := self._fused_rows(route)) is not None:
            return FusedBatch(fused, self.prompts.copies)
        self.stepper.use_twin(self.call.twin_or_model)
        return PreparedBatch(
            self.stepper, self.call.unrepeated_inputs, self.prompts.copies, self.log
        )

    def _fused_rows(self, route: Route) -> FusedRows | None:
        """Return a row for each prompt, if this call can run on a fused encoder-decoder model."""
        inputs = self.call.unrepeated_inputs
        if not isinstance(self.call.twin_or_model, FusedTwin):
            return None
        if obstacles.seq2seq_call_obstacle(self.stepper, inputs, self.input_ids) is not None:
            return None
        outputs = inputs.get("encoder_outputs")
        if not isinstance(outputs, ModelOutput) or len(outputs[0]) != self.prompts.count:
            return None
        mask = inputs.get("attention_mask")
        return fused_rows(route.accelerated, {"encoder_outputs": outputs, "attention_mask": mask})

    def _packing_obstacle(self) -> Obstacle | None:
        """Say why this call cannot be packed, although its model can."""
        inputs = self.call.unrepeated_inputs
        obstacle = obstacles.call_obstacle(self.stepper, inputs, self.input_ids)
        if obstacle is not None:
            return obstacle
        if any(map(_is_user_code, self.call.user_processors)):
            fix = "If a setting does its work, pass that in its place."
            return Obstacle("the call has a logits processor, which may hook the model", fix)
        return None

    @property
    def calls_user_code(self) -> bool:
        """Whether it has a streamer or a stopping criterion that could edit the model."""
        return self.streamer is not None or any(map(_is_user_code, self.other_criteria))

    def ended_by_other_criteria(self, sequences: Tensor) -> Array:
        """Return which of these sequences `other_criteria` end."""
        ended: Tensor = self.other_criteria(sequences, self.log.scores)
        return ended.numpy(force=True).astype(bool, copy=False)


def _is_user_code(callback: object) -> bool:
    return not type(callback).__module__.startswith(("transformers.", "pydecode."))
