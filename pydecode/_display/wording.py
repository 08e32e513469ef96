"""Numbers, settings and token text as the tables and plots spell them."""

from collections.abc import Mapping

_LONGEST_VALUE = 24


def percent(share: float) -> str:
    """Spell a probability with three digits. Only 0 reads as 0, and only 1 as 100%."""
    if share == 0:
        return "0"
    if share == 1:
        return "100%"
    if share >= 0.9995:
        return ">99.9%"
    if share >= 1e-5:
        return f"{100 * share:#.3g}%"
    return f"{share:.1e}"


def describe(name: str, settings: Mapping[str, object]) -> str:
    """Spell a stage by its settings, like "top_p=0.9", or by its name if it has none."""
    if not settings:
        return name
    return ", ".join(f"{key}={_setting_text(value)}" for key, value in settings.items())


def _setting_text(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return shortened(text, _LONGEST_VALUE)


def shortened(text: str, length: int) -> str:
    """Cut the middle out of a long text."""
    half = (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"


def token_text(utf8: bytes) -> str | bytes | None:
    """Decode a token's bytes. A part of a character stays bytes, and no bytes at all are None."""
    try:
        return utf8.decode() or None
    except UnicodeDecodeError:
        return utf8


def quoted(token: int, text: str | bytes | None) -> str:
    """Spell a token as Python would, which shows its spaces and escapes control characters."""
    return f"#{token}" if text is None else repr(text)


def escaped(character: str) -> str:
    """Spell a character by its code."""
    return character.encode("unicode_escape").decode()


def printable(text: str) -> str:
    """Escape what a terminal would obey, or a reader could not see."""
    return "".join(char if char.isprintable() else escaped(char) for char in text)
