"""Tables as files, drawn from saved results."""

import csv
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from lpp.cli import main as lpp
from lpp.experiments.main import main
from lpp.reporting import formats
from lpp.reporting.gather import gather
from lpp.reporting.report import write_report
from lpp.reporting.results import Chart, Results
from lpp.reporting.tables import Column, Table

NAMES = [
    "=HYPERLINK(1)",
    "<script>x</script><img src=a>",
    r"\input{secret} 50% & $a_b^c$ #1 ~",
    "[1cm] *bold* _it_ `code` a|b --",
    "*",
    "naïve 模型",
]
COLUMNS = [
    Column("name", "Name"),
    Column("speed", "Speed", ".1f", "speed_range"),
    Column("published_speed", "Speed", ".1f"),
]


class Cells(HTMLParser):
    """The text of a page's cells, and every tag on it."""

    def __init__(self, page):
        super().__init__()
        self.cells, self.tags, self._inside = [], set(), False
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self._inside = tag == "td"
        self.cells += [""] * self._inside

    def handle_endtag(self, tag):
        self._inside = False

    def handle_data(self, data):
        if self._inside:
            self.cells[-1] += data


@pytest.fixture
def odd(tmp_path):
    """A report in which every name is one of `NAMES`."""
    rows = [{"name": name, "speed": -1.5, "model": NAMES[2]} for name in NAMES]
    shares = dict.fromkeys(NAMES[:5], 0.1)
    chart = Chart("overhead", NAMES[1], {"shares": shares, "ms_per_query": shares}, NAMES[1])
    table = Table("../a b", NAMES[1], COLUMNS, rows, NAMES[2])
    write_report(Results({"model": NAMES[1]}, tables=[table], figures=[chart]), tmp_path)
    return tmp_path


def test_a_table_worked_by_hand():
    rows = [
        {"name": "a_b", "speed": 2, "speed_range": [1, 3], "published_speed": 2.5},
        {"name": "c", "speed": 4.04},
    ]
    shared = {"backend": "live", "repeats": 3}
    table = Table("t", "Title", COLUMNS, [row | shared for row in rows], "Note.")
    assert formats.markdown(table).split("\n\n") == [
        "**Title**",
        "Backend: live. Repeats: 3.",
        "| Name | Speed | Published: Speed |\n| --- | ---: | ---: |\n"
        "| a_b | 2.0 (1.0 to 3.0) | 2.5 |\n| c | 4.0 |  |",
        "Note.\n",
    ]
    assert formats.comma_separated(table).splitlines() == [
        "name,speed,published_speed,speed_range_low,speed_range_high,backend,repeats",
        "a_b,2,2.5,1,3,live,3",
        "c,4.04,,,,live,3",
    ]
    assert r"a\_b & 2.0 (1.0 to 3.0) & 2.5 \\" in formats.latex(table).splitlines()


def test_names_stay_text_in_the_page_markdown_and_csv(odd):
    page = Cells((odd / "report.html").read_text("utf-8"))
    assert page.cells[::2] == NAMES and "script" not in page.tags
    (markdown,) = odd.glob("tables/*.md")
    rendered = Cells(MarkdownIt().enable("table").render(markdown.read_text("utf-8")))
    assert rendered.cells[::2] == NAMES and not {"script", "img", "em", "code"} & rendered.tags
    with markdown.with_suffix(".csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == [f"'{NAMES[0]}", *NAMES[1:]]
    assert rows[0]["speed"] == "-1.5"


@pytest.mark.skipif(not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="no TeX")
def test_names_stay_text_in_latex(odd):
    subprocess.run(["pdflatex", "-halt-on-error", "tables.tex"], cwd=odd, check=True)
    text = subprocess.check_output(["pdftotext", "-layout", "tables.pdf", "-"], cwd=odd, text=True)
    for name in (*NAMES[:4], "naïve (U+6A21)(U+578B)"):
        assert name in text


def test_results_saved_with_no_layout_are_drawn(tmp_path):
    rows = [
        {"table": "t", "name": "a", "backend": "live", "n": 3, "spread": [1.0, 2.5]},
        {"table": "u", "name": "b", "fcr": True, "published_speedup": 1.86},
    ]
    saved = {"format": 1, "config": {}, "environment": {}, "rows": rows}
    (tmp_path / "results.json").write_text(json.dumps(saved))
    assert lpp(["report", str(tmp_path)]) == 0
    cells = Cells((tmp_path / "report.html").read_text()).cells
    assert list(filter(None, cells)) == ["a", "3", "1 to 2.5", "b", "yes", "1.86"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "cannot be read"),
        ("[]", "cannot be read"),
        ('{"format": 2}', "format is 2, and this lpp reads 1"),
        ('{"format": 1}', "'rows' is missing"),
        ('{"format": 1, "rows": []}', "no rows"),
        ('{"format": 1, "rows": [{"table": "t"}], "config": 3}', "config: Input should be"),
        (
            '{"format": 1, "rows": [{"table": "t", "a": 1}], "config": {},'
            ' "figures": [{"name": "lengths", "title": "", "data": {}}]}',
            "do not fit",
        ),
    ],
)
def test_a_file_that_is_no_results_is_refused(content, cause, tmp_path, capsys):
    (tmp_path / "results.json").write_text(content)
    assert lpp(["report", str(tmp_path), "-o", str(tmp_path / "new")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_gathered_rows_keep_their_backend_and_only_their_own_runs_differences():
    def run(table, real, **config):
        rows = [{"name": "a", "backend": real}]
        return Results(config, tables=[Table(table, "", COLUMNS, rows)])

    runs = {
        "0": run("t", "live", backend=None, seed=0),
        "1": run("t", "live", backend="simulate", seed=0),
        "2": run("u", "simulate", backend=None, seed=1),
    }
    assert [table.cells() for table in gather(runs).tables] == [[["live", "a"]] * 2, [["a"]]]


@pytest.mark.slow
def test_a_sweep_is_gathered_into_one_table(tmp_path, monkeypatch, no_model):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    swept = ["policy.batch_size=4,8", "predictor=oracle,constant"]
    fixed = ["backend=simulate", "data.limit=32", "wandb.mode=disabled", f"out={tmp_path / 'all'}"]
    main("bench_schedule", ["--multirun", *swept, *fixed])
    gathered = (tmp_path / "all" / "tables" / "scheduling.csv").read_text()
    rows = [row for row in csv.DictReader(gathered.splitlines()) if row["name"] == "paper"]
    for job, row in enumerate(rows):
        own = json.loads((tmp_path / "all" / str(job) / "results.json").read_text())
        assert int(row["policy.batch_size"]) == own["config"]["policy"]["batch_size"]
        assert row["predictor._target_"] == ("Oracle", "Constant")[job % 2]
        assert float(row["samples_per_s"]) == own["rows"][1]["samples_per_s"]
    assert len(rows) == 4 and "predictor.target" not in rows[0]
    assert lpp(["report", str(tmp_path / "all"), "-o", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again" / "tables" / "scheduling.csv").read_text() == gathered
