"""Evaluations: many prompts, under recorded settings, repeatably."""

from pydecode.evaluate.running import RunSummary, run
from pydecode.evaluate.scoring import Score, score

__all__ = ["RunSummary", "Score", "run", "score"]
