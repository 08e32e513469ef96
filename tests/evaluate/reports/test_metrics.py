"""chrF and BLEU, against sacreBLEU's public functions."""

import json
import re
import sys

import numpy as np
import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.evaluate.reports.test_reporting import record, write
from tests.fresh_process import not_in_c

pytest.importorskip("pandas")
sacrebleu = pytest.importorskip("sacrebleu")
pytestmark = [not_in_c, pytest.mark.filterwarnings("ignore:.* samples failed")]

THEIRS = {
    "chrf": sacrebleu.CHRF,
    "chrf++": lambda: sacrebleu.CHRF(word_order=2),
    "bleu": sacrebleu.BLEU,
}
WORDS = [f"{consonant}{vowel}t" for consonant in "bcdfhmnprs" for vowel in "aeiou"]
CHINESE = ["今天的天气非常好。", "我喜欢在图书馆读书。"]


def garbled(rng, text, share):
    words = [rng.choice(WORDS) if rng.random() < share else word for word in text.split()]
    return " ".join(words[: rng.integers(len(words) - 2, len(words) + 1)])


def translations(prompts, samples):
    """Return references, and two configs' replies, which do well and badly on the same ones."""
    rng = np.random.default_rng(0)
    references = [" ".join(rng.choice(WORDS, rng.integers(5, 15))) + "." for _ in range(prompts)]
    hardness = rng.random(prompts) * 0.6
    replies = {
        config: [
            [garbled(rng, reference, share + handicap) for _ in range(samples)]
            for reference, share in zip(references, hardness, strict=True)
        ]
        for config, handicap in (("a", 0), ("b", 0.1))
    }
    return references, replies


@pytest.mark.parametrize("name", THEIRS)
def test_a_metric_is_sacrebleus_of_all_replies_with_its_signature(out, name):
    references, replies = translations(6, 3)
    references = [[text, text.upper(), text[4:]][: 1 + n % 3] for n, text in enumerate(references)]
    texts = [list(samples) for samples in replies["a"]]
    hypotheses = [reply for samples in texts for reply in samples]
    texts[0][:] = None, f"<think>{references[0][0]}", f"<think>bat cat</think>{texts[0][2]}"
    hypotheses[:2] = "", ""
    streams = [
        [own[n] if n < len(own) else None for own in references for _ in range(3)] for n in range(3)
    ]
    theirs = THEIRS[name]()
    table = evaluate.report(write(out, {"a": texts}, references), answer="answer", metric=name)
    assert 10 < table[name][0] == theirs.corpus_score(hypotheses, streams).score
    assert table[f"{name}_signature"][0] == str(theirs.get_signature())
    assert not {"accuracy", "majority"} & set(table)


@pytest.mark.parametrize("name", ["chrf", "bleu"])
def test_the_errors_agree_with_sacrebleus_bootstrap_over_prompts(out, name):
    references, replies = translations(150, 1)
    write(out, replies, references)
    a, b = ([reply for [reply] in replies[config]] for config in "ab")
    theirs = json.loads(
        THEIRS[name]()
        .corpus_score(a, [references], n_bootstrap=1000)
        .format(3, signature="a:b", is_json=True)
    )
    table = evaluate.report(out, answer="answer", metric=name)
    assert 1.96 * table[f"{name}_se"][0] == pytest.approx(theirs["confidence_var"], rel=0.1)

    gap = evaluate.compare(out, "a", "b", answer="answer", metric=name).iloc[0]
    assert gap.difference == table[name][0] - THEIRS[name]().corpus_score(b, [references]).score

    # Copies of a sample tell nothing new.
    write(out, {"a": [[reply] * 2 for reply in a]}, references)
    doubled = evaluate.report(out, answer="answer", metric=name)
    assert doubled[f"{name}_se"][0] == pytest.approx(table[f"{name}_se"][0])


def test_a_difference_is_over_the_shared_prompts_with_the_jackknifes_error(out):
    references, replies = translations(6, 1)
    write(out, {"a": replies["a"], "b": replies["b"][:5]}, references)

    def difference(kept):
        a, b = ([replies[config][n][0] for n in kept] for config in "ab")
        streams = [[references[n] for n in kept]]
        return sacrebleu.corpus_chrf(a, streams).score - sacrebleu.corpus_chrf(b, streams).score

    with pytest.warns(UserWarning, match="not finished"):
        gap = evaluate.compare(out, "a", "b", answer="answer", metric="chrf").iloc[0]
    left_out = [difference([n for n in range(5) if n != skipped]) for skipped in range(5)]
    expected = [difference(range(5)), np.sqrt(4 * np.var(left_out)), 5]
    assert [gap.difference, gap.se, gap.prompts] == pytest.approx(expected)


