"""An experiment reports what was asked for: each override is used or refused."""

import csv
import json
import sys
import weakref

import pytest
from scripts import command, rows_in

from lpp import LLM
from lpp.cluster import MistralA6000
from lpp.engine import Engine
from lpp.errors import UserError
from lpp.experiments.stages.lengths import LengthSampler
from lpp.model.loading import load_model
from lpp.perception import load_predictor
from lpp.perception.lora import Lora
from lpp.scheduling import Continuous

ROUTING = "+exp=routing router=[lpp] experiment.rates=[4] experiment.seeds=1"
SIMULATED = ["backend=simulate", "data.limit=64", "predictor=tfidf", "policy.group_size=32"]
PLUG_INS = """
from bisect import insort
from lpp.perception import Predictor
from lpp.scheduling import Continuous, Forecast
from lpp.settings import settings

@settings
class Shortest(Continuous):
    uses_forecasts = True

    def add(self, request):
        insort(self.waiting, request, key=lambda r: r.forecast.length)

@settings
class Echo(Predictor):
    learns = reads_with_model = False
    k: int = 1

    def predict(self, prompts):
        return [Forecast.point(self.k, self.limit) for _ in prompts]
"""


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(PLUG_INS)
    for group, name in (("policy", "Shortest"), ("predictor", "Echo")):
        (folder := tmp_path / "conf" / group).mkdir(parents=True)
        (folder / f"{name.lower()}.yaml").write_text(f"_target_: own.{name}")
    monkeypatch.syspath_prepend(tmp_path)
    yield f"--config-dir={tmp_path / 'conf'}"
    sys.modules.pop("own", None)


@pytest.fixture
def log(tmp_path):
    """Writes 60 rows whose word sets their length, in the form that `row` gives them."""

    def write(name, row):
        lengths = {
            f"{word} {i}": n for i in range(30) for word, n in (("essay", 4096), ("note", 600))
        }
        rows = [{"prompt": prompt, **row(n)} for prompt, n in lengths.items()]
        with (tmp_path / name).open("w", newline="") as file:
            if name.endswith(".csv"):
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
            else:
                file.write("\n".join(map(json.dumps, rows)))
        return f"data.path={tmp_path / name}"

    return write


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.jsonl", lambda n: {"num_tokens": n, "finish_reason": "stop"}),
        ("a.jsonl", lambda n: {"completion_tokens": float(n)}),
        ("a.jsonl", lambda n: {"usage": {"completion_tokens": n}}),
        ("a.csv", lambda n: {"num_tokens": n}),
        ("a.csv", lambda n: {"Output_Tokens": f" {n}.0"}),
        ("a.csv", lambda n: {"usage": json.dumps({"completion_tokens": n})}),
    ],
)
def test_recorded_lengths_are_used_and_set_the_limit(name, row, log, tmp_path, no_model):
    rows = command("train_predictor", tmp_path / "out", "predictor=tfidf", log(name, row))
    assert rows["constant"]["error"] > 1000 > rows["tfidf"]["error"]
    essay, note = load_predictor(tmp_path / "out" / "predictor").predict(["essay", "note"])
    assert essay.length > 3000 and note.length < 1000


def test_a_length_that_is_none_leaves_its_row_out(log, tmp_path, no_model, caplog):
    data = log("a.csv", lambda n: {"num_tokens": n if n > 600 else "many"})
    assert (
        command("eval_perception", tmp_path / "out", "predictor=constant", data)["constant"][
            "error"
        ]
        == 0
    )
    assert "Left out 30 rows" in caplog.text and "line 3: num_tokens must be" in caplog.text


def test_a_users_prompts_are_routed_as_they_are(log, tmp_path, no_model):
    options = ["+exp=routing_alpaca", log("a.csv", lambda n: {"num_tokens": 5}), "router=[preble]"]
    options += ["experiment.rates=[4]", "experiment.workload.seconds=2", "experiment.overload=null"]
    plain = command("bench_schedule", tmp_path / "a", *options)["preble"]
    prefixed = command(
        "bench_schedule", tmp_path / "b", *options, "experiment.workload.prefix_tokens=1900"
    )
    assert plain["mean_ttft_s"] < 0.06 < 0.2 < prefixed["preble"]["mean_ttft_s"]


