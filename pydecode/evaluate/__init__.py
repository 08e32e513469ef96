"""Evaluations: many prompts, under recorded settings, repeatably."""

from pydecode.evaluate._records.calls import call_prompts
from pydecode.evaluate.reporting import compare, plot_report, report, texts
from pydecode.evaluate.running import RunSummary, run
from pydecode.evaluate.scoring import Score, score

__all__ = [
    "RunSummary",
    "Score",
    "call_prompts",
    "compare",
    "plot_report",
    "report",
    "run",
    "score",
    "texts",
]
