"""Running a user's program for one sample, and the record that comes of it."""

import asyncio
import copy
import inspect
import threading
import traceback
from collections.abc import Awaitable, Mapping
from typing import Any, NamedTuple

from pydecode._engine.thinking import Thinking
from pydecode._imports import PACKAGE_FOLDER
from pydecode._inputs.callables import is_async
from pydecode._inputs.scalars import show
from pydecode._rows.user_stages import name_of
from pydecode.evaluate._prompts.fields import listed, names_in
from pydecode.evaluate._prompts.json_values import as_json
from pydecode.evaluate._records.files import as_json_line
from pydecode.evaluate._records.schema import OptionalFields, Record, StoredConfig
from pydecode.evaluate._running.tasks import Task
from pydecode.evaluate._running.worker.programs.call_log import CallLog, LoggedCall, stored_calls
from pydecode.evaluate._running.worker.programs.call_resolving import CallResolver
from pydecode.evaluate._running.worker.programs.line import ModelLine
from pydecode.evaluate._running.worker.programs.program_model import ProgramModel
from pydecode.evaluate._running.worker.resolving import TaskResolver
from pydecode.evaluate._running.worker.sample_records import blank_record
from pydecode.results import Generation

# These fail a program's record. Any other, such as a KeyboardInterrupt, stops the run.
_FAILURES = (Exception, SystemExit, asyncio.CancelledError, BaseExceptionGroup)
# The optional keys are in a program's calls, so it may use such a name, like "score", itself.
_TAKEN_KEYS = Record.__annotations__.keys() - OptionalFields.__annotations__.keys() - {"text"}
_NO_REPLY = " A `reply` is None if its text ends while thinking, so return the Generation itself."


class _Returned(NamedTuple):
    """What a program has returned, checked."""

    text: str
    fields: Any  # a dict of JSON values
    generation: Generation | None  # if it stood for the text


class UserProgram:
    """A `PooledProgram` that calls a config's `program` with a row and an `lm`."""

    may_use_tools = True

    def __init__(
        self, task: Task, sample: int, resolver: TaskResolver, resolving: threading.Lock
    ) -> None:
        self._task = task
        self._sample = sample
        self._function = resolver.configs[task.config].options["program"]
        self._resolver = CallResolver(task, sample, resolver)
        self._resolving = resolving
        self._log = CallLog()
        self.needs_thread = not is_async(self._function)

        self._settings: StoredConfig = {}
        self._returned: _Returned | None = None
        self._error = ""

    def run(self, line: ModelLine) -> Awaitable[None] | None:
        """Call the program. It is async if it returns an awaitable, as a lambda around one does."""
        with self._resolving:
            line.check_open()
            try:
                self._settings = self._resolver.settings_of_row()
            except (TypeError, ValueError) as error:
                self._error = str(error)
                return None
        lm = ProgramModel(self._sample, line, self._resolver, self._resolving, self._log)
        lm._is_async = not self.needs_thread
        self._log.enter()
        try:
            value = self._function(copy.deepcopy(self._task.prompt.fields), lm)
        except _FAILURES as error:
            self._fail(error, line)
            return None
        if inspect.isawaitable(value):
            lm._is_async = True
            return self._await(value, line)
        self._succeed(value, line)
        return None

    async def _await(self, awaitable: Awaitable[object], line: ModelLine) -> None:
        self._log.enter()
        try:
            value = await awaitable
        except _FAILURES as error:
            self._fail(error, line)
        else:
            self._succeed(value, line)

    def _fail(self, error: BaseException, line: ModelLine) -> None:
        line.end()
        self._error = _describe_failure(error, name_of(self._function))
        if isinstance(error, KeyError):  # perhaps a header is spelt otherwise, or was misread
            self._error += (
                f" Its row has the fields {listed(names_in(self._task.prompt.fields or {}))}."
            )

    def _succeed(self, value: object, line: ModelLine) -> None:
        line.end()
        try:
            self._returned = _checked_return(value)
        except (TypeError, ValueError) as error:
            self._error = f"the program {name_of(self._function)} {error}"

    def records(self) -> list[Record]:
        """Return the sample's one record. That of a program that failed has its calls too."""
        returned = self._returned
        error = self._error.encode(errors="backslashreplace").decode()
        fields: Any = {} if returned is None else returned.fields
        record = blank_record(self._task, self._sample, error, fields)
        if record.pop("turn", None):
            record["last_turn"] = 1 + len(self._task.prompt.later_turns)
        record["settings"] = self._settings
        calls = self._log.in_order()
        if returned is not None:
            _add_text(record, returned, calls)
        record["calls"] = stored_calls(calls)
        return [record]


