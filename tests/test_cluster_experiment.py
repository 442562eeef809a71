"""`+exp=routing` from its config to its rows."""

import json

import pytest
from hydra import compose, initialize_config_dir

from lpp.errors import UserError
from lpp.experiments.main import CONF, execute

SMALL = ["experiment.workload.seconds=2", "experiment.rates=[8,16]", "experiment.seeds=2"]


@pytest.fixture
def bench(tmp_path):
    def run(*overrides, exp="routing"):
        fixed = [f"+exp={exp}", "wandb.mode=disabled", "policy_name=paper"]
        with initialize_config_dir(CONF):
            config = compose("config", [*fixed, f"out={tmp_path / 'out'}", *overrides])
        return execute("bench_schedule", config, tmp_path / "out")

    return run


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("lpp.experiments.run.write_report", lambda *_: None)


@pytest.mark.slow
def test_the_default_runs_every_router_and_is_then_cached(bench, tmp_path, monkeypatch):
    rows = bench(*SMALL)
    assert len(rows) == 16 and (tmp_path / "out" / "routing.png").stat().st_size
    for row in rows:
        assert row["requests"] == row["completed"] == 2 * row["rate"]
        assert row["mean_latency_s_ci"][0] <= row["mean_latency_s"] <= row["p99_latency_s"]
        assert (row["lengths"] == "oracle") == row["name"].endswith("_oracle")
        assert (row["predict_s"] > 0) == row["lengths"].startswith("resampled")
    monkeypatch.setattr("lpp.experiments.serving.routing.Parallel", None)
    monkeypatch.setattr("lpp.experiments.run.write_report", lambda *_: None)
    assert bench(*SMALL) == rows


def test_the_ablation_loses_hits_without_prefixes(bench, no_plot):
    rows = bench(*SMALL, "router=ablation", "experiment.rates=[16]")
    hits = {row["name"]: row["cache_hit_ratio"] for row in rows}
    assert hits["lpp_no_prefixes"] < hits["lpp"] <= hits["lpp_no_balance"]


def test_a_trace_is_replayed_up_to_saturation_and_read_again_when_it_changes(
    bench, tmp_path, no_plot
):
    def replay(length):
        lines = [f"2024-01-01 00:{i // 60:02}:{i % 60:02},4000,{length}" for i in range(200)]
        path = tmp_path / "trace.csv"
        path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines]))
        return bench(f"trace={path}", "router=[lpp]", "experiment.replicas=2")

    rows = replay(1)
    # Each prompt takes two steps of about 0.27 s, so two replicas serve about 3.7 a second.
    assert [row["rate"] for row in rows] == pytest.approx([1.1, 2.2, 3.3, 4.1], rel=0.06)
    assert rows[-1]["mean_latency_s"] > 3 * rows[0]["mean_latency_s"]
    assert replay(20)[0]["mean_latency_s"] > rows[0]["mean_latency_s"] + 0.4


def test_real_prompts_are_read_by_a_real_predictor_and_run_past_preble(bench, tmp_path, no_plot):
    lines = [
        {"prompt": f"{word} number {i}", "num_tokens": length, "finish_reason": "stop"}
        for i in range(50)
        for word, length in (("essay", 200), ("name", 5))
    ]
    path = tmp_path / "answers.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    own = [f"data.path={path}", "predictor=tfidf", "router=[preble,lpp]"]
    rows = bench(*SMALL, *own, "experiment.target_s=100", exp="routing_alpaca")
    assert [row["rate"] for row in rows if row["name"] == "lpp"] == [8, 16, 19.2]
    assert {row["lengths"] for row in rows} == {"none", "tfidf"}


@pytest.mark.parametrize(
    "override, cause",
    [
        ("experiment.routers.lpp.lengths=oracle", "ends in _oracle"),
        ("experiment.rates=[]", "rates"),
        ("experiment.replicas=0", "replicas"),
        ("experiment.kv_tokens=100", "no request fits"),
        ("experiment.overload=1.2", "needs target_s"),
        ("backend=live", "routing is simulated"),
    ],
)
def test_a_bad_setting_is_refused(bench, override, cause):
    with pytest.raises(UserError, match=cause):
        bench(*SMALL, override)
