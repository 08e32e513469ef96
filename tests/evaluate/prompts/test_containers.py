"""The same rows give the same prompts and metadata from any container. JSONL is the reference."""

import datetime
import decimal
import json
import random

import numpy as np
import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.evaluate.prompts.loading import load

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")


def table_of(rows):
    """Unlike `Table.from_pylist`, this takes its columns from every row."""
    return pa.Table.from_struct_array(pa.array(rows))


def dataset_of(rows):
    return datasets.Dataset(table_of(rows))


def parquet_of(table, folder, **options):
    pq.write_table(table, folder / "rows.parquet", **options)
    return folder / "rows.parquet"


def saved_frame(rows, folder):
    pd.DataFrame(rows).to_parquet(folder / "frame.parquet")
    return folder / "frame.parquet"


def polars_frame(rows, _):
    return pytest.importorskip("polars").from_arrow(table_of(rows))


def formatted_as_tensors(rows, _):
    pytest.importorskip("torch")
    return dataset_of(rows).with_format("torch")


CONTAINERS = {
    "Parquet": lambda rows, folder: parquet_of(table_of(rows), folder, row_group_size=3),
    "Parquet from a frame": saved_frame,
    "Dataset": lambda rows, _: dataset_of(rows),
    "Dataset as arrays": lambda rows, _: dataset_of(rows).with_format("numpy"),
    "Dataset as tensors": formatted_as_tensors,
    "Dataset as frames": lambda rows, _: dataset_of(rows).with_format("pandas"),
    "Dataset with a transform": lambda rows, _: dataset_of(rows).with_transform(dict),
    "DatasetDict": lambda rows, _: datasets.DatasetDict(test=dataset_of(rows)),
    "IterableDataset": lambda rows, _: dataset_of(rows).to_iterable_dataset(),
    "mapped IterableDataset": lambda rows, _: dataset_of(rows).to_iterable_dataset().map(dict),
    "frame": lambda rows, _: pd.DataFrame(rows),
    "frame with marks for gaps": lambda rows, _: pd.DataFrame(rows).convert_dtypes(),
    "frame from Arrow": lambda rows, _: table_of(rows).to_pandas(),
    "frame in Arrow": lambda rows, _: table_of(rows).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": polars_frame,
    "lazy polars": lambda rows, folder: polars_frame(rows, folder).lazy(),
    "Arrow table": lambda rows, _: table_of(rows),
    "Arrow stream": lambda rows, _: table_of(rows).to_reader(2),
}
LEAVES = [
    lambda rng: rng.choice(["", "é 😀", "null", "1", '{"a": 1}', "two\nlines"]),
    lambda rng: rng.randint(-(2**40), 2**40),
    lambda rng: rng.randint(-99, 99) + rng.uniform(0.1, 0.9),
    lambda rng: rng.random() < 0.5,
]


def random_type(rng, depth):
    """Return a function that draws values of one type. Objects lack keys at random."""
    form = rng.choice(["leaf", "list", "object", "object"]) if depth else "leaf"
    if form == "leaf":
        leaf = rng.choice(LEAVES)
        return lambda whole: leaf(rng)
    if form == "list":
        item = random_type(rng, depth - 1)

        def items(whole):
            count = 1 if whole else rng.randint(0, 3)
            return [item(whole) if whole or rng.random() < 0.9 else None for _ in range(count)]

        return items
    return random_object(rng, depth)


def random_object(rng, depth):
    keys = rng.sample(["z", "a", "Key", "x.y", "é", "m"], rng.randint(1, 4))
    types = {key: random_type(rng, depth - 1) for key in keys}
    return lambda whole: {key: types[key](whole) for key in keys if whole or rng.random() < 0.6}


