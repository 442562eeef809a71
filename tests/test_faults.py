"""Checkpoints, limits and caches that are not as they should be."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from reference import answer, engine_for, greedy, random_prompts
from safetensors.torch import load_file, save_file
from scripts import run as run_script

from lpp import LLM, SamplingParams
from lpp.data.datasets import BUNDLED
from lpp.errors import UserError
from lpp.model import host_memory
from lpp.model.free_cores import FreeCores
from lpp.model.threads import fit_threads
from lpp.perception import load_predictor
from lpp.scheduling import Continuous, LengthAware
from lpp.settings import cache_dir

ROOT = Path(__file__).parents[1]
LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "rope_theta": 1e4,
}
UNSCALED = {"original_max_position_embeddings": 48}


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("fault", ["lacks", "has another shape than its config for"])
def test_random_weights_never_answer(fault, model):
    weights = load_file(model / "model.safetensors")
    head = weights.pop("lm_head.weight")
    save_file(
        weights | ({} if fault == "lacks" else {"lm_head.weight": head[:9]}),
        model / "model.safetensors",
    )
    with pytest.raises(UserError, match=f"{fault} lm_head.weight"):
        LLM(model)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
def test_a_models_damaged_file_is_named(name, model):
    cut_short(model / name)
    with pytest.raises(UserError, match=f"/{name} is damaged"):
        LLM(model).generate("Hi")


def test_a_model_with_no_tokenizer_is_refused(model):
    for file in model.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="cannot load the model"):
        LLM(model).generate("Hi")


@pytest.mark.parametrize(
    "name",
    [
        "probe/calibration.json",
        "probe/head.safetensors",
        "lora/adapter_config.json",
        "lora/predictor.json",
    ],
)
def test_a_predictors_damaged_file_is_named(name, tmp_path):
    shutil.copytree(BUNDLED / "predictors", tmp_path / "all")
    cut_short(file := tmp_path / "all" / name)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        load_predictor(file.parent)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "llama4_text",
            {
                "no_rope_layers": [0, 0],
                "floor_scale": 50,
                "attn_scale": 1.0,
                "moe_layers": [],
                "intermediate_size_mlp": 96,
            },
        ),
        (
            "llama",
            {
                "max_position_embeddings": 48,
                "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **UNSCALED},
            },
        ),
        (
            "llama",
            {
                "max_position_embeddings": 48,
                "rope_parameters": {"rope_type": "linear", "factor": 4.0},
            },
        ),
        (
            "llama",
            {
                "max_position_embeddings": 48,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
            },
        ),
        ("llama", {"max_position_embeddings": 192, "rope_parameters": LONG | UNSCALED}),
        (
            "phi3",
            {
                "max_position_embeddings": 192,
                "hidden_size": 128,
                "rope_parameters": LONG,
                **UNSCALED,
            },
        ),
    ],
    ids=["llama4", "yarn", "linear", "dynamic", "longrope", "phi3"],
)
def test_long_prompts_get_transformers_tokens(family, config, tmp_path):
    name, prompts = tiny.save(tmp_path, family, **config), random_prompts((70, 45, 7, 120, 18))
    prompts.append(prompts[0][:30])  # it must not take a longer one's keys
    expected = [greedy(name, [prompt], 10)[0] for prompt in prompts]
    engine = engine_for(name, max_step_tokens=32)
    for policy in (Continuous(), LengthAware()):
        requests = answer(engine, policy, prompts, SamplingParams(max_tokens=10))
        assert [request.response for request in requests] == expected


def test_a_prompt_too_large_for_memory_is_its_own_error(tmp_path):
    def refuse(_, inputs):
        if inputs[0].numel() > 60:
            raise torch.OutOfMemoryError("out of memory")

    name, prompts = (
        tiny.save(tmp_path, "gemma2", attn_logit_softcapping=2.0),
        random_prompts((7, 70, 18)),
    )
    llm = LLM(name, dtype="float32")
    llm.engine.runner.model.get_input_embeddings().register_forward_pre_hook(refuse)
    first, large, last = llm.generate(prompts, SamplingParams(max_tokens=4))
    assert "out of memory" in large.error
    assert [first.token_ids, last.token_ids] == greedy(name, prompts[::2], 4)


@pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
def test_a_containers_or_slurms_limit_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    for line, files in (
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "inactive_file 100",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/hidden",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 400,
                "memory/memory.stat": "",
            },
        ),
    ):
        for name, content in (files | {"membership": line}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))
        assert host_memory.available() == 500
    (tmp_path / "membership").write_text("")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert host_memory.available() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
@pytest.mark.slow
def test_the_kv_cache_fits_under_ulimit(tiny_llama):
    code = f"""
import resource, psutil, lpp.engine.runner, lpp.model.kernels.cpu
from lpp import LLM, SamplingParams
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (1 << 30)] * 2)
outputs = LLM({tiny_llama!r}, device="cpu").generate(["a", "b"], SamplingParams(max_tokens=2))
assert [output.error for output in outputs] == [None, None]
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_damaged_cache_is_rebuilt(small, tmp_path, monkeypatch):
    monkeypatch.setattr("lpp.experiments.run.write_report", lambda *_: None)
    error = run_script("eval_perception", tmp_path, *small, "predictor=tfidf")["tfidf"]["error"]
    for file in [*cache_dir().glob("*.sqlite"), *cache_dir().glob("predictors/*/*.safetensors")]:
        cut_short(file)
    assert (
        run_script("eval_perception", tmp_path, *small, "predictor=tfidf")["tfidf"]["error"]
        == error
    )
    assert len(list(cache_dir().glob("*.damaged"))) == 2


@pytest.mark.slow
def test_a_damaged_kernel_is_compiled_again_in_a_private_folder(tmp_path):
    (tmp_path / "own.py").write_text(
        "from lpp.model.kernels.cpu.compiling import parallel\n"
        "double = parallel(lambda x: 2 * x)\n"
        "print([double(2), sum(double.stats.cache_hits.values())])"
    )
    env = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | {
        "PYTHONPATH": str(ROOT)
    }

    def result():
        return json.loads(subprocess.check_output([sys.executable, tmp_path / "own.py"], env=env))

    assert result() == [4, 0]
    for file in cache_dir().rglob("*.nb?"):
        cut_short(file)
    assert [result(), result()] == [[4, 0], [4, 1]]
    assert (cache_dir() / "kernels").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("others", "threads"), [(0.3, 4), (0.7, 3), (4, 1), (-9, 4)])
def test_a_step_takes_the_cores_that_others_leave(others, threads, monkeypatch):
    cores, counts = FreeCores(), [4]
    cores._cores, cores._last = range(4), (0, 0)
    monkeypatch.setattr(cores, "_sample", lambda: (10, 10 * others))
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    with cores.only():
        assert counts[-1] == threads
    assert counts[-1] == 4


def test_threads_follow_a_containers_quota(monkeypatch):
    counts = [16]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)  # it reads the quota and the affinity
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    fit_threads.__wrapped__()
    assert counts == [16, 3]
