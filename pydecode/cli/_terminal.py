"""Text on its way to a terminal."""

import io
import re
import sys
from collections.abc import Collection

from pydecode._display.wording import escaped
from pydecode.cli._parser import flag

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What follows "pass" in a message: a keyword, with or without a value like 0.9 or 'plain'.
_ADVICE = re.compile(r"(?<=[Pp]ass )(\w+)(?:=('[\w.]+'|\w+(?:\.\d+)?))?")


def harmless(text: str) -> str:
    """Escape what a terminal would obey, but for tabs and line breaks."""
    return _CONTROL_CHARACTER.sub(lambda match: escaped(match[0]), text)


def allow_any_character(errors: str = "backslashreplace") -> None:
    """Let stdout take the characters that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=errors)


def with_flags(message: str, known_flags: Collection[str]) -> str:
    """Turn the library's advice to pass a keyword into the flag that does that."""

    def as_flag(advice: re.Match[str]) -> str:
        name, value = advice.groups()
        is_keyword = value is not None or "_" in name  # else it may be a plain word, like "seed"
        if not is_keyword or flag(name) not in known_flags:
            return advice[0]
        if value is None or value == "True":
            return flag(name)
        if value == "False":
            return flag(f"no_{name}")
        return flag(name) + " " + str(value).strip("'")

    return _ADVICE.sub(as_flag, message)


def say(kind: str, message: str) -> None:
    """Print an error or a warning as one line."""
    print(f"pydecode: {kind}:", harmless(" ".join(message.split())), file=sys.stderr)
