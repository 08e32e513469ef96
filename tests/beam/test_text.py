"""Beam search on text: `complete` and the command."""

import copy

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import pydecode
from pydecode import cli
from tests.beam import peer
from tests.hf import tiny, vocabularies

OWN = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2}


@pytest.fixture(scope="module", params=["llama", "bart"])
def saved(request, tmp_path_factory):
    """Save a tiny model whose generation config asks for beams."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), vocabularies.byte_level()
    model = tiny.tiny_model(request.param, vocab_size=len(tokenizer))
    eos = {"eos_token_id": tokenizer.eos_token_id, "forced_eos_token_id": None}
    model.generation_config.update(max_new_tokens=10, **eos, **OWN)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), model, tokenizer


def complete(saved, **options):
    return pydecode.hf.complete(*saved[1:], "Hello", **options)[0]


@pytest.mark.parametrize("options", [{}, {"num_beams": 5}, {"length_penalty": 0.5}])
def test_complete_starts_from_the_models_own_search(saved, options):
    _, model, tokenizer = saved
    [[(tokens, score)]] = peer.generate(model, [tokenizer("Hello").input_ids], **options)
    [result] = complete(saved, **options)
    assert (result.tokens, result.score) == (tokens, pytest.approx(score, abs=1e-4))


def test_one_beam_or_a_config_sets_the_models_search_aside(saved):
    assert complete(saved, num_beams=1)[0].score is None
    assert complete(saved, config=pydecode.SamplingConfig())[0].score is None


def test_asking_for_beams_turns_off_the_sampling_in_a_models_config(saved):
    model = copy.deepcopy(saved[1])
    model.generation_config.update(do_sample=True, temperature=5.0)
    sampling, expected = (None, model, saved[2]), complete(saved)
    assert complete(sampling, num_beams=3, seed=1) == complete(sampling, temperature=0) == expected
    assert complete(sampling, seed=1) == complete(saved, seed=1, temperature=5.0) != expected


def test_a_stop_string_ends_a_beam_and_is_cut_from_its_text(saved):
    options = {"force_words": ["hi"], "num_return_sequences": 3, "length_penalty": 0}
    results = complete(saved, stop="hi", **options)
    assert results
    for result in results:
        assert result.finish_reason == "stop"
        assert saved[2].decode(result.tokens).endswith(" hi")
        assert result.text.endswith(" ")


def test_forced_words_are_in_the_text(saved):
    results = complete(saved, force_words=["ox", ["up", "on"]], num_return_sequences=3)
    assert results
    assert all(" ox" in r.text and (" up" in r.text or " on" in r.text) for r in results)


@pytest.mark.parametrize(("error", "words"), [(ValueError, [" "]), (TypeError, [[1, 2]])])
def test_forced_words_must_be_text(saved, error, words):
    with pytest.raises(error, match="force_words"):
        complete(saved, force_words=words)


def test_a_stream_leaves_out_the_models_beams_only_when_told_to(saved):
    with pytest.raises(ValueError, match="pass num_beams=1"):
        pydecode.hf.stream_text(*saved[1:], "Hello")
    text = "".join(pydecode.hf.stream_text(*saved[1:], "Hello", num_beams=1))
    assert text == complete(saved, num_beams=1)[0].text
    with pytest.raises(ValueError, match="num_beams"):
        pydecode.hf.stream_text(*saved[1:], "Hello", num_beams=2)


def command(folder, flags):
    return cli.main(["generate", "--model", folder, "--prompt", "Hello", *flags.split()])


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--num-beams 1", {"num_beams": 1}),
        ("--num-beams 6 --early-stopping never", {"num_beams": 6, "early_stopping": "never"}),
        ("--num-beams 2 --do-sample --seed 3", {"num_beams": 2, "do_sample": True, "seed": 3}),
        ("--force-word ox --force-word up on", {"force_words": ["ox", ["up", "on"]]}),
        ("--force-words-ids [[70,71]]", {"force_words_ids": [[70, 71]]}),
        (
            "--num-beam-groups 3 --diversity-penalty 2",
            {"num_beam_groups": 3, "diversity_penalty": 2},
        ),
    ],
)
def test_the_command_prints_what_complete_returns(saved, capsys, flags, options):
    assert command(saved[0], flags) == 0
    assert capsys.readouterr().out == complete(saved, **options)[0].text + "\n"


def test_the_command_numbers_several_results(saved, capsys):
    assert command(saved[0], "--num-return-sequences 2") == 0
    first, second = complete(saved, num_return_sequences=2)
    assert capsys.readouterr().out == f"--- 1\n{first.text}\n--- 2\n{second.text}\n"


@pytest.mark.filterwarnings("ignore:no sequence")
def test_the_command_fails_when_no_sequence_holds_the_words(saved, capsys):
    assert command(saved[0], "--force-words-ids [[70,70],[71,71]] --max-new-tokens 3") == 1
    assert "no sequence" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-beams 0", "num_beams"),
        ("--num-beams 2 --top-p 0.9", "add --do-sample"),
        ("--num-beams 2 --num-return-sequences 3", "at most num_beams"),
        ("--num-beams 4 --num-beam-groups 3 --diversity-penalty 1", "must divide"),
    ],
)
def test_wrong_beam_flags_are_refused_before_the_model_loads(capsys, flags, message):
    assert command("/no/such/model", flags) == 2
    assert message in capsys.readouterr().err
