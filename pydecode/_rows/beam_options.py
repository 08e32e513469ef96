"""The options of a beam search that are no sampling settings, checked."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from pydecode import _core
from pydecode._inputs.call_options import BEAM_ONLY as BEAM_ONLY
from pydecode._inputs.fields import as_ids, token_sequence, token_sequences
from pydecode._inputs.per_row import is_scalar
from pydecode._inputs.scalars import boolean, choice, integer, plain, real, show
from pydecode._rows.settings import refuse_stateful, without_stages
from pydecode.config import SamplingConfig

Phrase = tuple[int, ...]
EARLY_STOPPING = (False, True, "never")


@dataclasses.dataclass(kw_only=True, unsafe_hash=True)
class BeamOptions:
    """`BeamSearch` describes all but the last two, which the transformers adapter sets."""

    num_beams: int
    num_return_sequences: int = 1
    length_penalty: float = BEAM_ONLY["length_penalty"]
    length_norm: str = BEAM_ONLY["length_norm"]
    early_stopping: bool | str = BEAM_ONLY["early_stopping"]
    renormalize_logits: bool = BEAM_ONLY["renormalize_logits"]
    do_sample: bool = False
    stop: Any = None
    num_beam_groups: int = BEAM_ONLY["num_beam_groups"]
    diversity_penalty: float = BEAM_ONLY["diversity_penalty"]
    force_words_ids: Any = BEAM_ONLY["force_words_ids"]
    replacement: bool = True
    # The logits are log-probabilities already.
    normalized: bool = False
    # Sampled candidates that end are admitted by their sums, not in the order drawn.
    admit_by_sum: bool = False

    def __post_init__(self) -> None:
        self.num_beams = integer("num_beams", self.num_beams, 1, _core.MAX_BEAMS)
        for name in ("num_return_sequences", "num_beam_groups"):
            setattr(self, name, integer(name, getattr(self, name), 1, 2**31))
        for name in ("length_penalty", "diversity_penalty"):
            setattr(self, name, real(name, getattr(self, name)))
            if not abs(getattr(self, name)) < 1e30:
                raise ValueError(f"{name} must be a finite number, got {getattr(self, name)}.")
        for name in ("renormalize_logits", "do_sample", "replacement"):
            setattr(self, name, boolean(name, getattr(self, name)))
        choice("length_norm", self.length_norm, ("power", "gnmt"))
        self.early_stopping = plain(self.early_stopping)
        if self.early_stopping not in EARLY_STOPPING:
            raise ValueError(
                f"early_stopping must be True, False or 'never', got {show(self.early_stopping)}."
            )
        self.stop = () if self.stop is None else token_sequences("stop", self.stop)
        self.words_as_given = self.force_words_ids  # the form in a run's record
        self.force_words_ids = _read_words(self.force_words_ids)
        self._check_together()

    def _check_together(self) -> None:
        beams, groups = self.num_beams, self.num_beam_groups
        if self.num_return_sequences > beams:
            raise ValueError(
                f"num_return_sequences must be at most num_beams, {beams}, got "
                f"{self.num_return_sequences}. Raise num_beams."
            )
        if beams % groups:
            raise ValueError(f"num_beam_groups must divide num_beams, {beams}, got {groups}.")
        if groups > 1 and self.diversity_penalty <= 0:
            raise ValueError(
                f"diversity_penalty must be above 0 with num_beam_groups={groups}, or all groups "
                f"give the same sequences; got {self.diversity_penalty:g}. Try 1.0."
            )
        if groups == 1 and self.diversity_penalty:
            raise ValueError("diversity_penalty works between groups: pass num_beam_groups too.")
        modes = {
            "do_sample": self.do_sample,
            "num_beam_groups": groups > 1,
            "force_words_ids": self.force_words_ids,
        }
        if len(chosen := [name for name, on in modes.items() if on]) > 1:
            fix = "Pass do_sample=False" if len(chosen) == 2 and self.do_sample else "Keep one"
            raise ValueError(f"{' and '.join(chosen)} are different searches. {fix}.")
        if not (self.replacement or self.do_sample):
            raise ValueError("replacement=False is a way to sample. Pass do_sample=True too.")
        for name, off in () if self.replacement else BEAM_ONLY.items():
            if (getattr(self, name) or None) != (off or None):
                raise ValueError(f"{name} has no effect with replacement=False. Leave it out.")

    def applied(self, config: SamplingConfig) -> SamplingConfig:
        """Return what this search runs of a config."""
        if not self.do_sample:
            return without_stages(config, greedy=False)
        if not self.replacement:
            refuse_stateful([config], "sampling without replacement", "Pass replacement=True")
            return config
        refuse_stateful([config], "beam search", "Use one beam, as a Sampler does")
        keep = max(config.min_tokens_to_keep or 1, candidates_per_beam(config.eos_token_id))
        return config.replace(min_tokens_to_keep=keep)

    def check_fits(self, limit: int, config: SamplingConfig) -> None:
        """Refuse options that cannot work with this length limit and this config's EOS ids."""
        if not 1 <= limit <= _core.MAX_HISTORY:
            raise ValueError(
                f"max_new_tokens must be between 1 and {_core.MAX_HISTORY}, got {limit}."
            )
        words: tuple[tuple[Phrase, ...], ...] = self.force_words_ids
        for phrase in (phrase for word in words for phrase in word):
            if set(phrase) & set(as_ids(config.eos_token_id)):
                raise ValueError(
                    f"force_words_ids holds an EOS token, in {list(phrase)}. Encode the words with "
                    "add_special_tokens=False."
                )
        # Words may overlap, so this is a lower bound.
        required = {token for word in words if len(word) == 1 for token in word[0]}
        needed = max([len(required), *(min(map(len, word)) for word in words)])
        if needed > limit:
            raise ValueError(
                f"force_words_ids needs at least {needed} tokens, but max_new_tokens allows "
                f"{limit}: no sequence fits. Raise it."
            )
        try:
            fits = math.pow(max(limit, 1), abs(self.length_penalty)) < 1e290
        except OverflowError:
            fits = False
        if not fits:
            raise ValueError(
                f"length_penalty={self.length_penalty:g} overflows at {limit} tokens. Usual values "
                "lie between -1 and 3."
            )

    def to_core(self) -> dict[str, Any]:
        """Return the keywords of the core's search."""
        words = self.force_words_ids
        return {
            "width": self.num_beams // self.num_beam_groups,
            "groups": self.num_beam_groups,
            "length_penalty": self.length_penalty,
            "diversity_penalty": self.diversity_penalty,
            "early_stopping": EARLY_STOPPING.index(self.early_stopping),
            "gnmt": self.length_norm == "gnmt",
            "renormalize": self.renormalize_logits or not self.replacement,
            "sample": self.do_sample,
            "normalized": self.normalized,
            "admit_by_sum": self.admit_by_sum,
            "distinct": not self.replacement,
            "stop": self.stop,
            "phrases": [phrase for word in words for phrase in word],
            "word_of": [index for index, word in enumerate(words) for _ in word],
        }


def candidates_per_beam(eos: int | Iterable[int] | None) -> int:
    """Return how many tokens a beam has to offer, so that one of them can go on."""
    return max(2, 1 + len(as_ids(eos)))


def _read_words(value: Any) -> tuple[tuple[Phrase, ...], ...]:
    """Return each forced word as its alternatives."""
    name = "force_words_ids"
    if value is None:
        return ()
    if is_scalar(value) or any(is_scalar(word) for word in value):
        raise TypeError(
            f"{name} must be a list of words, each a list of token ids or a list of alternatives "
            f"like [[1, 2], [3]]; got {show(value)}."
        )
    words = (
        token_sequences(name, word)
        if len(word) and not is_scalar(word[0])
        else (token_sequence(name, word),)
        for word in value
    )
    return tuple(dict.fromkeys(words))
