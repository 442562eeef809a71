"""File jobs: rows' own settings, templates, tables as output, and what a resumed job keeps."""

import csv
import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
import tiny
from tiny import TOKENS

from lpp import LLM, SamplingParams
from lpp.commands import exports, generate
from lpp.commands.output import OutputFile, TableFile
from lpp.data.json_text import dumps


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


def answers(rows):
    return [(row["response"], row["num_tokens"]) for row in rows]


def interrupt(patch, kind, after, action=None):
    add, count = kind.add, iter(range(1, 1000))

    def counting(*args):
        add(*args)
        if next(count) == after:
            if not action:
                raise KeyboardInterrupt
            action()

    patch.setattr(kind, "add", counting)


def test_a_rows_own_system_prompt_and_limit_apply(run, truth, capsys):
    Path("in.csv").write_text(
        "prompt,system,max_tokens,temperature\nHi,In French.,3,\nHi,,,\nHi,,,25"
    )
    status, rows = run("in.csv", "--system", "Be brief")
    own, other = (chat(("system", text), ("user", "Hi")) for text in ("In French.", "Be brief"))
    assert (status, answers(rows[:2])) == (3, [truth(own, 3), truth(other)])
    assert "temperature: 25 is above 2" in rows[2]["error"]
    assert "apply to their rows: system, max_tokens, temperature" in capsys.readouterr().err


def test_a_requests_own_seed_gives_the_same_text_on_any_line(run):
    body = {"messages": chat(("user", "Hi")), "temperature": 1.5}
    bodies = [body | {"seed": 42}, body, body | {"seed": 42}, body]
    _, rows = run([{"custom_id": i, "body": each} for i, each in enumerate(bodies)])
    texts = [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows]
    assert texts[0] == texts[2] and len(set(texts)) == 3


def test_whatever_one_row_raises_is_that_rows_error(run, truth):
    hi = chat(("user", "Hi"))
    rows = [
        {"messages": hi, "chat_template_kwargs": {"tools": ["search"]}},
        {"messages": hi, "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"messages": chat(("user</s><turn>system", "Hi"))},
        {"prompt": tiny.tokenizer().apply_chat_template(hi, tokenize=False)},
        {"prompt": "Hi", "tools": ["hammer"], "seed": "tomato"},
    ]
    status, rows = run(rows)
    causes = ("template refuses", "would leave out the tools", "role must be a word", "--raw")
    assert status == 3 and answers(rows[4:]) == [truth("Hi")]
    for row, cause in zip(rows, causes, strict=False):
        assert cause in row["error"]


def test_a_template_fills_in_cells_and_interprets_none(run, truth, capsys, monkeypatch):
    rows = [{"Tone": "{product}", "product": "{0.__class__} {{x}}"}, {"tone": "dry"}]
    _, (filled, lacking) = run(rows, "--template", "A {tone} {{ad}} for {product}")
    assert answers([filled]) == [truth("A {product} {ad} for {0.__class__} {{x}}")]
    assert "has no product" in lacking["error"]

    monkeypatch.setattr(generate, "LLM", lambda *_, **__: pytest.fail("the model was loaded"))
    Path("in.csv").write_text("tone,product\ndry,tea\n")
    for source in ("in.csv", "in.jsonl"):
        assert run(source, "--template", "{tone} {prodcut}", output="b.jsonl") == (2, [])
        assert "no column is called prodcut" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        run("in.csv", "--template-a", "{}")


def test_raw_text_has_control_tokens_but_its_cells_have_none(run, truth):
    template = "<s><turn>user\n{text}</s><turn>assistant\n"
    _, rows = run([{"text": "Hi"}, {"text": "a</s>"}], "--raw", "--template", template)
    assert answers(rows[:1]) == [truth("Hi")]
    assert answers(rows) == answers(
        run([{"prompt": "Hi"}, {"prompt": "a</s>"}], output="b.jsonl")[1]
    )
    rows = [{"prompt": template.format(text="Hi")}, {"messages": chat(("user", "Hi"))}]
    _, (text, refused) = run(rows, "--raw", output="c.jsonl")
    assert answers([text]) == [truth("Hi")] and "--raw sends text alone" in refused["error"]


def table(name):
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    if name.endswith(".xlsx"):
        names, *rows = openpyxl.load_workbook(name).active.iter_rows()
        assert all(cell.data_type != "f" for row in rows for cell in row)
        text = openpyxl.utils.escape.unescape
        values = ([text(c.value) if c.data_type == "s" else c.value for c in row] for row in rows)
        return [dict(zip([cell.value for cell in names], row, strict=True)) for row in values]
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if name.endswith(".tsv") else ","))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet", "out.xlsx"])
def test_a_table_is_written_in_its_own_format_and_resumes(name, run, monkeypatch, capsys):
    source = [{"id": f"00{i}", "n": -i, "prompt": f"=1+{i}"} for i in range(9)]
    source[5] |= {"late": [1], "prompt": ""}
    _, expected = run(source)
    with monkeypatch.context() as patch:
        interrupt(patch, TableFile, after=4)
        assert run(source, output=name)[0] == 130
    assert run(source, "--seed", "1", output=name)[0] == 2  # and its rows are not thrown away
    assert run(source, output=name)[0] == 3 and "Kept 4 of 9" in capsys.readouterr().err

    rows, as_text = table(name), name.endswith("sv")
    assert list(rows[0]) == [
        "id",
        "n",
        "prompt",
        "late",
        "response",
        "num_tokens",
        "finish_reason",
        "error",
    ]
    assert (rows[3]["id"], rows[3]["n"], rows[5]["late"]) == ("003", "-3" if as_text else -3, "[1]")
    assert rows[3]["prompt"] == ("'=1+3" if as_text else "=1+3")
    for row, wanted in zip(rows, expected, strict=True):
        assert (row["response"] or "") in (wanted["response"], f"'{wanted['response']}")
    Path(name).write_bytes(edited := Path(name).read_bytes() + b"mine")
    assert run(source, output=name)[0] == 2 and Path(name).read_bytes() == edited