def random_rows(seed):
    """Draw rows, of which the first has every key, so that all have theirs in one order."""
    rng = random.Random(seed)
    arguments, properties, facts = random_object(rng, 3), random_object(rng, 2), random_type(rng, 4)
    rows = []
    for number in range(8):
        whole = number == 0
        call = {"type": "function", "function": {"name": "f", "arguments": arguments(whole)}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        if not whole and rng.random() < 0.5:
            del calling["content"]
        optional = {
            "id": number,
            "tools": [{"name": "f", "parameters": {"properties": properties(whole)}}],
            "facts": facts(whole),
            "level": rng.randint(1, 5),
            "top_k": rng.randint(1, 50),
            "settings": {"min_p": 0.25, "seed": 3} if whole else {"seed": number},
        }
        asking = {"role": "user", "content": f"Question {number}?"}
        row = {"messages": [calling, asking] if whole or rng.random() < 0.5 else [asking]}
        rows.append(row | {k: v for k, v in optional.items() if whole or rng.random() < 0.7})
    return rows


def spelt(prompts):
    """As JSON, in which the order of keys shows, and 1 is neither 1.0 nor true."""
    return [
        json.dumps([id_, content, sorted(options.items()), data])
        for id_, content, options, data in prompts
    ]


@pytest.mark.parametrize("container", CONTAINERS)
def test_random_nested_rows_give_the_prompts_and_metadata_of_jsonl(container, tmp_path):
    for seed in range(8):
        rows = random_rows(seed)
        expected = spelt(load(runs.write_jsonl(tmp_path / "rows.jsonl", rows)))
        assert spelt(load(CONTAINERS[container](rows, tmp_path))) == expected, seed


def tool(name, argument, **schema):
    return {"name": name, "parameters": {"properties": {argument: {"type": "string", **schema}}}}


CALL = {"function": {"name": "tide", "arguments": {"port": "Hull"}}}
TOOL_ROWS = [
    {
        "messages": [
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "user", "content": "Later?"},
        ],
        "tools": [tool("tide", "port")],
    },
    {"messages": [{"role": "user", "content": "Moon?"}], "tools": [tool("moon", "day")]},
]


@pytest.mark.parametrize("container", ["Parquet", "Dataset", "frame from Arrow"])
def test_the_model_reads_no_key_of_another_rows_tool(container, parts, tmp_path, monkeypatch):
    model, tokenizer = parts
    template = (
        "{% for t in tools %}{{ t.parameters.properties | list }}{% endfor %}"
        "{% for m in messages %}|{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{{ m.content }}{% endfor %}"
    )
    monkeypatch.setattr(tokenizer, "chat_template", template)
    options = {"tokenizer": tokenizer, "max_new_tokens": 1, "progress": False}
    evaluate.run(CONTAINERS[container](TOOL_ROWS, tmp_path), model, tmp_path / "out", **options)
    records = sorted(runs.read(tmp_path / "out"), key=lambda record: record["index"])
    assert [tokenizer.decode(record["prompt_tokens"]) for record in records] == [
        """['port']|{"port": "Hull"}|Later?""",
        "['day']|Moon?",
    ]


@pytest.mark.filterwarnings("ignore:the model may round differently")
def test_a_run_that_0_1_made_of_a_dataset_resumes_unless_the_model_read_its_nulls(parts, tmp_path):
    model, tokenizer = parts
    options = {"tokenizer": tokenizer, "max_new_tokens": 1, "top_k": 5, "progress": False}
    options["chat_template_kwargs"] = {"chat_template": "{{ messages[0].content }}"}

    def stored_by_0_1(dataset, output):
        evaluate.run(list(dataset), model, output, **options)  # it read a Dataset as that list
        path = output.with_name(f"{output.name}.run.json")
        run = json.loads(path.read_text())
        run["environments"][0]["pydecode"] = "0.1.0"
        path.write_text(json.dumps(run))
        return output

    facts = dataset_of([{"prompt": "a", "facts": {"x": 1}}, {"prompt": "b", "facts": {"y": 2}}])
    output = stored_by_0_1(facts, tmp_path / "facts")
    assert evaluate.run(facts, model, output, **options).written == 0

    asking = {"role": "user", "content": "a"}
    chats = dataset_of([{"messages": [asking | {"name": "Ana"}]}, {"messages": [asking]}])
    output = stored_by_0_1(chats, tmp_path / "chats")
    with pytest.raises(ValueError, match=r"nulls that a table fills in.* list\(dataset\)"):
        evaluate.run(chats, model, output, **options)
    assert evaluate.run(list(chats), model, output, **options).written == 0


@pytest.mark.parametrize(
    "container", ["Parquet", "Dataset", "Arrow table", "frame", "frame from Arrow"]
)
def test_a_null_that_no_other_row_can_have_caused_is_kept(container, tmp_path):
    rows = [
        {"prompt": "a", "tools": [tool("tide", "port", default=None)]},
        {"prompt": "b", "tools": [tool("moon", "day")]},
    ]
    for chosen in (rows, rows[:1]):
        assert spelt(load(CONTAINERS[container](chosen, tmp_path))) == spelt(load(chosen))


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_template_reads_a_gap_as_nothing_and_an_integer_as_one(container, tmp_path):
    rows = [
        {"q": "a", "count": 3, "score": 2.0, "about": {"hint": "h", "page": 7}},
        {"q": "b", "score": 4.0, "about": {"hint": None, "page": 8}},
    ]
    if container == "frame with marks for gaps":  # which has made integers of the scores itself
        rows = [row | {"score": int(row["score"])} for row in rows]
    template = "{q}|{count}|{score}|{about.hint}|{about.page}"
    prompts = load(CONTAINERS[container](rows, tmp_path), template=template)
    first, second = (json.dumps(row["score"]) for row in rows)
    assert [prompt[1] for prompt in prompts] == [f"a|3|{first}|h|7", f"b||{second}||8"]


