"""However a file was saved, it gives the clean file's rows, or a message."""

import csv
import errno
import gzip
import io
import json

import psutil
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_llm import UserError
from jaxrl_llm.data.formats import offline_rows
from jaxrl_llm.data.formats.layouts import Layout
from jaxrl_llm.data.sources import files, records
from jaxrl_llm.data.sources.dataset import load_dataset
from jaxrl_llm.errors import StorageError

ROWS = [
    {"question": 'caf\u00e9, "a";\tb\nc?', "answer": "007"},
    {"question": "half \u20ac", "answer": "1/2"},
    {"question": "null", "answer": "1e5"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=("question", "answer"), **options):
    writer = csv.writer(text := io.StringIO(), lineterminator="\r\n", **options)
    writer.writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def arrow(write, rows=ROWS, categories=False):
    data = pyarrow.Table.from_pylist(rows)
    write(
        data.set_column(1, "answer", data["answer"].dictionary_encode()) if categories else data, file := io.BytesIO()
    )
    return file.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(load_dataset(str(folder / name), "data.train", **options).rows)


def pairs(rows):
    return [{"question": row.prompt[0]["content"], "answer": row.columns["answer"]} for row in rows]


SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\r\n\r\n  \r\n"),
    "mac.jsonl": LINES.replace("\n", "\r").rstrip(),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(True)),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "names.jsonl": LINES.replace('"question"', '"Question "').replace('"answer"', '"ANSWER"'),
    "array.json": json.dumps(ROWS),
    "pretty.jsonl": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "named.json": json.dumps({"dataset": "mine", "rows": ROWS}),
    "rows.csv": table(),
    "spaced.csv": 'question, answer\n"caf\u00e9, ""a"";\tb\nc?", 007\nhalf \u20ac, "1/2"\nnull, 1e5\n',
    "excel.csv": ("sep=;\r\n" + table(delimiter=";")).encode("utf-8-sig"),
    "rows.txt": table(delimiter="\t"),
    "titled.csv": "Question bank, 2024,\r\n,\r\n" + table(header=(" Question", "Answer ")) + ",\r\n\r\n",
    "prose.csv": "Prompt, and what to answer\r\n" + table(),
    "trailing.csv": table().replace("\r\n", ",\r\n", 3),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "rows.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "rows.parquet": arrow(pyarrow.parquet.write_table),
    "categories.parquet": arrow(pyarrow.parquet.write_table, categories=True),
    "rows.arrow": arrow(pyarrow.feather.write_feather),
    "misnamed.csv": LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert pairs(read(tmp_path, name, SAVED[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\n1, 2 or 3?,3\n", "a.csv, line 2: it has 3 cells, and the header 2"),
        ("a.csv", 'question,answer\n"a\nb",1\nTotal\n', "line 4: it has 1 cells"),
        ("a.csv", 'question,answer\n"open,1\n', "line 2: unexpected end"),
        ("a.csv", "question,Question\na,b\n", "two columns named"),
        ("a.csv", "question,answer,note\na,1,\nb,1,250,\n", "line 3: it has 4 cells, and other rows 3"),
        ("a.csv", "question,answer\na,1\nb,2\nTotal,3\n", "line 4: .* total"),
        ("a.csv", "question,x,y\nprompt,answer,solution\nb,c,d\n", "line 1 and line 2 could each be the header"),
        ("a.csv", "Prompt, v2\nid,question\n1,a\n", "line 1 and line 2 could each be the header"),
        ("a.csv", "Prompt,v2\n\nprompt,output\na,b\n", "line 1 and line 3 could each be the header"),
        ("a.csv", "Prompt\nid;question\n1;a\n", "line 1 and line 2 could each be the header"),
        ("a.jsonl", LINES.encode("utf-16"), "line 1: not UTF-8 .* data.encoding"),
        ("a.csv", b"q\0u\0e\0", "line 1: not UTF-8 .* data.encoding"),
        ("a.jsonl", LINES.encode() * 9000 + LINES.encode("cp1252"), "line 27001: not UTF-8"),
        ("a.csv", "left,right\na,b\n", "no header .* data.columns"),
        ("a.csv", "left,right\nAsk me a,question\n", "no header"),
        ("a.tsv", 'question\tanswer\n"5 inch\t1\n7"\t2\n', "line 2: a quote seems to join 2 whole rows"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.csv", "question,answer\n,4\n", "line 2: the row has no `prompt`"),
        ("a.json", json.dumps(ROWS, indent=1)[:-2], "line 13: not valid JSON"),
        ("a.json", '[{"prompt": "a"},\n 5]', "line 2: a row should be an object"),
        ("a.jsonl", LINES.encode() + LINES.encode("cp1252"), "line 4: not UTF-8"),
        ("a.jsonl", "", "is empty"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "not a whole gzip file"),
        ("a.parquet", SAVED["rows.parquet"][:-9], "not a whole Parquet"),
        ("a.xlsx", b"PK\x03\x04rest", "a spreadsheet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_damaged_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_indented_code_is_one_cell_of_a_tsv(tmp_path):
    rows = [{"question": "def f():\n\treturn 1", "answer": "1"}]
    assert pairs(read(tmp_path, "a.tsv", table(rows, delimiter="\t"))) == rows


def test_known_words_in_cells_and_an_unnamed_index_are_no_header(tmp_path):
    rows = read(tmp_path, "a.csv", ",question,kind\n0,Why?,problem\n1,Hello,text\n")
    assert [row.columns for row in rows] == [
        {"question": "Why?", "kind": "problem"},
        {"question": "Hello", "kind": "text"},
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("content", [LINES, table()], ids=["lines", "table"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding, content):
    assert pairs(read(tmp_path, "rows", content.encode(encoding), layout=Layout(encoding=encoding))) == ROWS


@pytest.mark.parametrize("name", ["blank.jsonl", "array.json"])
def test_a_row_has_a_largest_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 30)
    monkeypatch.setattr(files, "_CHUNK", 30 if name == "array.json" else 1000)
    with pytest.raises(UserError, match="30 characters"):
        read(tmp_path, name, SAVED[name])


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1, max_size=12).filter(
    str.strip
)


@given(
    st.lists(st.builds(lambda a, b: {"question": a, "answer": b}, texts, texts), min_size=1, max_size=4),
    st.integers(20, 60),
)
def test_any_text_comes_back_from_every_format(tmp_path_factory, rows, chunk):
    folder = tmp_path_factory.mktemp("rows")
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK", chunk)
        for content in (lines, json.dumps(rows, indent=1), *(table(rows, delimiter=x) for x in ",;\t")):
            assert pairs(read(folder, "rows", content)) == rows


def test_a_tables_labels_margins_and_chats_are_text_too(tmp_path):
    chat = json.dumps([{"role": "user", "content": "hi"}])
    content = table(
        [dict(enumerate((chat, "4", "TRUE"))), dict(enumerate((chat, "5", "0")))], ("prompt", "completion", "label")
    )
    rows = read(tmp_path, "a.csv", content, parse=offline_rows.labelled)
    assert [(row.prompt, row.replies[0][0]["content"], *row.labels) for row in rows] == [
        (json.loads(chat), "4", True),
        (json.loads(chat), "5", False),
    ]
    [pair] = read(tmp_path, "b.csv", "prompt,chosen,rejected,margin\na,b,c,0.5", parse=offline_rows.pair)
    assert pair.columns["margin"] == 0.5


def test_parquets_null_filled_keys_dont_reach_the_template(tmp_path):
    tools = [[{"name": "add", "parameters": {"a": "int"}}], [{"name": "say", "parameters": {"text": "str"}}]]
    content = arrow(pyarrow.parquet.write_table, [{"question": "q", "tools": x} for x in tools])
    assert [
        [x["function"] for x in row.conversation([]).tools] for row in read(tmp_path, "a.parquet", content)
    ] == tools


def test_a_folder_may_have_more_files_than_a_process_may_open(tmp_path):
    resource = pytest.importorskip("resource")
    for n in range(120):
        row = {"prompt": str(n)}
        content = arrow(pyarrow.parquet.write_table, [row]) if n % 4 else json.dumps(row).encode()
        (tmp_path / f"part-{n:03}.{'parquet' if n % 4 else 'jsonl'}").write_bytes(content)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        rows = load_dataset(str(tmp_path), "data.train").rows
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [row.prompt for row in rows] == [str(n) for n in range(120)]


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv", "array.json"])
def test_a_full_disk_is_not_blamed_on_the_file(tmp_path, monkeypatch, name):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(records.Spool, "append", full)
    with pytest.raises(StorageError, match=r"No space left.*TMPDIR"):
        read(tmp_path, name, SAVED[name])


def test_several_files_go_by_the_pattern_that_named_them(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"question": name}))
    assert load_dataset(pattern := f"{tmp_path}/*.jsonl", "data.train").name == pattern
