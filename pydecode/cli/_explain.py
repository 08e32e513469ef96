"""``pydecode explain``."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from pydecode._display import tables
from pydecode._display.wording import describe, quoted, shortened
from pydecode._engine.request import Request
from pydecode._explain import Comparison, Explanation
from pydecode._explain.replay import Position
from pydecode._explain.steps import Steps
from pydecode._explain.vocabulary import Vocabulary
from pydecode._inputs import json_files
from pydecode._inputs.call_options import REPORTED
from pydecode._inputs.option_kinds import Topic, parse_json_object
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode.cli import _arguments, _flags, _outputs
from pydecode.cli._parser import UsageError, flag
from pydecode.cli._terminal import allow_any_character
from pydecode.config import SamplingConfig
from pydecode.evaluate._records.replay import Replay, replay
from pydecode.sampler import Sampler

if TYPE_CHECKING:
    from pydecode.hf._text.calls import TextModel

HELP = "Show what each setting does to a step, of a prompt or of a saved record."
EXAMPLE = """\
pydecode explain --model distilbert/distilgpt2 --prompt "The old lighthouse" --top-p 0.9
pydecode explain --record out.jsonl --id 7 --step all --html tokens.html"""
_ALL = "all"
_OTHER_LOGITS = (
    "The logits differ from the run's: the weights, the dtype, the device and the batch size can "
    "each change them."
)
_ONE_STEP_ONLY = ("compare", "plot", "token", "token_id")
_RECORD_ONLY = ("id", "sample", "config_name")
_PROMPT_ONLY = (
    *_flags.flagged_options(Topic.CHAT, Topic.GENERATION),
    *("config", "preset", "dialect", "model_defaults"),
    *_flags.flagged_options(Topic.GRAMMAR, Topic.GUIDANCE, Topic.METHOD),
    *("contrastive_alpha", "contrastive_beta"),
)


class _ExplainedGeneration(NamedTuple):
    """The generation whose steps are explained: a new one, or a record's."""

    text_model: TextModel
    request: Request
    config: SamplingConfig  # which --compare changes
    recorded: list[int]  # a record's tokens
    seeded: bool  # each token comes from one draw, which can be done again


class _WebPage(NamedTuple):
    """What ``--html`` saves."""

    title: str
    sections: list[str]  # of HTML


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    _flags.add_model(parser, required=False)  # a record names its own
    _add_which_step(parser.add_argument_group("which step"))
    _add_what_to_show(parser.add_argument_group("what to show"))
    with_prompt = parser.add_argument_group("with --prompt")
    _flags.add_chat(with_prompt)
    _flags.add_call(with_prompt)
    _flags.add_methods(parser)
    _flags.add_settings(parser)


def _add_which_step(group: argparse._ArgumentGroup) -> None:
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="a text to continue; - reads stdin")
    source.add_argument("--record", metavar="FILE", help="the output of pydecode run")
    group.add_argument(
        "--step",
        type=_parse_step,
        default=0,
        metavar="K",
        help="the step after K tokens (default: 0), or all",
    )
    group.add_argument("--id", help="the record's id")
    group.add_argument("--sample", type=_flags.index, metavar="N", help="its sample (default: 0)")
    group.add_argument("--config-name", metavar="NAME", help="its config, if the run has several")


def _add_what_to_show(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--top",
        type=_flags.index,
        default=10,
        metavar="N",
        help="list the best N tokens (default: 10)",
    )
    group.add_argument(
        "--token", action="append", metavar="TEXT", help="list this token too; may repeat"
    )
    group.add_argument(
        "--token-id",
        action="append",
        type=_flags.index,
        metavar="ID",
        help="list the token with this id too; may repeat",
    )
    group.add_argument(
        "--compare",
        action="append",
        type=_flags.argument_type(_parse_changes),
        metavar="JSON",
        help="""a column with changed settings, like '{"top_p": 1}'; may repeat""",
    )
    group.add_argument(
        "--plot", type=_outputs.path, metavar="FILE", help="save a PNG, SVG or PDF chart"
    )
    group.add_argument("--html", type=_outputs.path, metavar="FILE", help="save it as a web page")


def _parse_step(text: str) -> int | str:
    return _ALL if text.lower() == _ALL else _flags.index(text)


