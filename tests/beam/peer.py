"""transformers' side of the comparisons."""

import torch

from benchmarks.function_model import FunctionModel
from tests.beam.models import batched


def wrapped(function, vocab):
    return FunctionModel(lambda ids: batched(function)(ids.tolist()), vocab)


def generate(model, prompts, **options):
    """Return each prompt's (tokens, score) pairs, without the padding."""
    seq2seq = model.config.is_encoder_decoder
    width = max(map(len, prompts))
    rows = [
        p + [-1] * (width - len(p)) if seq2seq else [-1] * (width - len(p)) + p for p in prompts
    ]
    ids = torch.tensor(rows)
    output = model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        pad_token_id=1,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    eos = options.get("eos_token_id", model.generation_config.eos_token_id)
    eos = eos if isinstance(eos, list) else [eos]
    pairs = []
    for row, score in zip(output.sequences.tolist(), output.sequences_scores.tolist(), strict=True):
        tokens = row[1 if seq2seq else width :]
        end = next((i + 1 for i, token in enumerate(tokens) if token in eos), None)
        pairs.append((tokens[:end], score))
    each = len(pairs) // len(prompts)
    return [pairs[first : first + each] for first in range(0, len(pairs), each)]
