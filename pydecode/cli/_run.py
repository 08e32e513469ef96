"""``pydecode run``."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from pydecode._inputs import json_files
from pydecode._inputs.call_options import OPTIONS
from pydecode._inputs.fields import read_word
from pydecode._inputs.limits import MAX_CONFIGS
from pydecode._inputs.option_kinds import Topic
from pydecode._rows.settings import FIELDS
from pydecode.cli import _arguments, _flags, _stages
from pydecode.cli._parser import UsageError, usage
from pydecode.evaluate._prompts.fields import field_name
from pydecode.evaluate._prompts.files import FORMATS, FileLayout
from pydecode.evaluate._prompts.shapes import PromptFinder
from pydecode.evaluate._records.sweeps import DEFAULT_CONFIG
from pydecode.evaluate._running.spec import CONTRASTIVE, LOADING, CommandDraft, named_configs
from pydecode.evaluate.running import run as run_prompts

HELP = "Run a file of prompts into a file of records. The same command resumes it."
EXAMPLE = """\
pydecode run test.jsonl.gz --model NAME --template 'Q: {question} A:' --output out.jsonl \\
    --sweep temperature=0.7,1.5 --sweep min_p=0,0.1 --num-return-sequences 8"""
# The flags that are for the whole run, and go to `pydecode.evaluate.run` as they are.
_PASSED_ON = (
    *_flags.flagged_options(Topic.CHAT, Topic.REPORT),
    *("prompt_format", "columns", "prompt_array", "prompt_field", "template"),
    *("batch_size", "runner", "cache_mib", "ray_address", "workers", "progress"),
    *LOADING,
    *CONTRASTIVE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    _flags.add_model(parser)
    _add_prompts(parser.add_argument_group("prompts"))

    records = parser.add_argument_group("records")
    records.add_argument(
        "--output", required=True, metavar="FILE", help="JSONL; the settings go in FILE.run.json"
    )
    _flags.add_options(records, Topic.REPORT)
    records.add_argument("--progress", action=_flags.ON_OR_OFF, help="default: in a terminal")

    _add_work(parser.add_argument_group("work"))

    generation = parser.add_argument_group("generation")
    generation.add_argument(
        "--program",
        type=_stages.load_program,
        metavar="FILE:NAME",
        help="run this Python function, f(row, lm), for each sample; it calls the model",
    )
    generation.add_argument(
        "--sweep",
        action="append",
        metavar="NAME=A,B",
        help="run at each of these values of a flag; several make a grid",
    )
    _flags.add_call(generation, several=True)
    _flags.add_methods(parser)
    _flags.add_beams(parser)
    _flags.add_settings(parser)


def _add_prompts(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "prompts", metavar="PROMPTS", help="a JSON, CSV or text file, gzipped or not; or Parquet"
    )
    group.add_argument("--prompt-format", choices=FORMATS, help="default: as the file's name says")
    group.add_argument(
        "--columns", metavar="A,B", help="the columns of a CSV or TSV file that has no header"
    )
    group.add_argument(
        "--prompt-array",
        metavar="NAME",
        help="the key of the rows, in a JSON object with several arrays",
    )
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--prompt-field", metavar="NAME", help="the key or column of prompts; a dot leads into it"
    )
    source.add_argument(
        "--template",
        metavar="TEXT",
        help="build each prompt from its row's fields, like 'Q: {question} A:'",
    )
    _flags.add_chat(group)


def _add_work(group: argparse._ArgumentGroup) -> None:
    _flags.add_draft(group)
    group.add_argument(
        "--batch-size", type=_flags.count, default=32, metavar="N", help="rows (default: 32)"
    )
    group.add_argument(
        "--cache-mib",
        type=_flags.count,
        metavar="N",
        help="memory for keys and values (default: a quarter of the machine's)",
    )
    group.add_argument(
        "--ray-address", metavar="ADDRESS", help="run on this Ray cluster; 'local' starts one"
    )
    group.add_argument(
        "--workers", type=_flags.count, metavar="N", help="default: one a node, or one a GPU"
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the prompts, and fail at the end if any of them did."""
    configs = _configs(arguments)
    if arguments.workers is not None and arguments.ray_address is None:
        raise UsageError("--workers needs --ray-address too. For this machine, that is 'local'.")
    sweep = _sweep(arguments)
    program = {} if arguments.program is None else {"program": arguments.program}
    # The run checks these too, but then they would not count as a wrong command line.
    with usage():
        named_configs(configs, program, sweep)
        PromptFinder(arguments.prompt_field, arguments.template)
        FileLayout.checked(arguments.prompt_format, arguments.columns, arguments.prompt_array)

    options = {name: getattr(arguments, name) for name in _PASSED_ON}
    options |= {"sweep": sweep, "seed": arguments.seed, "verbose": True, **program}
    if arguments.template is not None:
        options["template"] = _template(arguments.template)
    options["draft"] = _flags.draft_given(arguments)
    if arguments.draft is None:
        options["draft"] = CommandDraft.WHERE_IT_PAYS
    if arguments.progress is None:
        options["progress"] = sys.stderr.isatty()
    try:
        summary = run_prompts(
            arguments.prompts, arguments.model, arguments.output, configs, **options
        )
    except KeyboardInterrupt:
        print("Finished records are kept: the same command goes on from there.", file=sys.stderr)
        raise
    if summary.failed:
        raise ValueError(
            f"{summary.failed} of {summary.records} records hold an error. The first is of "
            f"{summary.first_error}"
        )