@pytest.mark.parametrize(
    ("script", "arguments", "unused"),
    [
        ("bench_schedule", f"{ROUTING} policy=shortest", "policy"),
        (
            "bench_schedule",
            f"{ROUTING} trace=own.py predictor=tfidf cost=authors_vicuna_7b",
            "predictor, cost",
        ),
        (
            "bench_schedule",
            f"{ROUTING} trace=own.py experiment.workload.seconds=3",
            "experiment.workload.seconds",
        ),
        (
            "bench_schedule",
            f"{ROUTING} experiment.loads=[1] model=smollm2_360m data.limit=9",
            "experiment.loads, model, data.limit",
        ),
        ("bench_schedule", "trace=own.py", "trace"),
        ("bench_schedule", "policy=continuous predictor=tfidf", "predictor"),
        ("bench_schedule", "backend=live engine.cost.step_s=1", "engine.cost.step_s"),
        (
            "bench_schedule",
            "+exp=fidelity policy.batch_size=8 backend=live",
            "policy.batch_size, backend",
        ),
        ("train_predictor", "policy=lpp temperature=0.5", "policy, temperature"),
        (
            "train_predictor",
            "predictor=tfidf scale.epochs=1 data.column=x",
            "scale.epochs, data.column",
        ),
        ("train_predictor", "+exp=ablation", "exp"),
        (
            "bench_schedule",
            "+exp=ablation predictor=oracle experiment.probe.members=2",
            "experiment.probe.members",
        ),
        ("eval_perception", "predictor=tfidf predictor.reader=some/model", "predictor.reader"),
        ("eval_perception", "predictor=oracle data.train_limit=5", "data.train_limit"),
    ],
)
def test_an_override_that_nothing_reads_is_refused(
    script, arguments, unused, plug_ins, tmp_path, monkeypatch, no_model
):
    monkeypatch.chdir(tmp_path)
    error = command(script, tmp_path / "out", plug_ins, *arguments.split())
    assert f"nothing in this run would use {unused};" in error


def test_a_sweep_refuses_only_what_none_of_its_runs_reads(tmp_path, no_model, monkeypatch):
    monkeypatch.setattr("lpp.experiments.main.write_report", lambda *_: None)
    assert (
        command("bench_schedule", tmp_path, "-m", "policy=continuous,paper", *SIMULATED[:3]) is None
    )
    error = command("bench_schedule", tmp_path, "-m", "policy=continuous,vanilla", *SIMULATED[:3])
    assert "would use predictor;" in error
    assert rows_in(tmp_path / "1").keys() == {"vanilla", "paper"}  # before any run


def test_the_cost_of_a_step_is_not_hidden_by_its_floor():
    assert MistralA6000().prefill_seconds(1, 1) == pytest.approx((22 + 0.32) / 900)
    assert MistralA6000(step_s=0.001).prefill_seconds(1, 1) < 0.006


def test_a_plug_ins_field_need_not_be_in_its_yaml(plug_ins, tmp_path, log, no_model):
    options = [plug_ins, "predictor=echo", log("a.csv", lambda n: {"num_tokens": 7})]
    assert (
        command("eval_perception", tmp_path / "out", *options, "predictor.k=5")["own"]["error"] == 2
    )
    assert "predictor.kk: no such setting" in command(
        "eval_perception", tmp_path, *options, "predictor.kk=5"
    )


def test_a_policy_that_needs_forecasts_and_has_none_gets_one_line(plug_ins, tmp_path, no_model):
    queue = "experiment.routers.lpp.queue._target_=own.Shortest experiment.routers.lpp.lengths=none"
    for arguments, cause in (
        (f"{ROUTING} {queue}", "Shortest needs predicted lengths"),
        ("policy=shortest ~predictor", "predictor: none is chosen"),
        ("policy=shortest predictor=null", "predictor: name one"),
    ):
        assert cause in command("bench_schedule", tmp_path / "out", plug_ins, *arguments.split())
    with pytest.raises(UserError, match="give a predictor"):
        LLM("any", policy=type("Own", (Continuous,), {"uses_forecasts": True})())


def test_repeats_need_no_experiment(tmp_path, no_model):
    row = command("bench_schedule", tmp_path, *SIMULATED, "+experiment.repeats=3")["paper"]
    assert row["repeats"] == 3 and row["samples_per_s_range"]


