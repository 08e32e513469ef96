"""Chat tokenizers with any markers, and a model that says what it is told to."""

import numpy as np
import tokenizers
import transformers

from pydecode import evaluate, hf
from tests.evaluate import runs

TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
ANSWER = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
PLAIN = TURNS + ANSWER


def tokenizer_with(template=PLAIN, special=(), added=(), words=("\n\n",)):
    """Return a tokenizer with a token for each byte, each of `words`, and each added token."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = sorted(splitter.alphabet()) + [splitter.pre_tokenize_str(w)[0][0] for w in words]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(one, -1.0) for one in pieces]))
    backend.pre_tokenizer = splitter
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|done|>", "<|turn|>", *special])
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|done|>", chat_template=template
    )


class Reciter:
    """Says `script` in the longest tokens that it may, and ends. Led astray, it ends when it may.

    `prompts` has the ids of each prompt that it was given.
    """

    def __init__(self, tokenizer, script):
        self._texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
        self._script, self._eos = script, tokenizer.eos_token_id
        self.prompts = []

    def start(self, prompts):
        self.prompts += [list(map(int, prompt)) for prompt in prompts]
        self._said = [""] * len(prompts)
        return self._logits()

    def advance(self, tokens, parents):
        pairs = zip(tokens, parents, strict=True)
        self._said = [self._said[parent] + self._texts[token] for token, parent in pairs]
        return self._logits()

    def _logits(self):
        logits = np.zeros((len(self._said), len(self._texts)), np.float32)
        for row, said in zip(logits, self._said, strict=True):
            rest = self._script[len(said) :] if self._script.startswith(said) else ""
            row[:] = [50 + len(text) if rest.startswith(text) else 0 for text in self._texts]
            row[self._eos] = 25
        return logits


def prompt_ids(tokenizer, messages, **template_options):
    """Return the ids that a model reads in `complete`."""
    model = Reciter(tokenizer, "")
    hf.complete(model, tokenizer, messages, max_new_tokens=1, chat_template_kwargs=template_options)
    return model.prompts[-1]


def stock_ids(tokenizer, messages, **options):
    encoded = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, **options
    )
    return list(encoded["input_ids"])


def records(folder, tokenizer, rows, script="", **options):
    """Return the records of a new run of a `Reciter`, in the order of rows and turns."""
    output = folder / f"{len(list(folder.iterdir()))}.jsonl"
    options = {"tokenizer": tokenizer, "max_new_tokens": 200, "progress": False, **options}
    evaluate.run(rows, Reciter(tokenizer, script), output, **options)
    return sorted(runs.read(output), key=lambda record: (record["index"], record.get("turn", 1)))
