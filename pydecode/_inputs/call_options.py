"""Every option of a call that is no field of `SamplingConfig`, declared once.

From a declaration follow its check, its flag, what a config file, a sweep, a row of prompts and the
stand-in accept, and its place in a run's record. docs/architecture.md shows how to add one.
"""

from collections.abc import Mapping
from typing import Any

from pydecode import _core
from pydecode._inputs import special_options as special
from pydecode._inputs.limits import MAX_SAMPLES
from pydecode._inputs.option_kinds import (
    CallbackOption,
    CallOption,
    FlagSyntax,
    IntegerOption,
    SwitchOption,
    TakenBy,
    TextOption,
    Topic,
    WordOption,
    parse_count,
    parse_index,
)

LOGPROB_KINDS = ("raw", "processed", "both")

# An option without GENERATE is read by a call on text, before its prompts are resolved.
# One without STAND_IN is refused there, or is an option of transformers too and is left to it.
_GENERATE, _STAND_IN, _RUN = TakenBy.GENERATE, TakenBy.STAND_IN, TakenBy.RUN
_SWEEP, _COLUMN = TakenBy.SWEEP, TakenBy.COLUMN

# The command's help has the flags of a topic in this order.
_DECLARATIONS = (
    IntegerOption(
        "max_new_tokens",
        low=1,
        high_in_files=2**63 - 1,
        help="default: the model's limit, or 256",
        topic=Topic.GENERATION,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        syntax=FlagSyntax(parse_count, "N"),
    ),
    IntegerOption("max_length", low=1, topic=Topic.GENERATION, taken_by=_RUN),
    special.StopOption(
        "stop",
        off=[],
        help="end before this; may repeat",
        topic=Topic.GENERATION,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    IntegerOption(
        "stop_after",
        high=_core.MAX_HISTORY,
        off=0,
        topic=Topic.GENERATION,
        taken_by=_RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    special.SeedOption(
        "seed",
        help="repeat a run; turns sampling on",
        topic=Topic.GENERATION,
        taken_by=_GENERATE | _STAND_IN | _RUN | _SWEEP | _COLUMN,
    ),
    CallOption("stream", topic=Topic.GENERATION, taken_by=_GENERATE | _STAND_IN),
    SwitchOption(
        "do_sample",
        help="sample, or take the best token (default: as the model and the other flags say)",
        topic=Topic.GENERATION,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
    ),
    SwitchOption(
        "skip_special_tokens", off=True, topic=Topic.GENERATION, taken_by=_RUN | _SWEEP | _COLUMN
    ),
    IntegerOption(
        "decoder_start_token_id",
        high_in_files=_core.MAX_VOCAB - 1,
        help="the token that an encoder-decoder model's text follows, such as mBART's language",
        topic=Topic.GENERATION,
        taken_by=_RUN | _SWEEP | _COLUMN,
        syntax=FlagSyntax(parse_index, "ID"),
    ),
    IntegerOption(
        "encoder_no_repeat_ngram_size",
        high=_core.MAX_HISTORY,
        high_in_files=2**20,
        off=0,
        topic=Topic.GENERATION,
        taken_by=_RUN | _SWEEP,
        checked_at_use=True,
    ),
    TextOption(
        "thinking_start",
        help="what opens the model's thinking (default: the tokenizer's, like <think>)",
        topic=Topic.GENERATION,
        taken_by=_RUN | _SWEEP,
        syntax=FlagSyntax(metavar="TEXT"),
        checked_at_use=True,
        blank_is_absent=True,
    ),
    TextOption(
        "thinking_end",
        help="what closes it (default: the tokenizer's, like </think>)",
        topic=Topic.GENERATION,
        taken_by=_RUN | _SWEEP,
        syntax=FlagSyntax(metavar="TEXT"),
        checked_at_use=True,
        blank_is_absent=True,
    ),
    TextOption(
        "thinking_close",
        help="forced when the budget is spent; it ends with --thinking-end",
        topic=Topic.GENERATION,
        taken_by=_RUN | _SWEEP,
        syntax=FlagSyntax(metavar="TEXT"),
        checked_at_use=True,
        blank_is_absent=True,
    ),
    CallbackOption("stop_fn", topic=Topic.GENERATION, taken_by=_GENERATE),
    CallbackOption("mask_fn", topic=Topic.GENERATION, taken_by=_GENERATE),
    CallbackOption("on_token", topic=Topic.GENERATION, taken_by=_GENERATE),
    CallOption("tokenizer", topic=Topic.GENERATION, taken_by=_GENERATE),
    # Structured output.
    special.JsonSchemaOption(
        "json_schema",
        help="the text is JSON that fits this schema: a file, or the JSON itself",
        topic=Topic.GRAMMAR,
    ),
    special.RegexOption(
        "regex", help="the whole text matches this", topic=Topic.GRAMMAR, may_be_data=True
    ),
    special.ChoicesOption(
        "choices",
        help="the text is one of these",
        topic=Topic.GRAMMAR,
        blank_is_absent=True,
        may_be_data=True,
    ),
    # Other methods.
    special.GuidanceScaleOption(
        "guidance_scale",
        off=1,
        help="classifier-free guidance; 1 is off",
        topic=Topic.GUIDANCE,
        taken_by=_GENERATE | _RUN | _SWEEP,
        blank_is_absent=True,
    ),
    special.PromptOption(
        "negative_prompt",
        help="what guidance moves away from (default: the prompt's last token)",
        topic=Topic.GUIDANCE,
        taken_by=_GENERATE | _RUN | _SWEEP,
        may_be_data=True,
    ),
    SwitchOption(
        "replacement",
        off=True,
        help="--no-replacement makes a prompt's samples differ in their tokens",
        taken_by=_GENERATE | _RUN | _SWEEP,
        blank_is_absent=True,
        may_be_data=True,
    ),
    SwitchOption(
        "token_healing",
        off=False,
        help="choose the prompt's last token again",
        taken_by=_GENERATE | _RUN | _SWEEP,
        blank_is_absent=True,
        may_be_data=True,
    ),
    special.RepetitionOption(
        "repetition_detection",
        off={},
        help="""end a text that loops, like '{"max_pattern_size": 20, "min_count": 3}'""",
        blank_is_absent=True,
    ),
    # Beam search. `BeamOptions` checks these together.
    IntegerOption(
        "num_beams",
        low=1,
        high=_core.MAX_BEAMS,
        off=1,
        help="more than 1 runs a beam search",
        topic=Topic.SEARCH,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        syntax=FlagSyntax(int, "N"),
    ),
    IntegerOption(
        "num_return_sequences",
        low=1,
        high=MAX_SAMPLES,
        help="results for each prompt",
        topic=Topic.SEARCH,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        syntax=FlagSyntax(int, "N"),
    ),
    special.BeamPenaltyOption(
        "length_penalty",
        off=1.0,
        help="a score is the sum over length ** X",
        topic=Topic.BEAM,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    special.LengthNormOption(
        "length_norm",
        words=("power", "gnmt"),
        off="power",
        help="gnmt uses (5 + length) / 6 as the length",
        topic=Topic.BEAM,
        taken_by=_GENERATE | _STAND_IN | _RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    special.EarlyStoppingOption(
        "early_stopping",
        off=False,
        help="true stops once enough sequences are finished; never, once none can beat them",
        topic=Topic.BEAM,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    SwitchOption(
        "renormalize_logits",
        off=False,
        help="normalise each row again after the edits",
        topic=Topic.BEAM,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    IntegerOption(
        "num_beam_groups",
        low=1,
        high_in_files=_core.MAX_BEAMS,
        off=1,
        help="diverse search with this many groups",
        topic=Topic.BEAM,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        syntax=FlagSyntax(int, "N"),
        checked_at_use=True,
    ),
    special.BeamPenaltyOption(
        "diversity_penalty",
        off=0.0,
        help="the cost of another group's token",
        topic=Topic.BEAM,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    special.ForcedWordsOption(
        "force_words",
        help="the text must hold this word or phrase, or one of these; may repeat",
        topic=Topic.BEAM,
        taken_by=_RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    special.ForcedIdsOption(
        "force_words_ids",
        help="the same, like '[[1, 2], [3]]'",
        topic=Topic.BEAM,
        taken_by=_GENERATE | _RUN | _SWEEP | _COLUMN,
        checked_at_use=True,
    ),
    # The chat template.
    SwitchOption(
        "chat",
        help="send the prompt as a user's message (default: if the model has a chat template)",
        topic=Topic.CHAT,
        taken_by=_RUN,
        may_be_data=True,
    ),
    TextOption(
        "system",
        help="a system message to put first",
        topic=Topic.CHAT,
        taken_by=_RUN,
        syntax=FlagSyntax(metavar="TEXT"),
        blank_is_absent=True,
    ),
    special.TemplateKwargsOption(
        "chat_template_kwargs",
        help="""options of the chat template, like '{"enable_thinking": false}'""",
        topic=Topic.CHAT,
        taken_by=_RUN | _COLUMN,
    ),
    # What is reported.
    WordOption(
        "logprobs",
        words=LOGPROB_KINDS,
        help="default: the model's, raw",
        topic=Topic.REPORT,
        taken_by=_GENERATE | _RUN,
        syntax=FlagSyntax(choices=LOGPROB_KINDS, default="raw"),
        may_be_data=True,
    ),
    IntegerOption(
        "top_logprobs",
        high=_core.MAX_VOCAB,
        off=0,
        help="the N best a step",
        topic=Topic.REPORT,
        taken_by=_GENERATE | _RUN,
        syntax=FlagSyntax(parse_count, "N", default=0),
        may_be_data=True,
    ),
    SwitchOption(
        "kept_tokens",
        off=False,
        help="the ids that could be drawn at each step",
        topic=Topic.REPORT,
        taken_by=_GENERATE | _RUN,
        syntax=FlagSyntax(action="store_true"),
        may_be_data=True,
    ),
)

OPTIONS: Mapping[str, CallOption] = {option.name: option for option in _DECLARATIONS}


def options_about(*topics: Topic) -> dict[str, CallOption]:
    """Return the options of some topics, by name."""
    return {name: option for name, option in OPTIONS.items() if option.topic in topics}


def options_taken_by(place: TakenBy) -> dict[str, CallOption]:
    """Return the options that can be given in a place, by name."""
    return {name: option for name, option in OPTIONS.items() if place in option.taken_by}


GRAMMARS = tuple(options_about(Topic.GRAMMAR))
METHODS = tuple(options_about(Topic.GRAMMAR, Topic.GUIDANCE, Topic.METHOD))
CHAT = tuple(options_about(Topic.CHAT))
REPORTED = tuple(options_about(Topic.REPORT))
# What `generate` passes on only to a beam search, with the value at which each does nothing.
BEAM_ONLY: dict[str, Any] = {
    name: option.off
    for name, option in options_about(Topic.BEAM).items()
    if TakenBy.GENERATE in option.taken_by
}


def switched_on(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of some checked options that do anything."""
    return {name: value for name, value in options.items() if OPTIONS[name].is_on(value)}


def one_grammar(options: Mapping[str, Any]) -> str | None:
    """Name the option that says what the text must fit, if there is one."""
    names = [name for name in GRAMMARS if options.get(name) is not None]
    if len(names) > 1:
        raise ValueError(f"{' and '.join(names)} each say what the whole text must be. Keep one.")
    return names[0] if names else None


def laid_over(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of a call, with some overrides.

    A grammar or a length limit replaces one of any kind, and one beam replaces a whole beam
    search. The variables of the chat template are replaced one by one.
    """
    replaced: list[str] = []
    if one_grammar(overrides):
        replaced += GRAMMARS
    if "max_new_tokens" in overrides or "max_length" in overrides:
        replaced += ["max_new_tokens", "max_length"]
    if overrides.get("num_beams") == 1 and base.get("num_beams", 1) > 1:
        replaced += options_about(Topic.BEAM)
    keywords = {name: value for name, value in base.items() if name not in replaced}
    keywords.update(overrides)
    template = "chat_template_kwargs"
    if template in base and template in overrides:
        keywords[template] = base[template] | overrides[template]
    return keywords
