"""Inputs for a call, and the comparison of its result with that of transformers."""

import contextlib
import copy
import functools

import tokenizers
import torch
import transformers
from packaging.version import Version

import pydecode.hf
from tests.hf.tiny import SPECIAL_IDS, VOCAB, tiny_model

VERSION = Version(transformers.__version__).release
PAD, EOS = SPECIAL_IDS["pad_token_id"], SPECIAL_IDS["eos_token_id"]
# With so many EOS ids, the rows of a random model end at different lengths.
MANY_EOS = [EOS, *range(4, VOCAB, 7)]
CACHE = "cache" if "cache" in transformers.generation.utils.ALL_CACHE_NAMES else "past_key_values"
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True}

shared_model = functools.cache(tiny_model)


def padded_batch(lengths=(6, 3, 5), seed=0):
    """Return random prompts of these lengths, padded on the left."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, VOCAB, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids.masked_fill(~mask, PAD), "attention_mask": mask.long()}


def ours(model, **arguments):
    """Generate a few tokens, by default for `padded_batch`."""
    return pydecode.hf.generate(model, **_completed(arguments))


def stock(model, **arguments):
    """Do what `ours` does, with transformers alone."""
    return model.generate(**_completed(arguments))


def _completed(arguments):
    inputs = {"input_ids", "inputs", "inputs_embeds", "input_features", "encoder_outputs"}
    defaults = {} if inputs & arguments.keys() else padded_batch()
    if not {"max_length", "generation_config"} & arguments.keys():
        defaults["max_new_tokens"] = 8
    return defaults | arguments


def assert_as_stock(model, **arguments):
    """Compare the two results, and return ours. Each call gets its own stateful arguments."""
    shared = {k: v for k, v in arguments.items() if k in ("tokenizer", "assistant_model")}
    expected = stock(model, **copy.deepcopy(arguments) | shared)
    actual = ours(model, **copy.deepcopy(arguments) | shared)
    assert_same(actual, expected)
    return actual


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        tolerance = 1e-4 if expected.is_floating_point() else 0
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            # After a beam search, the cache belongs to beams that are not returned.
            if name != CACHE or "beam_indices" not in expected:
                assert_same(actual[name], expected[name])
    elif isinstance(expected, tuple | list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, transformers.EncoderDecoderCache):
        assert_same(actual.self_attention_cache, expected.self_attention_cache)
        assert_same(actual.cross_attention_cache, expected.cross_attention_cache)
    elif isinstance(expected, transformers.Cache):
        assert_same(*([(x.keys, x.values) for x in cache.layers] for cache in (actual, expected)))
    else:
        assert actual == expected


def assert_scores_as_stock(model, **arguments):
    """Sample, make transformers draw the same tokens, and compare all that the two return."""
    arguments = {"do_sample": True, **WITH_SCORES, **arguments}
    actual = ours(model, seed=0, **copy.deepcopy(arguments))
    columns = iter(actual.sequences[:, -len(actual.scores) :].T)
    if "top_p" in arguments:
        arguments["top_p"] -= 1e-6  # where pydecode cuts
    with replaced(torch, "multinomial", lambda *args, **kwargs: next(columns)[:, None]):
        assert_same(actual, stock(model, **arguments))
    return actual


@contextlib.contextmanager
def replaced(owner, name, value):
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if original is None else setattr(owner, name, original)


@contextlib.contextmanager
def batch_sizes(model):
    """Give a list that gets the number of rows of each call. A hook would keep the full batch."""
    sizes = []
    head = model.get_output_embeddings()
    original = head.forward

    def forward(hidden):
        sizes.append(len(hidden))
        return original(hidden)

    with replaced(head, "forward", forward):
        yield sizes


class RowLimits(transformers.StoppingCriteria):
    """Ends each row at its own length, so it must see all rows in their places."""

    def __init__(self, limits, start):
        self.lengths = torch.tensor(limits) + start

    def __call__(self, input_ids, scores, **kwargs):
        return input_ids.shape[1] >= self.lengths


def differ(one, other):
    try:
        assert_same(one, other)
    except (AssertionError, ValueError):
        return True
    return False


def tiny_tokenizer():
    """Return a tokenizer of the tiny models, with one character a token."""
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ01234"
    vocabulary = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *letters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
