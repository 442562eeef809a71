"""The reader gives the clean file's rows for a messy one, and names what it cannot read."""

import csv
import datetime
import decimal
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from lpp.data import text_files
from lpp.data.files import read_queries, read_rows
from lpp.data.json_text import dumps
from lpp.data.records import Query
from lpp.data.text_files import MAX_DEPTH, MAX_ROW
from lpp.errors import UserError

PROMPTS = ["NA", "null", "2024-01-01", "123", 'Say "hi", twice; then\nstop', " naïve\u2028日本 "]
ROWS = [{"id": f"00{i}", "prompt": prompt} for i, prompt in enumerate(PROMPTS)]
USER = {"role": "user", "content": "Hi"}


def table(delimiter=",", header=("id", "prompt")):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


CLEAN = {
    "a.csv": table(),
    "semicolons.CSV": table(";"),
    "a.tsv": table("\t"),
    "p[1].jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "lines.json": "".join(json.dumps(row) + "\n" for row in ROWS),
    "array.json": json.dumps(ROWS, indent=2),
}
MESS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n  \n{text}\n\n",
    "no final newline": lambda text: text.removesuffix("\n"),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, column=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(path, column))

    return read


@pytest.mark.parametrize("mess", MESS)
@pytest.mark.parametrize("name", CLEAN)
def test_every_format_gives_the_values_as_typed(read, name, mess):
    rows = read(name, MESS[mess](CLEAN[name]))
    assert [row.fields for row in rows] == ROWS
    assert [row.prompt for row in rows] == PROMPTS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_the_header_is_the_first_row_that_names_the_column(read, delimiter):
    title = f'Our prompts, 2024; "final"\n"Two\nlines"{delimiter}\n{delimiter}\n'
    for header, column in ((" ID", "PROMPT "), None), (("id", "Frage"), "frage"):
        rows = read("a.csv", title + table(delimiter, header) + f"{delimiter}\n", column)
        assert [row.prompt for row in rows] == PROMPTS
        assert list(rows[0].fields) == [name.strip() for name in header]


def test_a_table_of_one_column_is_not_split(read):
    rows = read("a.csv", 'prompt\nred, green\na;b\n"x, ""y"""\n\n')
    assert [row.prompt for row in rows] == ["red, green", "a;b", 'x, "y"']


def test_no_cell_is_lost_to_a_repeated_or_missing_name(read):
    (row,) = read("a.csv", ",note,prompt,note,,\n0,a,Hi,b,,\n")
    assert row.fields == {"column_1": "0", "note": "a", "prompt": "Hi", "note_4": "b"}


def test_plain_text_and_lists_of_strings(read):
    for name, text in ("a.txt", "\ufeffNA\r\n\r\n a, b\r\n"), ("a.json", '["NA", " a, b"]'):
        assert [row.fields for row in read(name, text)] == [{"prompt": "NA"}, {"prompt": " a, b"}]


def test_json_numbers_keep_their_spelling(read):
    line = (
        '{"id": 12345678901234567890123, "x": [1.10, 1E5, 0.12345678901234567890], "prompt": 2.50}'
    )
    (row,) = read("a.jsonl", line)
    assert (dumps(row.fields), row.prompt) == (line, "2.50")


def test_parquet(tmp_path):
    extra = {"day": datetime.date(2024, 1, 1), "price": decimal.Decimal("1.10"), "raw": b"hi"}
    rows = [row | extra for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*rows, {}]), tmp_path / "a.parquet")
    got = list(read_rows(tmp_path / "a.parquet"))
    assert [row.prompt for row in got] == PROMPTS
    assert dumps(got[0].fields) == (
        '{"id": "000", "prompt": "NA", "day": "2024-01-01", "price": 1.10, "raw": "aGk="}'
    )


