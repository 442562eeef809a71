"""What a release stored opens whole. `tests/released/store.py` made the archives."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from reference import engine_for
from scripts import run

from lpp.cli import main
from lpp.engine import Engine
from lpp.experiments.store import Store
from lpp.perception import load_predictor
from lpp.reporting.results import Results

ARCHIVES = sorted((Path(__file__).parent / "released").glob("*.tar.xz"))
KINDS = "constant tfidf stand_in po pia pooling probe bert len_token lora".split()  # noqa: SIM905


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def expected(request, tmp_path, monkeypatch):
    """What that release answered. Its files are in the working directory."""
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_a_predictor_gives_the_same_forecasts(kind, expected):
    predictor = load_predictor(f"predictors/{kind}", engine_for("model"))
    forecasts = predictor.predict(expected["prompts"])
    close = 1 if kind == "bert" else 1e-3  # it runs in bfloat16 where the CPU has that
    for forecast, (length, usable, high) in zip(
        forecasts, expected["forecasts"][kind], strict=True
    ):
        assert forecast.usable == usable
        assert (forecast.length, forecast.quantile(0.9)) == pytest.approx((length, high), abs=close)


def test_an_oracle_opens(expected):
    assert load_predictor("predictors/oracle").target == "exact"


def test_results_open_whole_and_are_drawn_again(expected):
    results = Results.read(Path("run/results.json"))
    assert results.rows == list(expected["rows"].values())
    assert main(["report", "run"]) == 0
    assert "12.1" in Path("run/tables/perception.md").read_text()


def test_cached_lengths_are_not_sampled_again(expected, monkeypatch):
    monkeypatch.setattr(Engine, "core", lambda *_: pytest.fail("it sampled lengths"))
    options = [*expected["setup"], "data.path=prompts.jsonl", "predictor=tfidf"]
    row = run("eval_perception", Path("again"), *options)["tfidf"]
    assert row["error"] == expected["rows"]["tfidf"]["error"]


@pytest.mark.parametrize("name", ["lengths", "forecasts", "results"])
def test_every_cache_entry_is_read(name, expected):
    with closing(sqlite3.connect(f"cache/{name}.v1.sqlite")) as db:
        stored = {key: json.loads(value) for key, value in db.execute("SELECT * FROM items")}
    assert stored and Store(name).get(list(stored)) == stored


def test_a_half_finished_output_resumes(expected, capsys):
    assert main([*expected["job"].split(), "-o", "half.jsonl"]) == 0
    assert "Kept 17 of 40 rows" in capsys.readouterr().err
    assert Path("half.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
