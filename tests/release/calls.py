"""Seeded calls of every entry point. Each takes a scratch folder, and returns plain data."""

import contextlib
import functools
import io
import json
import re
import warnings
import zlib

import numpy as np

import pydecode
from pydecode import SamplingConfig, cli
from tests.beam.models import batched, formula
from tests.evaluate import runs

CALLS = {}
IDS = [[5, 6, 7], [8], [5, 6, 7], [9, 9]]
TEXTS = ["Hello", "the cat, the world", "Hello", "é"]
MODEL = batched(formula(200, spread=1.0))
HOT = SamplingConfig(temperature=1.5, min_p=0.02)
# What a model's generation config says, by the model's name.
STORED = {
    "greedy": ("llama", {"repetition_penalty": 1.3}),
    "sampling": ("gpt2", {"do_sample": True, "temperature": 1.4, "top_p": 0.95}),
    "beams": ("bart", {"num_beams": 3, "length_penalty": 2.0, "forced_eos_token_id": None}),
    "t5": ("t5", {"max_length": 7}),
    "row by row": ("mamba", {}),
}


def pins(**cases):
    """Register a function once for each of these sets of keywords."""

    def register(function):
        for name, options in cases.items():
            CALLS[f"{function.__name__}: {name}"] = functools.partial(function, **options)

    return register


@functools.cache
def parts(name, **named):
    """Return a model whose weights are a formula, which no library's initialisation changes."""
    import torch

    from tests.hf import vocabularies

    model_type, stored = STORED[name]
    model, tokenizer = runs.tiny_parts(model_type, max_position_embeddings=96)
    for key, weight in model.named_parameters():
        values = formula(weight.numel(), zlib.crc32(key.encode()), 0.3)([]) - 0.3
        weight.data = torch.from_numpy(values).view_as(weight) + (
            weight.ndim == 1 and "norm" in key
        )
    model.generation_config.update(**stored, **named)
    tokenizer.chat_template = vocabularies.TEMPLATE if name == "sampling" else None
    return model, tokenizer


def with_cut(name):
    """Name the cut that the first release made by itself, as its tokens need."""
    return parts(name, top_k=50)


def endings(results):
    return [[[one.tokens, one.finish_reason, one.text] for one in found] for found in results]


@pins(
    plain={"seed": 1},
    prompts={"seed": 1, "prompt": IDS, "top_p": 0.9, "repetition_penalty": 1.5},
    own_seeds={"seed": [1, 2, 1, 2**64 - 1], "prompt": IDS, "config": HOT},
    streams={"seed": 1, "stream": [3, 3, 4, 2**64 - 1], "step": 5, "temperature": [0, 1, 2, 3]},
    generated={"seed": 1, "generated": IDS, "xtc_probability": 0.5, "xtc_threshold": 0.01},
)
def sample(folder, **options):
    return pydecode.sample(MODEL(IDS), **options).tolist()


@pins(
    no_prompts={"seed": 2},
    prompts={"seed": 2, "prompt": IDS, "mirostat": 2, "max_new_tokens": 5, "pad_token_id": 0},
    own_seeds={"seed": [4, 5, 4, 5], "prompt": IDS, "dry_multiplier": 1, "typical_p": 0.9},
)
def sampler(folder, **options):
    steps, chooser = [], pydecode.Sampler(**options)

    def step(rows):
        steps.append(chooser.step(MODEL([[len(steps)]] * rows)).tolist())

    step(4)
    chooser.select([2, 0, 0, 0])
    step(4)
    own = {"seed": 9} if isinstance(options["seed"], list) else {}
    chooser.add(prompt=[IDS[0], IDS[0]], **own)
    chooser.add(prompt=[[1], [1]], seed=3)
    for _ in range(4):
        step(8)
    return steps


