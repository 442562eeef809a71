"""Batch throughput against an earlier commit's, in alternating runs on the same work.

python benchmarks/against_commit.py COMMIT [PROMPTS] [ROUNDS]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from lpp.data.datasets import DataSpec, load_splits

ROOT = Path(__file__).parents[1]
# Only what the Python API of every commit has. Loading and a warm-up are left out.
JOB = """
import json, sys, time
from lpp import LLM, SamplingParams
prompts, lengths = json.load(sys.stdin)
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", backend="replay")
llm.generate([[5] * 40] * 16, lengths=[8] * 16)
began = time.perf_counter()
llm.generate(prompts, SamplingParams(max_tokens=512), lengths=lengths)
print(len(prompts) / (time.perf_counter() - began))
"""


def main(commit: str, prompts: str = "128", rounds: str = "5") -> None:
    queries = load_splits(DataSpec(name="alpaca_vicuna", limit=int(prompts)), True).eval
    work = json.dumps([[q.prompt for q in queries], [q.lengths[0] for q in queries]])

    def speed(tree: Path | str) -> float:
        options = {"cwd": tree, "env": os.environ | {"PYTHONPATH": str(tree)}, "text": True}
        return float(subprocess.check_output([sys.executable, "-c", JOB], input=work, **options))

    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        ratios = []
        for turn in range(int(rounds)):
            speeds = {tree: speed(tree) for tree in [old, ROOT][:: (-1) ** turn]}
            ratios.append(speeds[ROOT] / speeds[old])
            print(f"{commit}: {speeds[old]:.2f} samples/s; now: {speeds[ROOT]:.2f}", flush=True)
    print(f"Now over {commit}: {median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
