import json
import os
import signal
from pathlib import Path

import platformdirs
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from lpp.cli import main
from lpp.engine import Engine

# Compiled kernels are kept between runs; everything else that lpp caches is not.
os.environ.setdefault("NUMBA_CACHE_DIR", str(platformdirs.user_cache_path("lpp") / "kernels"))
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core, and so has what it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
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


@pytest.fixture(scope="session")
def truth(tiny_llama):
    """Transformers' greedy answer to one conversation, with its token count."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_llama), tiny.tokenizer()

    def answer(chat, limit=tiny.TOKENS, **template_args):
        chat = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        ids = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False, **template_args
        )
        new = model.generate(torch.tensor([ids]), max_new_tokens=limit)[0, len(ids) :]
        return tokenizer.decode(new, skip_special_tokens=True), len(new)

    return answer


@pytest.fixture
def run(tmp_path, monkeypatch, tiny_llama):
    """Runs a command on rows or a file's name; returns its status and its output's rows."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *options, command="generate", output="out.jsonl"):
        source = rows if isinstance(rows, str) else "in.jsonl"
        if source is not rows:
            Path(source).write_text("".join(json.dumps(row) + "\n" for row in rows))
        model = ["--model", tiny_llama, "--dtype", "float32", "--max-new-tokens", str(tiny.TOKENS)]
        model = model if command == "generate" else []
        status = main([command, source, "-o", output, *model, *options])
        readable = Path(output).exists() and output.endswith(".jsonl")
        lines = Path(output).read_bytes().splitlines() if readable else []
        return status, [json.loads(line) for line in lines]

    return run
