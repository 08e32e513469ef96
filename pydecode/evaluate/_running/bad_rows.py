"""One message for all the rows of a prompt file that cannot be run."""

_ERRORS_SHOWN = 10
_ERRORS_COUNTED = 1000  # a small compressed file can hold millions of bad rows


class BadRows:
    """Collects the errors of rows, which it calls by their `unit`, such as "line" or "item"."""

    def __init__(self, unit: str) -> None:
        self.count = 0
        self._unit = unit
        self._lines: list[str] = []
        self._last_cause = ""
        self._last_position = 0

    def add(self, position: int, error: Exception) -> None:
        """Note the error of one more row."""
        self.count += 1
        self._last_position = position
        if self.count <= _ERRORS_SHOWN:
            cause = "the same." if str(error) == self._last_cause else str(error)
            self._lines.append(f"{self._unit} {position}: {cause}")
            self._last_cause = str(error)

    @property
    def are_too_many(self) -> bool:
        """Whether reading should stop."""
        return self.count >= _ERRORS_COUNTED

    def message(self) -> str:
        """Return the first errors, each on a line, and the number of all if there are more."""
        lines = list(self._lines)
        are_bad = f"{self.count} {self._unit}s are bad"
        if self.are_too_many:
            lines.append(
                f"{are_bad} up to {self._unit} {self._last_position}, where reading stopped."
            )
        elif self.count > len(lines):
            lines.append(f"{are_bad} in all.")
        return "\n".join(lines)
