"""Seeing what a model reads, without the hook that would cost it the packed runner."""

import contextlib

import torch

from tests.hf.dropin.compare import replaced


@contextlib.contextmanager
def reads(model, before=lambda count: None):
    """Give a list that gets the number of tokens in each call, of which `before` is told."""
    counts, embed = [], torch.embedding
    table = model.get_input_embeddings().weight

    def counted(weight, ids, *rest, **options):
        if weight is table:
            before(len(counts))
            counts.append(ids.numel())
        return embed(weight, ids, *rest, **options)

    with replaced(torch, "embedding", counted):
        yield counts


def distinct(sequences):
    """Count the tokens that differ in what comes before them, or in themselves."""
    return len({tuple(row[:end]) for row in sequences for end in range(1, len(row) + 1)})