def _parse_changes(text: str) -> dict[str, Any]:
    changes = parse_json_object(text)
    if not changes:
        raise ValueError("must change a setting")
    SamplingConfig(**changes)  # checks them
    return changes


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, take the model to the step, and print what happens there."""
    _outputs.check(arguments, ("html", "plot"), (arguments.record, arguments.config))
    if arguments.step == _ALL:
        _refuse_flags(arguments, _ONE_STEP_ONLY, "is for one step. Give --step a number.")
    generation = _of_prompt(arguments) if arguments.record is None else _of_record(arguments)
    allow_any_character()
    if arguments.step == _ALL:
        page = _print_every_step(generation, arguments)
    else:
        page = _print_one_step(generation, arguments)
    if arguments.html is not None:
        with json_files.writing(arguments.html):
            arguments.html.write_text(tables.page(page.title, *page.sections), encoding="ascii")


def _refuse_flags(arguments: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise UsageError(f"{flag(name)} {why}")


def _of_prompt(arguments: argparse.Namespace) -> _ExplainedGeneration:
    """Load the model, to take the steps that ``pydecode generate`` takes with these flags."""
    _refuse_flags(arguments, _RECORD_ONLY, "needs --record.")
    if arguments.model is None:
        raise UsageError("--prompt needs --model.")
    keywords = _arguments.call(arguments, arguments.config, arguments.preset)
    if "num_beams" in keywords:
        raise UsageError(
            "--config has num_beams, and beam search draws no token to explain. Remove that key, "
            "with the other options of beam search."
        )
    # Whatever --config asks to have reported, the tables show.
    reported = {name: keywords.pop(name, None) for name in REPORTED}
    arguments.top = max(arguments.top, reported["top_logprobs"] or 0)

    text_model, make_request = _arguments.request(arguments, keywords)
    request = make_request(num_beams=1, num_return_sequences=1)
    config = request.config
    if arguments.do_sample is False:
        # The stages that --no-do-sample sets aside come back in a column that has a temperature.
        with_stages = make_request(
            num_beams=1, num_return_sequences=1, do_sample=None, temperature=0
        )
        config = with_stages.config
    return _ExplainedGeneration(text_model, request, config, recorded=[], seeded=True)


def _of_record(arguments: argparse.Namespace) -> _ExplainedGeneration:
    """Find a record and load its model, to follow its tokens."""
    _refuse_flags(arguments, _PROMPT_ONLY, "is for --prompt: a record has its own.")
    settings = list(_arguments.settings(arguments))
    if settings:
        raise UsageError(
            f"{flag(settings[0])}: a record has its own settings. Try others with --compare."
        )
    if arguments.id is None:
        raise UsageError("--record needs --id, the id of the prompt to explain.")
    record = replay(
        arguments.record,
        arguments.id,
        sample=arguments.sample or 0,
        config=arguments.config_name,
        stages=arguments.stage or (),
    )
    _check_explainable(record, step=0 if arguments.step == _ALL else arguments.step)
    text_model = _load_model_of(record, arguments)
    request = record.request(text_model.model, text_model.tokenizer)
    return _ExplainedGeneration(
        text_model, request, record.config, recorded=record.generated, seeded=not record.is_distinct
    )


def _check_explainable(record: Replay, step: int) -> None:
    if record.dtype is None:
        raise ValueError(
            f"this record is from {record.model!r}, a model of your own, which the command cannot "
            "load. Call pydecode.explain on its logits."
        )
    if record.num_beams > 1:
        raise ValueError("this record is from beam search, which draws no token to explain.")
    if step >= len(record.generated):
        raise ValueError(
            f"there is no step {step}: the record has {len(record.generated)} tokens, "
            "and steps count from 0."
        )


def _load_model_of(record: Replay, arguments: argparse.Namespace) -> TextModel:
    """Load the model as the run did, but for what the flags say."""
    if arguments.model is None:
        arguments.model = record.model
        arguments.revision = arguments.revision or record.revision
    if arguments.dtype == "auto":
        arguments.dtype = record.dtype
    contrastive = dict(record.contrastive)
    if arguments.amateur is not None:
        if not contrastive:
            raise UsageError("--amateur: this record was made without one.")
        contrastive |= {"amateur": arguments.amateur, "amateur_revision": None}
    return _arguments.load(arguments, **contrastive)


def _walk_to(generation: _ExplainedGeneration, step: int, watch: Steps | None = None) -> Position:
    position = Position(
        generation.text_model.model, generation.request, step, generation.recorded, watch
    )
    if position.strayed is not None:
        warnings.warn(
            f"step {position.strayed} did not draw the recorded token, so the state of mirostat or "
            "adaptive-p is no longer the run's.",
            stacklevel=1,
        )
    return position


def _print_one_step(generation: _ExplainedGeneration, arguments: argparse.Namespace) -> _WebPage:
    """Print the step's tables, and save its plot if one is asked for."""
    step, tokenizer = arguments.step, generation.text_model.tokenizer
    position = _walk_to(generation, step)
    vocabulary = Vocabulary(tokenizer, position.logits.shape[-1])
    recorded_token = generation.recorded[step] if generation.recorded else None
    also_listed = [*(arguments.token or ()), *(arguments.token_id or ())]
    if recorded_token is not None:
        also_listed.append(recorded_token)
    listed_ids = vocabulary.ids(also_listed)
    explanations = [
        Explanation(
            position.traced(sampler),
            vocabulary,
            name=name,
            top=arguments.top,
            asked=listed_ids,
            seeded=generation.seeded,
        )
        for name, sampler in _columns(position, generation, arguments).items()
    ]
    shown = Comparison(explanations) if arguments.compare else explanations[0]

    title = f"step {step}, seed {position.sampler.seed}"
    if step > 0:
        text_so_far = tokenizer.decode(position.sampler.generated[0].tolist())
        title += f", after {shortened(text_so_far, 200)!r}"
    print(f"{title}\n\n{shown}")
    if recorded_token is not None:
        print(f"\n{_verdict(recorded_token, explanations[0].drawn, vocabulary)}")
    if arguments.plot is not None:
        from pydecode._display.figures import save

        with json_files.writing(arguments.plot):
            panel = shown.plot()[0] if isinstance(shown, Comparison) else shown.plot()
            save(panel.figure, arguments.plot)
    return _WebPage(title, [shown.to_html()])


