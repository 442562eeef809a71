"""What each sampling feature costs, and whether it is right: python benchmarks/sampling.py NAME

speed: 128 prompts, replayed to Vicuna's lengths, so that every feature makes as many tokens.
schemas: 500 sampled answers, live, under the tests' ten schemas.
harness: lm-eval's `local-completions` against `lpp serve`, and its own `hf`. It needs `lm_eval`.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import jsonschema
from servers import LPP, MODEL, QUIET, started

from lpp import LLM, SamplingParams
from lpp.data.datasets import Data, DataSpec
from lpp.data.sources import fetch

SCHEMAS = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "schemas.py"))["SCHEMAS"]
# It cannot end early, and it is mostly free text, whose masks cost the most.
_ENDLESS = {"type": "array", "minItems": 600, "items": {"type": "string"}}
FEATURES = {
    "none": {},
    "logprobs=5": {"logprobs": 5},
    "three penalties": {
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "presence_penalty": 0.2,
    },
    "a schema": {"structured_outputs": {"json": _ENDLESS}},
}


def speed(repeats=3):
    """A machine drifts by more than these cost, so each job is set against its own model's time."""
    queries, llm = Data(DataSpec(name="alpaca_vicuna")).eval[:128], LLM(MODEL, backend="replay")
    prompts, lengths = [q.prompt for q in queries], [max(1, q.lengths[0]) for q in queries]
    path, passes = llm.engine.runner.path, []

    def timed(batch, forward=path.forward):
        began = time.perf_counter()
        logits = forward(batch)
        passes.append(time.perf_counter() - began)
        return logits

    path.forward, ratios = timed, {name: [] for name in FEATURES}
    for name in [*FEATURES] * int(repeats):
        params = SamplingParams(**FEATURES[name])
        llm.generate("Hi", params, lengths=[2])
        with llm.core.paused():
            llm.core._core.clear()  # of the prefix cache
        passes.clear()
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, lengths=lengths)
        ratios[name].append((time.perf_counter() - began) / sum(passes))
        assert not any(output.error for output in outputs)
    print("Feature | The job over its forward passes | Slower than with none")
    for name, own in ratios.items():
        print(f"{name} | {median(own):.3f} | {median(own) / median(ratios['none']) - 1:+.1%}")


def schemas():
    prompts = [q.prompt for q in Data(DataSpec(name="alpaca_vicuna")).eval[:500]]
    params = SamplingParams(max_tokens=128, temperature=1, seed=0)
    forms = SCHEMAS * 50
    outputs = LLM(MODEL).generate(
        prompts, [replace(params, structured_outputs={"json": s}) for s in forms]
    )
    finished = [(o, s) for o, s in zip(outputs, forms, strict=True) if o.finish_reason == "stop"]
    valid = sum(
        jsonschema.Draft202012Validator(s).is_valid(json.loads(o.text)) for o, s in finished
    )
    print(f"{len(outputs)} answers | {len(finished)} finished | {valid} valid")


def harness(questions=40):
    """Each question begins an Alpaca instruction, and the choices are the ends of four."""
    tasks, folder = json.loads(fetch("alpaca_data.json").read_bytes()), Path(tempfile.mkdtemp())
    words = [task["instruction"].split() for task in tasks[:999]]
    ends = [" ".join(each[-3:]) for each in words]
    rows = (
        {"text": " ".join(words[i][:-3]) or "So", "choices": ends[i - i % 4 :][:4], "right": i % 4}
        for i in range(questions)
    )
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "starts", "dataset_path": "json", "test_split": "train",
        "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")},
        "output_type": "multiple_choice", "doc_to_text": "{{text}}",
        "doc_to_choice": "choices", "doc_to_target": "right",
    }  # fmt: skip
    (folder / "starts.yaml").write_text(json.dumps(task))

    def score(kind, arguments):
        command = ["lm_eval", "--model", kind, "--model_args", arguments, "--tasks", "starts"]
        command += ["--include_path", folder, "--output_path", folder / kind, "--log_samples"]
        quiet = os.environ | QUIET
        subprocess.run([*command, "--device", "cpu", "--batch_size", "8"], check=True, env=quiet)
        lines = next((folder / kind).rglob("samples*")).read_text().splitlines()
        samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        print(f"{kind} | accuracy {sum(s['acc'] for s in samples) / len(samples):.3f}")
        return [float(choice[0]) for sample in samples for choice in sample["filtered_resps"]]

    with started(*LPP, "serve", "--model", MODEL, "--dtype", "float32") as (url, *_):
        ours = score("local-completions", f"model={MODEL},base_url={url}/v1/completions")
    theirs = score("hf", f"pretrained={MODEL},dtype=float32")
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"The {len(ours)} log likelihoods differ by at most {gap:.1e}")


if __name__ == "__main__":
    {"speed": speed, "schemas": schemas, "harness": harness}[sys.argv[1]](*sys.argv[2:])
