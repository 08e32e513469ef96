"""A call's settings, laid over the model's own generation config."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydecode._fields import specs
from pydecode.config import SamplingConfig

DEFAULT_MAX_NEW_TOKENS = 256
# transformers 4 fills this in for every model, so it says nothing about one.
_PLACEHOLDER_MAX_LENGTH = 20


class ModelDefaults:
    """What a model's generation config and tokenizer ask for."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        stored = model.generation_config.to_diff_dict()
        self._stored = {name: value for name, value in stored.items() if value is not None}
        self._eos = _ids(self._stored.get("eos_token_id")) + _ids(tokenizer.eos_token_id)
        self.stop_strings: str | Sequence[str] = self._stored.get("stop_strings", ())

    def config(self, options: Mapping[str, Any]) -> SamplingConfig:
        """Return the model's settings, sampling or greedy as a call's `options` imply."""
        sample = options.get("do_sample")
        if sample is None:
            sample = bool(self._stored.get("do_sample")) or asks_for_sampling(options)
            beams = self._stored.get("num_beams", 1)
            if beams > 1 and not sample and "num_beams" not in options:
                warnings.warn(
                    f"the model's generation config asks for {beams} beams, but pydecode has no "
                    "beam search, so it decodes greedily. Pass do_sample to choose outright.",
                    stacklevel=4,
                )
        return SamplingConfig.from_dict(
            self._stored | {"do_sample": sample}, dialect="transformers"
        )

    def with_eos(self, config: SamplingConfig) -> SamplingConfig:
        """Add the EOS ids of the model and its tokenizer, which often know different ones."""
        ids = tuple(dict.fromkeys(_ids(config.eos_token_id) + self._eos))
        return config.replace(eos_token_id=ids or None)

    def max_new_tokens(self, history_length: int) -> int:
        """Return the length limit for a call that gives none."""
        if "max_new_tokens" in self._stored:
            return int(self._stored["max_new_tokens"])
        total = int(self._stored.get("max_length", 0))
        if total != _PLACEHOLDER_MAX_LENGTH and total > history_length:
            return total - history_length
        return DEFAULT_MAX_NEW_TOKENS


def asks_for_sampling(options: Mapping[str, Any]) -> bool:
    """Say whether the options hold a seed or a stage's setting, which greedy would ignore."""
    stages = [name for name, spec in specs(SamplingConfig).items() if spec.stage is not None]
    return any(options.get(name) is not None for name in ("seed", *stages))


def _ids(value: int | Iterable[int] | None) -> list[int]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) else [value]
