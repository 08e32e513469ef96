"""What each edit and stage does to one row of logits."""

from pydecode._explain.call import explain
from pydecode._explain.results import Comparison, Explanation

__all__ = ["Comparison", "Explanation", "explain"]
