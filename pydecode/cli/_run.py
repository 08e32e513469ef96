"""``pydecode run``."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CONFIGS
from pydecode._rows.settings import FIELDS, KINDS
from pydecode.cli import _arguments, _flags
from pydecode.cli._flags import UsageError, usage
from pydecode.dialects._dialect import read_word
from pydecode.evaluate._prompts.fields import field_name
from pydecode.evaluate._prompts.files import FORMATS, Layout
from pydecode.evaluate._prompts.shapes import Shape
from pydecode.evaluate._records.sweeps import DEFAULT_CONFIG
from pydecode.evaluate._running.spec import CONTRASTIVE, LOADING, named_configs
from pydecode.evaluate.running import run as run_prompts

HELP = "Run a file of prompts into a file of records. The same command resumes it."
EXAMPLE = """\
pydecode run test.jsonl.gz --model NAME --template 'Q: {question} A:' --output out.jsonl \\
    --sweep temperature=0.7,1.5 --sweep min_p=0,0.1 --num-return-sequences 8"""
_PASSED_ON = (
    *("batch_size", "chat", "system", "chat_template_kwargs", "logprobs", "top_logprobs"),
    *("prompt_format", "columns", "prompt_array", "prompt_field", "template"),
    *("ray_address", "workers", "progress", *LOADING),
    *("runner", "cache_mib", "draft", "kept_tokens", *CONTRASTIVE),
)
_TEXTS = ("stop", "regex", "negative_prompt", *_flags.THINKING_MARKERS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    _flags.add_model(parser)
    prompts = parser.add_argument_group("prompts")
    add = prompts.add_argument
    add("prompts", metavar="PROMPTS", help="a JSON, CSV or text file, gzipped or not; or Parquet")
    add("--prompt-format", choices=FORMATS, help="default: as the file's name says")
    add("--columns", metavar="A,B", help="the columns of a CSV or TSV file that has no header")
    what = "the key of the rows, in a JSON object with several arrays"
    add("--prompt-array", metavar="NAME", help=what)
    add = prompts.add_mutually_exclusive_group().add_argument
    add("--prompt-field", metavar="NAME", help="the key or column of prompts; a dot leads into it")
    what = "build each prompt from its row's fields, like 'Q: {question} A:'"
    add("--template", metavar="TEXT", help=what)
    _flags.add_chat(prompts)

    add = parser.add_argument_group("records").add_argument
    add("--output", required=True, metavar="FILE", help="JSONL; the settings go in FILE.run.json")
    add("--logprobs", choices=KINDS, default="raw", help="default: the model's, raw")
    add("--top-logprobs", type=_flags.count, default=0, metavar="N", help="the N best a step")
    add("--kept-tokens", action="store_true", help="the ids that could be drawn at each step")
    add("--progress", action=_flags.ON_OR_OFF, help="default: in a terminal")

    _flags.add_draft(work := parser.add_argument_group("work"))
    add = work.add_argument
    add("--batch-size", type=_flags.count, default=32, metavar="N", help="rows (default: 32)")
    what = "memory for keys and values (default: a quarter of the machine's)"
    add("--cache-mib", type=_flags.count, metavar="N", help=what)
    add("--ray-address", metavar="ADDRESS", help="run on this Ray cluster; 'local' starts one")
    add("--workers", type=_flags.count, metavar="N", help="default: one a node, or one a GPU")

    generation = parser.add_argument_group("generation")
    what = "run at each of these values of a flag; several make a grid"
    generation.add_argument("--sweep", action="append", metavar="NAME=A,B", help=what)
    _flags.add_call(generation, several=True)
    _flags.add_methods(parser)
    _flags.add_beams(parser)
    _flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    """Run the prompts, and fail at the end if any of them did."""
    configs = _configs(arguments)
    if arguments.workers is not None and arguments.ray_address is None:
        raise UsageError("--workers needs --ray-address too. For this machine, that is 'local'.")
    options = {name: getattr(arguments, name) for name in _PASSED_ON}
    options |= {"sweep": _sweep(arguments), "seed": arguments.seed, "verbose": True}
    with usage():
        named_configs(configs, {}, options["sweep"])
        Shape(arguments.prompt_field, arguments.template)
        Layout.checked(arguments.prompt_format, arguments.columns, arguments.prompt_array)
    if arguments.template is not None:
        options["template"] = _template(arguments.template)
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


def _sweep(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    """Return the values of each ``--sweep``, read as the flag of its name reads one."""
    sweep: dict[str, list[Any]] = {}
    for text in arguments.sweep or ():
        key, _, listed = text.partition("=")
        name = field_name(key.lstrip("-"))
        if not (name and listed.strip()):
            raise UsageError(f"--sweep must be like temperature=0.7,1.5, got {text!r}.")
        if name in (*_PASSED_ON, "model", "config", "preset", "stage"):
            fix = (
                "Repeat the flag" if name in ("config", "preset") else "Give each value its own run"
            )
            raise UsageError(f"--sweep: {name} is no setting of a config. {fix}.")
        if name in sweep or getattr(arguments, name, None) is not None:
            raise UsageError(f"--sweep: {name} is given twice. List all its values in one --sweep.")
        with usage(f"--sweep {name}: "):
            sweep[name] = [_swept_value(name, value) for value in _values(listed)]
    return sweep


def _values(listed: str) -> list[Any]:
    """Split at the commas that are outside JSON's quotes and brackets."""
    if listed.lstrip().startswith(('"', "[", "{")):
        return list(json_files.parse(f"[{listed}]"))
    if not all(values := [value.strip() for value in listed.split(",")]):
        raise ValueError("a value is empty. Put one between each two commas.")
    return values


def _swept_value(name: str, value: Any) -> Any:
    if name in FIELDS:
        return FIELDS[name].parse(value if isinstance(value, str) else json.dumps(value))
    if name in _TEXTS or not isinstance(value, str):
        return value
    return None if value.lower() == "none" else read_word(value)


def _configs(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return each config with its own call, named after its file or preset."""
    sources = [(Path(path).stem, path, None) for path in arguments.config or ()]
    sources += [(name, None, name) for name in arguments.preset or ()]
    if len(sources) > MAX_CONFIGS:
        raise UsageError(f"a run can have at most {MAX_CONFIGS} configs. Split it into several.")
    configs = {}
    for name, path, preset in sources or [(DEFAULT_CONFIG, None, None)]:
        if name in configs:
            raise UsageError(f"two configs are named {name!r}. Drop one, or rename its file.")
        configs[name] = _arguments.call(arguments, path, preset)
    return configs
