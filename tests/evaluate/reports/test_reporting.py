"""Reports, on records that were written by hand. No model is needed."""

import json
import math
import re
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from pydecode import evaluate
from pydecode.evaluate._records.files import run_path
from tests.evaluate import runs
from tests.fresh_process import not_in_c

pytest.importorskip("pandas")
pytestmark = [
    not_in_c,
    pytest.mark.filterwarnings("ignore:.* samples failed", "ignore:no sample is right"),
]

ANSWERS = ["2 + 2\n#### 4", 7, "1"]
TEXTS = {
    "a": [["4", "it is 4", "5", "no idea"], ["7", "8", None, "9"], ["2", "2", "2 2 2 2 2", "3"]],
    "b": [["4"] * 4, ["7", "7", "7", "0"], ["1", "0", "0", "0"]],
}
MARKING = {"answer": "answer", "extract": "number"}
FLAGS = "--answer", "answer", "--extract", "number"


def record(config, index, sample, text, **fields):
    """Make a record in which a word is a token, and the limit is five."""
    tokens = [0] * len((text or "").split())
    reason = "error" if text is None else "length" if len(tokens) == 5 else "eos"
    return {
        "id": f"p{index}",
        "config": config,
        "sample": sample,
        "text": text,
        "finish_reason": reason,
        "error": "too long" if text is None else None,
        "tokens": tokens,
        "index": index,
        "metadata": {},
        "settings": {},
        "digest": "",
        **fields,
    }


def write(path, texts, answers=ANSWERS):
    records = [
        record(config, index, sample, text, metadata={"answer": answers[index]})
        for config, prompts in texts.items()
        for index, samples in enumerate(prompts)
        for sample, text in enumerate(samples)
    ]
    configs = {name: {"num_return_sequences": len(own[0])} for name, own in texts.items()}
    run = {"format_version": 1, "seed": 0, "model": {}, "configs": configs, "environments": []}
    run_path(path).write_text(json.dumps(run))
    return runs.write_jsonl(path, records[::-1])


