"""Prompt files as people save them. No model is needed to read one."""

import gzip

import pytest

from pydecode import evaluate
from tests.evaluate.prompts.loading import SAVED, load

CLEAN = {
    "p.jsonl": (
        '{"id": "a", "prompt": "Café, \\"so\\"\\n\\nmore", "temperature": 0.5, "answer": "yes"}\n'
        '{"id": "b", "prompt": "two; three"}\n'
    ),
    "p.csv": 'id,prompt,temperature,answer\na,"Café, ""so""\n\nmore",0.5,yes\nb,two; three,,\n',
    "p.txt": 'Café, "so"\ntwo; three\n',
}
TABLE = [
    ("a", 'Café, "so"\n\nmore', {"temperature": 0.5}, {"answer": "yes"}),
    ("b", "two; three", {}, {}),
]


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_encodings_and_line_ends_change_nothing(saved, name, way):
    found = load(saved(name, SAVED[way](CLEAN[name])))
    assert found == (load(['Café, "so"', "two; three"]) if name == "p.txt" else TABLE)


@pytest.mark.parametrize(
    "text",
    [
        'id;prompt;temperature;answer\na;"Café, ""so""\n\nmore";0,5;yes\nb;"two; three";;\n;;;\n',
        'sep=;\nid;prompt;temperature;answer\na;"Café, ""so""\n\nmore";0.5;yes\nb;"two; three"\n',
        'ID\tPrompt \tTEMPERATURE\tanswer\na\t"Café, ""so""\n\nmore"\t.5\tyes\nb\ttwo; three\t\t\n',
        'id, prompt, temperature, answer\na, "Café, ""so""\n\nmore", 0.5, yes\nb, two; three, ,\n',
        ',id,text,temperature,answer\n0,a,"Café, ""so""\n\nmore",0.5,yes\n1,b,two; three,,\n',
    ],
)
def test_csv_dialects_give_the_same_prompts(saved, text):
    assert load(saved("p.csv", text)) == TABLE


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("title", ["My prompts\n", "My prompts,,,\nMade by us, in May\n\n"])
def test_a_title_above_the_header_is_passed_over(saved, title):
    assert load(saved("p.csv", title + CLEAN["p.csv"])) == TABLE


@pytest.mark.parametrize(
    "text",
    ["Why?,1\nWhat is this?,text\nHow?,3\n", "first,1\nprompt,answer\nlast,2\n", "a\ntext\nb\n"],
)
def test_rows_above_what_looks_like_a_header_are_never_dropped(saved, text):
    with pytest.raises(ValueError, match=r"line 1 may be a row, .* on line 2.* --columns"):
        load(saved("p.csv", text))


