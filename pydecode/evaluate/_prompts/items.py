"""A row of a prompt file, or an item of a list, checked and taken apart."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_FIELDS, MAX_TURNS, check_depth, check_text
from pydecode._inputs.scalars import plain, show
from pydecode._rows.settings import FIELDS
from pydecode.evaluate._prompts.fields import OTHER_WAYS, Cells, field_name, listed, names_in
from pydecode.evaluate._prompts.files import is_message
from pydecode.evaluate._prompts.row_options import SETTINGS, options_in_metadata, options_of_row
from pydecode.evaluate._prompts.shapes import Shape, as_message, role_name

_BEAM_PENALTIES = ("length_penalty", "diversity_penalty")
_STOPS = ("stop", "stop_strings")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclasses.dataclass(eq=False)
class Item:
    """One prompt of a run.

    Attributes
    ----------
    digest : str
        A hash of the content and the options, by which a resumed run sees that they changed.
    template : dict
        Those of its metadata that are options of a chat template too.
    copy : int or None
        For a prompt that came with no id, how many equal ones came before it.
    later : list of str
        What the user says after each answer.
    turn : int or None
        Which of a row's several turns this is, from 1.
    is_raw : bool
        It is a request to complete a text, so takes no chat template unless the run asks for one.
    """

    id: str | int | None
    index: int
    content: str | list[dict[str, Any]]
    options: dict[str, Any]
    metadata: dict[str, Any]
    digest: str
    template: dict[str, Any]
    copy: int | None = None
    later: Sequence[str] = ()
    turn: int | None = None
    is_raw: bool = False

    @property
    def is_reply(self) -> bool:
        """Whether it follows an answer, and so belongs to that one sample."""
        return (self.turn or 1) > 1

    def ids(self) -> list[str]:
        """Return the id of each of its turns' records, as text."""
        return [str(self.id), *(f"{self.id}/{turn + 2}" for turn in range(len(self.later)))]

    def answered(self, text: str) -> "Item":
        """Return its next turn, for one sample that gave this answer."""
        assert self.turn is not None
        assert not isinstance(self.content, str)
        said = [{"role": "assistant", "content": text}, {"role": "user", "content": self.later[0]}]
        return dataclasses.replace(
            self,
            id=f"{first_turn(self.id, self.turn)}/{self.turn + 1}",
            content=[*self.content, *said],
            later=self.later[1:],
            turn=self.turn + 1,
        )


def first_turn(identifier: Any, turn: int | None) -> str:
    """Return the id of a row, as text, from that of one of its turns."""
    return str(identifier).removesuffix(f"/{turn}" if turn and turn > 1 else "")


def read_prompt(given: Any, index: int, shape: Shape) -> Item:
    """Return the prompt of a text, a conversation, or a mapping that holds one."""
    if isinstance(given, Mapping) and len(given) > MAX_FIELDS:
        raise ValueError(f"it has more than {MAX_FIELDS} fields. Put them in 'metadata'.")
    (row, later, is_raw), fields = shape.plain(given), shape.fields
    known, metadata = _split(row, fields)
    check_depth("it", [*known.values(), *metadata.values()])
    if isinstance(row, Cells):
        known = {k: _cell_value(k, v) if isinstance(v, str) else v for k, v in known.items()}
    present = [name for name in fields if name in known]
    if not present:
        raise ValueError(
            f"{' or '.join(map(repr, fields))} is missing or empty. Fill it in, or {OTHER_WAYS} "
            f"(--template), from among {listed(names_in(row))}."
        )
    if present[:2] == ["prompt", "messages"]:
        raise ValueError(
            "it has both 'prompt' and 'messages'. Choose one (prompt_field, or --prompt-field)."
        )
    content = _content(present[0], known.pop(present[0]))
    if system := known.pop("system", None):
        content = _with_system(content, system)
    identifier = _identifier(known.pop("id", None))
    nested = known.pop("settings", {})
    by_form, extra_body = options_in_metadata(metadata), metadata.get("extra_body")
    check_text("it", [content, later])
    if len(later) >= MAX_TURNS:
        raise ValueError(f"it has more than {MAX_TURNS} turns. Split it.")
    if isinstance(metadata.get("metadata"), Mapping):
        metadata = {**metadata.pop("metadata"), **metadata}
    metadata |= {name: known.pop(name) for name in present[1:]}
    options = options_of_row(known, nested, extra_body)
    stored = {k: FIELDS[k].to_json(v) if k in FIELDS else v for k, v in options.items()}
    if stored.get("skip_special_tokens"):  # the default, which runs of format 1 have no hash of
        del stored["skip_special_tokens"]
    if "json_schema" in stored:  # the order of its keys counts
        stored["json_schema"] = json.dumps(stored["json_schema"])
    _encoded(identifier)
    for key, value in metadata.items():
        _encoded([key, value], what=f"its {show(key)}")
    digest = hashlib.sha256(_encoded([content, stored, *later], sort_keys=True)).hexdigest()[:16]
    template = by_form.pop("chat_template_kwargs", {})
    _refuse_differing(template, options.get("chat_template_kwargs", {}))
    _refuse_differing(by_form, options)
    options |= by_form
    turns: Any = {"later": later, "turn": 1} if later else {"is_raw": is_raw}
    return Item(identifier, index, content, options, metadata, digest, template, **turns)


