"""Marks, against what a person who reads the text gives. Each table is marked in one report."""

import json
import re
import sys
import threading
import warnings

import pytest

from pydecode import evaluate
from pydecode.evaluate._reports.formula_process import FormulaProcess
from tests.evaluate import runs
from tests.evaluate.reports.test_reporting import record, write
from tests.fresh_process import not_in_c

pytest.importorskip("pandas")
pytestmark = [not_in_c, pytest.mark.filterwarnings("ignore:no sample is right", "ignore:.* a box")]


def row_of(given):
    return given if isinstance(given, dict) else {"answer": given}


def table_of(out, cases, **marking):
    """Report on cases of a row, or only its right answer, and its samples: a config for each."""
    records = [
        record(f"case {number}", 0, sample, text, metadata=row_of(given))
        for number, (given, *texts) in enumerate(cases)
        for sample, text in enumerate(texts)
    ]
    if "judge" not in marking:
        marking.setdefault("answer", "answer")
    return evaluate.report(runs.write_jsonl(out, records), **marking)


def mismarked(out, cases, **marking):
    """Return the wrong marks, for cases of a right answer, its right texts and its wrong ones."""
    marks = [
        (answer, text, is_right)
        for answer, right, wrong in cases
        for is_right, texts in ((True, right), (False, wrong))
        for text in texts
    ]
    records = [
        record(str(is_right), index, 0, text, metadata=row_of(answer))
        for index, (answer, text, is_right) in enumerate(marks)
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not finished")
        table = evaluate.report(runs.write_jsonl(out, records), answer="answer", **marking)
    if all(row.accuracy == (row.config == "True") for row in table.itertuples()):
        return []
    table = table_of(out, [mark[:2] for mark in marks], **marking)  # slower, and says which
    return [mark for mark, got in zip(marks, table.accuracy, strict=True) if got != mark[2]]


MINUS, TIMES, DASH = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"
# A value, its spellings, and the pieces of those that are not it.
SPELLINGS = [
    (0.5, [r"\frac12", r"\dfrac12", r"\tfrac{1}2", r"\frac 1 2", r"\cfrac1{2}"], [1, 2, 12]),
    (0.5, [r"\frac{1.5}{3}", r"{1 \over 2}", "1 / 2", "½", "1\u20442", ".5", "0{,}5"], [3, 2, 5]),
    (0.5, ["50%", r"50\%", "50 percent", r"50\,\text{\%}", "5e-1", "2^{-1}", "5E-01"], [5, -1, 1]),
    (2.5, [r"2\frac{1}{2}", r"2 \frac12", "2 1/2", "2½", "2 ½", "2 and a half"], [0.5, 2, 10.5]),
    (-2.5, [r"-2\frac12", "-2 1/2", r"-\frac52", r"\frac{-5}{2}", r"\frac{5}{-2}"], [2.5, -1.5]),
    (-5, [f"{MINUS}5", f"{DASH}5", r"-\$5", r"\$-5", "-€5", "negative 5", "- 5", "-5°C"], [5]),
    (1000, ["1,000", "1{,}000", r"1,\!000", r"1\,000", "1 000", "1\u202f000", "1'000"], [0, 1]),
    (1000, ["1_000", r"1\ 000", "1~000", "10^3", "10³", "10**3", "1e3", "1 thousand"], [0, 3, 1]),
    (1234567, ["1,234,567", "12,34,567", "1.234.567", r"1,\! 234,\! 567"], [567, 1.234, 34567]),
    (1234.56, ["1,234.56", "1.234,56", "1 234,56", r"\$1{,}234.56"], [56, 1.234, 234.56]),
    (1500, [r"1.5 \times 10^3", r"1.5\cdot10^{3}", f"1.5{TIMES}10³", "1.5 x 10^3"], [3, 1.5, 1000]),
    (1500000, ["1.5 million", r"\$1.5\text{ million}", "150万"], [1.5, 150]),
    ("1/3", [r"0.\overline{3}", r"0.3\bar3", "one third", "0.3333333333333333"], [3, 0, 0.3, 1]),
    (18, ["**18**", "*18*", "_18_", "`18`", r"\textbf{18}", r"\mathbf{18}", "18.00", "+18"], []),
    (18, ["018", "\uff11\uff18", "\u0661\u0668", "eighteen", "18th", "18kg", "Rs.18"], [8, 0.18]),
    (18, [r"18\text{ cm}^2", r"18\,\mathrm{m}", r"18 \mbox{ inches}^2", "18 cm²"], [2]),
    (18, [r"18 \text{ m/s}^2", "18 square feet", r"\$18/hour", "18 a day"], [2, 3]),
    (90, [r"90^\circ", r"90^{\circ}", "90°", r"90 \text{ degrees}", r"90^\circ\text{F}"], []),
    (2105, ["two thousand one hundred and five"], [5, 105]),
]


@pytest.mark.parametrize("extract", ["number", "math"])
@pytest.mark.parametrize("frame", ["%s", "Take 40 and 7. So it is %s.", r"$\boxed{%s}$ in 7 days"])
def test_a_number_is_read_whole_in_any_spelling(out, extract, frame):
    pytest.importorskip("math_verify")
    cases = []
    for value, spellings, pieces in SPELLINGS:
        # Words count only in a text that has no digits.
        texts = [frame % one for one in spellings if "Take" not in frame or not one[:2].isalpha()]
        cases += [(value, texts, []), *((piece, [], texts) for piece in pieces)]
        cases += [(spelling, [frame % value], []) for spelling in spellings]
    assert mismarked(out, cases, extract=extract) == []


# Each holds the numbers 3 and 2, or one of them, and is neither.
NO_PLAIN_NUMBERS = [
    *(r"3\sqrt{2}", r"3\sqrt2", r"\sqrt[3]{2}", r"\frac{\pi}{2}", r"\frac{3}{\pi}", r"2\pi", "2π"),
    *(r"2 \pi", "√2", "sqrt(2)", "3 - 2i", "2i", "x^2", "x^{3}", "x²", "e^{-2}", "2^x", "2x"),
    *("x + 2", "x - 2", "x-2", "2 - x", "3 + x", "x/2", "2/x", "2(x + y)", "(x + y)/2", "2 x"),
    *("(3, 2)", "(3,2)", "[2, 3)", r"(2, \infty)", r"(-\infty, 2]", r"\{2, 3\}", "(x, 2)"),
    *(r"\log 2", r"\log_3 2", r"\ln(2)", r"\sin 2", "f(2)", "x_2", "2_3", r"\binom{3}{2}"),
    *(r"3 \pm 2", r"\pm 2", "x > 2", r"x \le 3", "x ≥ 2", r"2\sqrt{x}", r"\frac{x+3}{2}", "|-2|"),
    *("2-3", f"2{DASH}3", "2 to 3", "between 2 and 3", "2 or 3", "3:2", "3:02", "2/3/2002"),
    *("2002-03-02", "2.3.2002", "March 2", "March 3, 2002", "3 feet 2 inches", "3 h 2 min"),
    *("2 squared", "3 times 2", "x plus 2", "2 times x", "3 million 2 thousand", "2 xy"),
    *(r"\frac{2}{0}", r"\frac{\sqrt{3}}{2}", r"\frac{3}{2}x"),
]


@pytest.mark.parametrize("frame", ["So it is %s.", "The answer is $%s$.", r"Of 2, $\boxed{%s}$."])
def test_a_piece_of_a_formula_a_range_a_time_or_a_date_is_no_answer(out, frame):
    texts = [frame % one for one in NO_PLAIN_NUMBERS]
    cases = [(piece, [], texts) for piece in (2, 3, -2, -3, 1.5, 3.2, 2002)]
    assert mismarked(out, cases, extract="number") == []


def test_a_right_answer_that_is_no_plain_number_is_refused_with_the_way_to_mark_it(out):
    equations = ["3 - xy = 2", "2x + y = 3", "y = 2x"]
    others = ["none", "2, 3", "3,2", "2!", "2 m", "2 R", "one two"]
    for answer in NO_PLAIN_NUMBERS + equations + others:
        with pytest.raises(ValueError, match=r"'p0' holds no plain number: .* --extract math"):
            table_of(out, [(answer, "3")], extract="number")


FINAL_ANSWERS = [
    r"She sells $\boxed{18}$ pies. That covers all 7 days.",
    r"\fbox{18} in 7 days",
    r"$\boxed 18$ in 7 days",
    r"\boxed {\boxed{18}} in 7 days",
    r"First $\boxed{7}$. That was a slip, so $\boxed{18}$.",
    r"$\boxed{18}$, or $\boxed{\frac{36}{2}}$, in 7 days",
    r"\boxed{18}. The final answer is 7, to go in \boxed{}.",
    r"\boxed{x = 18} in 7 days",
    r"\boxed{18 \text{ pies}} in 7 days",
    r"\boxed{18} and again \boxed{7",
    "<answer>18</answer> in 7 days",
    "The answer is 18. That covers 7 days.",
    "The answer is $18 for 7 days.",
    "The answer is 7 + 11 = 18.",
    "The answer is 7. Wait, it is 18.",
    "**Final Answer:** 18\n\nThat covers 7 days.",
    "Answer: 18 pies\nThat covers 7 days.",
    "Answer: 7 pies are made on each day. With the rest, 18.",
    "Answer:\n1. Count the days\n2. Get 18",
    "7 + 11 = <<7+11=18>>18\n#### 18\nQuestion: In 7 days",
    "#### 7. Add them\nThat makes 18.",
    '{"answer": 18, "days": 7}',
    "She makes **$18** in 7 days.",
    "**Step 7:** that makes 18",
    "**7** + 11 = 18",
    "In 7 days:\n- 18 pies",
    "In 7 days, the total - 18!",
    "In 7 days (that is, 18)",
    "It goes from 7 to 18.",
    "In 7 days, 18 kg of CO2.",
    "In 7 days it grows 18m.",
    "In 7 days it takes 18Mb on her mp3 player.",
    "In 7 days it is 18.0 (to 1 decimal place).",
    "The answer is 7 pies + 11 pies = 18 pies.",
    "The answer is 18 because 18 - 11 = 7.",
    "If the answer is 7, some are left. So it is 18.",
    "She has 18 eggs (11 + 7).",
    "The answer is about 18, for 7 days.",
    r"\boxed{\textbf{(C)}\ 18} in 7 days",
    r"\boxed{\text{It is 18}} in 7 days",
    r"\boxed{18^{\text{th}}} in 7 days",
    r"\boxed{\left(18\right)} in 7 days",
    "In 7 days it fills 18 m^3.",
    r"\boxed{18 m^2}",
    r"So $x \approx 18$",
    r"So \( 7 + 11 = 18 \).",
    "7天之后是18个。",
    "**Final Answer:**\n$$\n18\n$$\nThat covers 7 days.",
    "The answer is:\n\\[\n18\n\\]\nfor n = 7.",
    "The answer is 18, attained when $x=7$.",
    "The answer is 18, because $18-11=7$.",
    "The answer is **18** since $11+3 > 7$.",
    "Final Answer: The minimum value is $18$ when $x=7$.",
    "**Answer:** The minimum value is $18$, attained at $x=7$.",
    "Final Answer: The value of $f(x)$ at $x=7$ is $18$.",
    "Answer: $18 for 7 days",
    "#### 7. **Money**\n9*2=18 dollars",
    "#### **7. Money**\n9*2=18 dollars",
    "#### 7 Days Later\nShe has 18.",
    "The answer is 18.\n#### Explanation\nIt takes 7 days.",
    r"\boxed{m+n=18}",
    "The answer is 18. She actually sells only 7 eggs.",
    "The answer is 18. A common mistake is to forget the 7 eggs.",
    "The answer is 18. Wait, let me double check: 9 * 2 = 18, and 16 - 9 = 7. Yes.",
    "The answer is 7. Wait, let me check: 7 leaves some out, so it is 18.",
    "The answer is 7. Actually, it is 18.",
    "The answer is 7. I made a mistake: it is 18.",
    "My first answer is 7, but that ignores muffins. So she makes $18.",
    "Let's check whether this answer is 7% off: 9*2 = 18.",
    "**Final Answer:**\n16 - 9 = 7 eggs\n7 + 11 = $18",
    "The answer is:\n- 18 apples",
    "She has 18, not 7.",
    "The answer is not 7. It is 18.",
    '{"final_answer": 18, "days": 7}',
    "7+11=18(元)",
    "In 7 days, 18(dollars)",
    "Σε 7 μέρες είναι 18 ευρώ.",
    *(f"In 7 days it costs {currency}18." for currency in ("R$", "AU$", "RM")),
    "In 7 days she needs 18 t-shirts.",
    "It fell by $7 to $18.",
]


@pytest.mark.parametrize("extract", ["number", "math"])
def test_the_answer_is_the_one_that_the_text_gives_as_final(out, extract):
    pytest.importorskip("math_verify")
    undecided = [r"\boxed{7} or \boxed{18}", "The answer is 7 or 18.", r"7, so \boxed{18"]
    undecided += ["The roots are x = 7 and x = 18.", "They are 2, 7, and 18.", r"\boxed{>18}"]
    undecided += [r"\boxed{\text{not } 18}", "The answer is not 18.", "The answer is not $18$."]
    cases = [(18, FINAL_ANSWERS, undecided), (7, [], FINAL_ANSWERS + undecided)]
    cases += [("7 + 11 = <<7+11=18>>18 pies\n#### 18", ["18"], ["7"])]
    cases += [(r"In 7 days, $\boxed{18}$ of the 20.", ["18"], ["7", "20"])]
    assert mismarked(out, cases, extract=extract) == []


def test_a_calculation_stands_for_its_result_and_an_equation_does_not(out):
    pytest.importorskip("math_verify")
    sums = ["10 - 4 = 6", "2 x 3 = 6", "$2 + $4 = $6", "3! = 6", r"\binom42=6", "f(2) = 6"]
    sums += ["1 + 2 = 3, 3 * 2 = 6", "1+2=3\n3*2=6", "10 - 4 = <<10-4=6>>6", r"\log_2 64 = 6"]
    sums += [r"2 \times 3 = 6 \text{ pies}", "9 pies - 3 pies = 6 pies", r"\frac{12}{2}=3+3=6"]
    boxes = [rf"\boxed{{{one}}}" for one in sums]
    wrong = ["10", "2", r"\boxed{1 + 1 = 2}", r"\boxed{10 - 4 = 7}"]
    cases = [(one, ["So there are 6.", r"\boxed{3 + 3 = 6}"], wrong) for one in sums]
    cases += [(6, boxes, [r"\boxed{6 = 2x}"]), (10, [], boxes)]
    cases += [(r"\sqrt8 = 2\sqrt2", [r"\boxed{2\sqrt2}"], ["2", r"\boxed{\sqrt4 = 2}"])]
    cases += [("(1+i)^2 = 2i", ["2i"], ["2"]), (r"\pi \cdot 2^2 = 4\pi", [r"4\pi"], ["4"])]
    cases += [("600 + 600 = 1,200", ["1200"], ["200"]), ("1/4 = 25%", ["0.25"], ["4"])]
    cases += [("0 = x + 2y", ["x + 2y = 0"], ["x + 2y", "0"]), ("6 = 2x", [], ["2x", "2"])]
    cases += [(r"2\theta = 30", [], ["30"]), ("f(1) = 2, f(2) = 7", [], ["7"])]
    assert mismarked(out, cases, extract="math") == []


def test_a_units_letter_follows_a_number_in_prose_and_is_a_variable_in_a_formula(out):
    cases = [(15, ["It costs 15p.", "The force is 15N."], ["It is $15p$.", "It is 15N + 1."])]
    assert mismarked(out, cases, extract="number") == []
    pytest.importorskip("math_verify")
    assert mismarked(out, [("2p", ["So it is 2p."], ["So it is 2."])], extract="math") == []


def test_the_lines_above_a_replys_last_number_are_not_rewritten(out, monkeypatch):
    read = []

    def simplified(text, **options):
        read.append(text)
        return text

    for module in ("final_number", "lone_number"):
        monkeypatch.setattr(f"pydecode.evaluate._reports.{module}.simplified", simplified)
    text = "She has 7 eggs.\n" * 50 + "She makes 18.\nThat is all."
    assert table_of(out, [(18, text)], extract="number").accuracy[0] == 1
    assert not any("eggs" in part for part in read)


def test_boxes_that_number_cannot_work_out_are_pointed_out(out):
    with pytest.warns(UserWarning, match="1 samples have a box .* --extract math"):
        table = table_of(out, [(2, r"\boxed{\sqrt4}", r"\boxed{2}")], extract="number")
    assert table.accuracy[0] == 0.5


FORMULAS = [
    (r"\frac{14}{3}", [r"\dfrac{14}{3}", "14/3", r"4\frac23", "4.666667"], [r"\frac3{14}", "4.67"]),
    (r"3\sqrt{13}", [r"3 \sqrt{13}", r"\sqrt{117}", "3√13", "3*sqrt(13)"], ["13", r"2\sqrt{13}"]),
    (r"\left(3,\frac{\pi}{2}\right)", [r"(3, \pi/2)", "(3, π/2)"], [r"(\frac{\pi}{2}, 3)", "3"]),
    (r"\text{Evelyn}", ["Evelyn", r"\textbf{evelyn}"], [r"\text{Marta}"]),
    ("east", [r"\text{East}"], ["seat"]),
    (r"\text{(C)}", ["C", "(C)"], ["B"]),
    ("6-5i", ["6 - 5i", "-5i + 6", "6 + 5/i"], ["6 + 5i", "5"]),
    ("p-q", ["-q + p"], ["q - p"]),
    ("x^2 + 2x + 1", ["(x+1)^2", "x² + 2x + 1"], ["(x-1)^2", "1"]),
    ("2t", [r"t \cdot 2"], ["2", "2s"]),
    ("a + b + c", ["c + b + a"], ["a + b"]),
    (r"12\pi", [r"12\pi \text{ cm}^2", "12π", r"\pi \cdot 12"], ["12", "37.7"]),
    (r"10,\!080\pi", [r"10080\pi"], [r"80\pi"]),
    ("x = 5", ["5", "x=10/2"], ["y = 5", "x = 6"]),
    ("y = 2x + 3", ["y = 3 + 2x", "2x + 3", "y - 2x = 3"], ["3", "y = 2x"]),
    (0, ["x = 0", "1 - 1"], ["5x - 7y + 4 = 0", "xy - 3 = 0", "0.0000001", r"\frac{1}{10!}"]),
    (6, ["2(3)", "3!", r"\sqrt{36}", r"\binom42", r"2\binom31"], ["5", "6x"]),
    (5, ["2 + 3"], ["2(3)", "(2)(3)", r"\frac{4(6)}{2}"]),
    ("1, -2", ["-2, 1", r"1 \text{ and } -2", r"-2}$ and $\boxed{1"], ["1", "(-2, 1)"]),
    ("(-2, 1)", [r"\left(-2,1\right)", "-2 < x < 1"], ["-2, 1", "(1, -2)", "[-2, 1]"]),
    (r"1 \pm \sqrt{19}", [r"1 - \sqrt{19}, 1 + \sqrt{19}"], [r"1 + \sqrt{19}"]),
    (r"x \in [-2,7]", ["[-2, 7]"], ["(-2, 7)"]),
    (r"(-\infty, 2) \cup (3, \infty)", [r"(3,\infty)\cup(-\infty,2)"], [r"(-\infty, 2)"]),
    ("52_8", ["52_{8}", "(52)_8"], ["52", "52_6"]),
    (r"4:30 \text{ p.m.}", ["4:30 PM", "4:30"], ["2:15", "4:30 am"]),
    (".0000672", [r"6.72 \times 10^{-5}"], ["0.000067", "0"]),
    (r"\frac{1}{2^{2023}}", ["2^{-2023}"], [r"\frac{1}{2^{2024}}", "0"]),
    ("y = 2x", ["x = y/2", "2y = 4x"], ["x = 2y"]),
    ("xy = 1", ["y = 1/x"], ["y = x"]),
    (r"(2, \infty)", ["x > 2", "2 < x"], ["x > 3", "x < 2"]),
    (r"\frac1{1024}", ["2^{-10}", r"\frac{1}{4^5}"], [r"\frac1{1025}"]),
    (
        r"\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}",
        [
            r"\begin{bmatrix} \frac15 \\ -2 \end{bmatrix}",
            r"\begin{pmatrix} .2 \\[6pt] -2 \end{pmatrix}",
        ],
        [r"\begin{pmatrix} -2 \\ 1/5 \end{pmatrix}", "-2"],
    ),
]


def test_formulas_are_right_where_their_values_are_equal(out):
    pytest.importorskip("math_verify")
    frame = r"Step 1 gives 40. So it is $\boxed{%s}$, for all 7."
    cases = [
        (answer, [frame % one for one in right], [frame % one for one in wrong])
        for answer, right, wrong in FORMULAS
    ]
    unboxed = ["%s", "Of 2, it is $%s$.", "Of 2, it is %s.", r"Then \(%s\) is the value of $x$."]
    unboxed += ["The answer is %s. That took 2 steps.", "Answer: $%s$", "So we get\n$$\n%s\n$$"]
    unboxed += ["The answer is:\n\\[\n%s\n\\]\nfor $n = 2$.", "Final Answer: It is $%s$ if $n=2$."]
    unboxed += ["The answer is the formula %s. That took 2 steps."]
    for formula, piece in (r"3\sqrt{13}", 13), ("x^2 + 1", 1), (r"(3, \pi)", 3), ("6 - 5i", 5):
        texts = [one % formula for one in unboxed]
        cases += [(formula, texts, []), (piece, [], texts)]
    cases += [(3, [], ["It is 10 choose 3.", "It is 5 feet 3 inches.", "So it is $3m$."])]
    cases += [("3, 5", ["They are $5$ and $3$.", "The answer is 3 and 5"], ["It is $5$."])]
    cases += [("1, 2", ["The solutions are x = 1 and x = 2.", "They are 1 and 2."], [])]
    cases += [("x^2+2x+1", ["Answer: x² + 2x + 1"], [])]
    cases += [("Evelyn", ["The answer is Evelyn.", "Evelyn"], ["The answer is Marta."])]
    assert mismarked(out, cases, extract="math") == []


@pytest.mark.parametrize("extract", [None, "number", "math", r"(\d+)", str.strip])
def test_the_answer_is_that_of_the_reply_and_not_of_the_thinking(out, extract):
    pytest.importorskip("math_verify")
    right = ["<think>Maybe \\boxed{41}.</think>\n\n42", "Maybe 41.</think>42"]
    wrong = [r"<think>\boxed{42}</think>I cannot tell.", "<think>42", "<think>42</think>"]
    assert mismarked(out, [(42, right, wrong)], extract=extract) == []


def test_a_stored_reply_is_what_is_marked_judged_and_saved(out):
    def split(index, thinking, reply):
        text = f"[THINK]{thinking}" + (f"[/THINK]{reply}" if reply else "")
        parts = {"thinking": thinking, "reply": reply, "metadata": {"answer": 42}}
        return record("a", index, 0, text, **parts)

    runs.write_jsonl(out, [split(0, "41", "42"), split(1, "42", "No."), split(2, "42", None)])
    assert evaluate.report(out, answer="answer", extract="number").accuracy[0] == 1 / 3
    assert evaluate.report(out, judge=lambda one: "42" in one["reply"]).accuracy[0] == 1 / 3
    assert evaluate.texts(out) == ["42", "No.", ""]
    write(out, {"a": [["<think>41</think>42", "<think>42"]]})  # as 0.1 stored them
    assert evaluate.report(out, judge=lambda one: one["reply"] == "42").accuracy[0] == 1 / 2
    assert evaluate.texts(out) == ["42", ""]


def test_equal_answers_vote_together(out):
    def majority(extract, *answers):
        texts = [rf"\boxed{{{answer}}}" for answer in ("7", "7", *answers)]
        return table_of(out, [(7, *texts), (answers[0], *texts)], extract=extract).majority.tolist()

    assert majority("number", "0.5", r"\frac12", r"50\%") == [0, 1]
    assert majority(r"boxed\{(.*)\}", "1000", "1,000", r"\$1000.00") == [0, 1]
    pytest.importorskip("math_verify")
    assert majority("math", r"2\sqrt2", r"\sqrt8", r"2^{3/2}", r"\sqrt7") == [0, 1]


@pytest.mark.parametrize("form", ["y=%dx+1", "%dx+y=1", "(%d,1)", "(1,%d,1)", "1,%d", "x>%d"])
def test_answers_that_differ_vote_without_a_symbolic_comparison(out, monkeypatch, form):
    pytest.importorskip("math_verify")
    requests, ask = [], FormulaProcess.ask

    def counted(process, *formulas):
        requests.append(formulas)
        return ask(process, *formulas)

    monkeypatch.setattr(FormulaProcess, "ask", counted)
    texts = [rf"\boxed{{{form % number}}}" for number in (2, 2, 3, 4, 5, 6)]
    assert table_of(out, [(form % 2, *texts)], extract="math").majority[0] == 1
    assert [len(formulas) for formulas in requests] == [1] * 5


def test_a_formula_that_is_slow_to_compare_is_stopped_and_counted(out, monkeypatch):
    """In a thread, where no alarm can be set, and with a power that C computes in one call."""
    pytest.importorskip("math_verify")
    monkeypatch.setattr("pydecode.evaluate._reports.formula_process.MAX_SECONDS", 1.0)
    texts = [rf"\boxed{{{one}}}" for one in ("9^{9^{9^9}}", r"\sqrt4", "9^{9^{9^9}}", "2")]
    tables = []
    thread = threading.Thread(
        target=lambda: tables.append(table_of(out, [(2, *texts)], extract="math"))
    )
    with pytest.warns(UserWarning, match="2 of 4 answers timed out"):  # noqa: PT031
        thread.start()
        thread.join()
    assert (tables[0].timed_out[0], tables[0].accuracy[0]) == (2, 0.5)


def test_a_text_is_never_run_as_code_and_an_unreadable_right_answer_is_pointed_out(
    out, tmp_path, printed
):
    pytest.importorskip("math_verify")
    code = f"__import__('pathlib').Path('{tmp_path / 'ran'}').touch()"
    frames = [
        "%s",
        r"\boxed{%s}",
        r"\boxed{\text{%s} + 1}",
        r"\boxed{x_{%s}}",
        "The answer is $%s$",
    ]
    write(out, {"a": [[frame % code for frame in frames]] * 2}, ["x + 1", code])
    shown, errors = printed("report", out, "--answer", "answer", "--extract", "math")
    assert not (tmp_path / "ran").exists()
    assert re.search(r"failed +timed_out +accuracy", shown)
    assert "math-verify cannot read 1 right answers" in errors


def test_without_math_verify_the_error_names_the_extra(out, printed, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    flags = "--answer", "answer", "--extract", "math"
    errors = printed("report", write(out, {"a": [["1"]]}), *flags, status=1).err
    assert 'pip install ".[report]"' in errors


@pytest.mark.parametrize(
    ("pattern", "answer", "right", "wrong"),
    [
        (":(.+)", "10:30", ["Answer: 10:30"], ["Answer: 30"]),
        (":(.+)", "A: 18", ["Answer: 18"], ["Answer: 19"]),
        (":(.+)", "It is late.\nAnswer: noon", ["Answer: noon"], ["Answer: late"]),
        (r"\bis (.+)", "less is more", ["The motto is less is more"], ["It is less"]),
        (r"answer is (.+)", "The answer is Paris", ["My answer is Paris"], []),
        (r"\((.+)\)", "Lyon (France)", ["I pick (Lyon (France))"], ["(Lyon)"]),
        (r"\((\w)\)", "(B)", ["not (A) but (B)"], ["(A)"]),
        (r"\b[A-D]\b", "(B)", ["It is B"], ["It is A"]),
        (r"#### (\d+)", "Add.\n#### 1,200", ["#### 1200", "#### 1,200"], ["#### 1,500", "#### 1"]),
        (r"#### (-?\d+)", "Halve.\n#### 2", ["#### 2.0", "#### 2."], ["#### 2.5"]),
        (r"\d+", "Add 3.\n#### 200", ["It is 200"], ["It is 1,200", "It is 0.200", "It is -200"]),
        (r"(\d+)/10", 8, ["I give it 8/10"], []),
        (r"-(\d+)", "-5", [], ["-5 is not it, nor -6"]),
        (r"Answer: (.+)", r"\frac12", ["Answer: 0.5", "Answer: **1/2**", "Answer: 50%."], []),
        (r"Answer: (.+)", 18, ["Answer: $18.00", "Answer: 18 pies"], ["Answer: 18 or 19"]),
        (r"Answer: (.+)", "5 apples", ["Answer: 5 apples"], ["Answer: 5 pears"]),
        (r"Answer: (.+)", "50", ["Answer: 50 cents", "Answer: 50 Dollars"], ["Answer: 50 Cent"]),
        (r"Answer: (.+)", "7", ["Answer: Seven"], ["Answer: Seven Samurai"]),
        (r"Answer: (\d+)", 3, ["Answer: 3: odd"], ["Answer: 3/4", "Answer: 3:30", "Answer: 3e5"]),
        (r"Answer: (\d+)", "10:30", ["Answer: 10:30"], ["Answer: 10"]),
        (r"\d+", 4, ["It is 4"], ["It is 3/4"]),
        (r"is ([\d.,]+)", 18, ["It is 18, I think"], []),
        (str.strip, "1{,}000", ["1000", "1e3"], ["1"]),
        (float, "1/3", ["0.3333333333333333"], ["0.333"]),
    ],
)
def test_a_pattern_cuts_no_answer_and_equal_values_match(out, pattern, answer, right, wrong):
    assert mismarked(out, [(answer, right, wrong)], extract=pattern) == []


def test_a_mark_that_depends_on_whether_the_pattern_cuts_the_right_answer_is_refused(out):
    with pytest.raises(ValueError, match=r"pattern of extract also matches within 'less is more'"):
        table_of(out, [("less is more", "It is more")], extract=r"\bis (.+)")


def test_with_a_judge_there_is_a_majority_only_of_extracted_answers(out, saved, printed):
    case = {}, "It is 4.", "I get 4.", "I make it 4.", "I say 5.", "I say 5."
    marking = {"judge": lambda record: "4" in record["reply"]}
    row = table_of(out, [case], **marking, extract="number").iloc[0]
    assert (row.accuracy, row.majority) == (0.6, 1)
    table = table_of(out, [case, case], **marking)
    assert (table.accuracy[0], "majority" in table) == (0.6, False)
    assert "majority" not in {*evaluate.compare(out, "case 0", "case 1", **marking).measure}
    judge = saved("mine.py", "def judge(record): return True")
    assert "majority" not in printed("report", out, "--judge", f"{judge}:judge").out


ANIMALS = ["cod", "mole", "wren", "newt"]
LETTERS = {"text": ANIMALS, "label": list("ABCD")}
DIGITS = {"text": ANIMALS, "label": list("1234")}
LISTED = [{"text": text, "label": label} for text, label in zip(ANIMALS, "ABCD", strict=True)]
APART = dict(zip(("a1", "a2", "a3"), ANIMALS, strict=False))


@pytest.mark.parametrize(
    ("row", "marking"),
    [
        ({"choices": ANIMALS, "answer": 2}, {"choices": "choices"}),
        ({"choices": json.dumps(ANIMALS), "answer": "2"}, {"choices": "choices"}),
        ({"endings": ANIMALS, "answer": "2"}, {"choices": "endings"}),
        ({"options": ANIMALS, "answer": 3.0}, {"choices": "options", "first_index": 1}),
        ({"choices": DIGITS, "answer": "3"}, {"choices": "choices"}),
        ({"choices": LETTERS, "answer": "C"}, {"choices": "choices"}),
        ({"question": {"choices": LISTED}, "answer": "C"}, {"choices": "question.choices"}),
        (
            {"options": dict(zip("ABCD", ANIMALS, strict=True)), "answer": "wren"},
            {"choices": "options"},
        ),
        (APART | {"answer": "3"}, {"choices": list(APART), "first_index": 1}),
    ],
)
def test_an_index_is_read_into_the_choices_and_is_refused_without_them(out, row, marking):
    right, wrong = ["C", "(c)", "C. wren", "**C**", "Wren."], ["B", "mole", "A wren or a cod", "1"]
    assert mismarked(out, [(row, right, wrong)], **marking) == []
    assert table_of(out, [(row, "C", "wren", "c)", "B", "B")], **marking).majority[0] == 1
    field = marking["choices"] if isinstance(marking["choices"], str) else "FIELD"
    texts = ["wren", "cod"] if row["answer"] == "C" else ["C", "B"]
    with pytest.raises(ValueError, match=f"texts answer with .* --choices {field}"):
        table_of(out, [(row, *texts)])


def test_an_index_is_read_from_the_command_and_with_each_kind_of_extract(out, printed):
    row = {"choices": ["12", "1/2", "2", "0"], "answer": 1}
    for extract, right, wrong in (
        ("Answer: ([A-D])", ["Answer: B"], ["Answer: C"]),
        ("number", ["It is 0.5"], ["It is 1", "It is 2"]),
    ):
        assert mismarked(out, [(row, right, wrong)], extract=extract, choices="choices") == []
        with pytest.raises(ValueError, match="is an index, 1, and the texts answer with"):
            table_of(out, [(row, *right)], extract=extract)
    table_of(out, [(row, "B", "B", "A")], first_index=0)
    for flags, accuracy in (["--choices", "choices"], 2 / 3), (["--first-index", "1"], 1 / 3):
        shown = printed("report", out, "--answer", "answer", *flags, "--json").out
        assert json.loads(shown)["accuracy"] == accuracy


def test_the_whole_run_tells_whether_right_answers_are_indices_or_texts(out):
    def row(answer, choices=("1", "2", "5", "12")):
        return {"choices": list(choices), "answer": answer}

    as_texts = [(row("2"), ["B", "2"], ["C", "5"]), (row("12"), ["D", "12"], ["A"])]
    as_indices = [(row("2"), ["C", "5"], ["B", "2"]), (row("0"), ["A"], ["B"])]
    groups = ("B", "A", "AB", "O")
    as_letters = [(row("A", groups), ["B"], ["A"]), (row("O", groups), ["D"], [])]
    for cases in (as_texts, as_indices, as_letters, [(row(2), ["C"], ["B"])]):
        assert mismarked(out, cases, choices="choices") == []
    with pytest.raises(ValueError, match=r"text of one choice, and the index .* --first-index 0"):
        table_of(out, [(row("2"), "C")], choices="choices")
    assert mismarked(out, as_indices[:1], choices="choices", first_index=0) == []
    assert mismarked(out, [(row("2"), ["2"], ["5"])]) == []


def test_a_reply_may_give_a_choices_number_or_a_text_that_starts_like_a_letter(out):
    row = {"a": "Sarah", "b": "Maria", "answer": "2"}
    cases = [(row, ["2", "Option 2", "(2)", "Option B"], ["1", "Option 1", "3", "(B) or (A)"])]
    assert mismarked(out, cases, choices=["a", "b"], first_index=1) == []
    germs = ["C. elegans", "yeast", "E. coli", "mould", "moss"]
    cases = [
        ({"choices": germs, "answer": one}, ["E. coli", "C"], ["E", "C. elegans"])
        for one in (2, "E. coli")
    ]
    cases += [({"choices": germs, "answer": 2}, ["2"], ["3"])]
    assert mismarked(out, cases, choices="choices") == []


def test_texts_that_answer_with_the_index_itself_need_no_choices(out):
    assert table_of(out, [({"choices": ANIMALS, "answer": 2}, "2", "1", "C")]).accuracy[0] == 1 / 3
    assert table_of(out, [(2, "2", "no idea", "A")]).accuracy[0] == 1 / 3


@pytest.mark.parametrize(
    ("answer", "marking", "message"),
    [
        (4, {"choices": "choices"}, "none of its choices, 0 to 3.*--first-index 1"),
        (0, {"choices": "choices", "first_index": 1}, "1 to 4.*--first-index 0"),
        ("E", {"choices": "choices"}, "none of its choices"),
        (-1, {"choices": "choices"}, "none of its choices"),
        (1, {"choices": "choises"}, "Did you mean 'choices'"),
        (1, {"choices": "answer"}, "no list of choices"),
        (1, {"choices": 3}, "choices must name a field"),
        (1, {"first_index": 2}, "first_index must be at most 1"),
        (1, {"choices": "choices", "judge": bool}, "choices has no effect"),
    ],
)
def test_an_index_that_cannot_be_read_is_refused(out, answer, marking, message):
    with pytest.raises((TypeError, ValueError), match=message):
        table_of(out, [({"choices": ANIMALS, "answer": answer}, "A")], **marking)
