"""Rows that lie in an object or under no header, and fields that lie inside other fields."""

import gzip
import json

import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.evaluate.prompts.loading import SAVED, load

ROWS = [{"input": "Is ice cold?", "target": "Yes"}, {"input": "Is fire wet?", "target": "No"}]
WRAPPED = {"canary": "Keep out.", "tags": [], "examples": ROWS, "about": {"by": ["us"]}, "v": 1.25}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("options", [{"field": "input"}, {"template": "Q: {input}"}])
def test_an_object_around_one_array_gives_its_rows(saved, way, indent, options):
    path = saved("task.json", SAVED[way](json.dumps(WRAPPED, indent=indent) + "\n"))
    assert load(path, **options) == load(ROWS, **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", '{"prompts": ["a", "b"], "name": "mine"}'),
        ("p.json", '{"anything": ["a", "b"]}'),
        ("p.json", '{"v": 1, "set": [{"prompt": "a"}\n, {"prompt": "b"}]}'),
        ("p.json", '{"set": [{"prompt": "a"},\n{"prompt": "b"}]}'),
        ("p.jsonl", '{"set": [\n{"prompt": "a"},\n{"prompt": "b"}\n]}'),
        ("p.json", '{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}\n'),
        ("p.json", '{"prompt": "a"}\n\n{"prompt": "b"}'),
    ],
)
def test_json_gives_its_rows_however_it_is_laid_out(saved, name, text):
    assert load(saved(name, text)) == load(["a", "b"])


@pytest.mark.parametrize("name", ["p.json", "p.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"choices": ["x", "y"], "prompt": "Which?"},
        {"turns": ["Hi", "And?"]},
    ],
)
def test_a_single_row_that_holds_an_array_is_one_row(saved, name, indent, row):
    assert load(saved(name, json.dumps(row, indent=indent))) == load([row])


def test_an_object_that_is_longer_than_a_row_may_be_is_read_in_pieces(saved):
    padded = {"before": "x" * 2**23, **WRAPPED, "after": "x" * 2**23}
    assert load(saved("p.json", json.dumps(padded)), field="input") == load(ROWS, field="input")


@pytest.mark.parametrize("layout", ["[{}]", '{{"examples": [\n{}\n]}}'])
def test_a_row_reads_the_same_in_an_array_as_on_a_line(saved, layout):
    row = '{"prompt": "a\tb NaN", "x": [NaN, -Infinity, 1e2, 0.1, 123456789012345678901234567890]}'
    assert repr(load(saved("p.json", layout.format(row)))) == repr(load(saved("p.jsonl", row)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", {"train": ["x"], "test": ["a"]}, r"several arrays, \['train', 'test'\]"),
        ("p.json", {"test": [{"text": "a"}], "tags": [1]}, r"several arrays, \['test', 'tags'\]"),
        ("p.json", {"question": "Which?", "test": ["a"]}, "If 'test' holds the prompts"),
        ("p.json", {"prompt": "Say:", "test": [{"prompt": "a"}]}, "If 'test' holds its rows"),
        ("p.jsonl", {"question": "Which?", "test": [{"text": "a"}]}, "If 'test' holds its rows"),
        ("p.json", {"test": [{"text": "a"}], "Temperature": 0.5}, "'Temperature' stands beside"),
        ("p.json", {"system": "Be brief.", "test": [{"text": "a"}]}, "'system' stands beside"),
    ],
)
def test_an_array_that_may_not_be_the_rows_must_be_named(saved, name, content, message):
    path = saved(name, json.dumps(content))
    with pytest.raises(ValueError, match=f"{message}.*--prompt-array"):
        load(path)
    assert load(path, prompt_array="test") == load(["a"])


def test_a_dot_leads_to_an_array(saved):
    path = saved("p", json.dumps({"v1.0": {"dev": ["x"], "test": ["a"]}, "notes": ["y"]}))
    assert load(path, prompt_array="v1.0.test") == load(["a"])
    with pytest.raises(ValueError, match=r"only \['v1.0.dev', 'v1.0.test', 'notes'\]"):
        load(path, prompt_array="v1.0.train")


