"""`+exp=online` from its config to its rows."""

import json

import pytest
from scripts import command, composed

from lpp.errors import UserError
from lpp.experiments.main import execute
from lpp.scheduling import Order

SMALL = ["+exp=online", "experiment.seeds=2", "experiment.burst=20", "experiment.requests=30"]


class Newest(Order):
    def key(self, request, now):
        return -request.ticket


@pytest.fixture
def traffic(tmp_path):
    """A log in which an essay takes 60 tokens and a name takes 4, one request each half second."""
    rows = [
        {"prompt": f"{word} number {i}", "num_tokens": length, "timestamp": 1.7e9 + i + half}
        for i in range(100)
        for word, length, half in (("essay", 60, 0), ("name", 4, 0.5))
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [f"data.path={path}", "max_tokens=64"]


@pytest.mark.slow
def test_lengths_pay_only_where_requests_wait(traffic, tmp_path):
    overrides = [*SMALL, *traffic, "experiment.kv_tokens=[192,null]", "experiment.loads=[0.1,2]"]
    rows = execute("bench_schedule", composed(*overrides), tmp_path)
    ratio = {(r["table"], r["name"]): r["mean_latency_s_over_arrival"] for r in rows}
    assert ratio["burst_192", "lpp"] < 0.8 < 0.97 < ratio["burst_335778", "lpp_oracle"]
    assert all(row["mean_ttft_s"] < row["mean_latency_s"] <= row["p99_latency_s"] for row in rows)
    assert all((row["predict_s"] > 0) == (row["predictor"] == "online") for row in rows)
    assert (tmp_path / "online.png").stat().st_size
    assert "No order" in (tmp_path / "tables" / "burst_335778.md").read_text()


def test_a_users_order_and_predictor_get_rows_at_a_logs_own_times(traffic, tmp_path):
    (tmp_path / "order").mkdir()
    (tmp_path / "order" / "mine.yaml").write_text("_target_: test_online.Newest")
    own = [
        "order=mine",
        "+predictor@experiment.predictors.tfidf=tfidf",
        "--config-dir",
        str(tmp_path),
    ]
    settings = ["+exp=online", "experiment.arrivals=[log]", "experiment.kv_tokens=[null]"]
    rows = command("bench_schedule", tmp_path / "out", *own[2:], *own[:2], *settings, *traffic)
    assert {"newest", "lpp_tfidf"} < rows.keys()
    assert rows["arrival"]["requests"] == 40 and 90 < rows["arrival"]["duration_s"] < 101


@pytest.mark.parametrize("backend", ["live", "replay"])
def test_the_real_engine_takes_bursty_arrivals(backend, small, tmp_path, monkeypatch):
    monkeypatch.setattr("lpp.experiments.run.write_report", lambda *_: None)
    load = ["experiment.arrivals=[bursty]", "experiment.rates=[200]", "experiment.kv_tokens=[128]"]
    config = composed("+exp=online", *small, *load, "experiment.seeds=1", f"backend={backend}")
    rows = execute("bench_schedule", config, tmp_path)
    assert [(row["backend"], row["completed"]) for row in rows] == [(backend, 4)] * 6


def test_a_logs_times_need_a_log_that_has_them(small, tmp_path):
    with pytest.raises(UserError, match="no row can be used"):
        execute("bench_schedule", composed(*SMALL, *small, "experiment.arrivals=[log]"), tmp_path)
