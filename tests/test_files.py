"""The reader gives the clean file's rows for a messy one, and names what it cannot read."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from lpp.data import text_files
from lpp.data.files import read_queries, read_rows, rows_of
from lpp.data.json_text import dumps
from lpp.data.records import Query
from lpp.data.shapes import Shape
from lpp.data.source import MAX_GZIP, Source
from lpp.data.text_files import MAX_DEPTH, MAX_ROW
from lpp.data.workbooks import MAX_WORKBOOK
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
        ({"prompt": float("nan")}, "empty"),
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


SYSTEM, REPLY = {"role": "system", "content": "In French."}, {"role": "assistant", "content": "Oui"}


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"instruction": "When?", "context": "In 1932.", "response": "x"}, "When?\nIn 1932."),
        ({"question": "When?", "context": ["a", "b"]}, "When?\na\nb"),
        ({"prompt": "Given 1932, when?", "input": "1932"}, "Given 1932, when?"),
        ({"prompt": "Hi", "system": "In French."}, [SYSTEM, USER]),
        ({"question": "Hi", "system_prompt": "In French."}, [SYSTEM, USER]),
        ({"instruction": "Hi", "system": "", "history": [["Hi", "Oui"]]}, [USER, REPLY, USER]),
        (
            {"prompt": "Hi", "history": json.dumps([SYSTEM, USER, REPLY])},
            [SYSTEM, USER, REPLY, USER],
        ),
        (
            {"conversations": [{"from": "human", "value": "Hi"}], "system": "In French."},
            [SYSTEM, USER],
        ),
        ({"conversation": [USER, REPLY]}, [USER]),
        ({"prompt": "Hi", "messages": [SYSTEM, USER, REPLY]}, [SYSTEM, USER]),
        ({"prompt": "Hi", "messages": [USER, REPLY, USER]}, "Hi"),
        ({"prompt": '[{"a": 1}] is what?'}, '[{"a": 1}] is what?'),
        ({"prompt": 0}, "0"),
        ({"instruction": "Is 17 prime?", "context": "7"}, "Is 17 prime?\n7"),
        (
            {"instruction": "Answer.", "context": {"a": 1}, "question": "Why?"},
            'Answer.\n{"a": 1}\nWhy?',
        ),
        ({"prompt": "Hi", "context": [1, 2], "history": "Old", "messages": "[{'role': 1}]"}, "Hi"),
        ({"conversations": [USER, {"from": "function_call", "value": "{}"}]}, [USER]),
        ({"messages": [USER | {"tool_calls": "[]"}]}, [USER]),
        (
            {"messages": [USER, REPLY], "continue_final_message": "TRUE"},
            [USER, REPLY | {"prefix": True}],
        ),
        ({"custom_id": "a", "url": "/chat/completions", "body": {"messages": [USER]}}, [USER]),
    ],
)
def test_every_part_of_a_prompt_is_used(read, fields, prompt):
    assert read("a.jsonl", json.dumps(fields))[0].prompt == prompt


def test_a_named_column_is_read_alone_and_may_hold_chats(read):
    cell = json.dumps([USER]).replace('"', '""')
    assert read("a.csv", f'chat,system\n"{cell}",Unused', "chat")[0].prompt == [USER]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.txt", "id\tprompt\n1\tSay hi\n", ["Say hi"]),
        ("a.txt", "Our prompts\nid, prompt, Right answer\n1, Say hi, x\n", ["Say hi"]),
        ("a.csv", "My prompts\nprompt\nSay hi\n", ["Say hi"]),
        ("a.csv", "Exported by Bob, 3 May\nid,prompt\n1,Say hi\n", ["Say hi"]),
        ("a.tsv", 'id\tprompt\n1\t"Sum:\napples\t3"\n', ["Sum:\napples\t3"]),
        ("a.txt", '{"prompt": "Say hi"}\n', ["Say hi"]),
        ("a.txt", "Cue, prompt\nFix\tthis\n", ["Cue, prompt", "Fix\tthis"]),
        ("a.tsv", 'id\tprompt\n1\t"To be" - who?\n2\t"Hi"\n', ['"To be" - who?', '"Hi"']),
        ("a.tsv", 'id\tprompt\n1\t"Finish this\n2\tSay hi\n', ['"Finish this', "Say hi"]),
        ("a.tsv", 'id\tprompt\n1\t"if x:\n\tpass"\n', ["if x:\n\tpass"]),
        ("a.csv", 'id,prompt\n1,"Dear Al\nthanks, Bo"\n', ["Dear Al\nthanks, Bo"]),
        ("a.csv", 'id, prompt\n1, "a, b"\n', ["a, b"]),
        (
            "a.csv",
            "Exported,today\nBy,us\nid,prompt,note\n1,a,x\nid,prompt,note\n2,b,y\n",
            ["a", "b"],
        ),
        ("a.csv", "```csv\nprompt\na\n```\n", ["a"]),
    ],
)
def test_tables_as_people_write_them(read, name, content, prompts):
    assert [row.prompt for row in read(name, content)] == prompts


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(
            (name, "Décris un café à Noël … “très” bon")
            for name in ("cp1252", "utf-16", "utf-16-le", "utf-16-be")
        ),
        ("cp1252", "café"),
        ("cp1252", "Wie groß ist Köln?"),
        ("cp1251", "Напиши короткое письмо другу"),
        ("cp932", "東京の天気を教えてください。春についての短い詩を書いてください"),
        ("utf-16-le", "plain"),
        ("utf-8", "\x1b[31mcafé\x1b[0m\x00"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_the_encodings_that_windows_writes(read, encoding, text, packed):
    content = f"id,prompt\r\n1,{text}\r\n".encode(encoding)
    (row,) = read("a.csv.gz", gzip.compress(content)) if packed else read("a.csv", content)
    assert row.fields == {"id": "1", "prompt": text}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_into_the_file(read, encoding):
    content = ("x" * 99 + "\n") * 5000 + "Décris un café\n"
    assert read("a.txt", content.encode(encoding))[-1].prompt == "Décris un café"


def test_utf_8_is_never_taken_for_anything_else(read):
    rng = random.Random(0)
    for _ in range(150):
        start = rng.choice([0xA1, 0x100, 0x400, 0x5D0, 0x2010, 0x3040, 0x4E00, 0xAC00, 0x1F600])
        letters = [*"ab \x1b+-~{", *(chr(start + i) for i in range(rng.choice([0, 1, 20])))]
        text = "x" + "".join(rng.choices(letters, k=rng.choice([1, 3, 40])))
        assert [row.prompt for row in read("a.txt", f"Say this\n{text}\n")] == ["Say this", text]


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for i, row in rows.items() if isinstance(rows, dict) else enumerate(rows):
                sheet.write_row(i, 1, row)
    return path


def test_a_workbook(tmp_path):
    day = datetime.date(2024, 1, 2)
    rows = [["Title"], [], ["id", "prompt", "day"], [7, "a\r\nb", day], [1.5, 12], [3, "=1/0"]]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows)
    first, second, _ = read_rows(path)
    assert (first.line, first.fields) == (4, {"id": 7, "prompt": "a\nb", "day": "2024-01-02"})
    assert (second.fields["id"], second.prompt) == (1.5, "12")

    workbook(path, one=rows, two=[["prompt"], ["Hi"]])
    with pytest.raises(UserError, match=r"several sheets.*one, two.*--sheet"):
        list(read_rows(path))
    assert [row.prompt for row in rows_of(Source(path, sheet="two"), Shape())] == ["Hi"]
    workbook(path, far={0: ["prompt"], 2**20 - 1: ["Hi", *[None] * 16000, "x"]})
    assert [row.prompt for row in read_rows(path)] == ["Hi"]


def test_a_formula_gives_its_saved_value_or_an_error(tmp_path):
    book = openpyxl.Workbook()  # it saves none
    for text in ("prompt", "Say hi", '="Describe "&"cats"', "#N/A"):
        book.active.append([text])
    book.save(tmp_path / "a.xlsx")
    assert [bool(row.error) for row in read_rows(tmp_path / "a.xlsx")] == [False, True, True]
    with xlsxwriter.Workbook(tmp_path / "b.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["prompt", "Say hi"])
        sheet.write_formula(3, 0, '="Say "&"bye"', value="Say bye")
    assert [row.prompt for row in read_rows(tmp_path / "b.xlsx")] == ["Say hi", "Say bye"]


def test_what_unpacks_past_the_limit_is_refused_in_little_memory(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 2**22) * (MAX_GZIP // 2**23 + 1))
    with zipfile.ZipFile(
        workbook(tmp_path / "a.xlsx", s=[["prompt"]]), "a", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as book:
        book.writestr("xl/more.xml", bytes(MAX_WORKBOOK))
    workbook(tmp_path / "b.xlsx", s=[["prompt"], *[["x" * 32000] * 30] * 300])  # one stored string
    code = """
