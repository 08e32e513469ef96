"""Starting points for common tasks."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "factual": {"temperature": 0},
    "code": {"temperature": 0.2, "top_p": 0.95},
    "summarization": {"temperature": 0.4, "top_p": 0.9},
    "chat": {"temperature": 0.7, "top_p": 0.9},
    "creative": {"temperature": 1.0, "top_p": 0.95},
    "brainstorm": {"temperature": 1.0, "top_p": 0.98},
    "reasoning": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
}
