"""A call that takes a slower way than its model could says so, once, with the cause and the fix."""

import json
import warnings

import pytest
import torch

import pydecode
from pydecode import SlowRunnerWarning, cli, evaluate, hf
from pydecode.hf._model import kernels
from tests.evaluate import runs
from tests.hf.dropin.compare import ours, padded_batch
from tests.hf.every_type import tiny_model_of_type
from tests.hf.tiny import tiny_model

TOKENIZER = runs.tiny_parts()[1]
CALLS = {
    "generate": lambda model: pydecode.generate(hf.Model(model), [[5, 6], [7]], max_new_tokens=2),
    "start": lambda model: hf.Model(model).start([[5, 6], [7]]),
    "score": lambda model: evaluate.score(model, TOKENIZER, [[5, 6]], [[7, 8]]),
    "stand-in": ours,
}


def said(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return [str(one.message) for one in caught if one.category is SlowRunnerWarning]


def hooked():
    model = tiny_model("llama")
    model.model.layers[1].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("make", "cause", "fix"),
    [
        (hooked, "model.layers.1 has a hook", "Take that off"),
        (lambda: tiny_model("gpt2").train(), "in training mode", "model.eval()"),
        (lambda: tiny_model("llama").double(), "torch.float64", "Load it in float32"),
    ],
    ids=["hook", "dropout", "float64"],
)
def test_each_kind_of_call_warns_once_for_a_model(call, make, cause, fix):
    model = make()
    assert not said(hf.which_runner, model)
    [message] = said(call, model)
    assert cause in message
    assert fix in message
    assert fix in hf.which_runner(model).fix
    assert not any(said(again, model) for again in CALLS.values())


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("model_type", ["llama", "bloom", "t5", "mamba"])
def test_a_model_on_its_fastest_way_gets_none(call, model_type):
    model = tiny_model(model_type)
    if hf.which_runner(model).kernels == "torch" and kernels.obstacle(model):
        pytest.skip("this build has no kernels")
    assert not said(call, model)
    assert not hf.which_runner(model).fix


@pytest.mark.parametrize(
    ("make", "runner"), [(hooked, "plain"), (lambda: tiny_model("llama"), "torch")]
)
def test_a_runner_that_was_asked_for_gets_none(make, runner):
    assert not said(hf.Model(make(), runner=runner).start, [[5, 6], [7]])
    assert not said(ours, make(), runner=runner)


def test_it_points_at_the_call_and_names_the_rate_to_turn_off():
    with pytest.warns(SlowRunnerWarning, match="its attention_dropout set to 0") as caught:
        CALLS["generate"](tiny_model("llama", attention_dropout=0.1).train())
    assert caught[0].filename == __file__


def test_the_stand_in_names_what_in_a_call_costs_the_packed_runner():
    model = tiny_model("llama")
    on_the_right = {name: rows.flip(1) for name, rows in padded_batch().items()}
    [message] = said(ours, model, **on_the_right)
    assert "padding_side='left'" in message
    [message] = said(ours, model, return_dict_in_generate=True)
    assert "leave out return_dict_in_generate" in message
    assert not said(ours, model, return_dict_in_generate=True)


def test_a_model_that_cannot_be_padded_warns_only_where_that_splits_a_batch():
    model = tiny_model_of_type("roberta")
    assert not said(hf.Model(model).start, [[5, 6], [7, 8]])
    [message] = said(hf.Model(model).start, [[5, 6], [7]])
    assert "only rows of equal length share a call" in message


def test_as_an_error_it_is_raised_each_time_and_fails_no_record(tmp_path):
    model, tokenizer = runs.tiny_parts()
    model.train()
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowRunnerWarning)
        for _ in range(2):
            with pytest.raises(SlowRunnerWarning):
                hf.complete(model, tokenizer, "a", max_new_tokens=2)
        with pytest.raises(SlowRunnerWarning):
            evaluate.run(["a"], model.double().eval(), tmp_path / "out", tokenizer=tokenizer)


def test_info_tells_the_same(tmp_path, capsys):
    model, tokenizer = runs.tiny_parts("llama")
    model.double().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert cli.main(["info", "--json", "--model", str(tmp_path)]) == 0
    facts = json.loads(capsys.readouterr().out)
    [message] = said(CALLS["start"], model)
    assert message.endswith(f"{facts['reason'].rpartition(', as ')[2]}. {facts['fix']}")


@pytest.mark.filterwarnings("ignore::pydecode.SlowRunnerWarning")
@pytest.mark.parametrize(
    ("model_type", "runner"),
    [("llama", None), ("llama", "plain"), ("mistral", None), ("mamba", None)],
)
def test_another_default_device_changes_no_result(model_type, runner):
    def results():
        model = hf.Model(tiny, runner=runner)
        [beams] = pydecode.generate(model, [[5, 6, 7]], max_new_tokens=6, num_beams=2)
        [score] = evaluate.score(tiny, TOKENIZER, [[5, 6]], [[7, 8]], runner=runner)
        return beams[0].tokens, hf.which_runner(tiny, runner).name, score.logprobs

    tiny = tiny_model(model_type)
    with torch.device("meta"):
        *found, logprobs = results()
    *expected, expected_logprobs = results()
    assert found == expected
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)
