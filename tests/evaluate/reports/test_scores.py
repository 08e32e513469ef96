"""Judges that return numbers."""

import json
import math
import re
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from pydecode import evaluate
from tests.evaluate.reports.test_reporting import by_hand, write
from tests.fresh_process import not_in_c

pytest.importorskip("pandas")
pytestmark = [not_in_c, pytest.mark.filterwarnings("ignore:.* samples failed")]

RATINGS = {"a": [["2", "2", "8"], ["5", "7", "9"], ["1", "1", "1"]], "b": [["1"] * 3] * 3}


def rating(record):
    return float(record["reply"])


def test_the_score_is_a_mean_over_prompts_and_the_vote_has_its_own(out):
    table = evaluate.report(write(out, RATINGS), judge=rating, extract="number")
    expected = by_hand("score", 4, 7, 1) | by_hand("majority_score", 2, 7, 1)  # 5, 7 and 9 tie
    assert table.iloc[0][list(expected)].to_dict() == pytest.approx(expected)
    assert not {"accuracy", "majority"} & set(table)
    gap = evaluate.compare(out, "a", "b", judge=rating).set_index("measure").loc["score"]
    assert [gap.a, gap.b, gap.difference, gap.se] == pytest.approx([4, 1, 3, math.sqrt(3)])


@pytest.mark.parametrize(
    ("kind", "is_a_number"),
    [(bool, False), (np.bool_, False), (int, True), (float, True), (np.float32, True)],
)
def test_verdicts_of_0_and_1_are_wrong_and_right(out, kind, is_a_number):
    write(out, {"a": [["1", "1", "0"], ["0", None, "1"]]})
    marking = {"extract": "number", "pass_at": 2}
    table = evaluate.report(out, judge=lambda record: kind(record["reply"] == "1"), **marking)
    figures = table.iloc[0][["accuracy", "pass@2", "majority"]].tolist()
    assert figures == pytest.approx([1 / 2, 5 / 6, 3 / 4])
    assert table.get("score", [None])[0] == (1 / 2 if is_a_number else None)


def test_among_numbers_of_any_type_true_is_1_and_false_is_0(out):
    verdicts = [True, False, Fraction(1, 2), Decimal("0.25"), np.array(0.75), 3]
    write(out, {"a": [["x"] * len(verdicts)]})
    table = evaluate.report(out, judge=lambda record: verdicts[record["sample"]])
    assert (table.score[0], "accuracy" in table) == (5.5 / 6, False)


@pytest.mark.parametrize(
    "verdict", [math.nan, math.inf, -math.inf, 10**400, Decimal("NaN"), None, "0.5", [1], 2j]
)
def test_a_verdict_that_is_no_finite_number_is_refused(out, verdict):
    with pytest.raises((TypeError, ValueError), match=r"a finite number, .* sample 0 of 'p0'"):
        evaluate.report(write(out, {"a": [["x"]]}), judge=lambda record: verdict)


def test_a_sample_with_no_reply_scores_0_unless_that_could_flatter_it(out):
    write(out, {"a": [["6", None, "<think>9"]]})
    with pytest.warns(UserWarning, match="2 samples have no reply to judge, and score 0"):
        assert evaluate.report(out, judge=rating).score[0] == 2
    assert evaluate.report(out, judge=rating, failed_score=3).score[0] == 4
    write(out, {"a": [["-6", None], [None, None]]})
    with pytest.raises(ValueError, match=r"would put them above .*--failed-score"):
        evaluate.report(out, judge=rating)
    row = evaluate.report(out, judge=rating, extract="number", failed_score=-10).iloc[0]
    assert (row.score, row.majority_score) == (-9, -8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"judge": rating, "pass_at": 2}, r"pass@2 needs samples that are right or wrong.* gave"),
        ({"judge": rating, "failed_score": math.nan}, "must be a finite number"),
        ({"answer": "answer", "failed_score": 0}, "no effect without a judge"),
    ],
)
def test_what_a_score_cannot_give_is_refused(out, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate.report(write(out, RATINGS), **options)


def test_a_score_is_shown_on_the_judges_own_scale(out, saved, printed):
    mine = saved("mine.py", "def judge(record): return -float(record['reply']) / 1000")
    command = "report", write(out, RATINGS), "--judge", f"{mine}:judge"
    assert re.search(r"\na +3 +9 +0 +-0\.00400 ± 0\.00173 ", printed(*command).out)
    compared = printed(*command, "--compare", "a", "b").out
    assert re.search(r"\nscore +-0\.00400 +-0\.00100 +-0\.00300 ", compared)
    write(out, {"a": [["1000", None]]})
    assert json.loads(printed(*command, "--failed-score", "-2", "--json").out)["score"] == -1.5


def test_the_plot_shows_scores_below_0_and_above_1(out):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    write(out, {"a": [["-30"], ["-31"]], "b": [["20"], ["21"]]})
    figure = evaluate.plot_report(evaluate.report(out, judge=rating))
    panel = figure.axes[0]
    left, right = panel.get_xlim()
    assert (panel.get_title("left"), left < -31, right > 21) == ("score", True, True)
    assert not any("%" in label.get_text() for label in panel.get_xticklabels())
    pyplot.close(figure)
