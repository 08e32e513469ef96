"""From tasks to the engine's requests: each row's own options are laid over its config's."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from pydecode._engine.request import Request
from pydecode._engine.total_length import within_max_length
from pydecode._inputs.call_options import laid_over
from pydecode._inputs.fields import as_ids
from pydecode._rows import streams
from pydecode.evaluate._records.schema import StoredConfig
from pydecode.evaluate._running.spec import RunSpec
from pydecode.evaluate._running.stored_config import stored_config
from pydecode.evaluate._running.tasks import Task
from pydecode.evaluate._running.worker.configs import TriedConfig, make_requests
from pydecode.evaluate._running.worker.encoding import EncoderCache, UnreadablePrompt, chat_key
from pydecode.hf._text.calls import TextModel
from pydecode.hf._text.prompts import EncodedPrompt

# One call takes a value of these for each prompt, so rows that differ only in them share a call.
_PER_PROMPT = ("seed", "max_new_tokens")


class ResolvedTask(NamedTuple):
    """A task, its request, and the stored settings in which that differs from its config."""

    task: Task
    request: Request
    settings: StoredConfig


class FailedTask(NamedTuple):
    """A task of which no request can be made, and why."""

    task: Task
    error: str


class Resolution(NamedTuple):
    """What became of some tasks."""

    resolved: list[ResolvedTask]
    failed: list[FailedTask]


class _EncodedTask(NamedTuple):
    task: Task
    encoded: EncodedPrompt


@dataclasses.dataclass(frozen=True)
class TaskResolver:
    """Makes the requests of tasks. A task that the model or the settings refuse fails alone."""

    spec: RunSpec
    text_model: TextModel
    encoders: EncoderCache
    configs: Mapping[str, TriedConfig]

    def resolve(self, tasks: Iterable[Task]) -> Resolution:
        """Resolve some tasks, in one call for all those that have like options."""
        resolution = Resolution(resolved=[], failed=[])
        groups: dict[Hashable, list[_EncodedTask]] = collections.defaultdict(list)
        for prompt, tasks_of_prompt in itertools.groupby(tasks, key=lambda task: task.prompt):
            # A prompt is tokenised once for all the configs that have the same chat options.
            encodings: dict[str, EncodedPrompt | UnreadablePrompt] = {}
            for task in tasks_of_prompt:
                options = self.configs[task.config].options
                key = chat_key(options)
                if key not in encodings:
                    encodings[key] = self.encoders.encode(prompt, options)
                encoded = encodings[key]
                if isinstance(encoded, UnreadablePrompt):
                    resolution.failed.append(FailedTask(task, encoded.reason))
                else:
                    groups[_group_key(task)].append(_EncodedTask(task, encoded))
        for group in groups.values():
            self._resolve_group(group, resolution)
        return resolution

    def _resolve_group(self, group: list[_EncodedTask], resolution: Resolution) -> None:
        """Add to `resolution` the tasks of one `_group_key`."""
        tasks = [task for task, _ in group]
        config = self.configs[tasks[0].config]
        options = _options_of_group(tasks, config)
        try:
            requests = make_requests(self.text_model, [encoded for _, encoded in group], options)
        except (TypeError, ValueError) as error:
            resolution.failed.extend(FailedTask(task, str(error)) for task in tasks)
            return
        stored = stored_config(requests[0], options, self.text_model, self.spec)
        group_settings = _settings_of_group(stored, config.stored, tasks[0])
        for task, uncut_request in zip(tasks, requests, strict=True):
            try:
                request = within_max_length(uncut_request, options)
            except ValueError as error:
                resolution.failed.append(FailedTask(task, str(error)))
                continue
            request = _for_task(request, task)
            settings = _settings_of_request(request, group_settings, config.stored)
            resolution.resolved.append(ResolvedTask(task, request, settings))


def _group_key(task: Task) -> Hashable:
    """Return what is equal for the tasks that one call can resolve."""
    row_options = {
        name: None if name in _PER_PROMPT else value for name, value in task.prompt.options.items()
    }
    return task.config, repr(row_options), task.prompt.is_reply


def _options_of_group(tasks: list[Task], config: TriedConfig) -> dict[str, Any]:
    """Return the keywords of the call that resolves a group of tasks."""
    row = tasks[0].prompt
    options = options_over(config.options, row.options, config)
    if row.is_reply:  # a later turn goes on from one sample
        options["num_return_sequences"] = 1
    for name in _PER_PROMPT:
        if name in row.options:
            options[name] = [task.prompt.options[name] for task in tasks]
    return options


def options_over(
    base: Mapping[str, Any], overrides: Mapping[str, Any], config: TriedConfig
) -> dict[str, Any]:
    """Lay the options of a row, or of a program's call, over those that come from a config."""
    options = laid_over(base, overrides)
    stop_token_ids = options.pop("stop_token_ids", None)
    if stop_token_ids:  # they end a text as the EOS ids do
        eos_ids = as_ids(options.get("eos_token_id", config.stored["eos_token_id"]))
        options["eos_token_id"] = list(dict.fromkeys([*eos_ids, *stop_token_ids]))
    if options.get("stop") == [] and "stop_after" not in overrides:
        options.pop("stop_after", None)  # it goes with the stop strings that were switched off
    return options


def _for_task(request: Request, task: Task) -> Request:
    """Give a request the task's samples, and noise that depends on no other prompt of the run."""
    prompt = task.prompt
    stream = streams.of_item(prompt.id, prompt.copy, request.prompt.identity)
    samples = task.samples
    if request.beams and not prompt.is_reply:
        samples = request.samples  # one search gives them all, and the output drops those it has
    return dataclasses.replace(request, index=prompt.index, stream=stream, samples=samples)


def differing_settings(stored: StoredConfig, of_config: StoredConfig) -> StoredConfig:
    """Return the stored settings that differ from a config's. One that is switched off is None."""
    switched_off = {name: None for name in of_config if name not in stored}
    settings = stored | switched_off
    return {name: value for name, value in settings.items() if value != of_config.get(name)}


def _settings_of_group(stored: StoredConfig, of_config: StoredConfig, task: Task) -> StoredConfig:
    """Return the stored settings of a group that differ from its config's, and `_PER_PROMPT`."""
    per_prompt = {name: stored[name] for name in _PER_PROMPT if name in stored}
    settings = differing_settings(stored, of_config) | per_prompt
    settings = {name: settings[name] for name in stored | settings if name in settings}  # in order
    if task.prompt.is_reply:  # its record has the row's number of samples, as the first turn's has
        settings.pop("num_return_sequences", None)
        row_samples = task.prompt.options.get("num_return_sequences")
        if row_samples not in (None, of_config["num_return_sequences"]):
            settings["num_return_sequences"] = row_samples
    return settings


def _settings_of_request(
    request: Request, of_group: StoredConfig, of_config: StoredConfig
) -> StoredConfig:
    """Return a group's settings with a request's own `_PER_PROMPT` ones, if those differ too."""
    settings = dict(of_group)
    for name in _PER_PROMPT:
        if name in settings:
            settings[name] = getattr(request, name)
            if settings[name] == of_config.get(name):
                del settings[name]
    return settings
