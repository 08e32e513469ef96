"""Input that could pass for something else is read rightly or refused."""

import numpy as np
import pytest

import pydecode
from pydecode import Sampler, SamplingConfig
from tests.inputs.test_arrays import OnlyDLPack


@pytest.mark.parametrize("samples", [1, 2])
def test_generate_reads_bfloat16_from_a_bare_dlpack_source(samples):
    torch = pytest.importorskip("torch")

    def model(rows):
        return OnlyDLPack(torch.tensor([[1.0, 2.0, -1.0]] * len(rows), dtype=torch.bfloat16))

    [results] = pydecode.generate(
        model, [[0]], max_new_tokens=2, temperature=0, num_return_sequences=samples
    )
    assert [result.tokens for result in results] == [[1, 1]] * samples


def test_a_list_of_tensors_is_read_as_rows():
    torch = pytest.importorskip("torch")
    row = torch.tensor([1.0, 2.0, -1.0], dtype=torch.bfloat16, requires_grad=True)
    assert pydecode.sample([row, -row], temperature=0).tolist() == [1, 2]


def test_writing_into_a_tensor_is_seen_by_autograd():
    torch = pytest.importorskip("torch")
    saved = torch.tensor([1.0, 2.0, 3.0])
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    pydecode.log_softmax(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("length", [100, 128, 130])
def test_an_int32_mask_of_zeros_and_ones_is_not_taken_for_a_bitmask(length):
    with pytest.raises(ValueError, match="mask != 0"):
        pydecode.probs(np.zeros(128), mask=np.ones(length, np.int32))


def test_do_sample_on_a_config_that_is_greedy_is_refused():
    config = SamplingConfig.from_dict({"top_p": 0.9}, dialect="transformers")
    with pytest.raises(ValueError, match="Pass a temperature"):
        pydecode.generate(lambda rows: [[0.0]], [[0]], config, max_new_tokens=1, do_sample=True)


def test_a_stored_config_with_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="zzz_sampler"):
        SamplingConfig.from_dict({"format_version": 1, "zzz_sampler": 2})


def test_update_refuses_a_forced_eos_that_could_never_act():
    with pytest.raises(ValueError, match="max_new_tokens"):
        Sampler(prompt=[[1]]).update(forced_eos_token_id=3)
    sampler = Sampler(prompt=[[1]], max_new_tokens=1)
    sampler.update(forced_eos_token_id=3)
    assert sampler.step([[9.0, 0.0, 0.0, 0.0]]).tolist() == [3]


def test_an_added_row_takes_the_settings_that_all_rows_were_given():
    configs = [SamplingConfig(top_k=1, eos_token_id=1, logit_bias={0: b}) for b in (5, 9)]
    sampler = Sampler(configs, prompt=[[0], [0]])
    sampler.add(prompt=[0])
    assert sampler.step([[0.0, 0.1]] * 3).tolist() == [0, 0, 1]
    assert sampler.finished.tolist() == [False, False, True]