@pins(
    plain={},
    greedy={"do_sample": False, "config": HOT, "no_repeat_ngram_size": 1},
    samples={"num_return_sequences": 3, "config": HOT, "eos_token_id": list(range(20))},
    per_prompt={"seed": [1, 2, 1, 3], "top_k": [0, 5, 9, 2], "max_new_tokens": [0, 2, 4, 6]},
    streams={"stream": 2**64 - 1, "num_return_sequences": 2, "logprobs": "raw", "top_logprobs": 1},
    stops={"stop": [[t] for t in range(30)], "stop_fn": lambda prompt, ids: len(ids) > prompt},
    mask={"mask_fn": lambda prompts, rows: np.arange(200) % 4 == prompts[:, None]},
    beams={"num_beams": 3, "num_return_sequences": 2, "config": HOT, "length_norm": "gnmt"},
    sampled_beams={"num_beams": 3, "do_sample": True, "top_k": 1, "eos_token_id": [1, 2]},
    groups={"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1, "early_stopping": True},
    words={"num_beams": 4, "force_words_ids": [[3, 4]], "renormalize_logits": True},
)
def generate(folder, **options):
    return endings(pydecode.generate(MODEL, IDS, **{"seed": 3, "max_new_tokens": 6} | options))


@pins(
    samples={"num_return_sequences": 2, "eos_token_id": list(range(40)), "adaptive_p_target": 0.1}
)
def stream(folder, **options):
    return list(map(list, pydecode.stream(MODEL, IDS, seed=4, max_new_tokens=4, **options)))


@pins(
    **{name: {"model": name} for name in ("greedy", "beams")},
    **{f"seeded_{name}": {"model": name, "seed": 5} for name in STORED},
    own_length={"model": "t5", "max_new_tokens": None},
    no_sample={"model": "sampling", "seed": 5, "do_sample": False},
    stage={"model": "greedy", "seed": 5, "top_k": 0, "top_n_sigma": 2, "num_return_sequences": 2},
    config={"model": "beams", "seed": 5, "config": HOT, "stop": ["e", [70]]},
    chat={"model": "sampling", "seed": [1, 2, 1, 2], "chat": True, "eos_token_id": None},
    asked_beams={"model": "sampling", "seed": 5, "num_beams": 2, "force_words": ["ox"]},
    text_settings={
        "model": "greedy",
        "seed": 5,
        "dry_multiplier": 9,
        "dry_sequence_breakers": ["e"],
        "thinking_budget": 2,
        "thinking_start": "Hello",
        "thinking_end": "]",
    },
)
def complete(folder, model, **options):
    options = {"max_new_tokens": 6} | options
    return endings(pydecode.hf.complete(*with_cut(model), TEXTS, **options))


@pins(sampling={"model": "sampling"}, t5={"model": "t5"})
def stream_text(folder, model):
    return list(pydecode.hf.stream_text(*with_cut(model), "Hello", seed=6, max_new_tokens=6))


@pins(
    **{f"seeded_{name}": {"model": name, "seed": 7} for name in STORED},
    torch_seed={"model": "sampling"},
    samples={"model": "t5", "seed": 7, "do_sample": True, "num_return_sequences": 2},
    config={"model": "greedy", "seed": [1, 2, 3, 4], "config": HOT, "max_new_tokens": [1, 6, 3, 4]},
    own={"model": "sampling", "seed": 7, "stream": 1, "temperature": [0, 1, 2, 3], "top_h": 0.9},
    padding={"model": "sampling", "seed": 7, "repetition_penalty": 2.0, "penalize_padding": False},
    sampled_beams={"model": "sampling", "seed": 7, "num_beams": 2, "length_norm": "gnmt"},
    python_processor={
        "model": "sampling",
        "seed": 7,
        "prefix_allowed_tokens_fn": lambda *_: IDS[0],
    },
)
def stand_in(folder, model, **options):
    import torch

    model, _ = parts(model)
    ids = torch.tensor([[1] * (3 - len(row)) + row for row in IDS])
    torch.manual_seed(0)
    options = {"attention_mask": (ids != 1).long(), "max_new_tokens": 6} | options
    return pydecode.hf.generate(model, ids, **options).tolist()


ROWS = [
    *TEXTS,
    {"id": "a", "prompt": "Hello", "answer": 4},
    {"id": 7, "prompt": "x", "seed": 1, "n": 1, "max_tokens": 2, "stop": "e"},
    {"id": "long", "prompt": "x" * 99},
]


def stored_run(output):
    """Return what a run wrote, less the floats and what describes the machine."""
    run = json.loads(output.with_name(f"{output.name}.run.json").read_text(encoding="utf-8"))
    defaults = SamplingConfig().to_dict()
    configs = {
        name: {key: value for key, value in config.items() if defaults.get(key, ...) != value}
        for name, config in run["configs"].items()
    }
    records = sorted(runs.read(output), key=lambda r: (r["config"], r["index"], r["sample"]))
    exact = [
        [key in record for key in ("score", "top_logprobs")]
        + [record[key] for key in ("id", "sample", "tokens", "text", "finish_reason", "error")]
        + [record[key] for key in ("prompt_tokens", "metadata", "settings", "stream", "digest")]
        for record in records
    ]
    return [configs, [run[key] for key in ("seed", "chat", "system", "logprobs")], exact]


@pins(
    **{name: {"model": name} for name in STORED},
    samples={"model": "sampling", "num_return_sequences": 3, "batch_size": 2, "system": "S"},
    own_length={"model": "t5", "max_new_tokens": None, "top_logprobs": 1},
    configs={
        "model": "greedy",
        "config": {
            "a": HOT,
            "b": {"do_sample": False},
            "c": {"num_beams": 2, "force_words_ids": [[70]]},
        },
    },
)
def run(folder, model, **options):
    model, tokenizer = with_cut(model)
    options = {"tokenizer": tokenizer, "seed": 8, "max_new_tokens": 4} | options
    return stored_run(pydecode.evaluate.run(ROWS, model, folder / "out", **options).output)


@pins(
    greedy={"model": "greedy", "top_p": 0.5},
    own_sampling={"model": "sampling", "temperature": 1.2},
    samples={"model": "greedy", "do_sample": True, "temperature": 2.0, "min_p": 0.01, "until": "e"},
    seed={"model": "t5", "do_sample": True, "top_n_sigma": 3.0, "seed": 1, "batch_size": 1},
    row_by_row={"model": "row by row", "do_sample": True, "temperature": 1.0, "batch_size": 1},
    only_in_transformers={"model": "greedy", "temperature": 1.0, "sequence_bias": [[[70], 5.0]]},
    beams={"model": "greedy", "num_beams": 2},
)
def harness(folder, model, batch_size=3, **options):
    import torch
    from lm_eval.api.instance import Instance

    from pydecode.evaluate.harness import PydecodeLM

    model, tokenizer = parts(model)
    wrapped = PydecodeLM(model, tokenizer=tokenizer, max_length=48, batch_size=batch_size)
    torch.manual_seed(9)
    options = {"until": [], "max_gen_toks": 6} | options
    requests = [Instance("generate_until", {}, (text, dict(options)), 0) for text in TEXTS]
    for text, own in (request.args for request in requests if model.config.is_encoder_decoder):
        # The release wrongly added the prompt's length to this limit, and its texts are so long.
        own["max_length"] = len(tokenizer.encode(text)) + own["max_gen_toks"]
    return wrapped.generate_until(requests, disable_tqdm=True)


def _command(folder, model, line):
    for part in with_cut(model):
        part.save_pretrained(folder / "model")
    runs.write_jsonl(folder / "rows.jsonl", ROWS)
    (folder / "request.json").write_text('{"top_k": 9, "seed": 3, "n": 2, "stop": "e"}')
    name, *flags = line.split()
    output, errors = io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        warnings.catch_warnings(action="ignore"),
    ):
        status = cli.main([name, "--model", "model", "--max-new-tokens", "5", *flags])
    return status, output.getvalue(), re.findall("^seed: .*", errors.getvalue(), re.MULTILINE)