def test_floats_with_a_gap_stay_floats_where_the_type_tells(tmp_path):
    rows = [{"q": "a", "score": 2.0}, {"q": "b"}]
    frame = pd.DataFrame(rows).astype({"score": "Float64"})
    for source in (dataset_of(rows), parquet_of(table_of(rows), tmp_path), frame):
        assert load(source, template="{q}{score}")[0][1] == "a2.0"
    nested = [{"prompt": "a", "about": {"score": 2.0}}, {"prompt": "b"}]
    assert spelt(load(pd.DataFrame(nested))) == spelt(load(nested))


def test_integers_with_a_gap_stay_integers_in_a_dataset_from_pandas():
    rows = [{"prompt": "a", "count": 3, "score": 2.0}] * 300 + [{"prompt": "b", "score": 4.0}]
    dataset = datasets.Dataset.from_pandas(pd.DataFrame(rows))
    assert spelt(load(dataset)) == spelt(load(rows))
    assert spelt(load(dataset.select([2, 0]))) == spelt(load(rows[:2]))


def as_json_text(*values):
    return pa.array([json.dumps(value) for value in values], pa.json_())


def test_json_columns_give_their_values_at_any_depth(tmp_path):
    message, facts = {"role": "user", "content": "Which?"}, {"z": None, "a": [1, 2.0, "3"]}
    table = pa.table(
        {
            "messages": pa.ListArray.from_arrays([0, 1], as_json_text(message)),
            "facts": as_json_text(facts),
            "word": as_json_text("wren"),
            "gap": as_json_text(None),
            "deep": pa.StructArray.from_arrays([as_json_text(facts)], ["inner"]),
            "map": pa.MapArray.from_arrays([0, 1], ["key"], as_json_text(facts)),
        }
    )
    row = {"facts": facts, "word": "wren", "deep": {"inner": facts}, "map": {"key": facts}}
    expected = spelt(load([{"messages": [message], **row}]))
    assert spelt(load(table)) == expected
    assert spelt(load(table.to_pandas(types_mapper=pd.ArrowDtype))) == expected
    for store_schema in (True, False):
        assert spelt(load(parquet_of(table, tmp_path, store_schema=store_schema))) == expected
    with pytest.raises(ValueError, match=r"item 0: the cell of prompt: .* not valid JSON"):
        load(pa.table({"prompt": pa.array(["{"], pa.json_())}))


def test_a_datasets_json_keeps_nulls_and_order_and_a_label_stays_its_number(tmp_path):
    rows = [
        {"prompt": "a", "facts": [{"z": None, "a": 1}], "answer": 1},
        {"prompt": "b", "facts": [{"a": "x", "z": 0.5}], "answer": 0},
    ]
    features = {
        "prompt": datasets.Value("string"),
        "facts": datasets.List(datasets.Json()),
        "answer": datasets.ClassLabel(names=["no", "yes"]),
    }
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "rows.parquet"):
        assert spelt(load(source)) == spelt(load(rows))


def test_arrows_other_types_read_as_they_were_written(tmp_path):
    columns = {
        "prompt": pa.array(["a"]).dictionary_encode(),
        "narrow": pa.array([[0.7]], pa.list_(pa.float32(), 1)),
        "map": pa.array([[(2, "b"), (1, None)]], pa.map_(pa.int8(), pa.large_string())),
        "when": pa.array([[datetime.datetime(2020, 1, 2, 3)]], pa.large_list(pa.timestamp("ns"))),
        "price": pa.array([decimal.Decimal("1.50")]),
        "temperature": pa.array([float("nan")]),
    }
    data = {"narrow": [0.7], "map": {"2": "b", "1": None}, "when": ["2020-01-02T03:00:00"]}
    expected = spelt(load([{"prompt": "a", **data, "price": "1.50"}]))
    assert spelt(load(pa.table(columns))) == expected
    assert spelt(load(parquet_of(pa.table(columns), tmp_path))) == expected


@pytest.mark.parametrize(
    "column", [pa.array([2**31 - 1], pa.date32()), pa.array([b"\xff"]).view(pa.string())]
)
def test_a_value_that_python_cannot_hold_is_refused_by_its_column(column, tmp_path):
    with pytest.raises(ValueError, match="the column 'odd' has a value that cannot be read"):
        load(parquet_of(pa.table({"prompt": ["a"], "odd": column}), tmp_path))