def _template(text: str) -> str:
    r"""Refuse a ``\n`` that may be meant as a line break or as LaTeX. Doubled, it is the latter."""
    if "\n" in text:  # whoever typed one knows how to
        return text
    if re.search(r"(?<!\\)\\n", text):
        raise UsageError(
            "\\n in --template is no line break. For one, in bash, quote it as $'...\\n...'. For "
            "a backslash and an n, as in LaTeX, write \\\\n."
        )
    return text.replace("\\\\n", "\\n")


def _sweep(arguments: argparse.Namespace) -> dict[str, list[object]]:
    """Return the values of each ``--sweep``, read as the flag of its name reads one."""
    sweep: dict[str, list[object]] = {}
    for text in arguments.sweep or ():
        key, _, listed = text.partition("=")
        name = field_name(key.lstrip("-"))
        if not (name and listed.strip()):
            raise UsageError(f"--sweep must be like temperature=0.7,1.5, got {text!r}.")
        if name in ("config", "preset"):
            raise UsageError(f"--sweep: {name} is no setting of a config. Repeat the flag.")
        if name in (*_PASSED_ON, "model", "stage"):
            raise UsageError(
                f"--sweep: {name} is no setting of a config. Give each value its own run."
            )
        if name in sweep or getattr(arguments, name, None) is not None:
            raise UsageError(f"--sweep: {name} is given twice. List all its values in one --sweep.")
        with usage(f"--sweep {name}: "):
            sweep[name] = [_swept_value(name, value) for value in _split_values(listed)]
    return sweep


def _split_values(listed: str) -> list[object]:
    """Split at the commas that are outside JSON's quotes and brackets."""
    if listed.lstrip().startswith(('"', "[", "{")):
        return list(json_files.parse(f"[{listed}]"))
    values: list[object] = [value.strip() for value in listed.split(",")]
    if not all(values):
        raise ValueError("a value is empty. Put one between each two commas.")
    return values


def _swept_value(name: str, value: object) -> object:
    if name == "program":
        return _swept_program(str(value))
    if name in FIELDS:
        return FIELDS[name].parse(value if isinstance(value, str) else json.dumps(value))
    stays_text = name in OPTIONS and OPTIONS[name].is_text
    if stays_text or not isinstance(value, str):
        return value
    return None if value.lower() == "none" else read_word(value)


def _swept_program(text: str) -> object:
    """Load ``FILE:NAME``. With "none", the config answers each row's prompt."""
    if text.lower() == "none":
        return None
    try:
        return _stages.load_program(text)
    except argparse.ArgumentTypeError as error:
        raise ValueError(str(error)) from error


class _ConfigSource(NamedTuple):
    """What a config of the run starts from: a file, a preset, or else the model's settings."""

    name: str
    path: str | None = None
    preset: str | None = None


def _configs(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return the keywords of each config, which is named after its file or preset."""
    sources = [_ConfigSource(Path(path).stem, path=path) for path in arguments.config or ()]
    sources += [_ConfigSource(preset, preset=preset) for preset in arguments.preset or ()]
    if len(sources) > MAX_CONFIGS:
        raise UsageError(f"a run can have at most {MAX_CONFIGS} configs. Split it into several.")
    configs = {}
    for source in sources or [_ConfigSource(DEFAULT_CONFIG)]:
        if source.name in configs:
            raise UsageError(
                f"two configs are named {source.name!r}. Drop one, or rename its file."
            )
        configs[source.name] = _arguments.call(arguments, source.path, source.preset)
    return configs
