"""The stored format: a JSONL file of records that only grows, and beside it the run's record."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pydecode._engine.request import Request
from pydecode._engine.resolve import resolve
from pydecode._engine.runner import read_prompts
from pydecode._engine.thinking import THINK, Thinking
from pydecode._inputs import json_files
from pydecode._inputs.call_options import READERS
from pydecode._inputs.json_files import FilePath
from pydecode._inputs.per_row import token_rows
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode._rows.user_stages import Function, name_of
from pydecode.config import SamplingConfig
from pydecode.evaluate._prompts.fields import listed
from pydecode.evaluate._records import fingerprints as _fingerprints
from pydecode.evaluate._records import sweeps as _sweeps

FORMAT_VERSION = 1
Record = dict[str, Any]
CUT_OFF = ("length", "context")  # the finish reasons of a text that hit a limit
_KEYS = {"id": str | int, "config": str, "sample": int, "digest": str, "error": str | None}
_RANGES = re.compile(r"(\d{1,12}(-\d{1,12})?(,|$))*+")
_RECORD_START = b'{"id": '
# A longer line is read on only if it begins as a record does.
_PLAUSIBLE_BYTES = 2**26
_RUN_BYTES = 2**27  # it holds every config
_NOT_FINITE = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
# JSON allows these inside a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def run_path(output: FilePath) -> Path:
    """Return where the run's record of an output file is."""
    path = Path(output)
    return path.with_name(f"{path.name}.run.json")


def read_run(output: FilePath) -> Record:
    """Return the run's record of an output file, less its format version."""
    path = run_path(output)
    if not path.exists():
        raise FileNotFoundError(
            f"{output} has no {path.name} beside it, so it is not known to be a run's output. "
            "Put that file back, or name another output."
        )
    run = json_files.without_version(json_files.read(path, _RUN_BYTES), FORMAT_VERSION, str(path))
    kinds = {"seed": int, "model": dict, "configs": dict, "environments": list}
    for key, kind in kinds.items():
        if not isinstance(run.get(key), kind):
            raise ValueError(f"{path} is damaged: {key} is {show(run.get(key))}.")
    if not (isinstance(indices := run.get("indices", ""), str) and _RANGES.fullmatch(indices)):
        raise ValueError(f"{path} is damaged: indices is {show(indices)}.")
    totals = run.get("totals", {})
    if not (isinstance(totals, dict) and all(isinstance(one, int) for one in totals.values())):
        raise ValueError(f"{path} is damaged: totals is {show(totals)}.")
    return run


