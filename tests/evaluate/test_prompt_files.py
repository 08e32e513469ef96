"""Prompt files as people save them. No model is needed to read one."""

import contextlib
import gzip

import pytest

from pydecode import evaluate
from pydecode.evaluate._ledger import Ledger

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
SAVED = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no last line break": lambda text: text.rstrip().encode(),
}


def load(source, file_format=None, field=None):
    with contextlib.closing(Ledger()) as ledger:
        ledger.load(source, file_format, field)
        prompts = [task.prompt for tasks in ledger.pending({"any": 1}, 2) for task in tasks]
    return [(p.id, p.content, p.options, p.metadata) for p in prompts]


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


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


def test_a_title_above_the_header_and_a_trailing_space_are_pointed_out(saved):
    with pytest.warns(UserWarning, match="above the header on line 2"):
        assert load(saved("p.csv", "My prompts\n" + CLEAN["p.csv"])) == TABLE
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
        ("p.jsonl", gzip.compress(b"{}"), "gzip"),
        ("p.json", '[\n{"prompt": "a"}\n]', "line 1: this JSON spans"),
        ("p.json", '[{"prompt": "a"}]', "each on a line of its own"),
        ("p.jsonl", "\n{'prompt': 'a'}\n", "line 2: column 2: .* double quotes"),
        ("p.jsonl", '{"question": "a"}', "--prompt-field.* among .'question'"),
        ("p.jsonl", '{"prompt": "a", "top_p": 90}', "line 1: top_p .* pass 0.9"),
        ("p.jsonl", '{"prompt": "a", "temprature": 1}', "Did you mean 'temperature'"),
        ("p.jsonl", '{"prompt": "a", "settings": {"beams": 2}}', "no setting 'beams'"),
        ("p.jsonl", '{"prompt": "a", "num_beams": 2}', "num_beams"),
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
def test_utf_16_with_no_mark_may_start_with_any_character(saved, encoding, text):
    assert load(saved("p.txt", f"{text}\n".encode(encoding)))[0][1] == text
