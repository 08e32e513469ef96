"""What the text of a CSV cell means in a column that a run reads."""

import re

from pydecode._inputs import json_files
from pydecode._inputs.call_options import OPTIONS
from pydecode._inputs.option_kinds import NumberOption
from pydecode._rows.settings import FIELDS
from pydecode.evaluate._prompts.row_options import SETTINGS

_JSON_COLUMNS = ("messages", "settings", "chat_template_kwargs")
_STOP_COLUMNS = ("stop", "stop_strings")
_TEXT_OR_LIST_COLUMNS = (*_STOP_COLUMNS, "force_words")
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+")
_WITH_THOUSANDS_SEPARATOR = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def cell_value(column: str, cell: str) -> object:
    """Return a cell as JSONL would hold it. A number stays text, which a setting reads too."""
    is_list_of_texts = column in _TEXT_OR_LIST_COLUMNS and cell.startswith(('["', '[["'))
    if column in _JSON_COLUMNS or is_list_of_texts:
        with json_files.blame(f"the cell of {column}"):
            return json_files.parse(cell)
    if column == "id":
        return cell.strip()
    if column not in SETTINGS or column in _STOP_COLUMNS:
        return cell
    cell = cell.strip()
    if _takes_real_number(column):
        return cell.replace(",", ".") if _WITH_DECIMAL_COMMA.fullmatch(cell) else cell
    if _WITH_THOUSANDS_SEPARATOR.fullmatch(cell):
        raise ValueError(f"{column} is {cell!r}. Write it with no separator and no decimals.")
    return cell


def _takes_real_number(setting: str) -> bool:
    if setting in FIELDS:
        return FIELDS[setting].metavar == "X"
    return isinstance(OPTIONS.get(setting), NumberOption)