def as_ranges(numbers: Iterable[int]) -> str:
    """Spell the `indices` of a run's record, like "3,0-2"."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in ranges)


def read_ranges(text: str) -> list[range]:
    """Undo `as_ranges`."""
    ends = (part.split("-") for part in text.split(",") if part)
    return [range(int(both[0]), int(both[-1]) + 1) for both in ends]


def config_named(name: str | None, names: Sequence[str], output: FilePath) -> str:
    """Return a config's name, whose swept values may come in any order, or the only one's."""
    known = _sweeps.known_as([name], names)[name] if isinstance(name, str) else None
    if known in names or (name is None and len(names) == 1):
        return names[0] if known is None else known
    fault = " (config, or --config-name)" if name is None else f", not {show(name)}"
    raise ValueError(f"{output} has the configs {listed(names)}: name one{fault}.")


def reply_of(record: Record, run: Record | None = None) -> str | None:
    """Return what a record says apart from its thinking, or None if it says nothing else.

    Release 0.1 stored only the text, so that is split here, by what its `run` tells of the prompt.
    """
    if "reply" in record or record.get("text") is None:
        return record.get("reply")
    is_open = record.get("finish_reason") in CUT_OFF and _opens_thinking(run or {}, record)
    thinking = Thinking(own=(THINK,), opened=THINK if is_open else None)
    return thinking.parts(record["text"].encode(errors="replace")).reply


def _opens_thinking(run: Record, record: Record) -> bool:
    """Say whether a run's chat template ended this record's prompt inside ``<think>``."""
    options = {**(run.get("chat_template_kwargs") or {}), **(record.get("metadata") or {})}
    is_chat = run.get("chat") or not isinstance(record.get("prompt"), str)
    if not is_chat or options.get("enable_thinking") is False or options.get("thinking") is False:
        return False
    template = str(options.get("chat_template") or run.get("chat_template"))
    generation_prompt = template.rpartition("add_generation_prompt")[2]
    return generation_prompt.count(THINK.start) > generation_prompt.count(THINK.end)


def _given_stage(stored: Any, functions: Sequence[Function]) -> Any:
    """Find a stored stage among the functions that the caller has. A record loads no code."""
    if not isinstance(stored, dict):
        return stored
    name = stored.get("function")
    for function in functions:
        source, rest = _fingerprints.of_code(function)
        if source == stored.get("source") and rest == stored.get("rest", rest):
            return function
    if any(name_of(function) == name for function in functions):
        raise ValueError(f"the stage {show(name)} was edited since the run. Give it as it was.")
    raise ValueError(
        f"this record was made with your function {show(name)}. Name its file: --stage FILE:NAME."
    )


def encode(record: Record) -> bytes:
    """Return a record as one line of strict JSON."""
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        finite = json.loads(json.dumps(record), parse_constant=_NOT_FINITE.get)
        text = json.dumps(finite, ensure_ascii=False)
    return f"{text.translate(_LINE_BREAKS)}\n".encode()


def read_records(file: BinaryIO, *, unended: bool = False) -> Iterator[tuple[Record, int]]:
    """Yield each record and the offset of its end. A last line that was cut short is none.

    Nor is one that lacks only its line break, unless those that are `unended` count.
    """
    end = 0
    for number, line in enumerate(iter(lambda: file.readline(_PLAUSIBLE_BYTES), b""), 1):
        if line.startswith(_RECORD_START) and not line.endswith(b"\n"):
            line += file.readline()  # noqa: PLW2901
        end += len(line)
        if not line.strip() or _was_cut_short(line):
            continue
        if (record := _record(line)) is None:
            raise ValueError(
                f"{file.name}: line {number} is not a record. Delete the line, and the run will "
                "make what is missing."
            )
        if unended or line.endswith(b"\n"):
            yield record, end


def _record(line: bytes) -> Record | None:
    try:
        record: Record = json.loads(line)
        return record if all(isinstance(record[key], kind) for key, kind in _KEYS.items()) else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _was_cut_short(line: bytes) -> bool:
    """After a crash, a file may also end in zeros."""
    written = line.rstrip(b"\0")
    if line.endswith(b"\n") or not _RECORD_START.startswith(written[: len(_RECORD_START)]):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


@dataclasses.dataclass(frozen=True)
class Replay:
    """What it takes to redo step k of a record.

    The model reads ``prompt_ids + generated[:k]``. `stream` is the sample's own, and `config` has
    every setting resolved. With `num_beams` above 1 the tokens came from a search, not a draw.
    `methods` holds the other options of the call, and `contrastive` the options of loading.
    """

    model: str
    revision: str | None
    dtype: str | None  # None for a model of the user's own
    prompt_ids: list[int]
    generated: list[int]
    config: SamplingConfig
    seed: int
    stream: int
    max_new_tokens: int
    num_beams: int
    decoder_start_token_id: int | None = None
    encoder_no_repeat_ngram_size: int = 0
    methods: Record = dataclasses.field(default_factory=dict)
    contrastive: Record = dataclasses.field(default_factory=dict)
    is_distinct: bool = False  # it is one of several samples without replacement

    def request(self, runner: Any, tokenizer: Any = None) -> Request:
        """Return the request that drew the sample."""
        starts = None if (start := self.decoder_start_token_id) is None else np.array([start])
        prompts = read_prompts(runner, token_rows("prompt_tokens", [self.prompt_ids]), starts)
        numbers: Record = {
            "seed": self.seed,
            "stream": self.stream,
            "max_new_tokens": self.max_new_tokens,
        }
        [request] = resolve(prompts, self.config, tokenizer=tokenizer, **numbers | self.methods)
        size = self.encoder_no_repeat_ngram_size
        return dataclasses.replace(request, encoder_no_repeat_ngram_size=size)


def replay(
    output_path: FilePath,
    record_id: str | int,
    sample: int = 0,
    config: str | None = None,
    stages: Sequence[Function] = (),
) -> Replay:
    """Find a record by its id, its sample and, if the run has several, its config's name."""
    with Path(output_path).open("rb") as file:
        run = read_run(output_path)
        key = str(record_id), config_named(config, list(run["configs"]), output_path), sample
        same = (r for r, _ in read_records(file) if (str(r["id"]), r["config"], r["sample"]) == key)
        record = next(same, None)
    if record is None:
        raise ValueError(f"{output_path} has no sample {sample} with the id {str(record_id)!r}.")
    if record["error"] is not None:
        raise ValueError(f"the prompt {record['id']!r} failed, so has no steps: {record['error']}")
    stored = run["configs"][record["config"]] | record["settings"]
    order = stored.get("order") and [_given_stage(one, stages) for one in stored["order"]]
    for unused in (stage for stage in stages if stage not in (order or ())):
        raise ValueError(f"this record was made without the stage {name_of(unused)!r}. Drop it.")
    methods = {name: stored.get(name) for name in READERS}
    methods |= {"negative_prompt": record.get("negative_prompt_tokens"), "replacement": None}
    # Only a prompt that continues its own text is healed.
    methods["token_healing"] = record.get("healed")
    model = run["model"]
    contrastive = {name: value for name, value in model.items() if name.startswith("contrastive")}
    if contrastive:
        contrastive |= {"amateur": model["amateur"]["name"]}
        contrastive |= {"amateur_revision": model["amateur"]["revision"]}
    return Replay(
        model=run["model"]["name"],
        revision=run["model"]["revision"],
        dtype=run["model"]["dtype"],
        prompt_ids=record["prompt_tokens"],
        generated=record["tokens"],
        config=SamplingConfig.from_dict(
            {name: stored.get(name) for name in FIELDS} | {"order": order}
        ),
        seed=stored.get("seed", run["seed"]),
        stream=int(record["stream"], 16),
        max_new_tokens=stored["max_new_tokens"],
        num_beams=stored["num_beams"],
        decoder_start_token_id=stored.get("decoder_start_token_id"),
        encoder_no_repeat_ngram_size=stored.get("encoder_no_repeat_ngram_size", 0),
        methods=methods,
        contrastive=contrastive,
        is_distinct=stored.get("replacement") is False and stored["num_return_sequences"] > 1,
    )
