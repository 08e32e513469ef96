"""An evaluation.

`pydecode.evaluate.run` beside a plain `generate()` script, on distilgpt2 in float32. 64 prompts of
16 to 128 tokens get 4 samples each, at `top_p` 0.9 with `top_k` off, up to a full stop or 64
tokens. Both run 32 rows a batch and write JSONL; only pydecode records logprobs. The script takes
the prompts in the file's order, and stops on every token that holds a full stop, which is quicker
than `stop_strings`. Each runs once, and loading the model is not timed.
"""

import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pydecode
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.sections import end_to_end
from benchmarks.timing import on_threads

CASE = "distilgpt2, 64 prompts x 4 samples"
SPEED_UP = 2.2
ROWS, SAMPLES = 32, 4
SHORTEST, LONGEST = 16, 128
SETTINGS = {"top_p": 0.9, "top_k": 0, "max_new_tokens": 64, "num_return_sequences": SAMPLES}


def rows(options: Options) -> Iterator[Row]:
    """Time one run of each."""
    if "transformers" not in options.peers or not options.wants(CASE):
        return
    import transformers

    model = end_to_end.distilgpt2().float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = make_prompts(tokenizer, 64)
    threads = 1 if options.cpu_time else os.cpu_count()
    clock = time.thread_time if options.cpu_time else time.perf_counter
    seconds, counts = {}, {}
    with tempfile.TemporaryDirectory() as folder, on_threads(threads):
        model(**tokenizer(prompts[:2], return_tensors="pt", padding=True))  # pages the weights in
        for contender in (plain_script, ours):
            output = Path(folder, contender.__name__)
            start = clock()
            contender(model, tokenizer, prompts, output)
            seconds[contender] = clock() - start
            with output.open(encoding="utf-8") as file:
                counts[contender] = sum(len(json.loads(line)["tokens"]) for line in file)
    speed_up = seconds[plain_script] / seconds[ours]
    yield {
        "case": CASE,
        "threads": str(threads),
        "transformers": f"{duration(seconds[plain_script])}, {counts[plain_script]:,} tokens",
        "pydecode": f"{duration(seconds[ours])}, {counts[ours]:,} tokens",
        "speed-up": multiple(speed_up),
        "target": AtLeast(speed_up, SPEED_UP),
    }


def make_prompts(tokenizer, count: int) -> list[str]:
    """Cut pieces of evenly spread lengths out of a passage."""
    ids = tokenizer.encode((Path(__file__).parents[1] / "passage.txt").read_text(encoding="utf-8"))
    rng = random.Random(0)
    lengths = [SHORTEST + (LONGEST - SHORTEST) * i // (count - 1) for i in range(count)]
    rng.shuffle(lengths)
    return [tokenizer.decode(ids[rng.randrange(len(ids) - n) :][:n]) for n in lengths]


def ours(model, tokenizer, prompts: list[str], output: Path) -> None:
    """Run the prompts with pydecode."""
    options = {"tokenizer": tokenizer, "batch_size": ROWS, "progress": False, "stop": "."}
    pydecode.evaluate.run(prompts, model, output, seed=0, **options, **SETTINGS)


def plain_script(model, tokenizer, prompts: list[str], output: Path) -> None:
    """Run the prompts with transformers alone."""
    import transformers

    transformers.set_seed(0)
    ends = [token for text, token in tokenizer.get_vocab().items() if "." in text]
    ends.append(tokenizer.eos_token_id)
    with output.open("w", encoding="utf-8") as file:
        for start in range(0, len(prompts), ROWS // SAMPLES):
            texts = prompts[start : start + ROWS // SAMPLES]
            inputs = tokenizer(texts, return_tensors="pt", padding=True)
            ids = model.generate(
                **inputs, do_sample=True, eos_token_id=ends, pad_token_id=ends[-1], **SETTINGS
            )
            for row, tokens in enumerate(ids[:, inputs.input_ids.shape[1] :].tolist()):
                length = next((i + 1 for i, token in enumerate(tokens) if token in ends), None)
                text = tokenizer.decode(tokens[:length], skip_special_tokens=True)
                record = {"id": start + row // SAMPLES, "text": text, "tokens": tokens[:length]}
                print(json.dumps(record), file=file)
