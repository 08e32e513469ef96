"""SamplingConfig: every setting, checked once."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pydecode._inputs import json_files
from pydecode._inputs.fields import (
    Biases,
    Breakers,
    Choice,
    Count,
    Number,
    OneToken,
    Order,
    Sequences,
    Share,
    Spec,
    Switch,
    Tokens,
    specs,
)
from pydecode._inputs.pretrained import read_pretrained
from pydecode._inputs.scalars import choice
from pydecode._inputs.stored import without_version
from pydecode.dialects._presets import PRESETS
from pydecode.dialects._translate import refuse_unknown, translate, with_dialect
from pydecode.errors import unknown_setting

FORMAT_VERSION = 1
# In their default order.
STAGES = (
    "temperature",
    "top_n_sigma",
    "top_h",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "p_less",
    "xtc",
)
# These carry state from step to step. At most one runs, after all the others.
LAST_STAGES = ("mirostat", "adaptive_p")
_SCOPES = ("all", "generated")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SamplingConfig:
    """The settings of a sampler: frozen, hashable, and checked when made.

    Every argument is a keyword, and None switches a setting off. With no arguments, it samples
    the plain softmax. docs/settings.md defines each setting.

    Examples
    --------
    >>> from pydecode import SamplingConfig
    >>> config = SamplingConfig(temperature=0.7, top_p=0.9)
    >>> config.replace(top_k=40, top_p=None)
    SamplingConfig(temperature=0.7, top_k=40)
    >>> SamplingConfig(top_p=90)
    Traceback (most recent call last):
    ValueError: top_p must be between 0 and 1, got 90. For 90%, pass 0.9.
    """

    temperature: float | None = Number(
        default=1.0,
        low=0,
        high=sys.float_info.max,
        stage="temperature",
        help="divide the logits by this; 0 is greedy",
    ).field()
    top_k: int | None = Count(
        default=0,
        also_off=(-1,),
        fraction_hint="For a share of the probability, use top_p.",
        stage="top_k",
        help="keep this many of the best tokens",
    ).field()
    top_k_ties: str | None = Choice(
        default="cut",
        choices=("cut", "keep"),
        stage="top_k",
        switches=False,
        help="whether top_k also keeps the tokens that tie with its last",
    ).field()
    top_p: float | None = Share(
        default=1.0, stage="top_p", help="keep the best tokens, up to this mass"
    ).field()
    min_p: float | None = Share(
        default=0.0,
        stage="min_p",
        help="keep the tokens with at least this share of the best one's probability",
    ).field()
    typical_p: float | None = Share(
        default=1.0,
        stage="typical_p",
        help="keep the tokens whose surprise is nearest the entropy, up to this mass",
    ).field()
    epsilon_cutoff: float | None = Share(
        default=0.0, stage="epsilon_cutoff", help="keep the tokens with at least this probability"
    ).field()
    eta_cutoff: float | None = Share(
        default=0.0, stage="eta_cutoff", help="like epsilon_cutoff, but lower at high entropy"
    ).field()
    p_less: bool | None = Switch(
        default=False,
        stage="p_less",
        help="keep the tokens with p of at least the sum of p squared",
    ).field()
    top_h: float | None = Share(
        above_low=True, stage="top_h", help="keep the best tokens, up to this share of the entropy"
    ).field()
    top_n_sigma: float | None = Number(
        default=0.0,
        low=0,
        stage="top_n_sigma",
        help="keep the logits within this many standard deviations of the best",
    ).field()
    xtc_probability: float | None = Share(
        default=0.0, stage="xtc", help="the chance that a step excludes the top choices"
    ).field()
    xtc_threshold: float | None = Share(
        default=0.1,
        stage="xtc",
        switches=False,
        help="of the tokens with at least this probability, XTC leaves only the last",
    ).field()
    dynatemp_range: float | None = Number(
        default=0.0,
        low=0,
        stage="temperature",
        help="let the temperature move this far each way, with the entropy",
    ).field()
    dynatemp_exponent: float | None = Number(
        default=1.0,
        low=0,
        stage="temperature",
        switches=False,
        help="the power of the relative entropy that dynamic temperature follows",
    ).field()
    mirostat: int | None = Count(
        default=0, high=2, stage="mirostat", help="1 or 2: the version of mirostat to use"
    ).field()
    mirostat_tau: float | None = Number(
        default=5.0,
        low=0,
        stage="mirostat",
        switches=False,
        help="the surprise that mirostat aims at, in bits",
    ).field()
    mirostat_eta: float | None = Number(
        default=0.1, low=0, stage="mirostat", switches=False, help="mirostat's learning rate"
    ).field()
    adaptive_p_target: float | None = Share(
        stage="adaptive_p", help="favour tokens so that those drawn average this probability"
    ).field()
    adaptive_p_decay: float | None = Share(
        default=0.9, stage="adaptive_p", switches=False, help="how slowly that average forgets"
    ).field()
    min_tokens_to_keep: int | None = Count(
        default=1, low=1, stage="all", switches=False, help="no filter leaves fewer tokens"
    ).field()
    order: Sequence[Any] | None = Order(
        stages=STAGES, stage="all", switches=False, help="the order of the stages"
    ).field()

    logit_bias: Mapping[Any, float] | None = Biases(
        help="add to the logit of a token, or of the last token of a sequence"
    ).field()
    repetition_penalty: float | None = Number(
        default=1.0, low=1e-45, above_low=True, help="divide the logits of seen tokens by this"
    ).field()
    frequency_penalty: float | None = Number(
        default=0.0, help="subtract this for each time that a token was seen"
    ).field()
    presence_penalty: float | None = Number(
        default=0.0, help="subtract this from the logits of seen tokens"
    ).field()
    repetition_scope: str | None = Choice(
        default="all", choices=_SCOPES, help="which tokens the repetition penalty sees"
    ).field()
    frequency_scope: str | None = Choice(
        default="generated",
        choices=_SCOPES,
        help="which tokens the frequency and presence penalties see",
    ).field()
    penalty_window: int | None = Count(
        low=1, help="the three penalties see only this many of the last tokens"
    ).field()
    dry_multiplier: float | None = Number(
        default=0.0, low=0, help="subtract this from a token that would lengthen a repetition"
    ).field()
    dry_base: float | None = Number(
        default=1.75, low=1, help="DRY's penalty grows by this factor with each repeated token"
    ).field()
    dry_allowed_length: int | None = Count(
        default=2, low=1, help="DRY starts at repetitions of this length"
    ).field()
    dry_sequence_breakers: Sequence[Any] | None = Breakers(
        help="token sequences, or strings, that a repetition cannot span"
    ).field()
    dry_window: int | None = Count(low=1, help="DRY sees only this many of the last tokens").field()
    no_repeat_ngram_size: int | None = Count(
        default=0, help="no n-gram of this size may occur twice"
    ).field()
    bad_words_ids: Sequence[Sequence[int]] | None = Sequences(
        help="token sequences that may not be generated"
    ).field()
    suppress_tokens: Sequence[int] | None = Tokens(help="tokens that are banned").field()
    begin_suppress_tokens: Sequence[int] | None = Tokens(
        help="tokens that are banned as the first generated one"
    ).field()
    min_new_tokens: int | None = Count(
        default=0, help="ban EOS until this many tokens were generated"
    ).field()
    min_length: int | None = Count(
        default=0, help="ban EOS until prompt and generated tokens are this many"
    ).field()
    forced_bos_token_id: int | None = OneToken(help="forced when the history has one token").field()
    forced_eos_token_id: int | Sequence[int] | None = Tokens(
        bare=True, help="forced at the last step"
    ).field()
    thinking_budget: int | None = Count(
        help="close a thinking section once this many tokens were generated in such sections"
    ).field()
    thinking_start_ids: Sequence[int] | None = Tokens(help="what opens a thinking section").field()
    thinking_end_ids: Sequence[int] | None = Tokens(help="what closes one").field()
    thinking_close_ids: Sequence[int] | None = Tokens(
        help="forced when the budget is spent; by default thinking_end_ids, with which it must end"
    ).field()
    eos_token_id: int | Sequence[int] | None = Tokens(
        bare=True, help="the tokens that end a row"
    ).field()
    pad_token_id: int | None = Count(
        low=-(2**31), high=2**31 - 1, help="what a finished row gives; by default the first EOS id"
    ).field()

    def __new__(cls, *args: object, **settings: object) -> Self:
        """Refuse a misspelt name with the nearest right one."""
        check_names(settings)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, spec in _specs().items():
            value = getattr(self, name)
            if value is not spec.default:
                object.__setattr__(self, name, spec.clean(value))
        self._check_together()

    def _check_together(self) -> None:
        """Refuse settings that are each valid, but contradict one another."""
        stages_on = self._stages_on()
        if self.order is not None:
            for stage in stages_on:
                if stage not in self.order and stage not in LAST_STAGES:
                    raise ValueError(
                        f"{stage} is switched on, but order leaves it out: {list(self.order)}. "
                        "Add it to order, or switch it off."
                    )
        if "mirostat" in stages_on and "adaptive_p" in stages_on:
            raise ValueError("mirostat and adaptive_p_target both choose the token. Pass only one.")
        end_ids = self.thinking_end_ids
        close_ids = self.thinking_close_ids
        if end_ids and close_ids and close_ids[-len(end_ids) :] != end_ids:
            raise ValueError(
                f"thinking_close_ids must end with thinking_end_ids, {end_ids}, got {close_ids}."
            )

    @functools.cached_property
    def _changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults, in the order of the fields."""
        values = vars(self)
        return {
            name: values[name] for name, default in _defaults().items() if values[name] != default
        }

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self._changed.items()))

    def _stages_on(self) -> list[str]:
        """Return the built-in stages that the settings switch on, in their default order."""
        fields = _specs()
        switched_on = {fields[name].stage for name in self._changed if fields[name].switches}
        return [stage for stage in (*STAGES, *LAST_STAGES) if stage in switched_on]

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._changed.items())
        return f"SamplingConfig({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name, value in self._changed.items():
            # A plain dict for the biases, so that the pickle names no private class.
            state[name] = dict(value) if isinstance(value, dict) else value
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = without_version(state, FORMAT_VERSION, "this SamplingConfig")
        self.__dict__.update(SamplingConfig(**settings).__dict__)

    def replace(self, **settings: Any) -> Self:
        """Return a copy with these settings changed."""
        check_names(settings)
        return self._with({name: _specs()[name].clean(value) for name, value in settings.items()})

    def _with(self, clean_settings: Mapping[str, Any]) -> Self:
        """Do `replace` with values that are checked already, so a long list is not read again."""
        settings = self._changed | dict(clean_settings)
        if type(self) is not SamplingConfig:  # a subclass may have checks of its own
            return type(self)(**settings)
        config = object.__new__(type(self))
        vars(config).update(_defaults(), **settings)
        config._check_together()
        return config

    def to_dict(self) -> dict[str, Any]:
        """Return every setting, in a form that `from_dict` and strict JSON both take."""
        return {name: spec.to_json(getattr(self, name)) for name, spec in _specs().items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings that differ from the defaults as JSON, with a format version."""
        if any(map(callable, self.order or ())):
            raise TypeError("order holds a function, which JSON cannot store. Pickle the config.")
        values = self.to_dict()
        changed = {name: values[name] for name in self._changed}
        json_files.write(path, {"format_version": FORMAT_VERSION, **changed})

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], dialect: str = "pydecode") -> Self:
        """Read settings as a library spells them, with that library's defaults and order.

        A sampling key that pydecode lacks is an error, and so is a key that no library has, unless
        the dialect is that of transformers, whose models add entries of their own. The keys of a
        call, such as the seed, the length limit and ``num_beams``, are left to
        `pydecode.dialects.call_arguments`, since a config does not hold them.

        Parameters
        ----------
        mapping : dict
            Numbers may be in quotes, and null means absent.
        dialect : {"pydecode", "transformers", "openai", "vllm", "llama.cpp"}

        Examples
        --------
        >>> from pydecode import SamplingConfig
        >>> SamplingConfig.from_dict({"do_sample": True, "top_p": 0.9}, dialect="transformers")
        SamplingConfig(top_k=50, top_k_ties='keep', top_p=0.9)
        """
        if not isinstance(mapping, Mapping):
            raise TypeError(f"from_dict takes a dict, got {type(mapping).__name__}.")
        if "format_version" in mapping:
            if dialect != "pydecode":
                raise ValueError(
                    f"pydecode saved these settings. Leave out dialect={dialect!r}, or use "
                    "SamplingConfig.load."
                )
            mapping = without_version(mapping, FORMAT_VERSION, "this config")
            check_names(mapping)  # a later release's setting must not be dropped
        settings = translate(mapping, dialect, _specs())
        if dialect != "transformers":
            refuse_unknown(mapping, _specs())
        return cls(**settings)

    @classmethod
    def load(cls, path: str | os.PathLike[str], dialect: str | None = None) -> Self:
        """Read a file that `save` wrote, a model's ``generation_config.json``, or one in `dialect`.

        The first two are told apart by themselves. The dialects are those of `from_dict`. Only
        ``dialect="transformers"`` gives a file that names no ``top_k`` that library's 50.
        """
        mapping = json_files.read(path)
        with json_files.blame(path):
            settings, file_dialect = with_dialect(path, mapping, dialect)
            config = cls.from_dict(settings, file_dialect)
            refuse_unknown(mapping, _specs())
        return config

    @classmethod
    def preset(cls, name: str) -> Self:
        """Return a starting point for a task. A model's own settings come first, if it has any.

        Parameters
        ----------
        name : {"factual", "code", "summarization", "chat", "creative", "brainstorm", "reasoning"}

        Examples
        --------
        >>> from pydecode import SamplingConfig
        >>> SamplingConfig.preset("code")
        SamplingConfig(temperature=0.2, top_p=0.95)
        """
        return cls(**PRESETS[choice("preset", name, PRESETS)])

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **hub_options: Any) -> Self:
        """Read a model's generation config, from a folder or the Hugging Face Hub.

        `hub_options`, such as ``revision`` or ``token``, go to ``hf_hub_download``.
        """
        path, mapping = read_pretrained(name_or_folder, hub_options)
        with json_files.blame(path):
            return cls.from_dict(mapping, "transformers")


def _specs() -> dict[str, Spec]:
    """Return the description of each setting, by name."""
    return specs(SamplingConfig)


@functools.cache
def _defaults() -> dict[str, Any]:
    return {name: spec.default for name, spec in _specs().items()}


def check_names(names: Iterable[str]) -> None:
    """Refuse any name that is not a setting."""
    for name in names:
        if name not in _specs():
            raise unknown_setting(name, _specs())