def test_seeds_are_replicates_with_no_new_sampling_and_one_table(tmp_path, no_model, monkeypatch):
    monkeypatch.setattr(LengthSampler, "_sample", lambda *_: pytest.fail("it sampled lengths"))
    command("bench_schedule", tmp_path, "-m", "seed=0,1,2", *SIMULATED)
    runs = [rows_in(tmp_path / str(seed))["paper"] for seed in range(3)]
    gains = [run["speedup"] for run in runs]
    assert len(set(gains)) == 3 and len({round(run["error"], 6) for run in runs}) == 1

    _, paper = csv.DictReader((tmp_path / "tables" / "scheduling.csv").read_text().splitlines())
    mean = sum(gains) / 3
    half = 4.303 * (sum((gain - mean) ** 2 for gain in gains) / 2 / 3) ** 0.5  # Student's t
    got = [float(paper[f"speedup{end}"]) for end in ("_ci_low", "", "_ci_high")]
    assert got == pytest.approx([mean - half, mean, mean + half], rel=1e-3)
    assert (
        f"{mean:.2f} ({mean - half:.2f} to" in (tmp_path / "tables" / "scheduling.md").read_text()
    )


@pytest.mark.slow
def test_a_saved_predictor_scores_and_schedules_on_other_data(log, tmp_path, no_model):
    command("train_predictor", tmp_path / "a", "predictor=tfidf")
    saved, data = (
        f"predictor={tmp_path / 'a' / 'predictor'}",
        log("a.csv", lambda n: {"num_tokens": n // 100}),
    )
    scored = command("eval_perception", tmp_path / "b", saved, data)["tfidf"]
    assert scored["trained"] == "saved" and scored["train_s"] is None and scored["error"] > 50
    options = [
        "+exp=ablation",
        "backend=simulate",
        "predictor@experiment.probe=constant",
        "~experiment.others.lora_paper",
    ]
    rows = command("bench_schedule", tmp_path / "c", *options, saved, data)
    assert rows["paper"]["error"] == scored["error"] > 10 * rows["tfidf"]["error"]
    assert rows["lpp_tfidf_main"]["error"] == scored["error"] != rows["lpp_tfidf"]["error"]
    assert "mean_target" not in rows  # that would be another training
    assert "other settings" in command("eval_perception", tmp_path / "d", saved, "predictor.c=9")
    assert "not a predictor" in command("eval_perception", tmp_path / "d", f"predictor={tmp_path}")


@pytest.mark.slow
def test_a_shipped_adapter_is_labelled_and_training_does_not_take_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Lora, "fit", lambda *_: sys.exit("it trained"))
    row = command("eval_perception", tmp_path / "a", "data.limit=4")["lora"]
    assert (row["trained"], row["train_s"]) == ("shipped", None)
    monkeypatch.setattr("lpp.experiments.preflight._estimate", lambda *_: None)
    assert command("train_predictor", tmp_path / "b") == "it trained"


def test_a_split_batch_and_the_path_are_in_the_row_and_its_key(small, tmp_path, monkeypatch):
    options = [*small[:-2], "policy=vanilla", "engine.kv_tokens=200"]
    row = command("bench_schedule", tmp_path / "a", *options)["vanilla"]
    # A row needs 4 blocks for its 37 + 24 tokens, and a spare one; there are 12.
    assert (row["n"], row["largest_batch"], row["split_ratio"]) == (4, 2, 1)
    monkeypatch.setattr("lpp.model.paths.can_fuse", lambda _: False)
    assert (
        command("bench_schedule", tmp_path / "b", *options)["vanilla"]["path"]
        == "paged"
        != row["path"]
    )


@pytest.mark.slow
def test_a_predictors_own_model_loads_before_the_kv_cache(small, tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "reader").symlink_to(tiny_llama)
    loaded, runner = [], Engine.runner.func
    monkeypatch.setattr(Engine.runner, "func", lambda e: loaded.append(e.model.name) or runner(e))
    command(
        "bench_schedule",
        tmp_path / "a",
        *small[:-1],
        "predictor=probe",
        f"predictor.reader={tmp_path / 'reader'}",
    )
    assert loaded[-2:] == [str(tmp_path / "reader"), tiny_llama]


def test_each_run_of_a_sweep_frees_its_model(small, tmp_path, monkeypatch):
    def load(*args):
        assert not any(model() for model in models)
        models.append(weakref.ref(loaded := load_model(*args)))
        return loaded

    models = []
    monkeypatch.setattr("lpp.engine.runner.load_model", load)
    monkeypatch.setattr("lpp.experiments.main.write_report", lambda *_: None)
    command("bench_schedule", tmp_path, "-m", "seed=0,1", "policy=continuous", *small[:-1])
    assert len(models) == 2