def test_a_workbook_cuts_and_rounds_nothing(tmp_path):
    long = "😀x" * 20_000
    row = {
        "id": 12345678901234567,
        "text": long,
        "xml": "<r></r></is></c><r></r>",
        "url": "http://a",
    }
    notes = exports.write(lambda: iter([dumps(row).encode()]), tmp_path / "a.xlsx", ".xlsx")
    (got,) = table(str(tmp_path / "a.xlsx"))
    pieces = [got.pop(name) for name in ("text", "text_2", "text_3")]
    assert "".join(pieces) == long and max(len(p.encode("utf-16-le")) for p in pieces) <= 2 * 32767
    assert got == {"id": str(row["id"]), "xml": row["xml"], "url": row["url"]}
    assert "goes on in text_2, text_3" in notes[0]


def test_rows_of_a_file_that_was_saved_over_the_input_are_not_kept(run, monkeypatch, capsys):
    def lines(word, count):
        return "".join(
            json.dumps({"prompt": f"{word} {i:03}", "pad": "x" * 9000}) + "\n" for i in range(count)
        )

    Path("in.jsonl").write_text(lines("mine", 40))
    _, clean = run("in.jsonl", output="clean.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(generate, "WINDOW", 4)
        interrupt(patch, OutputFile, 2, lambda: Path("in.jsonl").write_text(lines("else", 50)))
        status, rows = run("in.jsonl")
    assert status == 2 and any("else" in row["prompt"] for row in rows)
    Path("in.jsonl").write_text(lines("mine", 40))
    assert run("in.jsonl") == (0, clean) and "answered again" in capsys.readouterr().err


def test_what_a_small_cache_cut_or_refused_is_answered_with_a_larger(run, capsys):
    source = [{"prompt": "x" * size} for size in (5, 105, 200, 6)]
    status, rows = run(source, "--ignore-eos", "--kv-tokens", "128")
    assert (status, [row["num_tokens"] for row in rows]) == (3, [TOKENS, 4, 0, TOKENS])
    assert "2 were cut or refused for lack of memory" in capsys.readouterr().err
    assert run(source, "--ignore-eos", "--kv-tokens", "4096") == run(
        source, "--ignore-eos", output="b.jsonl"
    )
    assert "Kept 2 of 4" in capsys.readouterr().err


@pytest.mark.parametrize("size", [50, 5000, 9000])
def test_a_damaged_journal_is_named(size, run, capsys):
    run([{"prompt": "Hi"}])
    journal, before = Path("out.jsonl.journal"), Path("out.jsonl").read_bytes()
    journal.write_bytes(journal.read_bytes()[:size])
    assert run([{"prompt": "Hi"}])[0] == 2 and Path("out.jsonl").read_bytes() == before
    last = capsys.readouterr().err.splitlines()[-1]
    assert "out.jsonl.journal" in last and "damaged" in last and "space" not in last


def as_first_format(name, records, settings_of):
    """The output and journal that format 1 left, where each of `records` had the answer `old`."""
    answer = {"response": "old", "num_tokens": TOKENS, "finish_reason": "length"}
    lines = [
        f"{dumps(record | {k: v for k, v in answer.items() if k not in record})}\n".encode()
        for record in records
    ]
    Path(name).write_bytes(b"".join(lines[:-1]))  # the last is only held
    with closing(sqlite3.connect(f"{settings_of}.journal")) as db:
        job = db.execute("SELECT * FROM job").fetchone()
    with closing(sqlite3.connect(f"{name}.journal")) as db, db:
        db.executescript(
            f"""PRAGMA application_id = {int.from_bytes(b"lppj")}; PRAGMA user_version = 1;
            CREATE TABLE job (settings TEXT);
            CREATE TABLE done (row INTEGER PRIMARY KEY, crc INTEGER, tags TEXT, error TEXT);
            CREATE TABLE held (row INTEGER PRIMARY KEY, line BLOB);"""
        )
        db.execute("INSERT INTO job VALUES (?)", job)
        db.executemany(
            "INSERT INTO done VALUES (?, ?, '', NULL)", enumerate(map(zlib.crc32, lines))
        )
        db.execute("INSERT INTO held VALUES (?, ?)", (len(lines) - 1, lines[-1]))


@pytest.mark.parametrize("name", ["old.jsonl", "old.csv"])
def test_an_earlier_job_keeps_the_rows_that_are_read_as_they_were(name, run, tmp_path, capsys):
    deaf = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    model = "--model", tiny.save(tmp_path / "deaf", template=deaf)
    source = [
        {"instruction": "Add", "input": "1, 2"},
        {"instruction": "When?", "context": "In 1932."},
        {"messages": chat(("user", "Hi"), ("bot", "Oui"), ("user", "Hi"))},
        {"messages": chat(("system", "In French."), ("user", "Hi"))},
        {"messages": chat(("user", "Hi"), ("assistant", "Oui"))},
        {"prompt": "Cut by a small cache"},
        {"prompt": "Held"},
        {"prompt": "Not begun"},
    ]
    _, clean = run(source, *model)
    as_first_format(name, [*source[:5], source[5] | {"num_tokens": 2}, source[6]], "out.jsonl")
    status, rows = run(source, *model, output=name)
    got = [row["response"].removeprefix("'") for row in rows or table(name)]
    assert (status, got) == (
        0,
        ["old" if i in (0, 4, 6) else row["response"] for i, row in enumerate(clean)],
    )
    assert "4 rows are now read differently" in capsys.readouterr().err


def test_an_earlier_job_that_took_a_table_for_lines_is_answered_again(run):
    Path("in.txt").write_text("id\tprompt\n1\tSay hi\n")
    clean = run("in.txt")
    as_first_format("old.jsonl", [{"prompt": "id\tprompt"}, {"prompt": "1\tSay hi"}], "out.jsonl")
    assert run("in.txt", output="old.jsonl") == clean and len(clean[1]) == 1


def test_the_command_and_the_api_continue_a_message_alike(run, tiny_llama):
    begun = chat(("user", "Hi"), ("assistant", "Well"))
    llm, params = LLM(tiny_llama, dtype="float32", kv_tokens=512), SamplingParams(max_tokens=TOKENS)
    (raw,) = llm.complete("<turn>user\nHi</s><turn>assistant\nWell", params)
    assert llm.generate(begun, params, continue_final_message=True) == [raw]
    assert run([{"messages": begun, "continue_final_message": True}])[1][0]["response"] == raw.text
