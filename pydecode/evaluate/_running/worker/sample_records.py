"""Building the records of a task: one for each sample, with its result or with an error."""

import itertools
from collections.abc import Mapping
from typing import Any

from pydecode._engine.outcomes import Outcome
from pydecode._engine.request import Request
from pydecode._inputs.call_options import laid_over
from pydecode._rows import streams
from pydecode.evaluate._records.schema import OptionalFields, Record, StoredConfig
from pydecode.evaluate._running.tasks import Task
from pydecode.evaluate._running.worker.configs import TriedConfig
from pydecode.evaluate._running.worker.resolving import ResolvedTask
from pydecode.results import Generation

# A longer prompt that the model cannot read leaves only its start in the record.
_LONG_PROMPT_CHARACTERS = 2**16
_START_CHARACTERS = 2**10
_TOO_FEW_BEAMS = "beam search found no more sequences that meet the settings."
_TOO_FEW_DISTINCT = "the settings allow no more distinct sequences."


def records_of_outcome(
    resolved: ResolvedTask, outcome: Outcome, config: TriedConfig
) -> list[Record]:
    """Return the records of the samples that have ended. A search may find too few of them."""
    task, request, settings = resolved
    error = why_no_result(outcome)
    options = laid_over(config.options, task.prompt.options)
    records = []
    for sample, result in itertools.zip_longest(outcome.samples, outcome.results()):
        optional = optional_fields(request, result, options)
        record = blank_record(task, sample, error, optional)
        _add_request(record, request, settings)
        if result is not None:
            _add_result(record, result)
        records.append(record)
    return records


def why_no_result(outcome: Outcome) -> str:
    """Return the error of the samples for which an outcome has no result."""
    if outcome.failure is not None:
        return outcome.failure.message
    beams = outcome.request.beams
    return _TOO_FEW_BEAMS if beams and beams.replacement else _TOO_FEW_DISTINCT


def optional_fields(
    request: Request, result: Generation | None, options: Mapping[str, Any]
) -> OptionalFields:
    """Return the keys that a request and its options add to a record, or to a program's call."""
    fields = _fields_of_result(result, options, has_score=request.beams is not None)
    return fields | _fields_of_request(request)


def stored_stream(request: Request, sample: int) -> str:
    """Return a sample's stream as text, since many JSON readers round 64 bits."""
    # All the results of one search come from the noise of its first sample.
    return f"{streams.of_sample(request.stream, 0 if request.beams else sample):#018x}"


def records_of_failure(task: Task, error: str, config: TriedConfig) -> list[Record]:
    """Return the records of a task that never reached the model."""
    options = laid_over(config.options, task.prompt.options)
    has_beams = (config.stored | options)["num_beams"] > 1
    optional = _fields_of_result(None, options, has_score=has_beams)
    records = [blank_record(task, sample, error, optional) for sample in task.samples]
    prompt_text = str(task.prompt.content)
    if len(prompt_text) > _LONG_PROMPT_CHARACTERS:
        for record in records:
            record["prompt"] = f"{prompt_text[:_START_CHARACTERS]}..."
    return records


def blank_record(task: Task, sample: int, error: str, optional: OptionalFields) -> Record:
    """Return a record with no request and no result yet. Its keys stand in their stored order."""
    prompt = task.prompt
    assert prompt.id is not None  # the ledger gave it one
    record: Record = {
        "id": prompt.id,
        "config": task.config,
        "sample": sample,
        "text": None,
        "thinking": None,
        "reply": None,
        "finish_reason": "error",
        "error": error,
        "logprob": None,
        "tokens": [],
        "logprobs": [],
        **optional,  # type: ignore[typeddict-item]  # mypy wants `calls` among them
        "index": prompt.index,
        "turn": prompt.turn or 0,
        "prompt": prompt.content,
        "prompt_tokens": [],
        "metadata": prompt.metadata,
        "settings": {},
        "stream": None,
        "digest": prompt.digest,
    }
    if prompt.turn is None:
        del record["turn"]
    return record


def _add_request(record: Record, request: Request, settings: StoredConfig) -> None:
    record["prompt_tokens"] = request.prompt.whole.tolist()
    record["settings"] = settings
    record["stream"] = stored_stream(request, record["sample"])


def _add_result(record: Record, result: Generation) -> None:
    record["text"] = result.text
    record["thinking"] = result.thinking
    record["reply"] = result.reply
    record["finish_reason"] = result.finish_reason
    record["error"] = None
    record["logprob"] = result.logprob
    record["tokens"] = result.tokens
    record["logprobs"] = result.logprobs


def _fields_of_result(
    result: Generation | None, options: Mapping[str, Any], *, has_score: bool
) -> OptionalFields:
    """Return the keys that the options ask for. A record with no result has them too, empty."""
    fields: OptionalFields = {}
    if has_score:
        fields["score"] = None if result is None else result.score
    if options.get("top_logprobs"):
        fields["top_logprobs"] = [] if result is None else result.top_logprobs
    if options.get("logprobs") == "both":
        fields["processed_logprobs"] = [] if result is None else result.processed_logprobs
    if options.get("kept_tokens"):
        kept_tokens = None if result is None else result.kept_tokens
        fields["kept_tokens"] = [ids.tolist() for ids in kept_tokens or ()]
    return fields


def _fields_of_request(request: Request) -> OptionalFields:
    """Return the keys that guidance and token healing bring."""
    fields: OptionalFields = {}
    if request.guidance is not None:
        fields["negative_prompt_tokens"] = request.guidance.negative.tolist()
    if request.prompt.healed is not None:
        fields["healed"] = True
    return fields
