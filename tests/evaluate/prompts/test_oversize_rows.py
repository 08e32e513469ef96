"""A small file or table that unpacks to too much is refused before that is built."""

import gzip
import tracemalloc

import pytest

from tests.evaluate.prompts.loading import load

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

LIMIT = 2**24
POOLS = []  # a memory pool must outlive its buffers, which a traceback may still hold


def repeated(text, count, after=0):
    """Return `after` short texts and then `count` times this one, which is held only once."""
    indices = pa.array([0] * after + [1] * count, pa.int32())
    return pa.DictionaryArray.from_arrays(indices, ["short", text])


def lists(offsets, items):
    return pa.ListArray.from_arrays(offsets, items)


def long_chat():
    fields = [pa.array(["user"] * 2000), repeated("a" * 2**20, 2000)]
    return lists([0, 2000], pa.StructArray.from_arrays(fields, ["role", "content"]))


# Each table's columns, and its first row that is too long. Built, each would take about 1 GiB.
TABLES = {
    "a repeated text": (lambda: {"prompt": repeated("a" * (LIMIT + 1), 64)}, 1),
    "after good rows": (lambda: {"prompt": repeated("a" * (LIMIT + 1), 64, after=300)}, 301),
    "in one list": (
        lambda: {"prompt": ["a", "b"], "x": lists([0, 1, 2001], repeated("a" * 2**20, 2000, 1))},
        2,
    ),
    "in one chat": (lambda: {"messages": long_chat()}, 1),
    "across columns": (
        lambda: {name: repeated("a" * 2**22, 64) for name in ("prompt", *"abcd")},
        1,
    ),
    "many empty objects": (
        lambda: {
            "prompt": ["a"],
            "x": lists([0, 2**23], pa.StructArray.from_arrays([pa.nulls(2**23)], ["key"])),
        },
        1,
    ),
}


@pytest.fixture
def peak_bytes():
    """Return a function that says the most that Python and Arrow held while `load` refused."""
    default = pa.default_memory_pool()

    def measure(source, message):
        pool = pa.proxy_memory_pool(default)
        POOLS.append(pool)
        pa.set_memory_pool(pool)
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match=message):
                load(source)
            return tracemalloc.get_traced_memory()[1] + pool.max_memory()
        finally:
            tracemalloc.stop()
            pa.set_memory_pool(default)

    return measure


@pytest.mark.parametrize("name", TABLES)
def test_an_oversize_row_of_a_table_is_refused_unbuilt(name, tmp_path, peak_bytes):
    columns, row = TABLES[name]
    table, path = pa.table(columns()), tmp_path / "rows.parquet"
    options = {"write_statistics": False, "dictionary_pagesize_limit": 2**27}
    pq.write_table(table, path, compression="zstd", store_schema=False, **options)
    assert path.stat().st_size < 10_000
    assert peak_bytes(path, f"row {row}: it has more than {LIMIT} characters") < 2**28
    assert peak_bytes(table, f"item {row - 1}: it has more than {LIMIT} characters") < 2**24


def test_views_of_one_long_text_are_refused_unbuilt(peak_bytes):
    views = pa.concat_arrays([pa.array(["a" * (LIMIT + 1)], pa.string_view())] * 64)
    assert peak_bytes(pa.table({"prompt": views}), "item 0: it has more than") < 2**27


@pytest.mark.parametrize(
    ("count", "message"),
    [(1, f"row 1: a row has more than {LIMIT}"), (40, "rows 1 to 40: .* unpack to 160 MiB")],
)
def test_a_row_group_is_refused_by_its_footer(count, message, tmp_path, peak_bytes):
    texts = pa.chunked_array([pa.array(["a" * (160 * 2**20 // count)])] * count)
    options = {"use_dictionary": False, "write_statistics": False, "compression": "zstd"}
    pq.write_table(pa.table({"prompt": texts}), tmp_path / "rows.parquet", **options)
    assert peak_bytes(tmp_path / "rows.parquet", message) < 2**22


def test_long_rows_within_the_limit_are_read_a_few_at_a_time(tmp_path, peak_bytes):
    pq.write_table(
        pa.table({"question": repeated("a" * 2**22, 100)}),
        tmp_path / "rows.parquet",
        store_schema=False,
    )
    assert peak_bytes(tmp_path / "rows.parquet", "100 rows are bad in all") < 2**27


def test_a_row_of_as_many_characters_as_the_limit_is_read_whatever_its_bytes():
    assert load(pa.table({"prompt": ["é" * LIMIT]}))[0][1] == "é" * LIMIT


def test_reading_stops_after_a_thousand_bad_rows():
    rows = iter([7] * 5000)
    with pytest.raises(ValueError, match="1000 items are bad up to item 999"):
        load(rows)
    assert len(list(rows)) == 4000


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("p.jsonl.gz", '{"prompt": "'),
        ("p.json.gz", '[{"prompt": "'),
        ("p.json.gz", '{"examples": [{"prompt": "'),
        ("p.json.gz", '{"canary": "'),
        ("p.csv.gz", 'prompt\n"'),
        ("p.txt.gz", ""),
    ],
)
def test_gzip_is_unpacked_only_as_far_as_the_limit(name, start, saved, peak_bytes):
    endless = gzip.compress(start.encode()) + gzip.compress(b"a" * 2**22) * 256
    assert peak_bytes(saved(name, endless), f"more than {LIMIT} characters") < 2**28