import resource, sys, openpyxl, psutil
from lpp.cli import main
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (300 << 20)] * 2)
for name in sys.argv[1:]:
    assert main(["generate", name, "-o", "out.jsonl", "--model", "m"]) == 2
"""
    command = [sys.executable, "-c", code, *(str(path) for path in tmp_path.glob("?.*"))]
    said = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert said.stderr.count("it unpacks to more than") == 3, said.stderr


def nested(depth):
    return '{"prompt": "Hi", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


REFUSED = [
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b\n', "line 3: not valid JSON"),
    ("a.jsonl", '{"prompt": "a"} {"prompt": "b"}', "line 1: .*extra text"),
    ("a.json", '[\n{"prompt": "a"},\n{\n"prompt": b}]', "line 4: not valid JSON"),
    ("a.json", '[\n{"prompt": "a"}\n', "line 3: .*expecting"),
    ("a.jsonl", '[\n{"prompt": "a"}\n]', "line 1: .*end the name in .json"),
    ("a.json", '["a"]\n["b"]', "line 2: .*after the array"),
    ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', "line 3: a cell that starts with a quote"),
    ("a.csv", "id,prompt\n1,red, green\n", "line 2: 3 cells under a header of 2"),
    ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns"),
    ("a.csv", "\ufeffid,prompt\n1,a\n2,caf".encode() + b"\xe9\n", "line 3: not in utf-8"),
    (
        "a.csv",
        "id,kind,text\n1,question,2+2?\n2,instruction,Sing\n3,question,Who?",
        "id, kind, text.*--column",
    ),
    ("a.csv", "id,kind,text\n1,instruction,Sing\n2,question,Who?", "id, kind, text.*--column"),
    ("a.csv", ",kind,text\n\n0,instruction,Sing\n1,question,Who?", "kind, text.*--column"),
    ("a.csv", "text\nDefine these\nprompt\nreply\n", "'text'.*line 3 is the header"),
    ("a.csv", "text\nRhyme cue, prompt\nName a lake\n", "'text'.*--column"),
    ("a.tsv", "id\ttext\n1\tHi\n2\tRhyme cue, prompt, hint\n3\tHello, you", "text.*--column"),
    ("a.csv", "kind,text\r\r\ninstruction,Sing\r\r\nquestion,Who?", "kind, text.*--column"),
    ("a.csv", "# of turns,kind,text\n1,instruction,Sing\n", "kind, text.*--column"),
    ("a.csv", 'id,prompt\na1,"Finish this\na2,Say hi\na3,Is it 12"\n', "line 2: a quote opens"),
    ("a.txt", "id\tquestion\n1\tSay hi\n", "id, question.*--column"),
    (
        "a.tsv",
        'id\tprompt\n1\t"Finish this\n2\tSay hi\n3\tHow long is 12"\n',
        "line 2: a quote opens",
    ),
    ("a.csv", 'id,prompt\n1,"Finish this\n2,Say hi\n3,How long is 12"\n', "line 2: a quote opens"),
    ("a.jsonl", '[{"prompt": "a"}, {"prompt": "b"}]', "line 1: .*end the name in .json"),
    ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 99)[:-9], "ended before"),
    ("a.jsonl.gz", '{"prompt": "a"}', "Not a gzipped file"),
    ("a.csv", "id,question\n1,a\n", "id, question.*--column"),
    ("a.jsonl", '{"question": "a"}', "question.*--column"),
    ("a.csv", "id,prompt\n", "no rows"),
    ("a.jsonl", "", "no rows"),
    ("a.parquet", "prompt\nHi", "not readable as Parquet"),
    ("a.xlsx", "PK", "not readable as an .xlsx"),
    ("a.ods", "PK", "must end in"),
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
