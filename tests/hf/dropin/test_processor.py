"""pydecode.hf.LogitsProcessor inside the stock generate()."""

import pytest
import torch

from pydecode import SamplingConfig
from pydecode.hf import LogitsProcessor
from tests.hf.dropin.compare import (
    WITH_SCORES,
    assert_same,
    ours,
    padded_batch,
    stock,
)

EDITS = {"frequency_penalty": 3.0, "logit_bias": {9: 5.0}}


def test_it_gives_the_scores_of_the_stock_processors(model):
    settings = {"temperature": 0.7, "top_p": 0.8, "no_repeat_ngram_size": 1}
    outputs = []
    for options in (settings, {"logits_processor": [LogitsProcessor(SamplingConfig(**settings))]}):
        torch.manual_seed(0)
        outputs.append(stock(model, do_sample=True, top_k=0, **options, **WITH_SCORES))
    assert_same(*outputs)


def test_it_finds_where_each_new_prompt_ends(model):
    processor = LogitsProcessor(**EDITS)
    for batch in (padded_batch(), padded_batch(), padded_batch((14, 9, 3), 1), padded_batch((2,))):
        assert_same(
            stock(model, logits_processor=[processor], **batch), ours(model, **EDITS, **batch)
        )


@pytest.mark.parametrize("beams", [1, 3])
def test_a_mask_hides_padding_and_values_may_be_per_prompt(model, beams):
    settings = {"repetition_penalty": [1.0, 2.0, 3.0], "logit_bias": {1: 6.0}}
    processor = LogitsProcessor(attention_mask=padded_batch()["attention_mask"], **settings)
    expected = ours(model, num_beams=beams, **settings)
    assert_same(stock(model, logits_processor=[processor], num_beams=beams), expected)


def test_it_refuses_a_batch_that_it_was_not_made_for(model):
    with pytest.raises(ValueError, match="made for 2 prompts"):
        stock(model, logits_processor=[LogitsProcessor(temperature=[0.5, 0.7])])


@pytest.mark.parametrize("setting", [{"mirostat": 2}, {"forced_eos_token_id": 2}])
def test_it_refuses_settings_that_need_the_loop(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        LogitsProcessor(**setting)