def test_text_without_spaces_needs_a_tokenizer_for_bleu(out):
    replies = ["今天的天气很好。", "我喜欢在图书馆看书。"]
    write(out, {"a": [[reply] for reply in replies]}, CHINESE)
    with pytest.raises(ValueError, match=r"written without.*--tokenize"):
        evaluate.report(out, answer="answer", metric="bleu")
    for tokenize in ("zh", "char", "13a"):
        row = evaluate.report(out, answer="answer", metric="bleu", tokenize=tokenize).iloc[0]
        assert row.bleu == sacrebleu.corpus_bleu(replies, [CHINESE], tokenize=tokenize).score
        assert f"tok:{tokenize}|" in row.bleu_signature
    chrf = evaluate.report(out, answer="answer", metric="chrf").chrf[0]
    assert chrf == sacrebleu.corpus_chrf(replies, [CHINESE]).score
    quoting = ["The word 天气 means the weather."]
    write(out, {"a": [quoting]}, quoting)
    assert evaluate.report(out, answer="answer", metric="bleu").bleu[0] == pytest.approx(100)


def test_references_may_be_by_turn_and_a_text_stays_a_text(out):
    def chrf(*records):
        runs.write_jsonl(out, records)
        return evaluate.report(out, answer="is", metric="chrf").chrf[0]

    by_turn = {"metadata": {"is": ["cat", ["hound", "dog"]]}}
    first = record("a", 0, 0, "cat", turn=1, **by_turn)
    assert chrf(first, record("a", 0, 0, "dog", id="p0/2", turn=2, **by_turn)) == 100
    assert chrf(record("a", 0, 0, "dog", last_turn=2, **by_turn)) == 100
    assert chrf(record("a", 0, 0, "cat", last_turn=2, **by_turn)) == 0
    assert chrf(record("a", 0, 0, "[Applause]", metadata={"is": "[Applause]"})) == 100
    for text in ('["hound", "dog"]', "['hound', 'dog']"):
        with pytest.warns(UserWarning, match="are one text each"):
            assert chrf(record("a", 0, 0, text, metadata={"is": text})) == 100


def test_references_with_decomposed_accents_are_pointed_out(out):
    write(out, {"a": [["caf\u00e9"]]}, ["cafe\u0301"])
    with pytest.warns(UserWarning, match="1 references, .* not in Unicode's form NFC"):
        chrf = evaluate.report(out, answer="answer", metric="chrf").chrf[0]
    assert chrf == sacrebleu.corpus_chrf(["caf\u00e9"], [["cafe\u0301"]]).score


def test_extract_cuts_the_reply_and_a_judge_may_stand_beside_a_metric(out):
    write(out, {"a": [["In French: le chat", "I cannot."]]}, ["le chat"])
    expected = sacrebleu.corpus_chrf(["le chat", ""], [["le chat"] * 2]).score
    for extract in ("French: (.*)", lambda reply: reply.partition(": ")[2] or None):
        table = evaluate.report(out, answer="answer", metric="chrf", extract=extract)
        assert table.chrf[0] == expected
    with pytest.raises(TypeError, match="must return a text or None"):
        evaluate.report(out, answer="answer", metric="chrf", extract=len)
    table = evaluate.report(
        out, answer="answer", metric="chrf", judge=lambda record: "chat" in record["reply"]
    )
    assert (table.accuracy[0], "chrf" in table) == (0.5, True)


def test_the_command_shows_metrics_from_0_to_100_with_their_signatures(out, printed, tmp_path):
    references, replies = translations(4, 1)
    command = "report", write(out, replies, references), "--answer", "answer"
    command += "--metric", "chrF,bleu"
    hypotheses = [reply for [reply] in replies["a"]]
    chrf = sacrebleu.corpus_chrf(hypotheses, [references]).score
    bleu = sacrebleu.corpus_bleu(hypotheses, [references]).score
    shown = printed(*command).out
    assert re.search(rf"\na +4 +4 +0 +{chrf:.1f} ± \S+ +{bleu:.1f} ± ", shown)
    signature = "bleu: nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:"
    assert (
        shown.count(signature) == printed(*command, "--compare", "a", "b").out.count(signature) == 1
    )
    assert json.loads(printed(*command, "--json").out.splitlines()[0])["bleu"] == bleu
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = evaluate.plot_report(evaluate.report(out, answer="answer", metric="chrf"))
    left, right = figure.axes[0].get_xlim()
    assert left < chrf < right
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--metric chrf", "needs references"),
        ("--answer answer --metric blue", "Did you mean 'bleu'"),
        ("--answer answer --metric chrf --tokenize zh", "no effect without BLEU"),
        ("--answer answer --metric bleu --tokenize flores200", "that download nothing"),
        ("--answer answer --metric bleu --tokenize spm", "that download nothing"),
        ("--answer answer --metric bleu --extract number", "compares texts"),
        ("--answer answer --metric bleu --first-index 0", "compares texts"),
        ("--answer answer --metric bleu --pass-at 1", "needs a judge"),
    ],
)
def test_a_bad_call_is_refused(out, printed, flags, message):
    write(out, {"a": [["cat"]]})
    assert message in printed("report", out, *flags.split(), status=2).err


def test_a_missing_package_is_named_with_its_extra(out, monkeypatch):
    write(out, {"a": [["cat"]]})
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(ModuleNotFoundError, match=r"sacrebleu\[ja\]"):
        evaluate.report(out, answer="answer", metric="bleu", tokenize="ja-mecab")
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[report\]"):
        evaluate.report(out, answer="answer", metric="bleu")
    assert evaluate.report(out).samples[0] == 1
