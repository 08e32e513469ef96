"""Running many prompts into a file that can be resumed."""

import contextlib
import dataclasses
import datetime
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydecode._display.wording import printable
from pydecode._inputs.scalars import boolean, integer
from pydecode._rows.streams import short_seed
from pydecode.config import SamplingConfig
from pydecode.evaluate._prompts.shapes import PromptFinder
from pydecode.evaluate._records import config_names, fingerprints
from pydecode.evaluate._records.schema import StoredModel
from pydecode.evaluate._running import upgrade
from pydecode.evaluate._running.driver import Driver
from pydecode.evaluate._running.ledger import Ledger
from pydecode.evaluate._running.output import Output
from pydecode.evaluate._running.spec import CONTRASTIVE, LOADING, RunSpec, named_configs
from pydecode.evaluate._running.stored_run import StoredRun
from pydecode.evaluate._running.tasks import Workers


@dataclasses.dataclass(frozen=True)
class RunSummary:
    """How a run went.

    Attributes
    ----------
    output : pathlib.Path
    seed : int
        The seed that was given, drawn, or read back from the run's record.
    records : int
        How many records the output holds.
    written : int
        How many of them this call wrote.
    failed : int
        How many of them hold an error in place of text.
    first_error : str or None
        The id and the message of the first such record.
    cut_off : int
        How many of them hit the length limit or the end of the context: a program's, in any call.
    tokens_per_second : float or None
        Of the records that this call wrote, once the model was loaded.
    """

    output: Path
    seed: int
    records: int
    written: int
    failed: int
    first_error: str | None
    cut_off: int = dataclasses.field(default=0, compare=False)
    tokens_per_second: float | None = dataclasses.field(default=None, compare=False)


