import json
import os

import platformdirs
import pytest
import tiny
import torch

from lpp.engine import Engine

# Compiled kernels are kept between runs; everything else that lpp caches is not.
os.environ.setdefault("NUMBA_CACHE_DIR", str(platformdirs.user_cache_path("lpp") / "kernels"))
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core, and so has what it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("LPP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("LPP_DATA_DIR", raising=False)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a small random Llama with a byte-level tokenizer and a chat template."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def small(tiny_llama, tmp_path):
    """Overrides for a tiny model on a user's file of 20 prompts."""
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(f"Prompt number {i}" for i in range(20)))
    return [
        f"model.name={tiny_llama}",
        f"data.path={path}",
        "max_tokens=24",
        "model.dtype=float32",
        "engine.kv_tokens=4096",
        "scale.epochs=1",
    ]


@pytest.fixture
def no_model(monkeypatch):
    for name in ("runner", "tokenizer"):
        monkeypatch.setattr(Engine, name, property(lambda _: pytest.fail("a model was loaded")))


@pytest.fixture
def paper_files(tmp_path, monkeypatch):
    """Made-up files in the upstream formats. Prompt i has the greedy length i."""
    (tmp_path / "alpaca_data.json").write_text(
        json.dumps([{"instruction": f"Task {i}", "input": ""} for i in range(1, 65)])
    )
    for split, ids in (("train", range(33, 65)), ("val", range(1, 33))):
        rows = [
            {"id": str(i), "L_gt": 0, "L_t0.0": i, "L_t0.3": 5, "L_t0.5": 6, "L_t0.7": 7}
            for i in ids
        ]
        (tmp_path / f"alpaca-{split}-10k-length.json").write_text(json.dumps(rows))
    monkeypatch.setenv("LPP_DATA_DIR", str(tmp_path))
