"""Structured output: llguidance masks the logits, so a model writes JSON that fits a schema.

Run it with: pip install llguidance && python examples/structured_output.py
"""

import argparse

import llguidance
import llguidance.hf
import llguidance.numpy
from transformers import AutoModelForCausalLM, AutoTokenizer

import pydecode

PROMPT = "A character for a detective story, as JSON:\n"
# Every value is bounded, so that even a small model comes to an end.
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,11} [A-Z][a-z]{2,11}$"},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "role": {"enum": ["detective", "witness", "suspect"]},
        "has_alibi": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "has_alibi"],
    "additionalProperties": False,
}


def write_json(model, tokenizer, prompt, schema, *, samples, seed):
    """Return `samples` texts that fit a schema."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema(
        schema,
        defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )
    vocabulary = llguidance.hf.from_tokenizer(tokenizer)
    matchers = [llguidance.LLMatcher(vocabulary, grammar) for _ in range(samples)]
    bitmask = llguidance.numpy.allocate_token_bitmask(samples, vocabulary.vocab_size)

    # Each sample is a prompt of its own, so that its index names its matcher.
    def mask(live, _sequences):
        for row, index in enumerate(live):
            llguidance.numpy.fill_next_token_bitmask(matchers[index], bitmask, row)
        return bitmask[: len(live)]

    def follow(event):
        if not matchers[event.prompt].consume_token(event.token):
            raise RuntimeError(matchers[event.prompt].get_error())

    results = pydecode.hf.complete(
        model,
        tokenizer,
        [prompt] * samples,
        temperature=0.8,
        seed=seed,
        max_new_tokens=128,
        mask_fn=mask,
        on_token=follow,
    )
    if any(result.finish_reason != "eos" for [result] in results):
        raise RuntimeError("a text was cut short. Raise max_new_tokens, or bound the schema.")
    return [result.text for [result] in results]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    options = {"samples": arguments.samples, "seed": arguments.seed}
    print(*write_json(model, tokenizer, PROMPT, SCHEMA, **options), sep="\n")


if __name__ == "__main__":
    main()