def run(
    prompts: str | os.PathLike[str] | Iterable[Any],
    model: Any,
    output: str | os.PathLike[str],
    config: SamplingConfig | Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    tokenizer: Any = None,
    program: Callable[[dict[str, Any], Any], object] | None = None,
    batch_size: int = 32,
    runner: str | None = None,
    cache_mib: float | None = None,
    draft: Any = None,
    chat: bool | None = None,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    logprobs: str = "raw",
    top_logprobs: int = 0,
    kept_tokens: bool = False,
    prompt_format: str | None = None,
    prompt_field: str | None = None,
    template: str | None = None,
    columns: Sequence[str] | str | None = None,
    prompt_array: str | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    ray_address: str | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    verbose: bool | None = None,
    **options: Any,
) -> RunSummary:
    """Generate from every prompt under every config, and write one JSON line for each sample.

    The same call goes on from where an earlier one was stopped, and one with more prompts, configs
    or samples adds those. docs/evaluations.md describes the prompt files and the records.

    Parameters
    ----------
    prompts : path, an iterable or a table
        A JSON, CSV, text or Parquet file; texts, conversations, or dicts like a file's rows; or a
        ``datasets.Dataset``, a data frame or an Arrow table.
    model : str, path or a model
        A Hub name, a folder, or any model that `pydecode.hf.complete` takes, with `tokenizer`.
    output : path
        The records. The run's own record goes beside it, with ``.run.json`` added to the name.
    config : SamplingConfig, or a list or a dict by name of several, optional
        By default the model's own settings. One of several may also be a dict of `options`.
    tokenizer : transformers.PreTrainedTokenizerBase, optional
    program : function, optional
        ``program(row, lm)``, a ``def`` or an ``async def``, runs once for each sample and config.
        It gets the row's fields, which need hold no prompt, and calls ``lm.complete(prompt,
        **settings)`` and ``lm.score`` as often as it likes. It returns the record's text, or a
        dict with ``text`` and fields of its own. A config may have its own, and it can be swept.
    batch_size : int
        The most rows that run at once. Each sample or beam is a row.
    runner, cache_mib : optional
        As for `pydecode.hf.Model`.
    draft : "self", "lookup", a model or its name, optional
        As for `pydecode.generate`. It changes no record, so a run can resume with another.
    chat : bool, optional
        Send each text as a user's message. By default, if the model has a chat template.
    system : str, optional
        A system message for the conversations that have none.
    chat_template_kwargs : dict, optional
        Passed to ``apply_chat_template``.
    logprobs : {"raw", "processed", "both"}
        Record the model's own logprobs, or those of the distribution drawn from.
    top_logprobs : int
        Also record this many of the best tokens at each step.
    kept_tokens : bool
        Also record the ids that could be drawn at each step.
    prompt_format : {"jsonl", "csv", "text", "parquet"}, optional
        By default the file's name says which.
    prompt_field : str, optional
        The key or column of the prompts, if it is not ``prompt``, ``messages`` or ``text``. A
        dot leads into an object, as in ``question.text``.
    template : str, optional
        Builds each prompt from its row's fields, like ``"Q: {question} A:"``.
    columns : list of str, optional
        The names of the columns of a CSV or TSV file that has no header.
    prompt_array : str, optional
        The key of the rows, in a JSON file that is one object with several arrays.
    sweep : dict of lists, optional
        Values for some of `options`. Each config runs at every combination, named by its values.
    ray_address : str, optional
        Run on this Ray cluster. ``"local"`` starts one on this machine.
    workers : int, optional
        How many copies of the model Ray runs.
    progress : bool, optional
        Show a progress bar. By default, in a terminal or a notebook.
    verbose : bool, optional
        Print to stderr what acts in each config, and how the run went. By default, unless
        `progress` is False.
    **options
        Any setting; ``max_new_tokens``, ``num_return_sequences``, ``stop``, ``stop_fn``, ``seed``,
        ``do_sample``, ``decoder_start_token_id`` and the other options of `pydecode.hf.complete`;
        and for loading, ``revision``, ``device``, ``dtype`` and ``trust_remote_code``. They
        override each config, and a prompt's own settings override them. With ``amateur``, the name
        of a second model, it loads a `Contrastive`, which takes ``contrastive_alpha`` and
        ``contrastive_beta``.

    Returns
    -------
    RunSummary
        A prompt that fails raises nothing: see its `failed`.

    Examples
    --------
    >>> import json, tempfile, pydecode
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     summary = pydecode.evaluate.run(
    ...         ["1, 2, 3, 4,"], model, f"{folder}/out.jsonl", tokenizer=tokenizer, stop=" 7"
    ...     )
    ...     json.loads(summary.output.read_text())["text"]
    ' 5, 6,'
    """
    loading = _pop_loading_options(options)
    chat_template_kwargs = dict(chat_template_kwargs or {})
    if program is not None:
        options["program"] = program
    configs = named_configs(config, options, sweep)
    are_programs = ["program" in keywords for keywords in configs.values()]
    shape = PromptFinder(prompt_field, template, only_programs=all(are_programs))
    verbose = progress is not False if verbose is None else boolean("verbose", verbose)
    say = _say if verbose else _say_nothing
    workers = _read_workers(workers, ray_address)
    if os.fspath(output) == "-":
        raise ValueError("the output must be a file, to resume from, and not '-'. Name one.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(fingerprints.during_a_run())
        spec = RunSpec(
            model=model,
            tokenizer=tokenizer,
            loading=loading,
            configs=configs,
            chat=chat,
            system=system,
            chat_template_kwargs=chat_template_kwargs,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            kept_tokens=kept_tokens,
            batch_size=batch_size,
            runner=runner,
            cache_mib=cache_mib,
            draft=draft,
            swept=tuple(sweep or ()),
            template=template,
        )

        # All that can be refused without a model is refused before one is loaded.
        ledger = stack.enter_context(contextlib.closing(Ledger(has_programs=any(are_programs))))
        ledger.load(prompts, prompt_format, shape, columns=columns, prompt_array=prompt_array)
        file = stack.enter_context(contextlib.closing(Output(Path(output), ledger)))
        file.lock()
        stored_run = file.read()
        seed = _run_seed(spec, stored_run, options.get("seed"))
        spec.clock = datetime.datetime.now() if stored_run is None else stored_run.began
        if stored_run is not None:
            _fit_to_stored_run(spec, stored_run, config, options, sweep)

        loaded_model = None
        if isinstance(spec.model, str):
            say(f"loading {spec.model} ...")
            if progress is False:
                _silence_loading()
        else:
            loaded_model = _describe_loaded(spec.model)
        pool = stack.enter_context(_start_workers(spec, seed, ray_address, workers))

        driver = Driver(spec, pool, ledger, file, stored_run)
        for line in driver.begin(loaded_model):
            say(line)
        began = time.perf_counter()
        _write_missing_records(driver, file, progress)
        seconds = time.perf_counter() - began

    summary = RunSummary(
        output=Path(output),
        seed=seed,
        records=file.records,
        written=file.new_records,
        failed=file.failed,
        first_error=file.first_error,
        cut_off=file.cut_off,
        tokens_per_second=file.new_tokens / seconds if file.new_tokens else None,
    )
    say(_closing_line(summary))
    return summary


def _pop_loading_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take the options that load a model out of a call's, and return those that are set."""
    loading = {name: options.pop(name, None) for name in (*LOADING, *CONTRASTIVE)}
    return {name: value for name, value in loading.items() if value is not None}


def _read_workers(workers: object, ray_address: str | None) -> int | None:
    if workers is None:
        return None
    count = integer("workers", workers, 1, 2**16)
    if ray_address is None:
        raise ValueError("workers needs ray_address too. For this machine, pass 'local'.")
    return count


def _run_seed(spec: RunSpec, stored_run: StoredRun | None, call_seed: object) -> int:
    """Return the seed of the configs that have none of their own."""
    if call_seed is None and stored_run is not None:
        return int(stored_run.record["seed"])
    # The call's seed is in each config by now. One that all configs have is the run's too.
    first, *others = (options.get("seed") for options in spec.configs.values())
    if first is not None and all(seed == first for seed in others):
        return int(first)
    return short_seed()


def _fit_to_stored_run(
    spec: RunSpec, stored_run: StoredRun, config: object, options: Mapping[str, Any], sweep: object
) -> None:
    """Have a call's configs go by the names, and by the default top-k, of a stored run.

    `config`, `options` and `sweep` are the arguments that the configs were made of.
    """
    earlier = stored_run.record
    spec.earlier_configs = earlier["configs"]
    stored_names = config_names.match_reordered(spec.configs, earlier["configs"])

    def renamed(configs: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {stored_names[name]: keywords for name, keywords in configs.items()}

    spec.configs = renamed(spec.configs)
    if stored_run.is_from_0_1 and upgrade.asks_for_the_old_default(spec, earlier):
        other_options = {name: value for name, value in options.items() if name != "top_k"}
        without_keyword = renamed(named_configs(config, other_options, sweep))
        upgrade.restore_the_old_default(spec, earlier, without_keyword)


# The next three import torch, transformers or Ray, which `import pydecode.evaluate` must not need.


def _silence_loading() -> None:
    from pydecode.hf._model.loading import silence_progress_bars

    silence_progress_bars()


def _describe_loaded(model: object) -> StoredModel:
    """Describe a model before a worker tries it, which may change what its hooks hold."""
    from pydecode.evaluate._records.provenance import describe_loaded

    return describe_loaded(model)


def _start_workers(
    spec: RunSpec, seed: int, ray_address: str | None, workers: int | None
) -> contextlib.AbstractContextManager[Workers]:
    if ray_address is None:
        from pydecode.evaluate._running.worker import Worker

        return contextlib.closing(Worker(spec, seed))
    from pydecode.evaluate._running.ray_workers import cluster

    return cluster(spec, seed, ray_address, workers)


def _write_missing_records(driver: Driver, file: Output, progress: bool | None) -> None:
    from tqdm.auto import tqdm  # type: ignore[import-untyped, unused-ignore]

    with tqdm(
        total=driver.records_needed(),
        initial=driver.records_written(),
        unit="record",
        disable=None if progress is None else not progress,  # None leaves it to the terminal
    ) as bar:
        for records in driver.missing_records():
            bar.update(file.write(records))
    file.check_untouched()


def _closing_line(summary: RunSummary) -> str:
    parts = [f"{summary.records} records, {summary.written} of them new", f"seed {summary.seed}"]
    if summary.tokens_per_second is not None:
        parts.append(f"{summary.tokens_per_second:,.1f} tokens a second")
    succeeded = summary.records - summary.failed
    if succeeded:
        parts.append(f"{summary.cut_off / succeeded:.1%} of the samples hit the length limit")
    return f"{summary.output}: {'; '.join(parts)}"


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _say_nothing(line: str) -> None:
    pass
