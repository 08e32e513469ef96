"""Markdown tables, and the cells that they share."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A cell that holds a measured ratio to an upper limit."""

    ratio: float
    limit: float

    @property
    def met(self) -> bool:
        """Whether the unrounded ratio is within the limit."""
        return self.ratio <= self.limit

    def __str__(self) -> str:
        return f"{self.limit:g}x {'met' if self.met else '**missed**'}"


class AtLeast(Target):
    """A cell that holds a measured speed-up to a lower limit."""

    @property
    def met(self) -> bool:
        return self.ratio >= self.limit


Row = dict[str, str | Target]


def duration(seconds: float) -> str:
    """Format a time to three digits, in the unit that suits it."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{_three_digits(seconds / size)} {unit}"
    return f"{_three_digits(seconds / 1e-9)} ns"


def multiple(ratio: float) -> str:
    """Format a ratio to three digits."""
    return f"{_three_digits(ratio)}x"


def beside(seconds: float, baseline: float) -> str:
    """Format a time, followed by its multiple of ``baseline``."""
    return f"{duration(seconds)} ({multiple(seconds / baseline)})"


def table(rows: list[Row]) -> str:
    """Lay out rows that have the same keys as a Markdown table that also reads well as text."""
    lines = [list(rows[0]), *([str(row[column]) for column in rows[0]] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def summary(rows: list[Row]) -> str:
    """Count the targets in ``rows``, and list those that were missed."""
    targets = [
        (f"{row['case']}: {column}", cell)
        for row in rows
        for column, cell in row.items()
        if isinstance(cell, Target)
    ]
    missed = [
        f"- {name} is {cell.limit:g}x, measured {multiple(cell.ratio)}"
        for name, cell in targets
        if not cell.met
    ]
    count = f"Targets met: {len(targets) - len(missed)} of {len(targets)}."
    return "\n".join([f"{count} Missed:", "", *missed]) if missed else count


def _three_digits(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
