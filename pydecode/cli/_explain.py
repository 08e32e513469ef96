"""``pydecode explain``."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pydecode._display import tables
from pydecode._display.wording import describe, quoted, shortened
from pydecode._engine.request import Request
from pydecode._explain import Comparison, Explanation
from pydecode._explain.replay import Position
from pydecode._explain.steps import Steps
from pydecode._explain.vocabulary import Vocabulary
from pydecode._inputs import json_files
from pydecode._inputs.call_options import READERS, REPORTED
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode.cli import _arguments, _flags, _outputs
from pydecode.cli._flags import UsageError, flag
from pydecode.cli._terminal import allow_any_character
from pydecode.config import SamplingConfig
from pydecode.evaluate._records.replay import replay
from pydecode.evaluate._running.spec import CONTRASTIVE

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
    *("chat", "system", "chat_template_kwargs", "seed", "do_sample", "max_new_tokens"),
    *("stop", "config", "preset", "dialect", *_flags.THINKING_MARKERS),
    *("model_defaults", "decoder_start_token_id", *READERS, *CONTRASTIVE[1:]),
)


class Subject(NamedTuple):
    """A generation to explain."""

    text: TextModel
    request: Request
    config: SamplingConfig  # which --compare changes
    recorded: list[int]  # a record's tokens
    seeded: bool  # each came from one draw


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    _flags.add_model(parser, required=False)  # a record names its own
    where = parser.add_argument_group("which step")
    source = where.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="a text to continue; - reads stdin")
    source.add_argument("--record", metavar="FILE", help="the output of pydecode run")
    where.add_argument(
        "--step",
        type=lambda text: _ALL if text.lower() == _ALL else _flags.index(text),
        default=0,
        metavar="K",
        help="the step after K tokens (default: 0), or all",
    )
    where.add_argument("--id", help="the record's id")
    where.add_argument("--sample", type=_flags.index, metavar="N", help="its sample (default: 0)")
    where.add_argument("--config-name", metavar="NAME", help="its config, if the run has several")

    shown = parser.add_argument_group("what to show")
    shown.add_argument(
        "--top",
        type=_flags.index,
        default=10,
        metavar="N",
        help="list the best N tokens (default: 10)",
    )
    for name, kind, metavar, what in (
        ("--token", str, "TEXT", "list this token too"),
        ("--token-id", _flags.index, "ID", "list the token with this id too"),
        ("--compare", _changes, "JSON", """a column with changed settings, like '{"top_p": 1}'"""),
    ):
        shown.add_argument(
            name, action="append", type=kind, metavar=metavar, help=f"{what}; may repeat"
        )
    shown.add_argument(
        "--plot", type=_outputs.path, metavar="FILE", help="save a PNG, SVG or PDF chart"
    )
    shown.add_argument("--html", type=_outputs.path, metavar="FILE", help="save it as a web page")

    prompt = parser.add_argument_group("with --prompt")
    _flags.add_chat(prompt)
    _flags.add_call(prompt)
    _flags.add_methods(parser)
    _flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, take the model to the step, and print what happens there."""
    _outputs.check(arguments, ("html", "plot"), (arguments.record, arguments.config))
    if arguments.step == _ALL:
        _refuse(arguments, _ONE_STEP_ONLY, "is for one step. Give --step a number.")
    found = (_of_prompt if arguments.record is None else _of_record)(arguments)
    allow_any_character()
    title, *parts = (_every_step if arguments.step == _ALL else _one_step)(found, arguments)
    if arguments.html is not None:
        with json_files.writing(arguments.html):
            arguments.html.write_text(tables.page(title, *parts), encoding="ascii")


def _one_step(found: Subject, arguments: argparse.Namespace) -> list[str]:
    """Print the step's tables, and return a title and their HTML."""
    position, tokenizer = _walked(found, arguments.step), found.text.tokenizer
    recorded = found.recorded[arguments.step :][:1]
    vocabulary = Vocabulary(tokenizer, position.logits.shape[-1])
    asked = vocabulary.ids([*(arguments.token or ()), *(arguments.token_id or ()), *recorded])
    options: Any = {"top": arguments.top, "asked": asked, "seeded": found.seeded}
    columns = _columns(position, found.config, arguments, found.text) if arguments.compare else {}
    each = [
        Explanation(position.traced(sampler), vocabulary, name=name, **options)
        for name, sampler in columns.items() or [(None, position.sampler)]
    ]
    result = Comparison(each) if columns else each[0]

    so_far = tokenizer.decode(position.sampler.generated[0].tolist())
    after = f", after {shortened(so_far, 200)!r}" if arguments.step else ""
    title = f"step {arguments.step}, seed {position.sampler.seed}{after}"
    print(f"{title}\n\n{result}")
    for token in recorded:
        print(f"\n{_verdict(token, each[0].drawn, vocabulary)}")
    if arguments.plot is not None:
        from pydecode._display.figures import save

        with json_files.writing(arguments.plot):
            save(np.ravel(result.plot())[0].figure, arguments.plot)
    return [title, result.to_html()]


