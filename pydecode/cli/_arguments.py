"""From parsed flags to the library's keywords. All that needs no model is checked first."""

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydecode._engine.constraints.grammar import check_grammar
from pydecode._engine.request import Request
from pydecode._engine.resolve import Defaults
from pydecode._engine.total_length import within
from pydecode._inputs.call_options import CHAT, READERS, laid_over
from pydecode._inputs.limits import MAX_CHARACTERS, check_text
from pydecode._rows.beam_options import BEAM_ONLY, BeamOptions
from pydecode._rows.settings import FIELDS, stage_keyword
from pydecode._rows.streams import short_seed
from pydecode.cli import _config_file, _stages
from pydecode.cli._flags import EARLY_STOPPING, THINKING_MARKERS, UsageError, flag, usage
from pydecode.cli._terminal import harmless
from pydecode.config import SamplingConfig
from pydecode.evaluate._running.spec import CONTRASTIVE, LOADING, check_chat
from pydecode.evaluate._running.upgrade import OLD_DEFAULT_TOP_K

if TYPE_CHECKING:
    from pydecode.hf._text.calls import TextModel

_SEARCH = ("num_beams", "num_return_sequences", *BEAM_ONLY)
_CALL = (
    *("max_new_tokens", "stop", "seed", "do_sample", "force_words", "decoder_start_token_id"),
    *(*THINKING_MARKERS, *_SEARCH, *READERS),
)


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `SamplingConfig` that the flags give."""
    given = {}
    for name in filter(arguments.__contains__, FIELDS):
        with usage(f"{flag(name)}: "):
            spec, text = FIELDS[name], str(getattr(arguments, name))
            if (
                name == "order"
                and arguments.stage
                and isinstance(names := spec.from_json(text), list)
            ):
                given[name] = spec.clean(_stages.placed(names, arguments.stage))
            else:
                given[name] = spec.parse(text)
    with usage():
        SamplingConfig(**given)
    return given


def call(arguments: argparse.Namespace, path: str | None, preset: str | None) -> dict[str, Any]:
    """Return the keywords of `complete`: the flags, laid over a file of settings or a preset."""
    if arguments.dialect is not None and not arguments.config:
        raise UsageError("--dialect says how to read --config, so it needs that too.")
    if arguments.model_defaults and arguments.dialect not in ("vllm", "llama.cpp"):
        raise UsageError("--model-defaults needs --config, and --dialect vllm or llama.cpp.")
    for_chat = arguments.system is not None or arguments.chat_template_kwargs is not None
    if arguments.chat is False and for_chat:
        raise UsageError("--system and --chat-template-kwargs have no effect with --no-chat.")
    for name in CONTRASTIVE[1:] if arguments.amateur is None else ():
        if getattr(arguments, name) is not None:
            raise UsageError(f"{flag(name)} has no effect without --amateur.")
    given = settings(arguments)
    keywords: dict[str, Any] = {} if preset is None else {"config": SamplingConfig.preset(preset)}
    if path is not None:
        with usage("--config: "):
            keywords = _config_file.keywords_of(path, arguments)
            keywords["config"].replace(**given)
    flags = {name: v for name in _CALL if (v := getattr(arguments, name, None)) is not None}
    if "early_stopping" in flags:
        flags["early_stopping"] = EARLY_STOPPING[flags["early_stopping"]]
    keywords = laid_over(keywords, flags)
    with usage():
        check_grammar(keywords)
    if arguments.stage and given.get("order") is None:
        given["order"] = _stages.placed(
            getattr(keywords.get("config"), "order", None), arguments.stage
        )
    if keywords.get("num_beams", 1) != 1:
        _check_beams({name: keywords[name] for name in _SEARCH if name in keywords})
    stages = dict(given)
    if "output" in arguments and stages.get("top_k") == OLD_DEFAULT_TOP_K:
        del stages["top_k"]  # the run tells whether it acts, since it may be a default there
    if not Defaults().samples(None, keywords) and (idle := stage_keyword(stages)):
        source = "--num-beams" if "num_beams" in flags else "the num_beams of --config"
        cause = f"{source}. Drop it, or add --do-sample"
        if keywords.keys() & {"num_beam_groups", "force_words", "force_words_ids"}:
            cause = "this kind of beam search. Drop it"
        cause = "--no-do-sample. Drop one" if arguments.do_sample is False else cause
        idle = "stage" if idle == "order" and arguments.stage else idle
        raise UsageError(f"{flag(idle)} has no effect with {cause}.")
    return keywords | given


def _check_beams(options: dict[str, Any]) -> None:
    if ("num_beam_groups" in options) != ("diversity_penalty" in options):
        # The model's config may hold the other of the two.
        options.pop("num_beam_groups", None)
        options.pop("diversity_penalty", None)
    with usage():
        BeamOptions(**options)


def load(arguments: argparse.Namespace, **recorded: Any) -> "TextModel":
    """Return the model and its tokenizer. This is slow: check all other arguments first."""
    if sys.stderr.isatty():  # a script reads the seed or an error there
        print(harmless(f"loading {arguments.model} ..."), file=sys.stderr, flush=True)

    from pydecode.hf._model import loading
    from pydecode.hf._text.calls import TextModel

    if not sys.stderr.isatty():
        loading.silence_progress_bars()
    options = {name: getattr(arguments, name, None) for name in (*LOADING, *CONTRASTIVE)}
    parts = loading.load(arguments.model, **options | recorded)
    draft = loading.load_draft(getattr(arguments, "draft", None), parts[1], options)
    return TextModel(*parts, arguments.runner, draft=draft, seed=short_seed(), forgiving=True)


def request(
    arguments: argparse.Namespace, keywords: dict[str, Any]
) -> tuple["TextModel", Callable[..., Request]]:
    """Load the model. Return it, and what makes the request of ``--prompt`` with any changes."""
    flags = {name: value for name in CHAT if (value := getattr(arguments, name)) is not None}
    keywords = laid_over(keywords, flags)
    with usage():
        check_chat(keywords)
    chat, system, options = (keywords.pop(name, None) for name in CHAT)
    if max_length := keywords.pop("max_length", None):
        keywords["max_new_tokens"] = max_length
    prompt = _read_prompt(arguments.prompt)
    text = load(arguments)

    from pydecode.hf._text.prompts import Encoder

    try:
        encoder = Encoder.as_trained(text.tokenizer, chat, options, system, text.context)
    except ValueError:
        raise UsageError(
            f"{arguments.model} has no chat template. Leave out --chat, --system and "
            "--chat-template-kwargs, and the keys of --config that are for a template."
        ) from None
    encoded = [encoder.encode(prompt)]

    def make(**changes: Any) -> Request:
        [made] = text.requests(encoded, **keywords | changes)
        return within(made, max_length) if max_length else made

    return text, make


def _read_prompt(text: str) -> str:
    if text == "-":
        # echo and editors end a text with a line break, which would change its continuation.
        text = sys.stdin.read(MAX_CHARACTERS + 4)
        text = text.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not valid text. Save or type it as UTF-8.") from None
    with usage():
        check_text("the prompt", text)
    return text
