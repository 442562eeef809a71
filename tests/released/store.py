"""Stores one of everything with the lpp on PYTHONPATH: python tests/released/store.py NAME.tar.xz

Run it once for each release that changes a format, with that release's code. It keeps what that
code answered in `expected.json`, for `tests/test_released.py` to hold later code to.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import tiny
from reference import engine_for
from scripts import run
from transformers import BertConfig, BertModel

from lpp.cli import main
from lpp.commands.output import OutputFile
from lpp.perception import load_predictor

SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
SETUP = ["model.name=model", "model.dtype=float32", "engine.kv_tokens=4096", "max_tokens=60"]
TUNING = ["predictor.epochs=40", "predictor.learning_rate=0.01"]
PREDICTORS = {
    "constant": [],
    "tfidf": [],
    "stand_in": [],
    "oracle": [],
    "po": [],
    "pia": [],
    "pooling": ["predictor.width=8"],
    "probe": ["predictor.width=8", "predictor.members=2"],
    "bert": ["predictor.encoder=encoder", *TUNING],
    "len_token": TUNING,
    "lora": ["predictor.cell=10", *TUNING],
}
PROMPTS = ["1 no", "2 ZZZZZZZZ", "Name a lake.", "77 no", "5 ZZZZZZZZ"]
JOB = "generate prompts.jsonl --model model --dtype float32 --max-rows 4 --max-new-tokens 20"
JOB += " --temperature 0.8 --stop e --stop t"


def inputs():
    tiny.save("model", generation={"eos_token_id": list(range(1, 288, 12))}, **SHAPE)
    for file in Path("model").iterdir():
        os.utime(file, (1e9, 1e9))  # a folder's version is its files' times, which tar rounds
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=288, num_attention_heads=1, **sizes)).save_pretrained("encoder")
    tiny.tokenizer(None).save_pretrained("encoder")
    rows = [{"id": f"{i:03}", "prompt": f"{i} {'no' if i % 2 else 'ZZZZZZZZ'}"} for i in range(40)]
    lengths = [{"num_tokens": 8 if i % 2 else 45, "finish_reason": "stop"} for i in range(40)]
    for name, lines in (("prompts", rows), ("answered", map(dict.__or__, rows, lengths))):
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def predictors():
    forecasts = {}
    for name, options in PREDICTORS.items():
        options = [*SETUP, "data.path=answered.jsonl", f"predictor={name}", *options]
        run("train_predictor", Path("scratch"), *options)
        folder = Path(shutil.move("scratch/predictor", f"predictors/{name}"))
        manifest = folder / "predictor.json"
        manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))
        if name != "oracle":
            made = load_predictor(folder, engine_for("model")).predict(PROMPTS)
            forecasts[name] = [[f.length, f.usable, f.quantile(0.9)] for f in made]
    return forecasts


def half_finished():
    main([*JOB.split(), "-o", "whole.jsonl"])
    add, count = OutputFile.add, iter(range(1, 100))

    def interrupted(*args):
        add(*args)
        if next(count) == 17:
            raise KeyboardInterrupt

    OutputFile.add = interrupted
    main([*JOB.split(), "-o", "half.jsonl"])


def anonymous(member):
    member.uname = member.gname = ""
    return member


def store(archive):
    os.environ["LPP_CACHE_DIR"] = "cache"
    inputs()
    Path("predictors").mkdir()
    expected = {"setup": SETUP, "job": JOB, "prompts": PROMPTS, "forecasts": predictors()}
    sampled = [*SETUP, "data.path=prompts.jsonl", "predictor=tfidf"]
    expected["rows"] = run("eval_perception", Path("run"), *sampled)
    run("bench_schedule", Path("scratch"), *sampled, "+exp=routing_errors")
    half_finished()
    Path("expected.json").write_text(json.dumps(expected))
    kept = ["model", "predictors", "run/results.json", "cache/*.sqlite", "*.json*"]
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(path for pattern in kept for path in Path().glob(pattern)):
            tar.add(path, filter=anonymous)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        store(archive)
