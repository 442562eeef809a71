"""The three scripts, their configs and their cache."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from omegaconf import OmegaConf
from reference import engine_for, greedy
from scripts import composed, run

from lpp.data.datasets import DataSpec, load_splits
from lpp.data.records import Query
from lpp.engine import Core
from lpp.errors import UserError
from lpp.experiments.config import check
from lpp.experiments.main import CONF, main
from lpp.experiments.scheduling.bench import Bench
from lpp.experiments.stages.lengths import LengthSampler
from lpp.perception import load_predictor
from lpp.perception.lora import Lora
from lpp.perception.lora_paper import PaperLora
from lpp.perception.probe import Probe

ROUTING = "+exp=routing router=[lpp] experiment.rates=[1] experiment.seeds=1"
OPTIONS = [
    f"{'+' * (p.parent.name == 'exp')}{p.parent.name}={p.stem}"
    for p in sorted(Path(CONF).glob("*/*.yaml"))
]
TOP_LEVEL = [
    o
    for o in OPTIONS
    if o.split("=")[0] in ("+exp", "model", "data", "predictor", "policy", "cost", "scale")
]


@pytest.mark.parametrize("option", TOP_LEVEL)
def test_every_config_fits_the_schema(option):
    assert check(OmegaConf.to_container(composed(option), resolve=True)).seed == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modle.name=x", "no such setting: 'modle.name'"),
        ("+typo=1", "typo: no such setting"),
        ("+predictor.rnak=4", "predictor.rnak: no such setting"),
        ("data.limit=-3", "data.limit: Input should be greater than 0"),
        ("policy.batch_size=many", "policy.batch_size"),
        ("data.path=nowhere.csv", "data.path: Path does not point to a file"),
        ("model.name=/no/folder", "no folder /no/folder"),
        ("predictor=psychic", "Could not find 'predictor/psychic'"),
    ],
)
def test_a_bad_config_gets_one_line_before_a_model_loads(
    override, message, tmp_path, no_model, monkeypatch
):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    with pytest.raises(SystemExit) as raised:
        main("bench_schedule", [override, f"out={tmp_path}"])
    assert message in raised.value.code and "\n" not in raised.value.code


def test_stage_one_resumes_and_shares_one_prefill(tiny_llama, monkeypatch):
    sampler = LengthSampler(engine_for(tiny_llama, max_rows=4), max_tokens=60, seed=0)
    queries, step, prefilled = (
        [Query(f"{i}: a prompt of some length") for i in range(6)],
        Core.step,
        [],
    )

    def counted(core, fail_at=None):
        if core.work.steps == fail_at:
            raise KeyboardInterrupt
        finished = step(core)
        prefilled[:] = [core.work.tokens - core.work.samples]
        return finished

    monkeypatch.setattr(Core, "step", lambda core: counted(core, fail_at=150))
    with pytest.raises(KeyboardInterrupt):
        sampler.label(queries)
    monkeypatch.setattr(Core, "step", counted)
    resumed = sampler.label(queries)
    prompts = [sampler.engine.tokenizer.encode(query.prompt) for query in queries]
    assert (
        0 < prefilled[0] <= 4 * len(prompts[0])
    )  # two were kept, and four samples cost one prompt
    assert [q.lengths[0] for q in resumed] == [len(t) for t in greedy(tiny_llama, prompts, 60)]
    assert {len(query.lengths) for query in resumed} == {4}


def test_a_changed_model_or_setting_never_reuses_lengths(tmp_path):
    def lengths(max_tokens):
        return (
            LengthSampler(engine_for(str(tmp_path / "model")), max_tokens, 0)
            .label([Query("hi")])[0]
            .lengths
        )

    tiny.save(tmp_path / "model")
    assert (lengths(5), lengths(6)) == ((5,) * 4, (6,) * 4)
    tiny.save(tmp_path / "model", generation={"eos_token_id": list(range(288))})
    assert lengths(5) == (1,) * 4


def test_the_ablation_runs_all_three_stages_from_an_empty_cache(small, tmp_path):
    rows = run("bench_schedule", tmp_path / "out", "+exp=ablation", *small)
    live = {name for name, row in rows.items() if row["backend"] == "live"}
    assert live == {"vanilla", "paper", "continuous", "lpp"}
    assert {
        "constant",
        "tfidf",
        "lora_paper",
        "oracle",
        "mean_target",
        "max_target",
        "group_16",
        "lpp_probe",
    } < set(rows)
    assert sum(row["table"] == "switches" for row in rows.values()) == 6
    assert rows["vanilla"]["speedup"] == rows["continuous"]["effective_token_ratio"] == 1
    assert rows["paper"]["predict_s"] > 0 and rows["paper_simulated"]["predict_s"] > 0
    for name in live:  # in float32, live answers are the recorded ones
        assert rows[name]["as_recorded"] == 1
        assert rows[name]["decode_steps"] == rows[f"{name}_simulated"]["decode_steps"]


def test_a_rerun_after_a_crash_keeps_the_finished_rows(small, tmp_path, monkeypatch):
    measure, measured = Bench._measure, []

    def flaky(bench, case, *rest):
        measured.append(case.name)
        if measured == ["vanilla", "paper"]:
            raise KeyboardInterrupt
        return measure(bench, case, *rest)

    monkeypatch.setattr(Bench, "_measure", flaky)
    options = [*small, "predictor=oracle", "backend=replay"]
    with pytest.raises(KeyboardInterrupt):
        run("bench_schedule", tmp_path / "first", *options)
    run("bench_schedule", tmp_path / "second", *options)
    run("bench_schedule", tmp_path / "third", *options, "temperature=0.5")
    assert measured == ["vanilla", "paper", "paper", "vanilla", "paper"]


@pytest.mark.slow
def test_training_leaves_a_predictor_and_logs_offline(small, tmp_path):
    out = tmp_path / "out"
    rows = run("train_predictor", out, *small, "predictor=probe", "wandb.mode=offline")
    assert {"n", "error", "acc50", "acc100", "kendall_tau"} < set(rows["probe"])
    assert 1 <= load_predictor(out / "predictor").predict(["hi"])[0].length <= 24
    (offline,) = (out / "wandb").glob("offline-run-*")
    logged = next(offline.glob("*.wandb")).read_bytes()
    for key in (
        b"train/probe/loss",
        b"lengths/mean_length",
        b"perception/probe/error",
        b"tables/perception",
        b"max_tokens",
    ):
        assert key in logged


@pytest.mark.slow
def test_the_perception_experiment_gives_every_method_its_rows(small, tiny_llama, tmp_path):
    options = [
        "+exp=perception",
        "~experiment.predictors.bert",
        f"experiment.advance.models=[{tiny_llama}]",
    ]
    run("eval_perception", tmp_path, *small, *options)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    methods = {"constant", "online", "tfidf", "pia", "po", "pooling", "len_token", "lora", "probe"}
    methods.add("lora_paper")
    for table, extra in (
        ("perception", set()),
        ("predictors", {"vanilla", "oracle", "oracle_max"}),
    ):
        assert {row["name"] for row in rows if row["table"] == table} == methods | extra
    assert sum(row["table"] == "pia_against_po" for row in rows) == 4
    assert {path.stem for path in tmp_path.glob("*.png")} == {"predicted", "calibration", "spread"}


def test_a_calibrated_profile_can_be_simulated_with(small, tmp_path):
    row = run("bench_schedule", tmp_path, "+exp=calibrate", *small, "engine.max_rows=8")["fit"]
    profile = OmegaConf.load(tmp_path / "cost" / "measured.yaml")
    assert profile.step_s == row["step_s"] > 0
    authors = run("bench_schedule", tmp_path, "+exp=calibrate", "experiment.authors=true")["fit"]
    assert authors["key_s"] == composed("cost=authors_vicuna_7b").engine.cost.key_s


@pytest.mark.slow
def test_peers_do_the_same_work_and_missing_ones_are_named(small, tmp_path, capsys):
    peers = "[generate,transformers_continuous,vllm]"
    one_setting = [
        "experiment.cpu.generate=[{batch_size:3}]",
        "experiment.cpu.transformers_continuous=[{num_blocks:16}]",
    ]
    options = [
        "+exp=peers",
        f"experiment.only={peers}",
        "experiment.repeats=1",
        "engine.device=cpu",
    ]
    rows = run("bench_schedule", tmp_path, *small, *options, *one_setting)
    for name in ("lpp", "generate", "transformers_continuous"):
        assert rows[name]["agreement"] == 1
    assert "vllm" in rows or "Could not run vllm: it is not installed" in capsys.readouterr().out


@pytest.mark.slow
def test_the_shipped_lengths_and_predictors_match_the_defaults(tmp_path, monkeypatch):
    monkeypatch.setattr(LengthSampler, "_sample", lambda *_: pytest.fail("it sampled lengths"))
    for kind in (Lora, PaperLora, Probe):
        monkeypatch.setattr(kind, "fit", lambda *_: pytest.fail("it trained a predictor"))
    rows = run("bench_schedule", tmp_path, "+exp=ablation", "backend=simulate", "data.limit=16")
    assert not any(row["unusable_predictions"] for row in rows.values())


@pytest.mark.slow
def test_the_papers_scale_simulates_with_no_model(paper_files, no_model, tmp_path):
    options = ["+exp=ablation", "scale=paper", "backend=simulate", "predictor=oracle"]
    vanilla = run("bench_schedule", tmp_path / "out", *options, "data.limit=4")["vanilla"]
    # NumPy's legacy permutation(32) after seed(42) begins 29, 15, 24, 17.
    assert vanilla["avg_length"] == 30
    assert vanilla["effective_token_ratio"] == pytest.approx((30 + 16 + 25 + 18) / 120)


def test_a_failed_download_says_how_to_supply_the_file(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("urllib.request.urlopen", offline)
    with pytest.raises(UserError, match=r"alpaca_data\.json is needed.*LPP_DATA_DIR"):
        load_splits(DataSpec(name="alpaca"))


def test_a_hub_data_set_goes_through_the_one_reader(monkeypatch):
    import datasets

    table = datasets.Dataset.from_dict(
        {"instruction": [f"Task {i % 10}" for i in range(20)], "input": ["x"] * 20}
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: table)
    splits = load_splits(DataSpec(hub="some/set"))
    assert (len(splits.train), len(splits.eval)) == (16, 4)
    assert not {query.prompt for query in splits.train} & {query.prompt for query in splits.eval}


@pytest.mark.parametrize("options", ["policy=continuous backend=simulate", ROUTING])
def test_a_simulation_with_no_predictor_imports_no_torch(options, tmp_path):
    arguments = [*options.split(), "wandb.mode=disabled", f"out={tmp_path}"]
    code = "import sys; from lpp.cli import main; "
    code += f"main(['bench-schedule', *{arguments}]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
