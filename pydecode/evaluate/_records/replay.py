"""Finding a stored record, and all that it takes to draw its tokens again."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pydecode._engine.request import Request
from pydecode._engine.resolve import resolve
from pydecode._inputs.call_options import METHODS
from pydecode._inputs.json_files import FilePath
from pydecode._inputs.per_row import token_rows
from pydecode._inputs.scalars import show
from pydecode._models import AnyModel, read_prompts
from pydecode._rows.settings import FIELDS
from pydecode._rows.user_stages import Function, name_of
from pydecode.config import SamplingConfig
from pydecode.evaluate._records import fingerprints
from pydecode.evaluate._records.config_names import config_named
from pydecode.evaluate._records.files import read_records, read_run
from pydecode.evaluate._records.schema import PromptId, Record, RunRecord, StoredConfig, StoredModel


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
    methods: dict[str, Any] = dataclasses.field(default_factory=dict)
    contrastive: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_distinct: bool = False  # it is one of several samples without replacement

    def request(self, model: AnyModel, tokenizer: object = None) -> Request:
        """Return the request that drew the sample."""
        decoder_starts = None
        if self.decoder_start_token_id is not None:
            decoder_starts = np.array([self.decoder_start_token_id])
        rows = token_rows("prompt_tokens", [self.prompt_ids])
        [request] = resolve(
            read_prompts(model, rows, decoder_starts),
            self.config,
            tokenizer=tokenizer,
            seed=self.seed,
            stream=self.stream,
            max_new_tokens=self.max_new_tokens,
            **self.methods,
        )
        return dataclasses.replace(
            request, encoder_no_repeat_ngram_size=self.encoder_no_repeat_ngram_size
        )


def replay(
    output_path: FilePath,
    record_id: PromptId,
    sample: int = 0,
    config: str | None = None,
    stages: Sequence[Function] = (),
) -> Replay:
    """Find a record by its id, its sample and, if the run has several, its config's name.

    A record loads no code, so the caller gives the user's functions that it was made with.
    """
    run, record = _find_record(output_path, str(record_id), sample, config)
    if record["error"] is not None:
        raise ValueError(f"the prompt {record['id']!r} failed, so has no steps: {record['error']}")
    if "calls" in record:
        raise ValueError(
            f"a program made the record of {record['id']!r}, so its text is no single generation "
            "to step through. Explain one of its prompts, which evaluate.call_prompts gives."
        )
    assert record["stream"] is not None  # only a record that failed has none
    settings = run["configs"][record["config"]] | record["settings"]
    model = run["model"]
    return Replay(
        model=model["name"],
        revision=model["revision"],
        dtype=model["dtype"],
        prompt_ids=record["prompt_tokens"],
        generated=record["tokens"],
        config=_sampling_config(settings, stages),
        seed=settings.get("seed", run["seed"]),
        stream=int(record["stream"], 16),
        max_new_tokens=settings["max_new_tokens"],
        num_beams=settings["num_beams"],
        decoder_start_token_id=settings.get("decoder_start_token_id"),
        encoder_no_repeat_ngram_size=settings.get("encoder_no_repeat_ngram_size", 0),
        methods=_method_options(settings, record),
        contrastive=_contrastive_options(model),
        is_distinct=settings.get("replacement") is False and settings["num_return_sequences"] > 1,
    )


def _find_record(
    output_path: FilePath, record_id: str, sample: int, config: str | None
) -> tuple[RunRecord, Record]:
    with Path(output_path).open("rb") as file:
        run = read_run(output_path)
        wanted = (record_id, config_named(config, list(run["configs"]), output_path), sample)
        for record, _ in read_records(file):
            if (str(record["id"]), record["config"], record["sample"]) == wanted:
                return run, record
    raise ValueError(f"{output_path} has no sample {sample} with the id {record_id!r}.")


def _sampling_config(settings: StoredConfig, functions: Sequence[Function]) -> SamplingConfig:
    """Return a stored config, with the user's functions back in their places in its order."""
    order = settings.get("order")
    if order:
        order = [
            _matching_function(stage, functions) if isinstance(stage, dict) else stage
            for stage in order
        ]
    unused = [function for function in functions if function not in (order or ())]
    if unused:
        raise ValueError(f"this record was made without the stage {name_of(unused[0])!r}. Drop it.")
    fields = {name: settings.get(name) for name in FIELDS}
    return SamplingConfig.from_dict(fields | {"order": order})


def _matching_function(stage: Mapping[str, object], functions: Sequence[Function]) -> Function:
    """Return the function that has a stored stage's fingerprint. Release 0.1 stored no `rest`."""
    for function in functions:
        source, rest = fingerprints.of_code(function)
        if source == stage.get("source") and rest == stage.get("rest", rest):
            return function
    name = stage.get("function")
    if any(name_of(function) == name for function in functions):
        raise ValueError(f"the stage {show(name)} was edited since the run. Give it as it was.")
    raise ValueError(
        f"this record was made with your function {show(name)}. Name its file: --stage FILE:NAME."
    )


def _method_options(settings: StoredConfig, record: Record) -> dict[str, Any]:
    """Return the options of the call that are no settings, as they acted on this one sample."""
    options = {name: settings.get(name) for name in METHODS}
    options["negative_prompt"] = record.get("negative_prompt_tokens")
    options["replacement"] = None
    options["token_healing"] = record.get("healed")  # only a prompt that continues its text is
    return options


def _contrastive_options(model: StoredModel) -> dict[str, Any]:
    """Return the options that load a contrast, or none for a single model."""
    options = {name: value for name, value in model.items() if name.startswith("contrastive")}
    if options:
        options["amateur"] = model["amateur"]["name"]
        options["amateur_revision"] = model["amateur"]["revision"]
    return options