def test_a_date_that_a_dataset_made_a_time_of_stays_a_date(tmp_path):
    rows = [{"prompt": "a", "arguments": {"day": "2020-01-02", "at": "2020-01-02T03:04:05"}}]
    rows[0]["day"] = "2021-03-04"
    path = runs.write_jsonl(tmp_path / "rows.jsonl", rows)
    dataset = datasets.Dataset.from_json(str(path), cache_dir=tmp_path)
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, dataset.to_pandas(), tmp_path / "rows.parquet"):
        assert load(source) == load(path)


def test_values_of_numpy_and_pandas_in_plain_rows_read_as_json(tmp_path):
    row = {
        "messages": np.array([{"role": "user", "content": np.str_("a")}]),
        "facts": {"n": np.int64(1), "p": np.float32(0.7), "grid": np.eye(2, dtype=bool)},
        "gaps": (pd.NA, pd.NaT, np.datetime64("NaT", "ns")),
        "when": [pd.Timestamp("2020-01-02 03:00"), np.datetime64("2020-01-02T03:00", "ns")],
        "system": pd.NA,
    }
    plain = {
        "messages": [{"role": "user", "content": "a"}],
        "facts": {"n": 1, "p": 0.7, "grid": [[True, False], [False, True]]},
        "gaps": [None] * 3,
        "when": ["2020-01-02T03:00:00"] * 2,
    }
    assert spelt(load([row])) == spelt(load([plain]))
    assert load([{"q": "a", "input": float("nan")}], template="{q}{input}")[0][1] == "a"


def test_a_column_alone_gives_its_prompts():
    chats = [row["messages"] for row in TOOL_ROWS]
    table, dataset = table_of(TOOL_ROWS), dataset_of(TOOL_ROWS)
    for column in (
        table["messages"],
        table.to_pandas()["messages"],
        dataset["messages"],
        dataset.to_iterable_dataset()["messages"],
        dataset_of([{"outer": row} for row in TOOL_ROWS])["outer"]["messages"],
        polars_frame(TOOL_ROWS, None)["messages"],
    ):
        assert spelt(load(column)) == spelt(load(chats))


def test_a_dataset_gives_the_rows_and_columns_that_it_shows():
    dataset = dataset_of([{"prompt": text, "top_k": 2, "note": "x"} for text in "abc"])
    shown = dataset.select([2, 0]).with_format("numpy", columns=["prompt", "note"])
    assert load(shown) == load([{"prompt": "c", "note": "x"}, {"prompt": "a", "note": "x"}])
    louder = dataset.with_transform(lambda rows: {"prompt": [t.upper() for t in rows["prompt"]]})
    assert load(louder) == load(["A", "B", "C"])


@pytest.mark.parametrize("ids", [[4, 5, 6], [9, 2, 4], ["x", "y", "z"]])
def test_a_frames_index_is_a_column_if_it_has_a_name(ids, tmp_path):
    rows = [{"id": id_, "prompt": text} for id_, text in zip(ids, "abc", strict=True)]
    frame = pd.DataFrame(rows).set_index("id")
    frame.to_parquet(tmp_path / "rows.parquet")
    assert load(frame) == load(tmp_path / "rows.parquet") == load(rows)
    nameless = frame.rename_axis(None)
    assert load(nameless) == load(datasets.Dataset.from_pandas(nameless)) == load(["a", "b", "c"])


def test_several_splits_are_refused_by_name():
    splits = datasets.DatasetDict(train=dataset_of(TOOL_ROWS), test=dataset_of(TOOL_ROWS))
    with pytest.raises(ValueError, match=r"\['train', 'test'\].* prompts\['test'\]"):
        load(splits)


@pytest.mark.parametrize("twice", ["prompt", "answer"])
def test_two_columns_of_one_name_are_refused(twice, tmp_path):
    names = ["prompt", "answer", twice]
    table = pa.table([["Which?"], ["wren"], ["cod"]], names=names)
    frame = pd.DataFrame([["Which?", "wren", "cod"]], columns=names)
    for source in (table, frame, parquet_of(table, tmp_path)):
        with pytest.raises(ValueError, match=f"two columns are named '{twice}'"):
            load(source)


def test_two_keys_of_one_name_are_refused_at_any_depth(tmp_path):
    struct = pa.StructArray.from_arrays([pa.array([1]), pa.array([2])], ["level", "level"])
    pairs = pa.array([[("level", 1), ("level", 2)]], pa.map_(pa.string(), pa.int8()))
    for inner in (struct, pairs):
        table = pa.table({"prompt": ["a"], "facts": pa.ListArray.from_arrays([0, 1], inner)})
        for source in (table, parquet_of(table, tmp_path)):
            with pytest.raises(ValueError, match=r"facts.*'level'.* Keep one"):
                load(source)