def test_a_trailing_space_is_kept_and_pointed_out(saved):
    with pytest.warns(UserWarning, match="line 2 ends in a space"):
        assert load(saved("p.txt", "a\nb \n"))[1][1] == "b "


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", "ok\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("p.txt", "ok\nmore".encode("utf-16")[:-1], "damaged UTF-16"),
        ("p.txt", '{"prompt": "a"}\n', "looks like JSONL"),
        ("p.txt", "id\tprompt\n1\ta\n", "looks like JSONL or a CSV header"),
        ("p.txt", "\n\n", "no prompts"),
        ("p.dat", "a\n", "--prompt-format"),
        ("p.jsonl.gz", gzip.compress(b'"a"\n' * 99, mtime=0)[:-9], "gzip data is cut"),
        ("p.jsonl.gz", gzip.compress(gzip.compress(b"{}", mtime=0), mtime=0), "inside gzip"),
        ("p.json", '"a"\n{\n"prompt": "a"\n}', "line 2: this JSON spans"),
        ("p.json", '[\n"a",\n"b",\n]', "line 4: .* a comma comes before the closing"),
        ("p.json", '[\n"a"\n"b"]', "line 3: .* a comma is missing"),
        ("p.json", '[\n"a",\n{"prompt": "b"}', "line 3: .* ends too soon"),
        ("p.json", '[\n"a",\n{"prompt": "b', "line 3: not valid JSON"),
        ("p.json", '["a"]\n["b"]', "line 2: .* something follows the array"),
        ("p.json", '[\n"a",\n\n{"prompt": "b",\n"top_p": 90}]', "line 4: top_p"),
        ("p.json", '[\n{"prompt": "a", "prompt": "b"}]', "line 2: .*prompt"),
        ("p.json", "[" * 9000, "nested too deeply"),
        ("p.json", "[ ]", "no prompts"),
        ("p.jsonl", '{"turns": ["a", 1]}', "each of turns must be"),
        ("p.jsonl", '{"turns": []}', "turns must be a list that is not empty"),
        ("p.jsonl", '{"id": 1, "turns": ["a", "b"]}\n{"id": "1/2", "text": "c"}', "also on line 1"),
        ("p.jsonl", '{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "no text"),
        ("p.csv", "question,answer\n1,2\n", r"got \['question', 'answer'\].* a template"),
        ("p.jsonl", "\n{'prompt': 'a'}\n", "line 2: column 2: .* double quotes"),
        ("p.jsonl", '{"question": "a"}', "--prompt-field.* among .'question'"),
        ("p.jsonl", '{"prompt": "a", "top_p": 90}', "line 1: top_p .* pass 0.9"),
        ("p.jsonl", '{"prompt": "a", "temprature": 1}', "Did you mean 'temperature'"),
        ("p.jsonl", '{"prompt": "a", "settings": {"beams": 2}}', "no setting 'beams'"),
        ("p.jsonl", '{"prompt": "a", "num_beams": 0}', "num_beams"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "surrogate"),
        ("p.jsonl", '{"prompt": "a", "id": true}', "id must be"),
        ("p.jsonl", '{"prompt": "a", "messages": []}', "both"),
        ("p.jsonl", '{"messages": [{"from": "human"}]}', "needs 'role' and 'content'"),
        ("p.jsonl", '{"id": 1, "text": "a"}\n{"id": "1", "text": "b"}', "line 2: .* on line 1"),
        ("p.csv", "a,b\n1,2\n", "line 1: the header must name"),
        ("p.csv", "prompt,Prompt\n1,2\n", "two columns"),
        ("p.csv", 'prompt\n"a\nb"\nHello, you\n', "line 4: .* double quotes"),
        ("p.csv", 'prompt\nok\n"open\nnext\n', "line 3: a quoted cell is not closed"),
        ("p.csv", "prompt;max_new_tokens\na;1.000\n", "no separator"),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_bad_file_is_reported_before_the_model_loads(saved, tmp_path, name, data, message):
    with pytest.raises(ValueError, match=message):
        evaluate.run(saved(name, data), "no such model", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_many_bad_lines_are_listed_and_counted(saved):
    with pytest.raises(ValueError, match=r"(?s)line 2: .*line 20: .*\n15 lines are bad in all"):
        load(saved("p.jsonl", '"fine"\n7\n' * 15))


def test_a_line_may_hold_messages_settings_and_data(saved):
    line = (
        '{"id": 3.0, "messages": [{"role": "User", "content": "Hi"}], "n": 2, "stop": ".", '
        '"settings": {"max_tokens": 5, "logit_bias": {"7": -1}}, "metadata": {"seed": "sown"}}'
    )
    [(identifier, content, options, metadata)] = load(saved("p.jsonl", line))
    assert (identifier, metadata) == (3, {"seed": "sown"})
    assert content == [{"role": "user", "content": "Hi"}]
    assert options.pop("logit_bias")
    assert options == {"num_return_sequences": 2, "stop": ["."], "max_new_tokens": 5}


def test_a_system_column_makes_a_conversation(saved):
    [(_, content, _, _)] = load(saved("p.csv", "System,Prompt\nBe brief.,Hi\n"))
    assert [tuple(message.values()) for message in content] == [
        ("system", "Be brief."),
        ("user", "Hi"),
    ]


def test_the_format_and_the_field_can_be_named(saved):
    assert load(saved("p", "Question,text\nWhy?,x\n"), "csv", "question")[0][1::2] == (
        "Why?",
        {"text": "x"},
    )
    assert load(saved("p.txt", "prompt\n"), "text")[0][1] == "prompt"


def test_a_cell_may_be_longer_than_the_csv_modules_limit(saved):
    assert load(saved("p.csv", "prompt\n" + "x" * 200_000))[0][1] == "x" * 200_000


def test_a_data_frame_gives_its_rows(saved):
    pandas = pytest.importorskip("pandas")
    assert load(pandas.read_csv(saved("p.csv", CLEAN["p.csv"]))) == TABLE


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["\u201cQuoted\u201d words", "一 is one", "😀 smile, please"])
def test_utf_16_needs_its_mark_to_start_with_any_character(saved, encoding, text):
    assert load(saved("p.txt", f"\ufeff{text}\n".encode(encoding)))[0][1] == text
    with pytest.raises(ValueError, match=r"line 1: .* as UTF-8"):
        load(saved("p.txt", f"{text}\n".encode(encoding)))


def test_utf_16_that_powershell_appended_to_utf_8_is_refused(saved):
    with pytest.raises(ValueError, match="line 2: it holds a NUL"):
        load(saved("p.txt", b"first!\r\n" + "two\r\n".encode("utf-16-le")))


def test_a_nul_at_the_start_does_not_make_a_text_utf_16(saved):
    with pytest.raises(ValueError, match="line 1: it holds a NUL"):
        load(saved("p.txt", "a\0bc\nde\n"))


@pytest.mark.parametrize("text", ["Conversations,,\nprompt,x,y\na,1,2", "prompt;title, body\na;1"])
def test_a_title_or_a_part_of_a_name_is_no_column_of_a_published_shape(saved, text):
    assert load(saved("p.csv", text))[0][1] == "a"


def test_a_field_that_no_record_can_hold_is_named():
    with pytest.raises(ValueError, match="its 'image' cannot go into a record"):
        load([{"prompt": "a", "image": b"PNG"}])


def test_a_text_may_start_as_parquet_does(saved):
    assert load(saved("p.txt", "PAR1 is a receptor\n"))[0][1] == "PAR1 is a receptor"


@pytest.mark.parametrize(
    ("row", "template", "prompt"),
    [
        ({"instruction": "Add.", "input": ""}, "{instruction}\n{input}|", "Add.\n|"),
        ({"a": "{b} {{c}} {0}", "b": "no"}, "{a}", "{b} {{c}} {0}"),
        ({"a": 1.5, "Long Name": ["é", None]}, '{{"{a}": {long_name}}}', '{"1.5": ["é", null]}'),
        ({"a": None, "b": "x"}, "{a}{b}{b}", "xx"),
        ({"pair": {"DE": "Haus"}, "a.b": "!"}, "{pair.de}{a.b}", "Haus!"),
        ({"choices": ["x", "y"]}, "A. {choices.0} B. {choices.1}", "A. x B. y"),
        ("Haus", "translate: {text}", "translate: Haus"),
    ],
)
def test_a_template_fills_in_names_and_a_rows_braces_stay_text(row, template, prompt):
    assert load([row], template=template)[0][1] == prompt


def test_what_a_template_reads_is_data_whatever_its_name():
    row = {"id": 4, "temperature": 451, "text": "Paper", "answer": "burns", "top_k": 2}
    assert load([row], template="{id}: {text} at {temperature}") == [
        (
            4,
            "4: Paper at 451",
            {"top_k": 2},
            {"temperature": 451, "text": "Paper", "answer": "burns"},
        )
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{a.__class__}", r"'a.__class__' is not among the fields \['a', 'question', "),
        ("{a[0]}", "use a dot"),
        ("{none}{blank}", "all that the template reads is empty"),
        ("{qestion}", "Did you mean 'question'"),
        ("{a!r}", "only fills in names"),
        ("{a:>999999999}", "only fills in names"),
        ("{}", "only fills in names"),
        ('{"key": {a}}', "write {{ or }}"),
        ("{a", "no partner"),
        ("{{a}}", "names no field"),
    ],
)
def test_a_template_does_nothing_else(template, message):
    with pytest.raises(ValueError, match=message):
        load([{"a": "x", "question": "y", "none": None, "blank": " "}], template=template)


def test_a_decimal_comma_is_read_in_every_column_of_real_numbers(tmp_path):
    path = tmp_path / "p.csv"
    path.write_text("prompt;top_p;length_penalty;diversity_penalty\na;0,9;1,250;0,5\n")
    [(_, _, options, _)] = load(path)
    assert options == {"top_p": 0.9, "length_penalty": 1.25, "diversity_penalty": 0.5}
