"""`+exp=paper`, from its config to its report and its W&B report."""

import json
import socket
import subprocess
import sys

import pytest
from scripts import composed

from lpp.cli import main as lpp
from lpp.engine import Capacity, Core, CostModel, answers
from lpp.engine.backends import Simulate
from lpp.experiments.main import execute
from lpp.experiments.scheduling.recording import Recorder
from lpp.reporting.results import Results
from lpp.scheduling import Forecast, Request, SequenceScheduling

BRIEF = [
    "+exp=paper",
    "router=[preble,preble_length]",
    "experiment.rates=[8]",
    "experiment.seeds=1",
    "experiment.workload.seconds=1",
    "experiment.batch_sizes=[2,4]",
    "experiment.repeats=2",
]
TABLES = [*(f"table{i}" for i in range(1, 7)), "policies", "after_continuous", "routing"]
FIGURES = {"lengths", "batch_size", "group_size", "step_time", "overhead", "timeline", "routing"}


def paper(out, *overrides):
    execute("bench_schedule", composed(*BRIEF, *overrides), out)
    results = Results.read(out / "results.json")
    assert [table.name for table in results.tables] == TABLES
    return results, {table.name: table for table in results.tables}


def files(folder, *patterns):
    return {p.relative_to(folder): p.read_bytes() for each in patterns for p in folder.glob(each)}


@pytest.fixture
def no_network(monkeypatch):
    connect = socket.socket.connect

    def only_local(self, address):
        assert self.family == socket.AF_UNIX or address[0] == "127.0.0.1", address
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", only_local)


@pytest.mark.slow
def test_every_table_and_figure_is_made_logged_reused_and_redrawn(
    small, tiny_llama, tmp_path, monkeypatch, no_network
):
    options, out = [*small, f"experiment.advance.models=[{tiny_llama}]"], tmp_path / "out"
    results, tables = paper(out, *options, "wandb.mode=offline")
    assert [name for name in TABLES if tables[name].skipped] == ["table6"]
    assert "scale.fetch_wild=true" in (out / "tables" / "table6.md").read_text()
    assert {path.stem for path in out.glob("*.pdf")} >= FIGURES
    for row in results.rows:
        assert row["backend"] and row["hardware"] and row["data"]
    assert {row["backend"] for row in tables["policies"].rows} == {"live"}
    low, high = tables["policies"].rows[0]["samples_per_s_range"]
    assert low < tables["policies"].rows[0]["samples_per_s"] < high

    # The W&B report names only what the run's own log holds, and holds every table of it.
    from lpp.reporting.wandb_report import build

    report = build([results], "somebody")
    assert results.wandb.id in report._to_model().spec.model_dump_json()
    panels = [panel for block in report.blocks for panel in getattr(block, "panels", ())]
    named = {key for p in panels for key in (*getattr(p, "metrics", ()), *getattr(p, "y", ()))}
    named |= {panel.table_name for panel in panels if hasattr(panel, "table_name")}
    assert {"table5/sorted+fcr/speedup", "train/lora/loss", "tables/table4"} < named
    assert named <= logged_keys(out)

    assert lpp(["report", str(out / "results.json"), "-o", str(tmp_path / "again")]) == 0
    drawn = ("tables/*", "*.png", "*.tex", "*.html")
    assert files(tmp_path / "again", *drawn) == files(out, *drawn)

    monkeypatch.setattr("lpp.experiments.run.write_report", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr("lpp.experiments.preflight._estimate", lambda *_: None)
        patch.setattr(Core, "step", lambda _: pytest.fail("something was run again"))
        assert paper(tmp_path / "second", *options)[0].rows == results.rows

    (tmp_path / "seed_prompts_en.jsonl").write_text('{"instruction": "Be wild."}\n' * 3)
    monkeypatch.setenv("LPP_DATA_DIR", str(tmp_path))
    wild = paper(tmp_path / "third", *options)[1]["table6"]
    assert {row["data"] for row in wild.rows} == {"3 prompts of wild"}


def logged_keys(out):
    (log,) = out.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(log)]
    records = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    keys = (key for record in records for key in record.get("history", {}).get("item", ()))
    return {key.removesuffix("._type") for key in keys}  # a table is logged as its fields


@pytest.mark.slow
def test_the_papers_scale_simulates_with_no_model(paper_files, no_model, no_network, tmp_path):
    _, tables = paper(tmp_path / "out", "scale=paper", "backend=simulate")
    assert [name for name in TABLES if tables[name].skipped] == ["table1", "table2", "table6"]
    rows = {row["name"]: row for row in tables["table4"].rows}
    assert rows["max_target"]["predictor"] == "stand_in" and rows["max_target"]["predict_s"] > 0.2
    assert rows["max_target"]["published_samples_per_s"] == 2.27
    assert "published_recompute_ratio" not in rows["vanilla"]
    assert {row["name"] for row in tables["table4"].unmeasured} == {"pooling", "len_token", "po"}


@pytest.mark.slow
def test_an_oracle_is_not_set_beside_a_published_predictor(
    paper_files, no_model, no_network, tmp_path, monkeypatch
):
    monkeypatch.setattr("lpp.experiments.run.write_report", lambda *_: None)
    monkeypatch.setattr("lpp.experiments.run.revision", lambda _: pytest.fail("it asked the hub"))
    table = paper(tmp_path, "scale=paper", "backend=simulate", "predictor=oracle")[1]["table4"]
    compared = [row["name"] for row in table.rows if row.get("published_speedup")]
    assert compared == ["oracle_max"] and "max_target" in [row["name"] for row in table.unmeasured]


def test_a_timeline_worked_by_hand():
    """Two rows are predicted to take 2 tokens. One takes 1, and the other is cut off at 2 of 3."""
    recorder, cost = Recorder(), CostModel(origin="", step_s=1, token_s=0, kv_tokens=256)
    backend = recorder.watch(Simulate(cost))
    core = Core(SequenceScheduling(binning=False), backend, Capacity(256))
    list(
        answers(
            core, [Request(i, [i], 8, forecast=Forecast(2)) for i in (0, 1)], [1, 3].__getitem__
        )
    )
    assert recorder.spans == {
        0: [("useful", 0, 1), ("wasted", 1, 2)],
        1: [("discarded", 0, 2), ("useful", 2, 5)],
    }
