"""Each translation family's language tokens work as they do in transformers."""

import pytest

from pydecode import evaluate
from pydecode.cli import main
from tests.evaluate import runs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", "5.0")

from pydecode import hf  # noqa: E402
from tests.hf.tiny import tiny_model  # noqa: E402

PIECES = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcdefgh"]
SCORED = [(piece, -1.0) for piece in PIECES]
NUMBERED = {piece: token for token, piece in enumerate(PIECES)}
# The type of model, its tokenizer, the source's language and two others, and what names those.
FAMILIES = {
    "mBART": ("mbart", "MBart", SCORED, "en_XX", "ro_RO", "de_DE", "decoder_start_token_id"),
    "mBART-50": ("mbart", "MBart50", SCORED, "en_XX", "ro_RO", "de_DE", "forced_bos_token_id"),
    "NLLB": (
        "m2m_100",
        "Nllb",
        NUMBERED,
        "eng_Latn",
        "ron_Latn",
        "deu_Latn",
        "forced_bos_token_id",
    ),
}


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    model_type, name, vocab, source, *targets, keyword = request.param
    tokenizer = getattr(transformers, f"{name}Tokenizer")(vocab=vocab.copy(), src_lang=source)
    model = tiny_model(
        model_type, vocab_size=len(tokenizer), decoder_start_token_id=2, init_std=0.5
    )
    return model, tokenizer, targets, keyword


def stock_tokens(model, tokenizer, prompt, **options):
    inputs = tokenizer(prompt, return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=6, **options)[0, 1:].tolist()


@pytest.mark.parametrize("beams", [1, 2])
def test_each_prompt_is_translated_into_its_own_language(family, beams, tmp_path):
    model, tokenizer, targets, keyword = family
    ids, options = tokenizer.convert_tokens_to_ids(targets), {"num_beams": beams}
    expected = [stock_tokens(model, tokenizer, "abc", **options, **{keyword: one}) for one in ids]
    assert expected[0] != expected[1]
    options["max_new_tokens"] = 6
    results = hf.complete(model, tokenizer, ["abc"] * 2, **options, **{keyword: ids})
    assert [one.tokens for [one] in results] == expected
    rows = [{"id": 0, "prompt": "abc"}, {"id": 1, "prompt": "abc", keyword: ids[1]}]
    evaluate.run(rows, model, tmp_path / "out", tokenizer=tokenizer, **options, **{keyword: ids[0]})
    assert [tokens for _, tokens in sorted(runs.tokens(tmp_path / "out").items())] == expected


def test_a_translation_is_scored_as_its_labels_are(family):
    model, tokenizer, [target, _], keyword = family
    named = {keyword: tokenizer.convert_tokens_to_ids(target)}
    [by_keyword] = evaluate.score(model, tokenizer, "abc", "de fg", **named)
    tokenizer.tgt_lang = target
    [by_tokenizer] = evaluate.score(model, tokenizer, "abc", "de fg")
    inputs = tokenizer("abc", text_target="de fg", return_tensors="pt")
    own = model(**inputs).logits[0].log_softmax(-1).gather(1, inputs.labels.T)[:, 0]
    expected = own[(inputs.labels[0] > 3) & (inputs.labels[0] < len(PIECES))].tolist()
    for found in (by_keyword, by_tokenizer):
        assert found.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", [FAMILIES["mBART-50"], FAMILIES["NLLB"]], indirect=True)
def test_a_translation_into_no_named_language_is_not_scored(family):
    model, tokenizer, _, _ = family
    with pytest.raises(ValueError, match="language is not known"):
        evaluate.score(model, tokenizer, "abc", "de fg")


def test_a_record_is_explained_from_its_own_start(tmp_path, capsys):
    folder = runs.save_tiny_model(tmp_path / "model", model_type="bart")
    out = str(tmp_path / "out")
    options = {"max_new_tokens": 3, "encoder_no_repeat_ngram_size": 1}
    evaluate.run([{"id": 0, "prompt": "a", "decoder_start_token_id": 77}], folder, out, **options)
    assert main(["explain", "--record", out, "--id", "0"]) == 0
    assert "draws the recorded token" in capsys.readouterr().out


def test_a_causal_model_has_no_decoder_start():
    with pytest.raises(ValueError, match="is for encoder-decoder models"):
        hf.complete(*runs.tiny_parts(), "a", decoder_start_token_id=5)
    with pytest.raises(ValueError, match="is for encoder-decoder models"):
        evaluate.score(*runs.tiny_parts(), "a", "b", decoder_start_token_id=5)