def _columns(
    position: Position, generation: _ExplainedGeneration, arguments: argparse.Namespace
) -> dict[str | None, Sampler]:
    """Return the sampler, and a changed copy of it for each ``--compare``, by their headings."""
    if not arguments.compare:
        return {None: position.sampler}
    first_heading = "as given" if arguments.record is None else "recorded"
    columns: dict[str | None, Sampler] = {first_heading: position.sampler}
    for changes in arguments.compare:
        config = generation.text_model.to_tokens(generation.config.replace(**changes), {})
        core_config = dataclasses.replace(position.request, config=config).core_config
        sampler = copy.copy(position.sampler)
        sampler.update(**{name: getattr(core_config, name) for name in FIELDS})
        heading = describe("", changes)
        if heading in columns:
            heading = f"{heading} ({len(columns)})"
        columns[heading] = sampler
    return columns


def _verdict(recorded: int, drawn: int | None, vocabulary: Vocabulary) -> str:
    text = quoted(recorded, vocabulary.text(recorded))
    if drawn is None:
        return f"The recorded token is {text}. Without replacement, no single step draws it."
    if drawn == recorded:
        return f"This step draws the recorded token, {text}."
    return f"This step does not draw the recorded token, {text}. {_OTHER_LOGITS}"


def _print_every_step(generation: _ExplainedGeneration, arguments: argparse.Namespace) -> _WebPage:
    """Print a line for each step. The web page has the coloured text too."""
    tokenizer, prompt = generation.text_model.tokenizer, generation.request.prompt
    steps = Steps(tokenizer, arguments.top, generation.recorded, generation.seeded)
    position = _walk_to(generation, len(generation.recorded) or generation.request.limit, steps)
    title = f"{len(steps.seen)} steps, seed {position.sampler.seed}"
    blocks: list[tables.Table | str] = [title, steps.table()]
    differing = [
        step
        for step, summary in enumerate(steps.seen)
        if summary.drawn is not None and summary.drawn != summary.token.id
    ]
    if differing:
        blocks.append(
            f"The steps {show(differing)} do not draw the recorded token. {_OTHER_LOGITS}"
        )
    print(tables.as_text(blocks))

    prompt_text = tokenizer.decode(prompt.ids.tolist())
    if prompt.start is not None:  # a decoder's text does not continue what the encoder has read
        prompt_text += "\n"
    return _WebPage(title, [steps.coloured(prompt_text), tables.as_html(blocks)])
