"""Each engine's way to do a `Work`.

    run = engines.prepare("pydecode", works.RAGGED)  # loads the model, and warms up
    answers = run()

Time one engine in a process. Each thread that has run OpenMP work keeps a team, and with more
teams' threads than cores, GNU OpenMP sleeps between parallel regions instead of spinning.
"""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import pydecode
from benchmarks import converted, llama_engine, openvino_engine, works
from benchmarks.works import ROWS, Answers, Run, Work

# On a CPU, continuous batching attends over all the keys of a step with one mask. Small steps keep
# that cheap, and let later requests find a common prefix in the cache.
PAGE_TOKENS, STEP_TOKENS = 64, 256
HARNESS_ROWS = 4  # `hf` keeps every position's logits, so it gains nothing from larger batches.


def prepare(engine: str, work: Work) -> Run:
    """Load what one of ``ENGINES`` needs, set the threads, warm up, and return the call to time."""
    import torch

    torch.set_num_threads(1)  # Loading must leave no team beside that of an engine's own thread.
    warm_up, run = ENGINES[engine](work.warm_up()), ENGINES[engine](work)
    torch.set_num_threads(work.threads)
    pydecode.set_num_threads(work.threads)
    warm_up()
    return run


def lacking(engine: str, work: Work) -> str | None:
    """Say what must be installed before an engine can do a work."""
    if work.kind == "choices" and not importlib.util.find_spec("lm_eval"):
        return "needs lm-eval"
    if engine == "CTranslate2" and not importlib.util.find_spec("ctranslate2"):
        return "needs ctranslate2"
    if engine == "OpenVINO":
        return openvino_engine.lacking()
    if engine == "llama.cpp":
        return llama_engine.lacking()
    if engine == "continuous batching":
        release = importlib.metadata.version("transformers").split(".")[:2]
        return "needs transformers 5.17" if tuple(map(int, release)) < (5, 17) else None
    return None


def ours(work: Work) -> Run:
    """Go through `evaluate.run` for ragged work, the harness for choices, else `hf.generate`."""
    model = loaded(work.model, work.dtype)
    if work.kind == "choices":
        from pydecode.evaluate.harness import PydecodeLM

        return _harness(PydecodeLM, work, ROWS)
    if work.kind != "ragged":
        return _batches(functools.partial(pydecode.hf.generate, model), work)
    tokenizer, prompts = works.tokenizer(work.model), works.prompts(work)
    lines = [
        {"prompt": tokenizer.decode(ids), "max_new_tokens": limit}
        for ids, limit in zip(prompts, works.limits(work), strict=True)
    ]
    options = {"tokenizer": tokenizer, "batch_size": ROWS, "chat": False, "progress": False}

    def run() -> Answers:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "records.jsonl")
            summary = pydecode.evaluate.run(
                lines, model, output, do_sample=False, eos_token_id=[], **options
            )
            with output.open(encoding="utf-8") as file:
                records = sorted(map(json.loads, file), key=lambda record: record["index"])
        if summary.failed:
            raise RuntimeError(f"A prompt failed: {summary.first_error}")
        if [record["prompt_tokens"] for record in records] != prompts:
            raise RuntimeError("The prompts' texts do not encode to the ids that the peers get.")
        return [record["tokens"] for record in records]

    return run


def ours_in_float32(work: Work) -> Run:
    """Do the work as `ours` does, whatever its dtype."""
    return ours(dataclasses.replace(work, dtype="float32"))


def stock(work: Work) -> Run:
    """Use transformers' `generate()`, or for choices the harness's own `hf` model."""
    if work.kind == "choices":
        from lm_eval.models.huggingface import HFLM

        return _harness(HFLM, work, HARNESS_ROWS)
    return _batches(loaded(work.model, work.dtype).generate, work)