QUESTIONS = [
    ("Ana has 3 figs, 4 plums; and 1 lime. How many?", "8"),
    ('Ein "Paket" wiegt 1.250 g', "2,500"),
    ('"Hello" has how many letters?', "5"),
    ('"One quote, never closed', "1"),
    ('A nail of 2"', "2"),
]
QUESTION_ROWS = [{"question": question, "answer": answer} for question, answer in QUESTIONS]
BARE_TSV = "".join(f"{question}\t{answer}\n" for question, answer in QUESTIONS)


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", ["p.tsv", "p.txt", "p.csv", "p"])
def test_columns_name_the_cells_of_a_table_with_no_header(saved, name, way):
    found = load(saved(name, SAVED[way](BARE_TSV)), field="question", columns="question, answer")
    assert found == load(QUESTION_ROWS, field="question")


def test_quotes_in_a_tsv_that_quotes_nothing_are_text_under_a_header_too(saved):
    path = saved("p.tsv", "Question\tanswer\n" + BARE_TSV)
    assert load(path, field="question") == load(QUESTION_ROWS, field="question")
    assert load(path, field="question", columns=["question", "answer"]) == load(
        path, field="question"
    )
    assert load(saved("p.tsv", 'prompt\na, b\n"c" d\n"e\nf"\n')) == load(["a, b", '"c" d', "e\nf"])


@pytest.mark.parametrize(
    "text",
    [
        '"a, b\nc",1\nd,2\n',
        '"a, b\nc", 1\nd, 2\n',
        'sep=;\n"a, b\nc";1\nd;2\n',
        '"a, b\nc"\t1\nd\t2\n',
    ],
)
def test_a_table_with_no_header_may_have_any_delimiter(saved, text):
    expected = load([{"prompt": "a, b\nc", "answer": "1"}, {"prompt": "d", "answer": "2"}])
    assert load(saved("p.csv", text), columns=["prompt", "answer"]) == expected


@pytest.mark.parametrize(
    ("name", "text", "layout", "message"),
    [
        ("p.tsv", "a\t1\n", {}, "If there is none, name the columns .*--columns"),
        ("p.tsv", "a\t1\n", {"columns": "question,answer"}, "must name 'prompt' or"),
        ("p.tsv", "a\t1\t2\n", {"columns": "prompt,answer"}, "line 1: there are more cells"),
        ("p.tsv", "a\t1\nb\n", {"columns": "prompt,answer"}, "line 2: it has cells for 1 of"),
        ("p.csv", "a,1,2\n", {"columns": "prompt,answer"}, "none of its first rows has 2 cells"),
        ("p.csv", "a;2,5\n", {"columns": "prompt,answer"}, "by ',' or by ';'"),
        ("p.csv", "Q,Answer\na,1\n", {"columns": "prompt,answer"}, "line 1 looks like a header"),
        ("p.csv", "a,1\n", {"columns": "prompt,Prompt"}, "two columns are named 'prompt'"),
        ("p.csv", "a,1\n", {"columns": "prompt,"}, "a name for each column"),
        ("p.jsonl", '"a"', {"columns": "prompt"}, "only for a CSV or TSV file"),
        ("p.csv", "prompt\na", {"prompt_array": "test"}, "only for a JSON file"),
        ("p.json", '["a"]', {"prompt_array": "test"}, "only for a JSON file that is one object"),
        ("p.json", '{"a": ["x"], "a": ["y"]}', {"prompt_array": "a"}, "two of its arrays"),
        ("p.json", '{\n"set": [\n"a",\n7\n]}', {}, "line 4: prompt must be text"),
        ("p.json", '{\n\n \n"set": [7]}', {}, "line 4: prompt must be text"),
        ("p.json", '{\n"set": [\n"a"\n]', {}, "the file ends too soon"),
        ("p.json", '{"q": "?", "choices": [{"text": "a"}]}', {}, "If it is one row, name the"),
        ("p.json", '```json\n{\n"set": ["a"]\n}\n```', {}, "line 1: .* Markdown fence"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(saved, name, text, layout, message):
    with pytest.raises(ValueError, match=message):
        load(saved(name, text), **layout)


@pytest.mark.parametrize("layout", [{"columns": ["prompt"]}, {"prompt_array": "test"}])
def test_a_layout_is_refused_for_what_is_no_file(layout, out):
    with pytest.raises(ValueError, match="Leave it out"):
        evaluate.run(["a"], "no such model", out, **layout)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"question": {"text": "a", "level": 1}}, "question.text"),
        ({"Question": {"Full Text": "a"}}, "question.full_text"),
        ({"prompt": {"text": "a"}, "text": "other"}, "prompt.text"),
        ({"steps": [{"say": "x"}, {"say": "a"}]}, "steps.1.say"),
        ({"v1.0": {"en.us": "a"}}, "v1.0.en.us"),
        ({"q.en": "a", "q": {"en": "x"}}, "q.en"),
        ({"q.en": {"short": "x"}, "q": {"en": {"long": "a"}}}, "q.en.long"),
        ({"pair": {"de": "x", "DE": "a"}}, "pair.DE"),
        ({"question": '{"text": "a"}'}, "question.text"),
        ({"system": {"ask": "a"}}, "system.ask"),
        ({"temperature": {"ask": "a"}}, "temperature.ask"),
    ],
)
def test_a_dot_leads_to_the_same_field_wherever_it_is_named(row, name):
    [by_field], [by_template] = load([row], field=name), load([row], template=f"{{{name}}}")
    assert by_field[1:3] == by_template[1:3] == ("a", {})
    assert by_template[3] == row
    assert by_field[3] == {key: value for key, value in row.items() if key != name}


