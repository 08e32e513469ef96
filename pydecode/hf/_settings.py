"""A call's settings, laid over the model's own generation config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydecode._beam_options import BEAM_ONLY
from pydecode._fields import specs
from pydecode._scalars import integer, plain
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
        stored = self._stored | {"do_sample": self._samples(options)}
        if self.num_beams(options) > 1:
            stored = {name: value for name, value in stored.items() if name not in BEAM_ONLY}
        return SamplingConfig.from_dict(stored, dialect="transformers")

    def num_beams(self, options: Mapping[str, Any]) -> int:
        """Return the call's number of beams, or else the model's."""
        given = options.get("num_beams")
        beams = self._stored.get("num_beams", 1) if given is None else given
        return integer("num_beams", beams, 1, 2**31)

    def beam_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the call's beam search, with the model's options where it gives none."""
        beams = self.num_beams(options)
        if beams == 1:
            return {"num_beams": 1}
        own = {
            name: self._stored[name]
            for name in BEAM_ONLY
            if name in self._stored and options.get(name) is None
        }
        return own | {"num_beams": beams, "do_sample": self._samples(options)}

    def _samples(self, options: Mapping[str, Any]) -> Any:
        if options.get("do_sample") is not None:
            return options["do_sample"]
        if self.num_beams(options) > 1 and (
            options.get("num_beams") is not None or plain(options.get("temperature")) == 0
        ):
            return False
        return bool(self._stored.get("do_sample")) or asks_for_sampling(options)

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
