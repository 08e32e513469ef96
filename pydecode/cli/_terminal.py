"""Text on its way to a terminal."""

import io
import re
import sys
from collections.abc import Collection

from pydecode._display.wording import escaped
from pydecode.cli._parser import flag

_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ADVICE = re.compile(r"(?<=[Pp]ass )(\w+)(?:=('[\w.]+'|\w+(?:\.\d+)?))?")


def harmless(text: str) -> str:
    """Escape what a terminal would obey, but for tabs and line breaks."""
    return _OBEYED.sub(lambda found: escaped(found[0]), text)


def allow_any_character(errors: str = "backslashreplace") -> None:
    """Let stdout take the characters that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=errors)


def with_flags(message: str, known: Collection[str]) -> str:
    """Turn the library's advice to pass a keyword into the flag that does that."""

    def as_flag(found: re.Match[str]) -> str:
        name, value = found.groups()
        if flag(name) not in known or not (value or "_" in name):
            return found[0]
        if value in (None, "True", "False"):
            return flag(f"no_{name}" if value == "False" else name)
        return flag(name) + " " + str(value).strip("'")

    return _ADVICE.sub(as_flag, message)


def say(kind: str, message: str) -> None:
    """Print an error or a warning as one line."""
    print(f"pydecode: {kind}:", harmless(" ".join(message.split())), file=sys.stderr)
