"""The stored format: a JSONL file of records, and beside it the record of the run."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pydecode._engine.request import Request
from pydecode._engine.resolve import resolve
from pydecode._engine.runner import read_prompts
from pydecode._inputs import json_files
from pydecode._inputs.json_files import FilePath
from pydecode._inputs.per_row import token_rows
from pydecode._inputs.scalars import show
from pydecode.config import SamplingConfig

FORMAT_VERSION = 1
Record = dict[str, Any]
_KEYS = {"id": str | int, "config": str, "sample": int, "digest": str, "error": str | None}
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
    run = json_files.without_version(json_files.read(path), FORMAT_VERSION, str(path))
    kinds = {"seed": int, "model": dict, "configs": dict, "environments": list}
    for key, kind in kinds.items():
        if not isinstance(run.get(key), kind):
            raise ValueError(f"{path} is damaged: {key} is {show(run.get(key))}.")
    return run


def write_run(output: FilePath, run: Mapping[str, Any]) -> None:
    """Store the run's record, whole or not at all."""
    json_files.write(run_path(output), {"format_version": FORMAT_VERSION, **run})


def encode(record: Record) -> bytes:
    """Return a record as one line of strict JSON."""
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(record), ensure_ascii=False, allow_nan=False)
    return f"{text.translate(_LINE_BREAKS)}\n".encode()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def read_records(file: BinaryIO) -> Iterator[tuple[Record, int]]:
    """Yield each record and the offset of its end. A last line that was cut short is none."""
    end = 0
    for number, line in enumerate(file, 1):
        end += len(line)
        if not line.endswith(b"\n") or not line.strip():
            continue
        try:
            record = json.loads(line)
            whole = all(isinstance(record[key], kind) for key, kind in _KEYS.items())
        except (ValueError, LookupError, TypeError, RecursionError):
            whole = False
        if not whole:
            raise ValueError(
                f"{file.name}: line {number} is not a record. Delete the line, and the run will "
                "make what is missing."
            )
        yield record, end


@dataclasses.dataclass(frozen=True)
class Replay:
    """What it takes to redo step k of a record.

    The model reads ``prompt_ids + generated[:k]``. `stream` is the sample's own, and `config` has
    every setting resolved. With `num_beams` above 1 the tokens came from a search, not a draw.
    """

    model: str
    revision: str | None
    dtype: str
    prompt_ids: list[int]
    generated: list[int]
    config: SamplingConfig
    seed: int
    stream: int
    max_new_tokens: int
    num_beams: int

    def request(self, runner: Any) -> Request:
        """Return the request that drew the sample."""
        prompts = read_prompts(runner, token_rows("prompt_tokens", [self.prompt_ids]))
        numbers: Any = {
            "seed": self.seed,
            "stream": self.stream,
            "max_new_tokens": self.max_new_tokens,
        }
        return resolve(prompts, self.config, **numbers)[0]


def replay(
    output_path: FilePath, record_id: str | int, sample: int = 0, config: str | None = None
) -> Replay:
    """Find a record by its id, its sample and, if the run has several, its config's name."""
    with Path(output_path).open("rb") as file:
        run = read_run(output_path)
        names = list(run["configs"])
        if config is None and len(names) == 1:
            config = names[0]
        if config not in names:
            raise ValueError(f"{output_path} has the configs {names}: name one, not {config!r}.")
        wanted = str(record_id), config, sample
        for record, _ in read_records(file):
            if (str(record["id"]), record["config"], record["sample"]) == wanted:
                return _replay(run, record)
    raise ValueError(f"{output_path} has no sample {sample} with the id {str(record_id)!r}.")


def _replay(run: Record, record: Record) -> Replay:
    if record["error"] is not None:
        raise ValueError(f"the prompt {record['id']!r} failed, so has no steps: {record['error']}")
    stored = run["configs"][record["config"]] | record["settings"]
    settings = {field.name: stored.get(field.name) for field in dataclasses.fields(SamplingConfig)}
    return Replay(
        model=run["model"]["name"],
        revision=run["model"]["revision"],
        dtype=run["model"]["dtype"],
        prompt_ids=record["prompt_tokens"],
        generated=record["tokens"],
        config=SamplingConfig.from_dict(settings),
        seed=stored.get("seed", run["seed"]),
        stream=int(record["stream"], 16),
        max_new_tokens=stored["max_new_tokens"],
        num_beams=stored["num_beams"],
    )
