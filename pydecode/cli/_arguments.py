"""From parsed flags to the library's keywords. All that needs no model is checked first."""

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pydecode._engine.constraints.grammar import check_grammar
from pydecode._engine.request import Request
from pydecode._engine.resolve import Defaults
from pydecode._engine.total_length import within_max_length, without_max_length
from pydecode._inputs.call_options import BEAM_ONLY, CHAT, laid_over
from pydecode._inputs.limits import MAX_CHARACTERS, check_text
from pydecode._inputs.option_kinds import Topic
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.settings import FIELDS, stage_keyword
from pydecode._rows.streams import short_seed
from pydecode.cli import _config_file, _flags, _stages
from pydecode.cli._parser import UsageError, flag, usage
from pydecode.cli._terminal import harmless
from pydecode.config import SamplingConfig
from pydecode.evaluate._running.spec import CONTRASTIVE, LOADING, check_chat
from pydecode.evaluate._running.upgrade import OLD_DEFAULT_TOP_K

if TYPE_CHECKING:
    from pydecode.hf._text.calls import TextModel

# A run has the flags of the other two topics once, and not in each of its configs.
_TOPICS_OF_A_CONFIG = [topic for topic in Topic if topic not in (Topic.CHAT, Topic.REPORT)]


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `SamplingConfig` that the flags give."""
    fields: dict[str, Any] = {}
    for name in FIELDS:
        if name in arguments:
            with usage(f"{flag(name)}: "):
                fields[name] = _parse_setting(name, arguments)
    with usage():
        SamplingConfig(**fields)  # checks them together
    return fields


def _parse_setting(name: str, arguments: argparse.Namespace) -> object:
    spec, text = FIELDS[name], str(getattr(arguments, name))
    if name == "order" and arguments.stage:  # it may name the functions of --stage
        stage_names = spec.from_json(text)
        if isinstance(stage_names, list):
            return spec.clean(_stages.placed(stage_names, arguments.stage))
    return spec.parse(text)


def call(arguments: argparse.Namespace, path: str | None, preset: str | None) -> dict[str, Any]:
    """Return the keywords of `complete`: the flags, laid over a file of settings or a preset."""
    _refuse_idle_flags(arguments)
    fields = settings(arguments)
    base: dict[str, Any] = {}
    if path is not None:
        with usage("--config: "):
            base = _config_file.keywords_of(path, arguments)
            base["config"].replace(**fields)  # checks the file and the flags together
    elif preset is not None:
        base = {"config": SamplingConfig.preset(preset)}

    keywords = laid_over(base, _flags.options_given(arguments, *_TOPICS_OF_A_CONFIG))
    with usage():
        check_grammar(keywords)
    if arguments.stage and fields.get("order") is None:
        order = keywords["config"].order if "config" in keywords else None
        fields["order"] = _stages.placed(order, arguments.stage)
    if keywords.get("num_beams", 1) != 1:
        _check_beams(keywords)
    if not Defaults().should_sample(None, keywords):
        _refuse_idle_stages(arguments, fields, keywords)
    return keywords | fields


def _refuse_idle_flags(arguments: argparse.Namespace) -> None:
    """Refuse a flag that needs another, or that another makes pointless."""
    if arguments.dialect is not None and not arguments.config:
        raise UsageError("--dialect says how to read --config, so it needs that too.")
    if arguments.model_defaults and arguments.dialect not in ("vllm", "llama.cpp"):
        raise UsageError("--model-defaults needs --config, and --dialect vllm or llama.cpp.")
    uses_template = arguments.system is not None or arguments.chat_template_kwargs is not None
    if arguments.chat is False and uses_template:
        raise UsageError("--system and --chat-template-kwargs have no effect with --no-chat.")
    if arguments.amateur is None:
        for name in CONTRASTIVE:
            if getattr(arguments, name) is not None:
                raise UsageError(f"{flag(name)} has no effect without --amateur.")


def _check_beams(keywords: Mapping[str, Any]) -> None:
    names = ("num_beams", "num_return_sequences", *BEAM_ONLY)
    options = {name: keywords[name] for name in names if name in keywords}
    if ("num_beam_groups" in options) != ("diversity_penalty" in options):
        # The model's config may hold the other of the two.
        options.pop("num_beam_groups", None)
        options.pop("diversity_penalty", None)
    with usage():
        BeamOptions(**options)


def _refuse_idle_stages(
    arguments: argparse.Namespace, fields: Mapping[str, Any], keywords: Mapping[str, Any]
) -> None:
    """Refuse the flag of a sampling stage, in a call that does not sample."""
    fields = dict(fields)
    is_run = "output" in arguments
    if is_run and fields.get("top_k") == OLD_DEFAULT_TOP_K:
        del fields["top_k"]  # the run tells whether it acts, since it may be a default there
    idle = stage_keyword(fields)
    if idle is None:
        return
    if idle == "order" and arguments.stage:
        idle = "stage"

    if arguments.do_sample is False:
        cause = "--no-do-sample. Drop one"
    elif keywords.keys() & {"num_beam_groups", "force_words", "force_words_ids"}:
        cause = "this kind of beam search. Drop it"
    elif getattr(arguments, "num_beams", None) is not None:
        cause = "--num-beams. Drop it, or add --do-sample"
    else:
        cause = "the num_beams of --config. Drop it, or add --do-sample"
    raise UsageError(f"{flag(idle)} has no effect with {cause}.")


def load(arguments: argparse.Namespace, **recorded: Any) -> "TextModel":
    """Return the model and its tokenizer. This is slow: check all other arguments first.

    `recorded` are options of loading from a run's record, which override the flags.
    """
    if sys.stderr.isatty():  # a script reads the seed or an error there
        print(harmless(f"loading {arguments.model} ..."), file=sys.stderr, flush=True)

    from pydecode.evaluate._named_models import load_named_model
    from pydecode.hf._model import loading
    from pydecode.hf._text.calls import TextModel

    if not sys.stderr.isatty():
        loading.silence_progress_bars()
    options = {name: getattr(arguments, name, None) for name in (*LOADING, *CONTRASTIVE)}
    model, tokenizer = load_named_model(arguments.model, **options | recorded)
    draft = loading.load_draft(_flags.draft_given(arguments), tokenizer, options)
    return TextModel(
        model, tokenizer, arguments.runner, draft=draft, seed=short_seed(), forgiving=True
    )


def request(
    arguments: argparse.Namespace, keywords: Mapping[str, Any]
) -> tuple["TextModel", Callable[..., Request]]:
    """Load the model. Return it, and what makes the request of ``--prompt`` with any changes."""
    options = laid_over(keywords, _flags.options_given(arguments, Topic.CHAT))
    with usage():
        check_chat(options)
    for_chat = {name: options.pop(name, None) for name in CHAT}
    prompt = _read_prompt(arguments.prompt)
    text_model = load(arguments)

    from pydecode.hf._text.prompts import PromptEncoder

    try:
        encoder = PromptEncoder.as_trained(
            text_model.tokenizer,
            for_chat["chat"],
            for_chat["chat_template_kwargs"],
            for_chat["system"],
            text_model.context,
        )
    except ValueError:
        raise UsageError(
            f"{arguments.model} has no chat template. Leave out --chat, --system and "
            "--chat-template-kwargs, and the keys of --config that are for a template."
        ) from None
    encoded = encoder.encode(prompt)

    def make_request(**changes: Any) -> Request:
        [resolved] = text_model.requests([encoded], **without_max_length(options) | changes)
        return within_max_length(resolved, options)

    return text_model, make_request


def _read_prompt(text: str) -> str:
    if text == "-":
        # Room for a byte order mark, a CRLF, and one character that shows that it is too long.
        text = sys.stdin.read(MAX_CHARACTERS + 4)
        # echo and editors end a text with a line break, which would change its continuation.
        text = text.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not valid text. Save or type it as UTF-8.") from None
    with usage():
        check_text("the prompt", text)
    return text
