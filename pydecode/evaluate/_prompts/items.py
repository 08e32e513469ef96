"""A row of a prompt file, or an item of a list, checked and taken apart."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_FIELDS, MAX_TURNS, check_depth, check_text
from pydecode._inputs.scalars import plain, show
from pydecode._rows.settings import FIELDS
from pydecode.evaluate._prompts.csv_cells import cell_value
from pydecode.evaluate._prompts.fields import (
    NAME_THE_PROMPT_FIELD,
    CsvRow,
    RowFields,
    field_name,
    listed,
    names_in,
)
from pydecode.evaluate._prompts.json_values import EXACT_INTEGERS, is_whole
from pydecode.evaluate._prompts.messages import checked_content, with_system_message
from pydecode.evaluate._prompts.openai_batch import Message
from pydecode.evaluate._prompts.row_options import SETTINGS, options_in_metadata, options_of_row
from pydecode.evaluate._prompts.shapes import PlainRow, PromptFinder


@dataclasses.dataclass(eq=False)
class RunPrompt:
    """One prompt of a run.

    Attributes
    ----------
    content : str, list of messages, or None
        None only in a row that a program reads, and that has no prompt.
    digest : str
        A hash of the content and the options, by which a resumed run sees that they changed.
    template_kwargs : dict
        Those of its metadata that are options of a chat template too.
    copy : int or None
        For a prompt that came with no id, how many equal ones came before it.
    later_turns : sequence of str
        What the user says after each answer.
    turn : int or None
        Which of a row's several turns this is, from 1.
    is_raw : bool
        It is a request to complete a text, so takes no chat template unless the run asks for one.
    system : str or None
        The row's own system message, which `content` holds too.
    fields : dict or None
        The row as a program gets it, in a run that has any.
    noise_name : str
        What stands for the row in the noise of a program's calls.
    """

    id: str | int | None
    index: int
    content: str | list[Message] | None
    options: dict[str, Any]
    metadata: dict[str, Any]
    digest: str
    template_kwargs: dict[str, Any]
    copy: int | None = None
    later_turns: Sequence[str] = ()
    turn: int | None = None
    is_raw: bool = False
    system: str | None = None
    fields: dict[Any, Any] | None = None
    noise_name: str = ""

    @property
    def is_reply(self) -> bool:
        """Whether it follows an answer, and so belongs to that one sample."""
        return self.turn is not None and self.turn > 1

    def ids(self) -> list[str]:
        """Return the id of each of its turns' records, as text."""
        later_ids = [f"{self.id}/{turn}" for turn, _ in enumerate(self.later_turns, start=2)]
        return [str(self.id), *later_ids]

    def answered(self, answer: str) -> "RunPrompt":
        """Return its next turn, for one sample that gave this answer."""
        assert self.turn is not None
        assert isinstance(self.content, list)
        exchange = [
            {"role": "assistant", "content": answer},
            {"role": "user", "content": self.later_turns[0]},
        ]
        return dataclasses.replace(
            self,
            id=f"{first_turn(self.id, self.turn)}/{self.turn + 1}",
            content=[*self.content, *exchange],
            later_turns=self.later_turns[1:],
            turn=self.turn + 1,
        )


def first_turn(identifier: object, turn: int | None) -> str:
    """Return the id of a row, as text, from that of one of its turns."""
    if turn is None or turn <= 1:
        return str(identifier)
    return str(identifier).removesuffix(f"/{turn}")


def read_prompt(row: object, index: int, finder: PromptFinder) -> RunPrompt:
    """Return the prompt of a text, a conversation, or a mapping that holds one."""
    _check_field_count(row)
    return _read_plain_row(finder.plain_row(row), index, finder.fields)


def read_fields_alone(row: RowFields, index: int) -> RunPrompt:
    """Return the id, the settings and the metadata of a row that has no prompt."""
    _check_field_count(row)
    return _read_plain_row(PlainRow(row), index, prompt_fields=())


def _check_field_count(row: object) -> None:
    if isinstance(row, Mapping) and len(row) > MAX_FIELDS:
        raise ValueError(f"it has more than {MAX_FIELDS} fields. Put them in 'metadata'.")