def test_an_array_larger_than_the_buffer(read, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW", 200)
    rows = read("a.json", json.dumps(ROWS * 50, indent=1).replace("},", "}," + " " * 700, 3))
    assert [row.fields for row in rows] == ROWS * 50
    assert [row.line for row in rows] == list(range(2, 1200, 4))


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, "Add\n1, 2"),
        ({"Instruction": "Add", "Input": ""}, "Add"),
        ({"messages": [USER]}, [USER]),
        ({"messages": json.dumps([USER])}, [USER]),
        ({"messages": [USER | {"content": [{"type": "text", "text": "Hi"}]}]}, [USER]),
        (
            {"conversations": [{"from": who, "value": "Hi"} for who in ["human", "gpt"] * 2]},
            [USER, USER | {"role": "assistant"}, USER],
        ),
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [USER]}}, [USER]),
    ],
)
def test_shapes(read, fields, prompt):
    assert read("a.jsonl", json.dumps(fields))[0].prompt == prompt


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": 1, "prompt": " "}, "empty"),
        ({"id": 1}, "no prompt"),
        ({"instruction": "", "input": "x"}, "empty"),
        ({"messages": []}, "empty"),
        ({"prompt": {"a": 1}}, "must be text"),
        ({"prompt": float("nan")}, "must be text"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"messages": ["Hi"]}, "needs a role"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "images"),
        ({"custom_id": "a", "url": "/v1/embeddings", "body": {}}, "/v1/embeddings"),
    ],
)
def test_a_bad_row_is_an_error_among_good_ones(read, fields, cause):
    bad, good = read("a.jsonl", json.dumps(fields) + '\n{"prompt": "Hi"}')
    assert cause in bad.error
    assert good.error is None


def nested(depth):
    return '{"prompt": "Hi", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


REFUSED = [
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b\n', "line 3: not valid JSON"),
    ("a.jsonl", '{"prompt": "a"} {"prompt": "b"}', "line 1: .*extra text"),
    ("a.json", '[\n{"prompt": "a"},\n{\n"prompt": b}]', "line 4: not valid JSON"),
    ("a.json", '[\n{"prompt": "a"}\n', "line 3: .*expecting"),
    ("a.jsonl", '[\n{"prompt": "a"}\n]', "line 1: .*end the name in .json"),
    ("a.json", '["a"]\n["b"]', "line 2: .*after the array"),
    ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', 'line 3: a cell that starts with "'),
    ("a.csv", "id,prompt\n1,red, green\n", "line 2: 3 cells under a header of 2"),
    ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns"),
    ("a.csv", "id,prompt\n1,a\n2,café\n".encode("cp1252"), "line 3: not UTF-8"),
    ("a.json", '[\n"café"]'.encode("cp1252"), "line 2: not UTF-8"),
    ("a.csv", "id,question\n1,a\n", "id,question.*--column"),
    ("a.jsonl", '{"question": "a"}', "question.*--column"),
    ("a.csv", "id,prompt\n", "no rows"),
    ("a.jsonl", "", "no rows"),
    ("a.parquet", "prompt\nHi", "not readable as Parquet"),
    ("a.xlsx", "PK", "must end in"),
    ("a.jsonl", nested(MAX_DEPTH + 1), "line 1: .*64 levels"),
    ("a.json", nested(100_000), "line 1: .*64 levels"),
    ("a.txt", "a\n" + "x" * (MAX_ROW + 1), "line 2: .*4,000,000 characters"),
    ("a.json", '[\n"' + "x" * 3 * MAX_ROW + '"]', "line 2: .*4,000,000 characters"),
    ("a.csv", 'prompt\n"' + ("x" * 999 + "\n") * 4001, "line 2: .*4,000,000 characters"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_with_its_line_and_cause(read, name, content, cause):
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read(name, content)


def test_rows_at_the_limits_are_read(read):
    assert read("a.jsonl", nested(MAX_DEPTH))[0].prompt == "Hi"
    assert len(read("a.csv", "prompt\n" + "x" * MAX_ROW + "\n")[0].prompt) == MAX_ROW


def test_an_output_file_is_training_data(tmp_path, caplog):
    rows = [
        {"prompt": "a", "response": "x", "num_tokens": 7, "finish_reason": "stop"},
        {"prompt": "b", "response": "", "num_tokens": 0, "finish_reason": "error", "error": "long"},
        {"prompt": "", "id": 3},
        {"prompt": "c", "num_tokens": 9},
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read_queries(tmp_path / "a.json") == [Query("a", (7,)), Query("c", (9,))]
    assert "Left out 2 rows" in caplog.text
