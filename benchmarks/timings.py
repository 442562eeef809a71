"""Each feature through each interface: python benchmarks/timings.py [FEATURE ...]

Start-up is included.
Nothing was tuned on these inputs: the Alpaca prompts that the paper's split leaves out, with the
Azure trace's response lengths where a length is needed. Each run starts with no cached result.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from urllib.request import urlopen

from servers import LPP, MODEL, started

from lpp.data.datasets import BUNDLED
from lpp.data.sources import fetch, locate
from lpp.data.traces import read_trace
from lpp.settings import cache_dir

ROOT = Path(__file__).parents[1]
PROBE = shlex.quote(str(BUNDLED / "predictors" / "probe"))
TRACE = locate("AzureLLMInferenceTrace_conv.csv")
_ROWS = "rows = [json.loads(line) for line in open('{n}.jsonl')]; p = [r['prompt'] for r in rows]"


def api(code: str) -> str:
    return f"python -c {shlex.quote(f'import json; {_ROWS}; {code}')}"


def hydra(script: str, arguments: str) -> dict[str, str]:
    path = shlex.quote(str(ROOT / f"{script}.py"))
    return {
        "script": f"python {path} {arguments} out=run",
        "command": f"lpp {script.replace('_', '-')} {arguments} out=run",
    }


def generate(options: str, keywords: str) -> dict[str, str]:
    llm = f"LLM('{MODEL}'{keywords})"
    return {
        "command": f"lpp generate {{n}}.jsonl -o out.jsonl --model {MODEL} {options}",
        "Python": api(f"from lpp import *; {llm}.generate(p, SamplingParams(max_tokens=64))"),
    }


def predict(folder: str) -> dict[str, str]:
    return {
        "command": f"lpp predict {{n}}.jsonl -o out.jsonl --predictor {folder}",
        "Python": api(f"import lpp.perception as m; m.load_predictor('{folder}').predict(p)"),
    }


_OWN = "data.path={n}.jsonl"
_SIMULATE = (
    "from lpp import LLM; from lpp.cluster import MistralA6000; "
    "LLM('any', backend='simulate', cost=MistralA6000())"
    ".generate(p, lengths=[r['num_tokens'] for r in rows])"
)
_ROUTE = "+exp=routing trace={n}.csv router=[lpp,lmetric] experiment.rates=[20,40]"
# A feature's small and large number of rows, and its command through each interface.
FEATURES = {
    "generate": (8, 1024, generate("--max-new-tokens 64", "")),
    "generate with probe": (
        8,
        1024,
        generate(f"--max-new-tokens 64 --predictor {PROBE}", f", predictor='{PROBE}'"),
    ),
    "predict with probe": (8, 4096, predict(PROBE)),
    "predict with tfidf": (8, 30_000, predict("tfidf/predictor")),
    "train probe": (80, 4096, hydra("train_predictor", f"predictor=probe {_OWN}")),
    "train lora": (80, 1024, hydra("train_predictor", f"predictor=lora scale.epochs=1 {_OWN}")),
    "score tfidf": (80, 30_000, hydra("eval_perception", f"predictor=tfidf {_OWN}")),
    "simulate a policy": (
        80,
        30_000,
        hydra("bench_schedule", f"policy=lpp predictor=oracle backend=simulate {_OWN}")
        | {"Python": api(_SIMULATE)},
    ),
    "route a trace": (200, 19_000, hydra("bench_schedule", _ROUTE)),
    "serve 64 tokens": (
        8,
        1024,
        {"command": f"python {shlex.quote(str(Path(__file__).resolve()))} --client {{n}}.jsonl"},
    ),
    "replay a log": (1000, 30_000, {"command": "lpp replay {n}.jsonl -o replayed"}),
    "report": (80, 30_000, {"command": "lpp report scored{n} -o drawn"}),
}


def write_inputs(folder: Path) -> None:
    tasks = json.loads(fetch("alpaca_data.json").read_bytes())
    splits = (fetch(f"alpaca-{split}-10k-length.json") for split in ("train", "val"))
    used = {int(row["id"]) for path in splits for row in json.loads(path.read_bytes())}
    texts = [f"{t['instruction']}\n{t['input']}" for i, t in enumerate(tasks, 1) if i not in used]
    lengths = cycle(min(512, max(1, row.output)) for row in read_trace(TRACE))
    rows = [{"prompt": t, "num_tokens": next(lengths), "finish_reason": "stop"} for t in texts]
    for n in {n for small, large, _ in FEATURES.values() for n in (small, large)}:
        (folder / f"{n}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows[:n]))
        (folder / f"{n}.csv").write_text("".join(TRACE.read_text().splitlines(True)[: n + 1]))
    seconds(folder, "lpp train-predictor predictor=tfidf data.path=4096.jsonl out=tfidf")
    for n in FEATURES["report"][:2]:
        seconds(folder, f"lpp eval-perception predictor=tfidf data.path={n}.jsonl out=scored{n}")


def seconds(folder: Path, command: str) -> float:
    (folder / "out.jsonl").unlink(missing_ok=True)
    program, *arguments = shlex.split(command)
    program = [sys.executable, *(["-m", "lpp.cli"] if program == "lpp" else [])]
    with tempfile.TemporaryDirectory() as cache:
        caches = {"LPP_CACHE_DIR": cache, "NUMBA_CACHE_DIR": str(cache_dir() / "kernels")}
        began = time.perf_counter()
        ended = subprocess.run(
            program + arguments, cwd=folder, env=os.environ | caches, capture_output=True, text=True
        )
    if ended.returncode:
        sys.exit(f"{command}\n{ended.stderr}")
    return time.perf_counter() - began


def through_server(path: str) -> None:
    """Start `lpp serve`, and send it every prompt, 256 at a time."""

    def ask(line: str) -> None:
        messages = [{"role": "user", "content": json.loads(line)["prompt"]}]
        body = json.dumps({"messages": messages, "max_tokens": 64, "temperature": 0}).encode()
        urlopen(f"{server.url}/v1/chat/completions", body, timeout=300).read()

    with started(*LPP, "serve", "--model", MODEL) as server, ThreadPoolExecutor(256) as pool:
        list(pool.map(ask, Path(path).read_text().splitlines()))


def main(folder: Path, wanted: tuple[str, ...]) -> None:
    write_inputs(folder)
    print("Feature | Interface | Small | Seconds, best of 2 | Large | Seconds")
    for feature in filter(lambda name: name.startswith(wanted), FEATURES):
        small, large, interfaces = FEATURES[feature]
        for interface, command in interfaces.items():
            short = min(seconds(folder, command.format(n=small)) for _ in range(2))
            long = seconds(folder, command.format(n=large))
            print(f"{feature} | {interface} | {small} | {short:.1f} | {large:,} | {long:.1f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--client"]:
        sys.exit(through_server(sys.argv[2]))
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), tuple(sys.argv[1:]) or ("",))
