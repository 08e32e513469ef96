"""Speculative decoding: distilgpt2 drafts for gpt2, and the text is plain sampling's.

Run it with: python examples/speculative.py
"""

import argparse
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import pydecode

PROMPTS = (
    "The old lighthouse",
    "In a press conference on Tuesday,",
    "To make a good loaf of bread, first",
    "The main difference between a list and a tuple is",
)


class CachedModel:
    """A model with a KV cache, which takes back the tokens that a new sequence no longer has."""

    def __init__(self, model):
        self.model, self.cache, self.cached, self.calls = model, DynamicCache(), [], 0
        takes = inspect.signature(model.forward).parameters  # transformers renamed the argument
        self.options = {"cache" if "cache" in takes else "past_key_values": self.cache}

    @torch.inference_mode()
    def logits(self, tokens, count=1):
        """Return the logits that follow each of the last `count` tokens."""
        kept = min(len(self.cached), len(tokens) - count)
        while self.cached[:kept] != tokens[:kept]:
            kept -= 1
        if kept < len(self.cached):
            self.cache.crop(kept - len(self.cached))
        output = self.model(torch.tensor([tokens[kept:]]), logits_to_keep=count, **self.options)
        self.cached = list(tokens)
        self.calls += 1
        return output.logits[0]


def speculate(target, drafter, prompt, config, *, seed, length, lookahead):
    """Return `length` tokens, and for each draft that was judged (accepted, overlap)."""
    generated, judged = [], []
    while len(generated) < length:
        # The draft uses the target's seed, prompt and history, and so the target's noise.
        draft, draft_logits = [], []
        for _ in range(min(lookahead, length - len(generated) - 1)):
            so_far = generated + draft
            [logits] = drafter.logits(prompt + so_far)
            token = pydecode.sample(logits, config, prompt=prompt, generated=so_far, seed=seed)
            draft.append(int(token))
            draft_logits.append(logits)

        target_logits = target.logits(prompt + generated + draft, len(draft) + 1)
        tokens, count = pydecode.verify_draft(
            draft, target_logits, config, prompt=prompt, generated=generated, seed=seed
        )

        for proposed, token, *both in zip(
            draft, tokens[:count].tolist(), draft_logits, target_logits, strict=False
        ):
            q, p = (pydecode.probs(row, config, prompt=prompt, generated=generated) for row in both)
            judged.append((proposed == token, float(torch.minimum(p, q).sum())))
            generated.append(token)
        if count > len(draft):
            generated.append(int(tokens[-1]))
    return generated, judged


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", action="append", help="may repeat")
    parser.add_argument("--tokens", type=int, default=200, help="to generate for each prompt")
    parser.add_argument("--lookahead", type=int, default=4, help="tokens in a draft")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    seed, length = arguments.seed, arguments.tokens

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    large = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    small = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = pydecode.SamplingConfig(temperature=0.8, top_p=0.95, repetition_penalty=1.1)

    judged, calls, same = [], 0, []
    for text in arguments.prompt or PROMPTS:
        prompt, target = tokenizer.encode(text), CachedModel(large)
        options = {"seed": seed, "length": length, "lookahead": arguments.lookahead}
        tokens, drafts = speculate(target, CachedModel(small), prompt, config, **options)
        [[plain]] = pydecode.generate(
            pydecode.hf.Model(large), [prompt], config, seed=seed, max_new_tokens=length
        )
        judged += drafts
        calls += target.calls
        same.append(tokens == plain.tokens)
        print(f"{text}{tokenizer.decode(tokens)}\n")

    print(f"same tokens as plain sampling: {sum(same)} of {len(same)} prompts")
    print(f"calls of the target model: {calls} for {length * len(same)} tokens")
    if judged:
        accepted, overlap = torch.tensor(judged).mean(0).tolist()
        print(f"accepted: {accepted:.1%} of {len(judged)} drafted tokens that were judged")
        print(f"best possible, the overlap of the two distributions: {overlap:.1%}")


if __name__ == "__main__":
    main()