def continuous_batching(work: Work) -> Run:
    """Use transformers' manager, which unlike `generate_batch` takes each request's own limit."""
    import torch
    import transformers

    model, prompts, limits = loaded(work.model, work.dtype), works.prompts(work), works.limits(work)
    pages = -(-(max(map(len, prompts)) + max(limits)) // PAGE_TOKENS)

    @torch.inference_mode()
    def run() -> Answers:
        batching = transformers.ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=2 * ROWS * pages,  # so that the cache never holds a request back
            max_batch_tokens=STEP_TOKENS,
            max_requests_per_batch=ROWS,
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        with model.continuous_batching_context_manager(
            greedy, continuous_batching_config=batching, warmup=False
        ) as manager:
            return serve(manager, prompts, limits)

    return run


def serve(manager, prompts: list[list[int]], limits: list[int]) -> Answers:
    """Give a running manager of continuous batching all requests, and wait for their tokens."""
    requests = {
        row: manager.add_request(prompts[row], max_new_tokens=limits[row])
        for row in works.longest_first(limits)
    }
    results = {result.request_id: result for result in itertools.islice(manager, len(prompts))}
    if errors := [result.error for result in results.values() if result.error]:
        raise RuntimeError(f"Continuous batching failed: {errors[0]}")
    if len(results) < len(prompts):
        raise RuntimeError("Continuous batching stopped early.")
    return [results[requests[row]].generated_tokens for row in range(len(prompts))]


def ctranslate2(work: Work, workers: int = 1) -> Run:
    """Use CTranslate2. ``workers`` batches run side by side, and share the threads and rows."""
    translates, limits = work.kind == "translation", works.limits(work)
    engine = _converted(work.model, translates, workers, work.threads // workers)
    tokenizer = works.tokenizer(work.model)
    prompts = [tokenizer.convert_ids_to_tokens(ids) for ids in works.prompts(work)]
    # It sorts the prompts by length, and drops rows from a batch as they end.
    options = {"beam_size": work.beams, "max_batch_size": ROWS // workers}
    if translates:
        options |= {"max_decoding_length": work.new_tokens, "return_end_token": True}
        return lambda: [
            tokenizer.convert_tokens_to_ids(result.hypotheses[0])
            for result in engine.translate_batch(prompts, **options)
        ]
    options |= {"max_length": max(limits), "include_prompt_in_result": False}
    options |= {"static_prompt": prompts[0][: work.prefix], "end_token": []}
    prompts = [tokens[work.prefix :] for tokens in prompts]

    def run() -> Answers:
        left = list(limits)

        def ends(step) -> bool:
            left[step.batch_id] -= 1
            return not left[step.batch_id]

        callback = ends if work.kind == "ragged" else None
        results = engine.generate_batch(prompts, callback=callback, **options)
        return [result.sequences_ids[0] for result in results]

    return run


ENGINES: dict[str, Callable[[Work], Run]] = {
    "pydecode": ours,
    "CTranslate2": ctranslate2,
    "OpenVINO": openvino_engine.prepare,
    "llama.cpp": llama_engine.prepare,
    "stock": stock,
    "continuous batching": continuous_batching,
    "our float32": ours_in_float32,
}


def _batches(generate: Callable, work: Work) -> Run:
    """Do `padded_batches` on the prompts of a published model."""
    tokenizer = works.tokenizer(work.model)
    # An EOS that never comes costs nothing, unlike a ban on the real one.
    eos = loaded(work.model, work.dtype).config.vocab_size
    if work.kind == "translation":
        eos = tokenizer.eos_token_id
    return padded_batches(generate, work, works.prompts(work), eos=eos, pad=tokenizer.pad_token_id)


def padded_batches(
    generate: Callable, work: Work, prompts: list[list[int]], *, eos: int, pad: int, device="cpu"
) -> Run:
    """Call `generate` on padded batches of rows that end at about the same step."""
    import torch

    limits = works.limits(work)
    translates = work.kind == "translation"
    shared = {"do_sample": False, "eos_token_id": eos, "pad_token_id": pad}
    if work.beams > 1:
        # CTranslate2's rule: a search ends once it has as many finished hypotheses as beams.
        shared |= {"num_beams": work.beams, "early_stopping": True}
    order = works.longest_first(limits)

    def padded(rows: list[list[int]], filler: int):
        width = max(map(len, rows))
        if translates:
            return torch.tensor(
                [row + [filler] * (width - len(row)) for row in rows], device=device
            )
        return torch.tensor([[filler] * (width - len(row)) + row for row in rows], device=device)

    def batch(rows: list[int]) -> dict[int, list[int]]:
        inputs = {
            "input_ids": padded([prompts[row] for row in rows], pad),
            "attention_mask": padded([[1] * len(prompts[row]) for row in rows], 0),
        }
        start = 1 if translates else inputs["input_ids"].shape[1]
        options = shared | {"max_new_tokens": limits[rows[0]]}
        if work.kind == "ragged":
            ends = start + torch.tensor([limits[row] for row in rows], device=device)
            options["stopping_criteria"] = [lambda input_ids, scores: input_ids.shape[1] >= ends]
        new = generate(**inputs, **options)[:, start:].tolist()
        return {
            row: tokens[: tokens.index(eos) + 1 if eos in tokens else limits[row]]
            for row, tokens in zip(rows, new, strict=True)
        }

    @torch.inference_mode()
    def run() -> Answers:
        answers = {}
        for first in range(0, work.count, ROWS):
            answers |= batch(order[first : first + ROWS])
        return [answers[row] for row in range(work.count)]

    return run


def _harness(model_class: type, work: Work, batch_size: int) -> Run:
    from lm_eval.api.instance import Instance

    model, tokenizer = loaded(work.model, work.dtype), works.tokenizer(work.model)
    scorer = model_class(model, tokenizer=tokenizer, batch_size=batch_size)
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in works.choices(work)]
    return lambda: [score for score, _ in scorer.loglikelihood(requests, disable_tqdm=True)]


@functools.lru_cache(maxsize=1)
def loaded(name: str, dtype: str):
    """Return a model, which is kept until another is asked for."""
    import transformers

    seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return loader.from_pretrained(name, dtype=dtype).eval()


@functools.lru_cache(maxsize=1)
def _converted(name: str, translates: bool, workers: int, threads: int):
    """Load CTranslate2's float32 copy of a model, which is made on first use."""
    from ctranslate2 import Generator, Translator, __version__, converters

    def convert(path: Path) -> None:
        converters.TransformersConverter(name).convert(str(path), quantization="float32")

    path = converted.cached(name, "ctranslate2", __version__, convert)
    engine = Translator if translates else Generator
    return engine(str(path), compute_type="float32", inter_threads=workers, intra_threads=threads)
