"""The options of a beam search that are no sampling settings, checked."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from pydecode import _core
from pydecode._inputs.call_options import BEAM_ONLY, OPTIONS
from pydecode._inputs.fields import as_ids, token_sequence, token_sequences
from pydecode._inputs.per_row import is_scalar
from pydecode._inputs.scalars import integer, show
from pydecode._inputs.special_options import EARLY_STOPPING
from pydecode._rows.settings import refuse_stateful, without_stages
from pydecode.config import SamplingConfig

Phrase = tuple[int, ...]
ForcedWord = tuple[Phrase, ...]  # its alternatives, of which the text must hold one


@dataclasses.dataclass(kw_only=True, unsafe_hash=True)
class BeamOptions:
    """The options of one search. `BeamSearch` describes all but the last two, the stand-in's.

    `stop` and `force_words_ids` are given in any form that a call takes, and become tuples. A
    pickled search holds these fields by name.
    """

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
        self.num_beams = OPTIONS["num_beams"].check(self.num_beams)
        # Its limit is the number of beams, which has a message of its own.
        self.num_return_sequences = integer(
            "num_return_sequences", self.num_return_sequences, 1, 2**31
        )
        self.words_as_given = self.force_words_ids  # the form in a run's record
        for name in (*BEAM_ONLY, "do_sample", "replacement"):
            setattr(self, name, OPTIONS[name].check(getattr(self, name)))
        self.stop = () if self.stop is None else token_sequences("stop", self.stop)
        self.force_words_ids = _read_words(self.words_as_given)
        self._check_sizes()
        self._check_kind_of_search()

    def _check_sizes(self) -> None:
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

    def _check_kind_of_search(self) -> None:
        """Refuse options that ask for two of the sampled, diverse and constrained searches."""
        is_asked_for = {
            "do_sample": self.do_sample,
            "num_beam_groups": self.num_beam_groups > 1,
            "force_words_ids": bool(self.force_words_ids),
        }
        searches = [name for name, is_on in is_asked_for.items() if is_on]
        if len(searches) > 1:
            fix = "Pass do_sample=False" if len(searches) == 2 and self.do_sample else "Keep one"
            raise ValueError(f"{' and '.join(searches)} are different searches. {fix}.")
        if self.replacement:
            return
        if not self.do_sample:
            raise ValueError("replacement=False is a way to sample. Pass do_sample=True too.")
        for name in BEAM_ONLY:
            value = getattr(self, name)
            if value != () and OPTIONS[name].is_on(value):  # () is no forced words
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
        self._check_words_fit(limit, set(as_ids(config.eos_token_id)))
        try:
            overflows = math.pow(limit, abs(self.length_penalty)) >= 1e290
        except OverflowError:
            overflows = True
        if overflows:
            raise ValueError(
                f"length_penalty={self.length_penalty:g} overflows at {limit} tokens. Usual values "
                "lie between -1 and 3."
            )

    def _check_words_fit(self, limit: int, eos: set[int]) -> None:
        words: tuple[ForcedWord, ...] = self.force_words_ids
        for word in words:
            for phrase in word:
                if not eos.isdisjoint(phrase):
                    raise ValueError(
                        f"force_words_ids holds an EOS token, in {list(phrase)}. Encode the words "
                        "with add_special_tokens=False."
                    )
        # Words may overlap, so two lower bounds are all that is known: the distinct tokens of the
        # words that have no alternative, and each word's shortest alternative.
        required_tokens = {token for word in words if len(word) == 1 for token in word[0]}
        shortest_phrases = [min(map(len, word)) for word in words]
        needed = max([len(required_tokens), *shortest_phrases])
        if needed > limit:
            raise ValueError(
                f"force_words_ids needs at least {needed} tokens, but max_new_tokens allows "
                f"{limit}: no sequence fits. Raise it."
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


def _read_words(value: Any) -> tuple[ForcedWord, ...]:
    """Return each forced word as its alternatives, and each only once."""
    name = "force_words_ids"
    if value is None:
        return ()
    if is_scalar(value) or any(is_scalar(word) for word in value):
        raise TypeError(
            f"{name} must be a list of words, each a list of token ids or a list of alternatives "
            f"like [[1, 2], [3]]; got {show(value)}."
        )
    words = []
    for word in value:
        has_alternatives = len(word) > 0 and not is_scalar(word[0])
        if has_alternatives:
            words.append(token_sequences(name, word))
        else:
            words.append((token_sequence(name, word),))
    return tuple(dict.fromkeys(words))
