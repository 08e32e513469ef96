"""A record's reply: its text without the model's thinking."""

from pydecode._engine.thinking import THINK, Thinking
from pydecode.evaluate._records.schema import CUT_OFF, Record, RunRecord


def reply_of(record: Record, run: RunRecord | None = None) -> str | None:
    """Return what a record says apart from its thinking, or None if it says nothing else.

    Release 0.1 stored only the text, so that is split here, by what its `run` tells of the prompt.
    """
    text = record.get("text")
    if "reply" in record or text is None:
        return record.get("reply")
    # A text that was cut off may be all thinking, and have no marker in it.
    was_cut_off = record.get("finish_reason") in CUT_OFF
    starts_in_thinking = was_cut_off and _prompt_opens_thinking(record, run)
    thinking = Thinking((THINK,), opened=THINK if starts_in_thinking else None)
    return thinking.parts(text.encode(errors="replace")).reply


def _prompt_opens_thinking(record: Record, run: RunRecord | None) -> bool:
    """Say whether the chat template ended this record's prompt inside ``<think>``."""
    template_options = dict(record.get("metadata") or {})
    is_chat = not isinstance(record.get("prompt"), str)
    template = template_options.get("chat_template")
    if run is not None:
        template_options = {**(run.get("chat_template_kwargs") or {}), **template_options}
        is_chat = is_chat or run.get("chat")
        template = template_options.get("chat_template") or run.get("chat_template")
    switches = (template_options.get("enable_thinking"), template_options.get("thinking"))
    if not is_chat or any(switch is False for switch in switches):
        return False
    generation_prompt = str(template).rpartition("add_generation_prompt")[2]
    return generation_prompt.count(THINK.start) > generation_prompt.count(THINK.end)
