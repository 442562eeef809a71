"""A job that is stopped in any way ends with an undisturbed job's output, and harms no file."""

import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from lpp.cli import main
from lpp.commands.journal import Done
from lpp.commands.output import OutputFile, open_output
from lpp.errors import UserError

ROWS = 400


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_llama):
    """The arguments of a job whose rows finish out of order, and its undisturbed output."""
    folder = tmp_path_factory.mktemp("job")
    rows = [{"id": i, "prompt": f"Question {i % 50}" if i % 97 else ""} for i in range(ROWS)]
    (folder / "in.json").write_text(json.dumps(rows))
    arguments = ["generate", str(folder / "in.json"), "--model", tiny_llama, "--dtype", "float32"]
    arguments += ["--temperature", "0.8", "--max-new-tokens", "20", "--stop", "e", "--stop", "t"]
    assert main([*arguments, "-o", str(folder / "out.jsonl")]) == 3
    clean = (folder / "out.jsonl").read_bytes()
    answers = [json.loads(line) for line in clean.splitlines()]
    assert [row["id"] for row in answers] == list(range(ROWS))
    assert len({row["response"] for row in answers[1::50]}) > 4  # one prompt, sampled afresh
    return [*arguments, "--max-rows", "16"], clean


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def after(rows, action):
    """An `OutputFile.add` that calls `action` once this run has finished `rows` rows."""
    add, count = OutputFile.add, iter(range(1, ROWS + 1))

    def counting(*args):
        add(*args)
        if next(count) == rows:
            action()

    return counting


def killed(arguments, rows, delay):
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
    OutputFile.add = after(rows, timer.start)
    main(arguments)


def with_a_full_disk(arguments, rows):
    import resource

    OutputFile.add = after(rows, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)))
    with Path(os.devnull).open("w") as sys.stderr:  # pytest's capture is a file too
        sys.exit(main(arguments))


def in_a_process(target, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["lpp.engine.runner", "lpp.model.kernels.cpu", "transformers.models.llama.modeling_llama"]
    )
    process = context.Process(target=target, args=args)
    process.start()
    process.join()
    return process.exitcode


def kept(capsys):
    return int(re.search(rf"Kept (\d+) of {ROWS} rows", capsys.readouterr().err)[1])


@pytest.mark.slow
def test_five_kills_and_half_written_lines(job, out, capsys):
    arguments, clean = [*job[0], "-o", str(out)], job[1]
    chance, finished = random.Random(0), 0
    for _ in range(5):
        rows = chance.randint(5, 40)
        finished += rows
        in_a_process(killed, arguments, rows, chance.uniform(0, 0.003))
        written = out.read_bytes()
        assert clean.startswith(written)
        out.write_bytes(clean[: len(written) + chance.randint(1, 30)])
    assert main(arguments) == 3
    assert out.read_bytes() == clean
    assert kept(capsys) >= finished


def test_a_full_disk(job, out, capsys):
    arguments, clean = [*job[0], "-o", str(out)], job[1]
    assert in_a_process(with_a_full_disk, arguments, 100) == 1
    assert main(arguments) == 3
    assert (out.read_bytes(), kept(capsys)) == (clean, 100)


def test_ctrl_c_then_refusals_then_resume(job, out, capsys, monkeypatch, tmp_path):
    arguments, clean = [*job[0], "-o", str(out)], job[1]
    with monkeypatch.context() as patch:
        # What Ctrl-C calls. A job started in the background would ignore the signal itself.
        ctrl_c = after(50, lambda: signal.default_int_handler(signal.SIGINT, None))
        patch.setattr(OutputFile, "add", ctrl_c)
        assert main(arguments) == 130
    assert f"50 of {ROWS} rows kept; run the same command" in capsys.readouterr().err
    partial = out.read_bytes()

    (tmp_path / "other.txt").write_text("Hi")
    for changed, cause in [
        ([*arguments, "--seed", "1"], "--seed 0, not 1"),
        ([*arguments, "--system", "Be brief"], "--system None"),
        ([*arguments, "--model", str(tmp_path)], "another model"),
        (["generate", str(tmp_path / "other.txt"), *arguments[2:]], "another input file"),
    ]:
        assert main(changed) == 2
        assert cause in capsys.readouterr().err
        assert out.read_bytes() == partial

    for expected in 50, ROWS:
        assert main(arguments) == 3
        assert (out.read_bytes(), kept(capsys)) == (clean, expected)


def test_other_files_are_never_written(job, out, tmp_path, capsys):
    source = Path(job[0][1])
    out.write_text("mine")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "text.journal").write_text("Dear diary, " * 20)
    with closing(sqlite3.connect(tmp_path / "db.journal")) as db:
        db.execute("CREATE TABLE mine (x)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, cause in [
        (out, "no journal shows that lpp wrote it"),
        (source, "is the input"),
        (tmp_path / "link", "is the input"),
        (tmp_path / "text", "not a journal"),
        (tmp_path / "db", "not a journal"),
        (tmp_path, "not a regular file"),
    ]:
        assert main([*job[0], "-o", str(path)]) == 2
        assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_one_job_at_a_time(job, out, capsys):
    with open_output(out, {}):
        assert main([*job[0], "-o", str(out)]) == 2
        assert "another job is writing" in capsys.readouterr().err
        assert in_a_process(with_a_full_disk, [*job[0], "-o", str(out)], 1) == 2


def write(path, rows, settings=None):
    """Add whichever of `rows` are missing, and return those."""
    with open_output(path, settings or {}) as output:
        missing = [row for row in rows if row not in output.journal]
        for row in missing:
            output.add(row, b'{"n": %d}\n' % row, Done([], None, "asked"))
    return missing


def test_rows_past_a_gap_are_kept(out):
    write(out, [3, 0, 2])
    assert out.read_text() == '{"n": 0}\n'
    assert write(out, range(4)) == [1]
    assert [json.loads(line)["n"] for line in out.read_text().splitlines()] == [0, 1, 2, 3]


def test_an_output_cut_at_any_byte_is_completed(out):
    write(out, range(3))
    whole = out.read_bytes()
    for size in range(len(whole)):
        out.write_bytes(whole[:size])
        assert write(out, range(3)) == list(range(whole[:size].count(b"\n"), 3))
        assert out.read_bytes() == whole


@pytest.mark.parametrize("text", ['{"n": 0}\n{"n": 7}\n', '{"mine": 1}', '{"n": 0}\nA note'])
def test_an_edited_or_replaced_output_is_left_alone(out, text):
    write(out, range(2))
    out.write_text(text)
    with pytest.raises(UserError, match="is not what this job wrote"):
        write(out, range(3))
    assert out.read_text() == text


def test_deleting_the_output_starts_again(out):
    write(out, [0, 2], {"--seed": 0})
    out.unlink()
    assert write(out, range(3), {"--seed": 1}) == [0, 1, 2]


def test_an_output_inside_the_models_folder_resumes(job, tiny_llama, tmp_path, monkeypatch):
    arguments, clean = job
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    arguments = [*arguments, "--model", str(model), "-o", str(model / "out.jsonl")]
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "add", after(50, lambda: signal.raise_signal(signal.SIGINT)))
        assert main(arguments) == 130
    assert main(arguments) == 3
    assert (model / "out.jsonl").read_bytes() == clean
