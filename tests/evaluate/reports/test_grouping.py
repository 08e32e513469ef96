"""Reports that are split by a field."""

import json
import re
import warnings

import numpy as np
import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.evaluate.reports.test_reporting import record, write
from tests.fresh_process import not_in_c

pandas = pytest.importorskip("pandas")
pytestmark = [not_in_c, pytest.mark.filterwarnings("ignore:.* is not finished")]


def conversations():
    """Return the records of two configs, with two turns and four samples, of which some failed."""
    rng = np.random.default_rng(0)
    replies = ["50%", "50", "0.5", "it is 4", "4", "I make it four or 7", None]
    return [
        record(
            config,
            index,
            sample,
            replies[rng.integers(len(replies))],
            id=f"p{index}" + "/2" * (turn == 2),
            turn=turn,
            metadata={"answer": "4", "about": {"Sub Topic": "xyz"[index % 3]}},
            rounds=int(rng.integers(2)),
        )
        for config in "ab"
        for index in range(6)
        for turn in (1, 2)
        for sample in range(4)
    ]


FIELDS = {
    "about.sub_topic": lambda record: record["metadata"]["about"]["Sub Topic"],
    "turn": lambda record: record["turn"],
    "finish_reason": lambda record: record["finish_reason"],
    "rounds": lambda record: record["rounds"],
}
MARKINGS = [
    {"answer": "answer", "extract": "number", "pass_at": 1},
    {"judge": lambda record: len(record["reply"]) / 3, "failed_score": -1, "extract": "number"},
    {"answer": "answer", "metric": ["chrf", "bleu"]},
]


@pytest.mark.parametrize("marking", MARKINGS, ids=["answer", "judge", "metric"])
@pytest.mark.parametrize("by", [*([name] for name in FIELDS), ["turn", "rounds"]], ids=",".join)
def test_each_row_is_the_report_of_its_records_alone(out, tmp_path, by, marking):
    if "metric" in marking:
        pytest.importorskip("sacrebleu")
    records = conversations()
    with warnings.catch_warnings(action="ignore"):
        table = evaluate.report(runs.write_jsonl(out, records), by=by, **marking)
        gaps = evaluate.compare(out, "a", "b", by=by, **marking)
        assert list(table)[: 2 + len(by)] == ["config", *by, "prompts"]
        assert table.samples.sum() == len(records)
        for values, rows in table.groupby(by):
            subset = [own for own in records if tuple(FIELDS[name](own) for name in by) == values]
            alone = runs.write_jsonl(tmp_path / "subset.jsonl", subset)
            expected = evaluate.report(alone, **marking).set_index("config")
            expected_gaps = evaluate.compare(alone, "a", "b", **marking).set_index("measure")
            if "judge" in marking and values == ("error",):  # no verdict shows that it grades
                expected = expected.drop(
                    columns=expected.filter(regex="^accuracy|^majority(_se)?$")
                )
                expected_gaps = expected_gaps.drop(index=["accuracy", "majority"])
            assert_same(rows.drop(columns=by).set_index("config"), expected)
            own_gaps = gaps.groupby(by).get_group(values)
            assert_same(own_gaps.drop(columns=by).set_index("measure"), expected_gaps)


def assert_same(table, expected):
    pandas.testing.assert_frame_equal(table, expected, check_exact=True)


def with_values(out, *values, name="kind"):
    records = [
        record("a", index, 0, "x", metadata={} if value is ... else {name: value})
        for index, value in enumerate(values)
    ]
    return runs.write_jsonl(out, records)


def test_values_of_any_type_keep_it_and_those_that_are_missing_come_last(out, printed):
    values = ["b", None, 10, "10", ..., 2.0, 2, True, 1, "", ["x", "é"], "9", 0.5, "b ", {"k": 1}]
    expected = [True, 0.5, 1, 2, 10, "9", "10", '["x", "é"]', "b", "b ", '{"k": 1}', None]
    table = evaluate.report(with_values(out, *values), by="kind")
    assert list(map(repr, table.kind)) == list(map(repr, expected))
    assert list(table.prompts) == [1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 1, 3]
    lines = printed("report", out, "--by", "kind", "--json").out.splitlines()
    assert [repr(json.loads(line)["kind"]) for line in lines] == list(map(repr, expected))
    shown = re.findall(r"\na +(.*?)  ", printed("report", out, "--by", "kind").out)
    assert (len(set(shown)), shown[4:7], shown[-1]) == (12, ["10", "'9'", "'10'"], "(none)")
    assert len(evaluate.report(with_values(out, "\u00e9", "e\u0301"), by="kind")) == 1
    assert evaluate.report(with_values(out, 2, 1), by="kind").kind.dtype == np.int64
    assert list(evaluate.report(with_values(out, ["x", "y"]), by="kind.1").iloc[:, 1]) == ["y"]


