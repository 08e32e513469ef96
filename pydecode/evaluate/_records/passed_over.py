"""A row's fields that act now, and that the release which made its record only carried along."""

from pydecode.dialects._keys import ACTING
from pydecode.evaluate._prompts.fields import field_name
from pydecode.evaluate._prompts.items import Item
from pydecode.evaluate._prompts.row_options import acts_by_its_form, options_of_row
from pydecode.evaluate._prompts.shapes import role_name
from pydecode.evaluate._records.files import Record

# The very first runs carried these along.
_EARLIEST = ("decoder_start_token_id", "skip_special_tokens", "stop_after")
_FOR_THE_PROMPT = ("functions", "reasoning", "tool_choice", "function_call")
_CALL_SPEAKERS = ("function_call", "function_response")
_REPORTS = {
    "top_logprobs": ("top_logprobs", "logprobs", "n_probs"),
    "logprobs": ("logprobs",),
    "kept_tokens": ("kept_tokens",),
}


def in_options(record: Record, item: Item | None) -> list[str]:
    """Name those that have become options of a row, and so have changed its digest."""
    old = record.get("metadata", {})
    fields = [key for key in old if key in _EARLIEST]
    if item is not None:
        gone = (key for key in old if key not in item.metadata)
        fields += [key for key in gone if key in ACTING or key in ("p_less", "stop_token_ids")]
    try:
        if options_of_row({}, {}, old.get("extra_body")):
            fields.append("extra_body")
    except (TypeError, ValueError):
        pass  # it came in the row's `metadata`, as no row passes with it
    return fields


def in_reports(record: Record, item: Item, run: Record) -> list[str]:
    """Name those that ask for more of each step than a record holds, or for less."""
    if record["error"] is not None:
        return []
    used = run | run["configs"].get(record["config"], {}) | record.get("settings", {})
    fields = []
    for option, names in _REPORTS.items():
        if item.options.get(option) and item.options[option] != used.get(option):
            # A chat request's `logprobs: true` asks for nothing that records ever lacked.
            fields += [
                key
                for key, value in record.get("metadata", {}).items()
                if field_name(key) in names and (option == "kept_tokens" or value is not True)
            ]
    return fields


def in_messages(record: Record, item: Item | None) -> bool:
    """Say whether a record's conversation lacks ShareGPT's calls, or other keys of its messages."""
    old = record.get("prompt")
    if not isinstance(old, list):
        return False
    if any(role_name(message["role"]) in _CALL_SPEAKERS for message in old):
        return True
    if item is None or isinstance(item.content, str) or item.content == old:
        return False
    return old == [
        {key: message.get(key) for key in ("role", "content")} for message in item.content
    ]


def in_prompt(item: Item) -> list[str]:
    """Name those that change what the chat template is given."""
    return [
        key
        for key, value in item.metadata.items()
        if field_name(key) in _FOR_THE_PROMPT and acts_by_its_form(field_name(key), value)
    ]
