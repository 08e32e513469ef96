"""A row's fields that act now, and that the release which made its record only carried along.

Such a field is in the record's metadata, and had no effect on its tokens. The record is then not
what a run would make today, although the row is the same.
"""

from typing import Any

from pydecode.dialects._keys import ACTING
from pydecode.evaluate._prompts.fields import field_name
from pydecode.evaluate._prompts.items import RunPrompt
from pydecode.evaluate._prompts.messages import role_name
from pydecode.evaluate._prompts.row_options import is_request_option, options_of_row
from pydecode.evaluate._records.schema import Record, RunRecord

_METADATA_IN_THE_FIRST_RUNS = ("decoder_start_token_id", "skip_special_tokens", "stop_after")
_METADATA_IN_0_1 = ("p_less", "stop_token_ids")  # besides the keys of `ACTING`
_FOR_THE_CHAT_TEMPLATE = ("functions", "reasoning", "tool_choice", "function_call")
_SHAREGPT_TOOL_ROLES = ("function_call", "function_response")
# For each option that records more of every step, the fields by which a row may ask for it.
_FIELDS_THAT_ASK_FOR = {
    "top_logprobs": ("top_logprobs", "logprobs", "n_probs"),
    "logprobs": ("logprobs",),
    "kept_tokens": ("kept_tokens",),
}


def in_options(record: Record, item: RunPrompt | None) -> list[str]:
    """Name the fields that have become options of a row, and so have changed its digest."""
    old_metadata = record.get("metadata", {})
    fields = [key for key in old_metadata if key in _METADATA_IN_THE_FIRST_RUNS]
    if item is not None:
        no_longer_metadata = [key for key in old_metadata if key not in item.metadata]
        fields += [key for key in no_longer_metadata if key in ACTING or key in _METADATA_IN_0_1]
    if _holds_options(old_metadata.get("extra_body")):
        fields.append("extra_body")
    return fields


def _holds_options(extra_body: object) -> bool:
    try:
        return bool(options_of_row({}, {}, extra_body))
    except (TypeError, ValueError):
        return False  # a row with it is refused, so it came inside the row's `metadata`


def in_reporting(record: Record, item: RunPrompt, run: RunRecord) -> list[str]:
    """Name the fields that ask for more of each step than a record holds, or for less."""
    if record["error"] is not None:
        return []
    config = run["configs"].get(record["config"], {})
    made_with: dict[str, Any] = {**run, **config, **record.get("settings", {})}
    fields = []
    for option, field_names in _FIELDS_THAT_ASK_FOR.items():
        asked_for = item.options.get(option)
        if not asked_for or asked_for == made_with.get(option):
            continue
        for key, value in record.get("metadata", {}).items():
            # A chat request's `logprobs: true` asks for nothing that records ever lacked.
            is_plain_logprobs = value is True and option != "kept_tokens"
            if field_name(key) in field_names and not is_plain_logprobs:
                fields.append(key)
    return fields


def in_messages(record: Record, item: RunPrompt | None) -> bool:
    """Say whether a record's conversation lacks ShareGPT's calls, or other keys of its messages."""
    old_messages = record.get("prompt")
    if not isinstance(old_messages, list):
        return False
    if any(role_name(message["role"]) in _SHAREGPT_TOOL_ROLES for message in old_messages):
        return True
    if item is None or not isinstance(item.content, list) or item.content == old_messages:
        return False
    without_other_keys = [
        {"role": message.get("role"), "content": message.get("content")} for message in item.content
    ]
    return old_messages == without_other_keys


def in_prompt(item: RunPrompt) -> list[str]:
    """Name the fields that change what the chat template is given."""
    return [
        key
        for key, value in item.metadata.items()
        if field_name(key) in _FOR_THE_CHAT_TEMPLATE and is_request_option(field_name(key), value)
    ]