def test_a_dot_leads_to_a_conversation_and_into_a_csv_cell(saved):
    chat = [{"from": "human", "value": "Hi"}]
    assert load([{"data": {"chat": chat}}], field="data.chat")[0][1] == [
        {"role": "user", "content": "Hi"}
    ]
    path = saved("p.csv", 'question,top_k\n"{""text"": ""a""}",2\n')
    assert load(path, field="question.text")[0][1:3] == ("a", {"top_k": 2})


def test_a_dotted_field_that_is_not_there_is_told_with_those_that_are():
    with pytest.raises(ValueError, match=r"'txet' is not among the fields \['text'\]. Did you"):
        load([{"question": {"text": "a"}}], field="question.txet")
    with pytest.raises(ValueError, match=r"'de' is given twice, as \['De', 'DE'\]"):
        load([{"pair": {"De": "a", "DE": "b"}}], field="pair.de")


@pytest.fixture
def prompts_of(printed, folder, out):
    def run(*arguments):
        out.unlink(missing_ok=True)
        printed("run", *arguments, "--model", folder, "--output", out, "--max-new-tokens", 1)
        return [one["prompt"] for one in sorted(runs.read(out), key=lambda one: one["index"])]

    return run


def test_the_command_takes_columns_and_an_arrays_name(prompts_of, saved):
    flags = "--columns", "question,answer", "--prompt-field", "question"
    assert prompts_of(saved("p.tsv", BARE_TSV), *flags) == [question for question, _ in QUESTIONS]
    splits = gzip.compress(b'{"dev": ["x"], "test": ["a"]}')
    assert prompts_of(saved("p.json.gz", splits), "--prompt-array", "test") == ["a"]


def test_a_backslash_and_an_n_in_a_template_must_say_what_they_mean(
    prompts_of, printed, saved, out
):
    path = saved("p.txt", "a\n")
    flags = "--model", "no such model", "--output", out, "--template"
    assert "$'...\\n...'" in printed("run", path, *flags, r"{text}\nA:", status=2).err
    assert prompts_of(path, "--template", r"{text} \\neq b") == [r"a \neq b"]
    assert prompts_of(path, "--template", "{text}\n\\nu") == ["a\n\\nu"]
