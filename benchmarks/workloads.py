"""The sampling settings that are timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Settings under pydecode's names, and how many generated tokens each row holds."""

    name: str
    settings: dict[str, float]
    history: int = 0


GREEDY = Workload("greedy", {"temperature": 0})
SOFTMAX = Workload("temperature 1", {})
TOP_K = Workload("0.7, top_k 50", {"temperature": 0.7, "top_k": 50})
TOP_P = Workload("0.7, top_p 0.9", {"temperature": 0.7, "top_p": 0.9})
WIDE_TOP_P = Workload("top_p 0.95", {"top_p": 0.95})
MIN_P = Workload("min_p 0.05", {"min_p": 0.05})
PENALTIES = Workload(
    "0.7, top_p 0.9, penalties",
    TOP_P.settings | {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1},
    history=1024,
)

STAGES = (SOFTMAX, TOP_K, TOP_P, MIN_P)
WORKLOADS = (GREEDY, *STAGES, PENALTIES)
