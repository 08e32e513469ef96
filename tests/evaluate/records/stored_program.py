"""The call that made tests/data/run_v1_program.jsonl. Its hashes are stored, so edit nothing."""

import numpy as np

from pydecode import evaluate

ROWS = [{"id": "a", "question": "Why?"}, {"question": "How?", "answer": "so"}]


def letters(rows):
    logits = np.full((len(rows), 50257), -np.inf, np.float32)
    logits[:, 64:90] = 0
    return logits


def at_a_vowel(prompt, tokens, row):
    return "vowel" if tokens[-1] in (64, 68, 72, 78, 84) else None


async def twice(row, lm):
    first = await lm.complete(row["question"] * 8)
    second = await lm.complete(row["question"] * 8 + first.text, temperature=0.5)
    return {"text": second.text, "first": first.text}


def run(output, tokenizer):
    options = {"seed": 1, "max_new_tokens": 6, "num_return_sequences": 2, "progress": False}
    return evaluate.run(
        ROWS, letters, output, tokenizer=tokenizer, program=twice, stop_fn=at_a_vowel, **options
    )