@pins(
    **{name: {"model": name, "flags": ""} for name in ("greedy", "beams")},
    **{f"seeded_{name}": {"model": name, "flags": "--seed 1"} for name in STORED},
    system={"model": "sampling", "flags": "--seed 1 --system S --top-k 0"},
    no_chat={"model": "sampling", "flags": "--no-do-sample --no-chat"},
    preset={"model": "beams", "flags": "--seed 1 --preset creative"},
    greedy_preset={"model": "greedy", "flags": "--preset factual --do-sample"},
    dialect={"model": "greedy", "flags": "--config request.json --dialect vllm"},
    beams_of_a_preset={"model": "sampling", "flags": "--preset chat --num-beams 2"},
    sampled_beams={"model": "greedy", "flags": "--seed 1 --num-beams 2 --do-sample"},
)
def generate_command(folder, model, flags):
    return list(_command(folder, model, f"generate --prompt Hello {flags}"))


@pins(
    sampling={"model": "sampling", "flags": "--seed 2"},
    t5={"model": "t5", "flags": "--seed 2 --mirostat 2"},
    beams={"model": "beams", "flags": "--seed 2"},
    no_sample={"model": "sampling", "flags": "--preset chat --no-do-sample"},
)
def explain_command(folder, model, flags):
    status, text, _ = _command(folder, model, f"explain --prompt Hello --step 3 {flags}")
    return [
        status,
        text.partition("\n")[0].partition("after")[2],
        re.findall(r"(\S+) .*drawn", text),
    ]


@pins(
    seeded={"model": "sampling", "flags": "--seed 3 --num-return-sequences 2 --stop e"},
    configs={"model": "greedy", "flags": "--config request.json --preset chat --seed 3"},
    beams={"model": "beams", "flags": "--seed 3 --no-do-sample --early-stopping"},
)
def run_command(folder, model, flags):
    status, *_ = _command(folder, model, f"run rows.jsonl --output out {flags}")
    return [status, stored_run(folder / "out")]