def test_a_setting_is_the_rows_own_or_else_its_configs(out):
    lines = write(out, {"a": [["x"], ["y"]]}).read_text().splitlines()
    first, second = map(json.loads, lines)
    runs.write_jsonl(out, [first | {"settings": {"num_return_sequences": 2}}, second])
    for name in ("num_return_sequences", "settings.num_return_sequences"):
        assert list(evaluate.report(out, by=name)[name]) == [1, 2]


def test_a_name_that_could_mean_two_things_is_refused_with_one_that_works(out):
    with_values(out, "short", "long", name="length")
    with pytest.raises(ValueError, match=r"column 'length' of its own.*'metadata\.length'"):
        evaluate.report(out, by="length")
    assert list(evaluate.report(out, by="metadata.length").iloc[:, 1]) == ["long", "short"]
    with_values(out, 7, 8, name="index")
    with pytest.raises(ValueError, match=r"'metadata\.index' or by 'record\.index'"):
        evaluate.report(out, by="index")
    table = evaluate.report(out, by=["metadata.index", "record.index"])
    assert table.iloc[:, 1:3].to_numpy().tolist() == [[7, 0], [8, 1]]
    assert len(evaluate.report(with_values(out, 0, 1, name="index"), by="index")) == 2
    with pytest.raises(ValueError, match="column 'samples_se'"):
        evaluate.report(with_values(out, 1, name="samples_se"), by="samples_se")


def test_a_field_may_have_the_name_of_a_column_that_this_report_lacks(out, printed):
    shown = printed("report", with_values(out, "yes", name="dropped"), "--by", "dropped").out
    assert re.match(r"config +dropped +prompts +samples +failed +distinct_1.*\na +yes +1 ", shown)


def test_a_field_that_nothing_has_is_refused_before_the_judge_is_asked(out):
    asked = []
    with pytest.raises(ValueError, match=r"no prompt or record has a field 'kynd'.*mean 'kind'"):
        evaluate.report(with_values(out, 1), by="kynd", judge=asked.append)
    assert asked == []
    with pytest.raises(TypeError, match="by must name a field"):
        evaluate.report(out, by=3)


def test_a_row_that_has_too_few_of_a_prompts_samples_has_no_pass_at_k(out):
    write(out, {"a": [["4", "5", "4 4 4 4 4"]]}, [4])
    options = {"answer": "answer", "by": "finish_reason"}
    with pytest.warns(UserWarning, match=r"\['a, length'\] have no pass@2"):
        assert list(evaluate.report(out, **options, pass_at=2)["pass@2"].isna()) == [False, True]
    with pytest.raises(ValueError, match="has 2, once it is split by"):
        evaluate.report(out, **options, pass_at=3)


def test_a_value_that_only_one_config_has_is_compared_on_no_prompts(out, printed):
    write(out, {"a": [["x"], ["x x x x x"]], "b": [["x x"], ["x"]]})
    shown = printed("report", out, "--by", "finish_reason", "--compare", "a", "b").out
    assert re.search(r"\neos +length +1\.0 +2\.0 +-1\.0 +- +1\n", shown)
    assert re.search(r"\nlength +length +- +- +- +- +0\n", shown)
    with pytest.raises(ValueError, match="no prompt in common"):
        evaluate.compare(out, "a", "b", by="record.config")


def test_a_field_and_its_values_stay_text_in_every_form(out, printed, tmp_path):
    with_values(out, "<b>|$\\frac$\x1b", None, name="a|b")
    assert "<b>|$\\frac$\\x1b" in printed("report", out, "--by", "a|b").out
    head, _, row, *_ = printed("report", out, "--by", "a|b", "--markdown").out.splitlines()
    assert head.startswith(r"| config | a\|b ")
    assert row.startswith(r"| a      | \<b\>\|\$\\frac\$\\x1b |")
    pytest.importorskip("matplotlib")
    printed("report", out, "--by", "a|b", "--plot", tmp_path / "table.svg")
    drawn = (tmp_path / "table.svg").read_text()
    assert "a, a|b=&lt;b&gt;|$\\frac$" in drawn
    assert "a, a|b=(none)" in drawn


def test_too_many_rows_for_a_plot_are_refused_before_anything_is_printed(out, printed, tmp_path):
    pytest.importorskip("matplotlib")
    command = "report", with_values(out, *range(201)), "--by", "kind"
    assert len(printed(*command, "--json").out.splitlines()) == 201
    output, errors = printed(*command, "--plot", tmp_path / "table.png", status=1)
    assert (output, "1 to 200 rows, got 201" in errors) == ("", True)