def _describe_failure(error: BaseException, name: str) -> str:
    """Say what a program has raised, and on which line of its own file."""
    cause = error
    while isinstance(cause, BaseExceptionGroup):  # of a `TaskGroup`
        cause = cause.exceptions[0]
    summary = traceback.TracebackException(type(cause), cause, cause.__traceback__)
    message = f"{type(cause).__name__}: {summary}" if str(summary) else type(cause).__name__
    frames = [frame for frame in summary.stack if not frame.filename.startswith(PACKAGE_FOLDER)]
    in_its_file = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f", {in_its_file[-1].filename}, line {in_its_file[-1].lineno}" if frames else ""
    full_stop = "" if message.endswith((".", "?", "!")) else "."
    return f"{message}{full_stop} This is from the program {name}{place}."


def _checked_return(value: object) -> _Returned:
    """Return a copy of what a program has returned. An error's message goes on from its name."""
    if isinstance(value, str | Generation):
        value = {"text": value}
    if not isinstance(value, Mapping):
        hint = " Await the call." if inspect.isawaitable(value) else ""
        if value is None:
            hint = _NO_REPLY
        raise TypeError(f"must return text, or a dict with 'text', got {_shown(value)}.{hint}")
    fields = dict(value)
    if "text" not in fields:
        raise ValueError(f"returned a dict with no 'text', but {show(list(fields))}. Add one.")
    text = fields.pop("text")
    generation = text if isinstance(text, Generation) else None
    if generation is not None:
        text = generation.text
    if text is None:
        raise TypeError(f"returned None for 'text', which must be text.{_NO_REPLY}")
    if not isinstance(text, str):
        raise TypeError(f"returned {_shown(text)} for 'text', which must be text. Use str().")
    for key in fields:
        if not isinstance(key, str):
            raise TypeError(f"returned the field {show(key)}, whose name is no text. Rename it.")
        if key in _TAKEN_KEYS:
            raise ValueError(f"returned the field {key!r}, which a record has already. Rename it.")
    own_fields = {key: _as_field(key, item) for key, item in fields.items()}
    text = str.__str__(text)
    _as_field("text", text)
    return _Returned(text, own_fields, generation)


def _as_field(key: str, value: object) -> Any:
    try:
        converted = as_json(value)
        as_json_line({key: converted})
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"returned a {show(key)} that cannot go into a record: {str(error).rstrip('.')}. "
            "Return only what JSON can hold."
        ) from None
    return converted


def _shown(value: object) -> str:
    """Quote a value without its address in memory, which would differ from run to run."""
    if isinstance(value, int | float | None):
        return show(value)
    return f"a {type(value).__name__}"


def _add_text(record: Record, returned: _Returned, calls: list[LoggedCall]) -> None:
    """Give a record its text. One that a call has written is split, and ended, as it was there."""
    text = record["text"] = returned.text
    record["error"] = None
    results = [call.result for call in reversed(calls) if call.result is not None]
    source = returned.generation or _source_of(text, results)
    if source is not None and (source.text or "").strip() == text.strip():
        record["thinking"] = source.thinking
        record["reply"] = source.reply
        if source.reply is not None and source.text != text:
            record["reply"] = source.reply.strip()
    else:
        markers = next((call.markers for call in calls if call.markers), ())
        record["thinking"], record["reply"] = Thinking(markers).parts(text.encode())
    record["finish_reason"] = "stop" if source is None else source.finish_reason


def _source_of(text: str, results: list[Generation]) -> Generation | None:
    """Return the first result that has this very text, or else one with a like text or reply."""
    for result in results:
        if result.text is text:  # which tells two equal texts apart
            return result
    for result in results:
        if text.strip() in (part.strip() for part in (result.text, result.reply) if part):
            return result
    return None
