"""The figures in docs/generate.md: python benchmarks/command.py start|scale|speed"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start(folder: Path) -> None:
    """How soon help and errors about the arguments appear."""
    for arguments in "--help", "generate", "generate a.txt -o b.jsonl --model m --top-p 2":
        seconds = median(_command(folder, arguments)[0] for _ in range(7))
        print(f"lpp {arguments}: {seconds:.2f} s")


def scale(folder: Path) -> None:
    """Time and memory against the number of rows, with the tests' tiny model."""
    # Not in this process, whose size a child's peak memory would start from.
    save = f"import tiny; tiny.save({str(folder / 'tiny')!r})"
    subprocess.run([sys.executable, "-c", save], cwd=ROOT / "tests", check=True)
    options = "--model tiny --dtype float32 --max-new-tokens 8"
    # The first run compiles; the second is the cost of loading.
    for kind, rows in [("jsonl", 1), *product(("jsonl", "csv"), (1, 5_000, 50_000))]:
        _write_prompts(folder / f"in.{kind}", rows)
        for file in folder.glob("out.*"):
            file.unlink()
        seconds, kilobytes = _command(folder, f"generate in.{kind} -o out.{kind} {options}")
        with (folder / f"out.{kind}").open(newline="\n" if kind == "jsonl" else "") as file:
            assert sum(1 for _ in (file if kind == "jsonl" else csv.DictReader(file))) == rows
        print(f"{kind}, {rows} rows: {seconds:.1f} s, {kilobytes / 1024:.0f} MiB at most")


def speed(folder: Path, rows: int = 256, limit: int = 64) -> None:
    """The whole command but for loading, against the engine on prompts already tokenized."""
    from lpp import LLM, SamplingParams
    from lpp.cli import main

    source, output = folder / "in.jsonl", folder / "out.jsonl"
    llm, params = LLM(MODEL), SamplingParams(max_tokens=limit)
    prompts = [llm.engine.tokenizer.encode(prompt) for prompt in _write_prompts(source, rows)]
    llm.generate(prompts, SamplingParams(max_tokens=2))  # and so both find every prompt cached

    def engine() -> int:
        return sum(len(output.token_ids) for output in llm.generate(prompts, params))

    def command() -> int:
        output.unlink(missing_ok=True)
        options = ["--model", MODEL, "--max-new-tokens", str(limit)]
        with patch("lpp.commands.generate.LLM", return_value=llm):
            main(["generate", str(source), "-o", str(output), *options])
        return sum(json.loads(line)["num_tokens"] for line in output.read_bytes().splitlines())

    runs = [(_rate(engine), _rate(command)) for _ in range(3)]
    for name, rates in zip(("engine", "command"), zip(*runs, strict=True), strict=True):
        print(f"{name}: {median(rates):.0f} tokens/s, of {[round(rate) for rate in rates]}")


def _rate(run: Callable[[], int]) -> float:
    began = time.perf_counter()
    return run() / (time.perf_counter() - began)


def _write_prompts(path: Path, count: int) -> list[str]:
    """The bundled prompts, repeated as needed; a number in front makes each one new."""
    bundled = (ROOT / "lpp/data/bundled/prompts.jsonl").read_bytes().splitlines()
    texts = islice(cycle(json.loads(line)["prompt"] for line in bundled), count)
    prompts = [f"{i}. {text[:500]}" for i, text in enumerate(texts)]
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("id", "prompt"), *enumerate(prompts)])
        else:
            rows = ({"id": i, "prompt": prompt} for i, prompt in enumerate(prompts))
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return prompts


def _command(folder: Path, arguments: str) -> tuple[float, int]:
    """Its seconds and its peak resident memory, which Linux gives in KiB."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "lpp.cli", *arguments.split()],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss


if __name__ == "__main__":
    measure = {"start": start, "scale": scale, "speed": speed}.get(" ".join(sys.argv[1:]))
    with tempfile.TemporaryDirectory() as scratch:
        (measure or sys.exit(__doc__))(Path(scratch))