def by_hand(name, *values):
    mean = sum(values) / len(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return {name: mean, f"{name}_se": math.sqrt(variance / len(values))}


def test_the_figures_are_those_worked_out_by_hand(out, printed):
    expected = {"config": "a", "prompts": 3, "samples": 12, "failed": 1}
    expected |= {"accuracy": 0.25, "accuracy_se": 0.25 / math.sqrt(3)}
    expected |= by_hand("tokens", 7 / 4, 3 / 4, 8 / 4)
    expected |= by_hand("pass@1", 2 / 4, 1 / 4, 0)
    expected |= by_hand("pass@2", 5 / 6, 3 / 6, 0)  # of the six pairs, those with a right one
    expected |= by_hand("pass@4", 1, 1, 0)
    expected |= by_hand("majority", 1, 1 / 3, 0)  # 7, 8 and 9 tie
    expected |= by_hand("majority_tokens", 7, 3, 8)
    expected |= by_hand("distinct_1", 6 / 7, 3 / 3, 2 / 8)
    expected |= by_hand("distinct_2", 3 / 3, 1 / 4)  # the second prompt has no two words
    expected |= by_hand("repetition", 0, 0, 0.5 / 4)
    expected |= by_hand("length", 7 / 4, 3 / 3, 8 / 4)
    expected |= by_hand("cut_off", 0, 0, 1 / 4)
    with pytest.warns(UserWarning, match="1 of 24 samples failed"):
        table = evaluate.report(write(out, TEXTS), **MARKING, pass_at=[4, 1, 2])
    assert list(table) == list(expected)
    assert table.to_dict("records")[0] == pytest.approx(expected)
    lines = printed("report", out, *FLAGS, "--pass-at", "1, 2,4", "--json").out.splitlines()
    assert list(map(json.loads, lines)) == table.replace({np.nan: None}).to_dict("records")
    assert "accuracy" not in evaluate.report(out)


def test_a_difference_is_paired_by_prompt(out, printed):
    # The accuracies differ by 1/2, 1/2 and 1/4, and t is 4.3027 with two degrees of freedom.
    gaps = evaluate.compare(write(out, TEXTS), "b", "a", **MARKING).to_dict("records")
    expected = {"measure": "accuracy", "a": 2 / 3, "b": 1 / 4, "difference": 5 / 12, "se": 1 / 12}
    expected |= {"low": (5 - 4.3027) / 12, "high": (5 + 4.3027) / 12, "prompts": 3}
    assert gaps[0] == pytest.approx(expected, abs=1e-5)
    shown = printed("report", out, *FLAGS, "--compare", "b", "a").out
    assert re.search(r"accuracy +66\.7 +25\.0 +\+41\.7 +\+5\.8 to \+77\.5 +3\n", shown)
    lines = printed("report", out, *FLAGS, "--compare", "b", "a", "--json").out.splitlines()
    assert json.loads(lines[0]) == gaps[0]
    differences = {row["measure"]: row["difference"] for row in map(json.loads, lines)}
    assert differences["distinct_2"] is None  # b has no two words


def test_the_95_percent_intervals_cover_the_truth_as_often_as_they_say(out):
    """Prompts differ in how hard they are, so a prompt's samples are far from independent."""
    from pydecode.evaluate import reporting
    from pydecode.evaluate._reports import answers as _answers
    from pydecode.evaluate._reports import estimates as _statistics

    rng, trials, covered = np.random.default_rng(0), 1000, np.zeros(4)
    # A chance p from Beta(1, 1) under one config, and p squared under the other.
    accuracy, pass_2, gap, gap_2 = 1 / 2, 2 / 3, 1 / 2 - 1 / 3, 2 / 3 - (2 / 3 - 1 / 5)
    for _ in range(trials):
        chances = rng.random((30, 1))
        right = {"a": rng.random((30, 3)) < chances, "b": rng.random((30, 3)) < chances**2}
        write(out, {k: v.astype(str).tolist() for k, v in right.items()}, ["True"] * 30)
        figures = reporting._estimates(out, _answers.Marker("answer"), [2])
        row, gaps = figures.table().iloc[0], figures.difference("a", "b").set_index("measure")
        covered += [
            abs(row.accuracy - accuracy) <= _statistics.half_width(row.accuracy_se, row.prompts),
            abs(row["pass@2"] - pass_2) <= _statistics.half_width(row["pass@2_se"], row.prompts),
            gaps.low["accuracy"] <= gap <= gaps.high["accuracy"],
            gaps.low["pass@2"] <= gap_2 <= gaps.high["pass@2"],
        ]
    print(covered / trials)
    assert all(0.93 <= share <= 0.97 for share in covered / trials)


def test_records_of_version_1_are_read():
    stored = Path(__file__).parents[2] / "data" / "run_v1.jsonl"
    [row] = evaluate.report(stored, judge=lambda one: "4" in one["text"]).to_dict("records")
    assert [row[key] for key in ("samples", "accuracy", "length", "cut_off")] == [4, 0.5, 4, 1]
    assert evaluate.texts(stored) == [" is still alive and", " in a tree in", " 3, 4,", " 4, 6,"]


@pytest.mark.parametrize(
    ("extract", "text", "answer", "is_right"),
    [
        (None, " Paris\n", "Paris", True),
        ("exact", "paris", "Paris", False),
        ("exact", "It is Paris", "Paris", False),
        ("exact", "007", "7", False),
        ("exact", " 4.0", 4, True),
        ("exact", "True", True, True),
        ("exact", "UK", ["Britain", "UK"], True),
        ("number", "3 and then $1,234.50.", 1234.5, True),
        ("number", "so 1,000", "#### 1000", True),
        ("number", "1,2,3", 3, True),
        ("number", "1,2345", 2345, False),
        ("number", "from 3-5", -5, False),
        ("number", "it is 3,5", 3.5, True),
        ("number", "x = -5", 5, False),
        ("number", "x = \N{MINUS SIGN}5", "-5", True),
        ("number", "a loss: -$5", -5, True),
        ("number", "it is .5", "1/2", True),
        ("number", "3/2", "1/2", False),
        ("number", "it is...5", 5, True),
        ("number", "1e-05", 0.00001, True),
        ("number", "9007199254740993", 9007199254740992, False),
        ("number", r"\boxed{\frac{3}{2}}", r"\frac{1}{2}", False),
        ("number", "-0.5", r"-\dfrac{1}{2}", True),
        ("number", r"1{,}000", r"1,\!000", True),
        (r"#### (.*)", "#### 1200", "#### 1,200", True),
        (r"is (.*)", "it is 0", "0", True),
        ("number", "none", 0, False),
        ("number", "0", 0, True),
        ("number", "9" * 5000, 9, False),
        (r"\((\w)\)", "not (A) but (B)", "B", True),
        (r"#### (\d+)", "#### 72 or 3", "48 + 24\n#### 72", True),
        (r"(\d+)", "5", "3.5", False),
        (r"yes|no", "no, yes.", "yes", True),
        (r"is (\d+)|= (\d+)", "it = 12", 12, True),
        (str.lower, "PARIS", "paris", True),
        (len, "four", "4", True),
        (Fraction, "1/2", 0.5, True),
        (lambda text: None, "None", "None", False),
    ],
    ids=lambda value: repr(value)[:20].partition(" at ")[0],
)
def test_an_answer_is_found_and_compared(out, extract, text, answer, is_right):
    table = evaluate.report(write(out, {"a": [[text]]}, [answer]), answer="Answer", extract=extract)
    assert table.accuracy[0] == table.majority[0] == is_right


@pytest.mark.parametrize("answer", [None, [], " ", math.nan])
def test_a_prompt_with_no_right_answer_is_refused(out, answer):
    with pytest.raises(ValueError, match="'p0' holds no answer"):
        evaluate.report(write(out, {"a": [["3"]]}, [answer]), **MARKING)


def test_a_users_functions_come_from_a_file(out, saved, printed):
    source = "def first(text): return text[0]\ndef short(record): return len(record['text']) == 1"
    mine = saved("mine.py", source)
    write(out, {"a": [["4 5", "5 4", "4"]]}, [{"value": 4}])
    for flags, accuracy in (
        (["--answer", "answer.value", "--extract", f"{mine}:first"], 2 / 3),
        (["--judge", f"{mine}:short"], 1 / 3),
    ):
        row = json.loads(printed("report", out, *flags, "--json").out)
        assert (row["accuracy"], row["accuracy_se"]) == (accuracy, None)
    with pytest.raises(ValueError, match=r"your function <lambda> failed on sample 2 of 'p0'"):
        evaluate.report(out, judge=lambda record: record["nothing"])
    with pytest.raises(TypeError, match="must return True or False"):
        evaluate.report(out, judge=lambda record: None)
    with pytest.raises(ValueError, match=r"like 'answer\.value'"):
        evaluate.report(out, answer="answer")


def test_a_conversations_turns_are_one_prompt_with_an_answer_each(out):
    def turn(index, number, text):
        name = f"p{index}" + "/2" * (number == 2)
        return record("a", index, 0, text, id=name, turn=number, metadata={"is": ["x", "y"]})

    runs.write_jsonl(out, [turn(1, 2, "x"), turn(1, 1, "x"), turn(0, 2, "y"), turn(0, 1, "x")])
    row = evaluate.report(out, answer="is").iloc[0]
    assert (row.prompts, row.samples, row.accuracy, row.accuracy_se) == (2, 4, 0.75, 0.25)
    assert evaluate.texts(out) == ["x", "y", "x", "x"]


def test_what_would_mislead_is_pointed_out(out):
    lines = write(out, TEXTS).read_text().splitlines(keepends=True)
    out.write_text("".join(lines[1:]) + '{"id": "p2", "con')
    with pytest.warns(UserWarning, match="not finished|no pass@4|failed") as said:
        table = evaluate.report(out, **MARKING, pass_at=4)
    assert "'b' has 11 of at least 12 records" in str(said[0].message)
    assert "['b'] have no pass@4" in str(said[2].message)
    assert list(table["pass@4"].isna()) == [False, True]
    out.write_text("".join(line for line in lines if '"p1"' not in line))
    with pytest.warns(UserWarning, match="'a' has 8 of at least 9 records"):
        evaluate.texts(out, "a")
    with pytest.warns(UserWarning, match="no sample is right, and none has an answer"):
        evaluate.report(write(out, {"b": TEXTS["b"]}), answer="answer", extract="Answer: (.*)")
    run_path(out).write_text(run_path(out).read_text().replace('{"num_', '{"num_beams": 4, "num_'))
    with pytest.warns(UserWarning, match="are not independent"):
        evaluate.report(out, **MARKING, pass_at=2)


def test_records_as_an_editor_saves_them_give_the_same_table(out, printed):
    expected = printed("report", write(out, TEXTS), *FLAGS).out
    out.write_bytes(out.read_text().strip().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert printed("report", out, *FLAGS).out == expected
    figures = r"25\.0 ± 14\.4 +1\.5 ± 0\.4 +44\.4 ± 29\.4 +6\.0 ± 1\.5"
    assert re.search(rf"\na +3 +12 +1 +{figures}\n", expected)


def test_records_that_another_tool_saved_again_give_the_same_table(out, tmp_path):
    pandas = pytest.importorskip("pandas")
    records = [json.loads(line) for line in write(out, TEXTS).read_text().splitlines()]
    records[0] |= {"turn": 1, "settings": {"seed": 3}}  # a table fills these in for the others
    run_path(out).unlink()
    expected = evaluate.report(runs.write_jsonl(out, records), **MARKING)
    frame, copy = pandas.read_json(out, lines=True), tmp_path / "copy.json"
    for data in (
        json.dumps(records).encode(),
        json.dumps(records, indent=2, sort_keys=True).encode("utf-16"),
        "".join(json.dumps(one, indent=2) for one in records).encode("utf-8-sig"),
        "\r".join(map(json.dumps, records)).encode(),
        frame.to_json(orient="records").encode(),
        frame.to_json(orient="records", lines=True).encode(),
        "\n".join(map(json.dumps, frame.to_dict("records"))).encode(),
    ):
        copy.write_bytes(data)
        pandas.testing.assert_frame_equal(evaluate.report(copy, **MARKING), expected)
    digits = pandas.read_json(write(out, {"b": TEXTS["b"]}), lines=True)
    for text, cause in (
        (frame.to_json(), 'orient="records"'),
        (frame.to_json(orient="split"), 'orient="records"'),
        (frame.to_csv(), "does not start as JSON"),
        (frame.drop(columns="tokens").to_json(orient="records"), "lacks its tokens"),
        (digits.to_json(orient="records"), "the number 0 for its text.*dtype=False"),
        (json.dumps(records)[:-1], "line 1: not valid JSON: the file ends too soon"),
    ):
        copy.write_text(text)
        with pytest.raises(ValueError, match=cause):
            evaluate.report(copy)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--extract", "number"], 2, "extract has no effect .* --answer"),
        (["--pass-at", "2"], 2, "has no effect .* --answer"),
        (["--answer", "answer", "--extract", "numbr"], 2, "Did you mean 'number'"),
        (["--answer", "answer", "--extract", "(a"], 2, "no valid regular expression"),
        (["--answer", "answer", "--extract", "mine.py"], 2, "must name a file and a function"),
        ([*FLAGS, "--pass-at", "0"], 2, "1 or more"),
        ([*FLAGS, "--pass-at", "5"], 1, "pass@5 needs 5 samples .* has 4"),
        (["--answer", "anser"], 1, r"has no 'anser', but \['answer'\]"),
        (["--compare", "a", "c"], 1, r"configs \['a', 'b'\]: name one, not 'c'"),
        (["--compare", "a", "a"], 1, "Name two"),
        (["--texts", "new"], 1, "name one .*--config-name"),
        (["--config-name", "a"], 2, "needs --texts"),
        (["--texts", "out.jsonl"], 2, "would replace"),
        (["--texts", "out.jsonl.run.json"], 2, "would replace"),
        (["--texts", "a.png", "--plot", "a.png"], 2, "would replace"),
        (["--texts", "mine.py"], 2, "is code"),
        (["--plot", "table.txt"], 2, "must end in"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(
    out, printed, monkeypatch, flags, status, message
):
    monkeypatch.chdir(write(out, TEXTS).parent)
    before = {path: path.read_bytes() for path in out.parent.iterdir()}
    output, errors = printed("report", out, *flags, status=status)
    assert re.search(f"pydecode: error: .*{message}", errors)
    assert (output, {path: path.read_bytes() for path in out.parent.iterdir()}) == ("", before)


def test_a_file_that_is_no_runs_output_is_refused(out, saved):
    whole = record("a", 0, 0, "x")
    for rows, message in (
        ([{"prompt": "a"}], "holds no records"),
        ([whole, {"prompt": "a"}], "line 2 is not a record"),
        ([whole, whole], "twice"),
        ([whole | {"text": None}], "lacks its text"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluate.report(runs.write_jsonl(out, rows))
    saved("out.jsonl.run.json", '{"format_version": 2}')
    with pytest.raises(ValueError, match="version"):
        evaluate.report(out)


def test_texts_stand_one_on_a_line_in_the_prompts_order(out, printed, tmp_path):
    write(
        out, {"t=1,p=2": [["é\r\nb\u2028c", "d\n"], [None, ""], ["e", " f"]], "other": TEXTS["b"]}
    )
    errors = printed("report", out, "--texts", tmp_path / "t", "--config-name", "p=2,t=1").err
    assert (tmp_path / "t").read_bytes() == "é b c\nd\n\n\ne\n f\n".encode()
    assert "line breaks of 1 texts" in errors


def test_a_configs_name_stays_text_in_a_terminal_in_markdown_and_in_a_plot(out, printed, tmp_path):
    name = "<b>|_a_ min_p $\\frac$ \x1b[31m\n"
    write(out, {name: TEXTS["b"]})
    assert "<b>|_a_ min_p $\\frac$ \\x1b[31m\\n" in printed("report", out).out
    head, rule, row, *_ = printed("report", out, "--markdown").out.splitlines()
    assert row.startswith(r"| \<b\>\|\_a\_ min_p \$\\frac\$ \\x1b\[31m\\n |")
    assert re.fullmatch(r"\| -+( \| -+:){8} \|", rule)
    assert len(head) == len(rule) == len(row)
    pytest.importorskip("matplotlib")
    printed("report", out, "--plot", tmp_path / "table.svg")
    assert "&lt;b&gt;|_a_ min_p $\\frac$" in (tmp_path / "table.svg").read_text()


def test_the_plot_has_each_figure_with_its_interval(out):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = evaluate.plot_report(evaluate.report(write(out, TEXTS), **MARKING))
    assert len(figure.axes) == 9
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["a", "b"]
    points, _, [bars] = figure.axes[0].containers[0]
    assert list(points.get_xdata()) == pytest.approx([1 / 4, 2 / 3])
    reach = 4.3027 * 0.25 / math.sqrt(3)
    assert bars.get_segments()[0][:, 0] == pytest.approx([0.25 - reach, 0.25 + reach], abs=1e-4)
    pyplot.close(figure)


def test_without_pandas_the_error_names_the_extra(out, printed, monkeypatch):
    monkeypatch.delitem(sys.modules, "pydecode.evaluate._reports.estimates", raising=False)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert 'pip install ".[report]"' in printed("report", write(out, TEXTS), status=1).err