def _read_plain_row(row: PlainRow, index: int, prompt_fields: Sequence[str]) -> RunPrompt:
    fields, later_turns, is_raw = row
    # Fields are taken out of `acting` as they are read, until only settings are left.
    acting, metadata = _split_off_metadata(fields, prompt_fields)

    content = None
    spare_prompt_fields: list[str] = []
    if prompt_fields:
        prompt_field, *spare_prompt_fields = _filled_prompt_fields(acting, prompt_fields, fields)
        content = checked_content(prompt_field, acting.pop(prompt_field))
    system = _checked_system(acting.pop("system", None))
    if system and content is not None:
        content = with_system_message(content, system)
    identifier = _checked_id(acting.pop("id", None))
    nested_settings = acting.pop("settings", {})

    metadata_options = options_in_metadata(metadata)
    extra_body = metadata.get("extra_body")
    check_text("it", [content, later_turns] if content is not None else system)
    if len(later_turns) >= MAX_TURNS:
        raise ValueError(f"it has more than {MAX_TURNS} turns. Split it.")
    if isinstance(metadata.get("metadata"), Mapping):
        inner_metadata = metadata.pop("metadata")
        metadata = {**inner_metadata, **metadata}
    for name in spare_prompt_fields:
        metadata[name] = acting.pop(name)

    options = options_of_row(acting, nested_settings, extra_body)
    _check_fit_for_record(identifier, metadata)
    if content is None:  # any of its fields may go into the program's prompts
        digest = _digest([system, digest_of_fields(metadata)], options, later_turns)
    else:
        digest = _digest(content, options, later_turns)
    template_kwargs = metadata_options.pop("chat_template_kwargs", {})
    _refuse_differing(template_kwargs, options.get("chat_template_kwargs", {}))
    _refuse_differing(metadata_options, options)
    return RunPrompt(
        id=identifier,
        index=index,
        content=content,
        options=options | metadata_options,
        metadata=metadata,
        digest=digest,
        template_kwargs=template_kwargs,
        later_turns=later_turns,
        turn=1 if later_turns else None,
        is_raw=is_raw,
        system=system,
    )


def _split_off_metadata(
    row: RowFields, prompt_fields: Sequence[str]
) -> tuple[dict[str, object], dict[str, Any]]:
    """Return the fields that a run reads, and those that it only copies to the records."""
    acting: dict[str, object] = {}
    metadata = {}
    for key, value in row.items():
        name = field_name(str(key))
        if name not in SETTINGS and name not in (*prompt_fields, "id", "settings", "system"):
            metadata[str(key)] = plain(value)
        elif name in acting:
            raise ValueError(f"{name!r} is given twice. Keep one.")
        elif value is not None:
            acting[name] = plain(value)
    check_depth("it", [*acting.values(), *metadata.values()])
    if isinstance(row, CsvRow):
        for name, value in acting.items():
            if isinstance(value, str):
                acting[name] = cell_value(name, value)
    return acting, metadata


def _filled_prompt_fields(
    acting: Mapping[str, object], prompt_fields: Sequence[str], row: RowFields
) -> list[str]:
    """Return the fields of prompts that a row fills. The first of them is its prompt."""
    filled = [name for name in prompt_fields if name in acting]
    if not filled:
        raise ValueError(
            f"{' or '.join(map(repr, prompt_fields))} is missing or empty. Fill it in, or "
            f"{NAME_THE_PROMPT_FIELD} (--template), from among {listed(names_in(row))}."
        )
    if "prompt" in filled and "messages" in filled:
        raise ValueError(
            "it has both 'prompt' and 'messages'. Choose one (prompt_field, or --prompt-field)."
        )
    return filled


def _checked_system(system: object) -> str | None:
    if not system:
        return None
    if not isinstance(system, str):
        raise TypeError(f"system must be text, got {show(system)}.")
    return system


def _checked_id(value: object) -> str | int | None:
    if isinstance(value, float) and is_whole(value):
        return int(value)  # pandas makes floats of a column of integers with a gap
    if value is None or (isinstance(value, str) and value.strip()):
        return value
    if type(value) is not int:
        raise TypeError(f"id must be a whole number or text that is not empty, got {show(value)}.")
    return value if abs(value) < EXACT_INTEGERS else str(value)  # JSON readers round larger ones


def _refuse_differing(options: Mapping[str, object], others: Mapping[str, object]) -> None:
    for name in options.keys() & others.keys():
        if options[name] != others[name]:
            raise json_files.given_twice(name)


def digest_of_fields(fields: RowFields) -> str:
    """Hash a row's fields that are not empty, in any order. Stored runs depend on this hash."""
    filled = {key: value for key, value in fields.items() if value is not None and value != ""}
    with_text_keys = json.loads(_json_bytes(filled))  # which can be sorted
    return hashlib.sha256(_json_bytes(with_text_keys, sort_keys=True)).hexdigest()[:16]


def _digest(content: object, options: Mapping[str, object], later_turns: Sequence[str]) -> str:
    """Hash what decides a prompt's output. Stored runs hold this hash, so it may never change."""
    hashed_options = {
        name: FIELDS[name].to_json(value) if name in FIELDS else value
        for name, value in options.items()
    }
    if hashed_options.get("skip_special_tokens"):  # the default, which format 1 did not hash
        del hashed_options["skip_special_tokens"]
    if "json_schema" in hashed_options:  # as text, since the order of its keys counts
        hashed_options["json_schema"] = json.dumps(hashed_options["json_schema"])
    data = _json_bytes([content, hashed_options, *later_turns], sort_keys=True)
    return hashlib.sha256(data).hexdigest()[:16]


def _check_fit_for_record(identifier: str | int | None, metadata: Mapping[str, object]) -> None:
    """Refuse now what could not be written as JSON once the model has run."""
    _json_bytes(identifier)
    for key, value in metadata.items():
        _json_bytes([key, value], what=f"its {show(key)}")


def _json_bytes(value: object, *, what: str = "it", sort_keys: bool = False) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} holds half of a surrogate pair, which is no character.") from None
    except TypeError as error:
        raise TypeError(f"{what} cannot go into a record: {error}. Leave that out.") from None