def _refuse_differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    for name in one.keys() & other.keys():
        if one[name] != other[name]:
            raise json_files.given_twice(name)


def _split(row: Mapping[Any, Any], fields: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate what the run reads from what it only carries along."""
    known: dict[str, Any] = {}
    metadata = {}
    for key, value in row.items():
        name = field_name(str(key))
        if name not in SETTINGS and name not in (*fields, "id", "settings", "system"):
            metadata[str(key)] = plain(value)
        elif name in known:
            raise ValueError(f"{name!r} is given twice. Keep one.")
        elif value is not None:
            known[name] = plain(value)
    return known, metadata


def _cell_value(name: str, cell: str) -> Any:
    is_json = name in ("messages", "settings", "chat_template_kwargs")
    if is_json or (name in (*_STOPS, "force_words") and cell.startswith(('["', '[["'))):
        try:
            return json_files.parse(cell)
        except ValueError as error:
            raise ValueError(f"the cell of {name}: {error}") from None
    if name == "id":
        return cell.strip()
    if name not in SETTINGS or name in _STOPS:
        return cell
    cell = cell.strip()
    spec = FIELDS.get(name)
    is_real = name in _BEAM_PENALTIES or (spec is not None and spec.metavar == "X")
    if is_real:
        return cell.replace(",", ".") if re.fullmatch(r"[-+]?\d*,\d+", cell) else cell
    if _THOUSANDS.fullmatch(cell):
        raise ValueError(f"{name} is {cell!r}. Write it with no separator and no decimals.")
    return cell


def _content(field: str, value: Any) -> str | list[dict[str, Any]]:
    if isinstance(value, str) and field != "messages":
        return value
    if not (isinstance(value, list | tuple) and value):
        what = "" if field == "messages" else "text or "
        raise TypeError(f"{field} must be {what}a list of chat messages, got {show(value)}.")
    for message in (value := list(map(as_message, value))):
        if not is_message(message):
            raise ValueError(
                f"a chat message needs 'role' and 'content', got {show(message)}. If the list "
                "holds several prompts, put each on a line of its own; if turns, name it 'turns'."
            )
    return [{**message, "role": _role(message["role"])} for message in value]


def _with_system(content: str | list[dict[str, Any]], system: Any) -> list[dict[str, Any]]:
    if not isinstance(system, str):
        raise TypeError(f"system must be text, got {show(system)}.")
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    first = {"role": "system", "content": system}
    if messages[0]["role"] == "system" and messages[0] != first:
        raise ValueError("it has both 'system' and another system message. Keep one.")
    return messages if messages[0] == first else [first, *messages]


def _role(role: Any) -> str:
    """Spell a usual role as templates do. Many pass over a message whose role they don't know."""
    if not isinstance(role, str):
        raise TypeError(f"a message's role must be text, got {show(role)}.")
    usual = role_name(role)
    return usual if usual in _ROLES else role


def _identifier(value: Any) -> str | int | None:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # pandas makes floats of a column of integers with a gap
    if value is None or (isinstance(value, str) and value.strip()):
        return value
    if type(value) is not int:
        raise TypeError(f"id must be a whole number or text that is not empty, got {show(value)}.")
    return value if abs(value) < 2**53 else str(value)  # JSON readers round larger ones


def _encoded(value: Any, *, what: str = "it", sort_keys: bool = False) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} holds half of a surrogate pair, which is no character.") from None
    except TypeError as error:
        raise TypeError(f"{what} cannot go into a record: {error}. Leave that out.") from None