def _every_step(found: Subject, arguments: argparse.Namespace) -> list[str]:
    """Print a line for each step, and return a title and the HTML of the text and those lines."""
    steps = Steps(found.text.tokenizer, arguments.top, found.recorded, found.seeded)
    position = _walked(found, len(found.recorded) or found.request.limit, steps)
    title = f"{len(steps.seen)} steps, seed {position.sampler.seed}"
    blocks: list[tables.Table | str] = [title, steps.table()]
    if others := [k for k, one in enumerate(steps.seen) if one.drawn not in (None, one.token.id)]:
        blocks.append(f"The steps {show(others)} do not draw the recorded token. {_OTHER_LOGITS}")
    print(tables.as_text(blocks))
    prompt = found.request.prompt
    before = found.text.tokenizer.decode(prompt.ids.tolist()) + "\n" * (prompt.start is not None)
    return [title, steps.coloured(before), tables.as_html(blocks)]


def _walked(found: Subject, step: int, watch: Steps | None = None) -> Position:
    position = Position(found.text.model, found.request, step, found.recorded, watch)
    if position.strayed is not None:
        warnings.warn(
            f"step {position.strayed} did not draw the recorded token, so the state of mirostat or "
            "adaptive-p is no longer the run's.",
            stacklevel=1,
        )
    return position


def _of_prompt(arguments: argparse.Namespace) -> Subject:
    """Take the steps that ``pydecode generate`` takes with these flags."""
    _refuse(arguments, _RECORD_ONLY, "needs --record.")
    if arguments.model is None:
        raise UsageError("--prompt needs --model.")
    keywords = _arguments.call(arguments, arguments.config, arguments.preset)
    if "num_beams" in keywords:
        raise UsageError(
            "--config has num_beams, and beam search draws no token to explain. Remove that key, "
            "with the other options of beam search."
        )
    # The tables show both kinds of probability, and which tokens are kept.
    reported = {name: keywords.pop(name, None) for name in REPORTED}
    arguments.top = max(arguments.top, reported["top_logprobs"] or 0)
    text, make = _arguments.request(arguments, keywords)
    one = {"num_beams": 1, "num_return_sequences": 1}
    request = make(**one)
    # The stages that --no-do-sample sets aside come back in a column that has a temperature.
    base = make(**one, do_sample=None, temperature=0) if arguments.do_sample is False else request
    return Subject(text, request, base.config, [], True)


def _of_record(arguments: argparse.Namespace) -> Subject:
    """Load the model of a record, to follow its tokens."""
    _refuse(arguments, _PROMPT_ONLY, "is for --prompt: a record has its own.")
    for name in _arguments.settings(arguments):
        raise UsageError(f"{flag(name)}: a record has its own settings. Try others with --compare.")
    if arguments.id is None:
        raise UsageError("--record needs --id, the id of the prompt to explain.")
    which = arguments.id, arguments.sample or 0, arguments.config_name
    record = replay(arguments.record, *which, arguments.stage or ())
    if record.dtype is None:
        raise ValueError(
            f"this record is from {record.model!r}, a model of your own, which the command cannot "
            "load. Call pydecode.explain on its logits."
        )
    if record.num_beams > 1:
        raise ValueError("this record is from beam search, which draws no token to explain.")
    if (step := 0 if arguments.step == _ALL else arguments.step) >= len(record.generated):
        raise ValueError(
            f"there is no step {step}: the record has {len(record.generated)} tokens, "
            "and steps count from 0."
        )
    if arguments.model is None:
        arguments.model, arguments.revision = record.model, arguments.revision or record.revision
    if arguments.dtype == "auto":
        arguments.dtype = record.dtype
    loading = dict(record.contrastive)
    if arguments.amateur is not None:
        if not loading:
            raise UsageError("--amateur: this record was made without one.")
        loading |= {"amateur": arguments.amateur, "amateur_revision": None}
    text = _arguments.load(arguments, **loading)
    request = record.request(text.model, text.tokenizer)
    return Subject(text, request, record.config, record.generated, not record.is_distinct)


def _columns(position: Position, base: Any, arguments: Any, text: TextModel) -> dict[str, Any]:
    """Return the sampler, and a copy of it for each ``--compare``."""
    columns = {"as given" if arguments.record is None else "recorded": position.sampler}
    for changes in arguments.compare:
        sampler = copy.copy(position.sampler)
        config = text.to_tokens(base.replace(**changes), {})
        config = dataclasses.replace(position.request, config=config).core_config
        sampler.update(**{name: getattr(config, name) for name in FIELDS})
        name = describe("", changes)
        columns[f"{name} ({len(columns)})" if name in columns else name] = sampler
    return columns


def _verdict(recorded: int, drawn: int | None, vocabulary: Vocabulary) -> str:
    text = quoted(recorded, vocabulary.text(recorded))
    if drawn is None:
        return f"The recorded token is {text}. Without replacement, no single step draws it."
    if drawn == recorded:
        return f"This step draws the recorded token, {text}."
    return f"This step does not draw the recorded token, {text}. {_OTHER_LOGITS}"


def _refuse(arguments: argparse.Namespace, names: tuple[str, ...], why: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise UsageError(f"{flag(name)} {why}")


def _changes(text: str) -> dict[str, Any]:
    changes = _flags.json_object(text)
    if not changes:
        raise argparse.ArgumentTypeError("must change a setting")
    try:
        SamplingConfig(**changes)
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return changes
