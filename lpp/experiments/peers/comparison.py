"""Runs the peers in turn, and reports them side by side."""

import json
import logging
import os
import pkgutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

from lpp.data.records import text_of
from lpp.errors import UserError
from lpp.experiments.experiment import Timed
from lpp.experiments.peers.agreement import right_tokens
from lpp.experiments.peers.peer import Workload
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench
from lpp.model.device import dtype_name, pick_device, pick_dtype
from lpp.model.precision import for_generating
from lpp.reporting.tables import Column, Row, Table
from lpp.scheduling import Vanilla
from lpp.settings import Count, settings

log = logging.getLogger(__name__)

PEERS = {
    "lpp": "ours.Ours",
    "continuous": "ours.Ours",
    "generate": "hugging_face.Generate",
    "transformers_continuous": "hugging_face.ContinuousBatching",
    "llama_cpp": "llama.LlamaCpp",
    "openvino": "openvino.OpenVino",
    "vllm": "vllm.Vllm",
}
_COLUMNS = [
    Column("name", "Engine"),
    Column("weights", "Weights"),
    Column("kv", "KV"),
    Column("tokens_per_s", "Tokens/s", ".0f"),
    Column("samples_per_s", "Samples/s", ".2f"),
    Column("spread", "Range", ".2f"),
    Column("lpp_lead", "lpp's lead", ".2f"),
    Column("share_of_limit", "Of the limit", ".0%"),
    Column("peak_gib", "Peak GiB", ".1f"),
    Column("agreement", "Right tokens", ".1%"),
    Column("attention", "Attention"),
    Column("setting", "Best setting"),
]

_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "NUMBA_CPU_NAME": "znver3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi2",
}

Setting = dict[str, Any]


@settings
class Peers(Timed):
    # The settings to try for each peer, which keeps its fastest.
    cpu: dict[str, list[Setting]]
    cpu_8bit: dict[str, list[Setting]]
    cuda: dict[str, list[Setting]]
    only: list[str] | None = None
    repeats: Count = 3
    prompt_tokens: Count | None = None  # lengthen each prompt to this, with the text of others
    answer_tokens: Count | None = None  # in place of every recorded length
    avx2: bool = False  # hold every engine to it; llama.cpp must be built for it

    def __post_init__(self) -> None:
        if unknown := {*self.cpu, *self.cpu_8bit, *self.cuda, *(self.only or ())} - set(PEERS):
            raise ValueError(f"no peer is called {unknown.pop()}; there are {', '.join(PEERS)}")

    def plan(self, plan: Plan) -> None:
        Bench(plan.run, "replay", Vanilla()).plan(plan)
        tried = self._tried(plan.run)
        for kind in ("cpu", "cpu_8bit", "cuda"):
            plan.read(f"experiment.{kind}", only_if=getattr(self, kind) is tried)
        if absent := set(self.only or ()) - set(tried):
            raise UserError(f"{absent.pop()} has no settings for this device and precision")
        names = ", ".join(dict.fromkeys(["lpp", *(self.only or tried)]))
        plan.other.append(f"time {names}, at each setting and then at the best")

    def _tried(self, run: Run) -> dict[str, list[Setting]]:
        if run.config.model.quantization == "w8a8":
            return self.cpu_8bit
        return self.cuda if pick_device(run.config.engine.device).type == "cuda" else self.cpu

    def run(self, run: Run) -> None:
        tried = self._tried(run)
        workload, setting = self._workload(run)
        _time = partial(_timed, environment=_AVX2 if self.avx2 else {})
        failures: dict[str, str] = {}
        runs: dict[str, list[Row]] = {}
        for name in dict.fromkeys(["lpp", *(self.only or tried)]):
            trials = [_time(run, name, option, workload, 0) for option in tried[name]]
            if finished := [trial for trial in trials if "seconds" in trial]:
                runs[name] = [min(finished, key=lambda trial: trial["seconds"])]
            else:
                failures[name] = trials[0]["error"]
        if "lpp" in failures:
            raise UserError(f"lpp could not run: {failures['lpp']}")
        for repeat in range(1, self.repeats):
            for name, trials in runs.items():
                trials.append(_time(run, name, trials[0]["setting"], workload, repeat))

        right = right_tokens(run, workload, [trials[0]["responses"] for trials in runs.values()])
        rows = [
            _row(name, trials, runs["lpp"], workload) | setting | {"agreement": share}
            for (name, trials), share in zip(runs.items(), right, strict=True)
        ]
        note = " ".join(f"Could not run {name}: {why}." for name, why in failures.items())
        run.report(Table("peers", "Peers", _COLUMNS, rows, note))

    def _workload(self, run: Run) -> tuple[Workload, Row]:
        bench, tokenizer = Bench(run, "replay", Vanilla()), run.engine.tokenizer
        prompts = [tokenizer.encode(query.prompt) for query in bench.queries]
        if self.prompt_tokens:
            texts = [tokenizer.encode_text(f"{text_of(q.prompt)}\n") for q in bench.queries]
            for i, prompt in enumerate(prompts):
                others = cycle(token for text in texts[i + 1 :] + texts[: i + 1] for token in text)
                prompt[-5:-5] = islice(others, max(0, self.prompt_tokens - len(prompt)))
        lengths = [min(length, run.max_tokens) for length in bench.lengths(bench.queries)]
        lengths = [self.answer_tokens or length for length in lengths]
        run.engine.unload()  # if stage 1 had to load it
        sizes = f"{sum(map(len, prompts)):,} tokens in and {sum(lengths):,} out"
        own = {"data": f"{bench.setting['data']}, {sizes}", "repeats": self.repeats}
        if self.avx2:
            own["hardware"] = f"{bench.setting['hardware']}, held to AVX2"
        return Workload(prompts, lengths, run.config.temperature), bench.setting | own


def _timed(
    run: Run,
    name: str,
    setting: Setting,
    workload: Workload,
    repeat: int,
    environment: dict[str, str],
) -> Row:
    path, config = f"lpp.experiments.peers.{PEERS[name]}", run.config
    if not pkgutil.resolve_name(path).installed():
        return {"error": "it is not installed"}
    model = for_generating(config.model, config.engine.device)
    dtype = pick_dtype(model.dtype, pick_device(config.engine.device))
    task = {
        "peer": path,
        "setting": setting,
        "workload": asdict(workload),
        "model": asdict(config.model) | {"dtype": dtype_name(dtype)},
        "engine": asdict(replace(config.engine, cost=None)),
    }
    with tempfile.TemporaryDirectory() as folder:
        task_file, result_file = Path(folder, "task.json"), Path(folder, "result.json")
        task_file.write_text(json.dumps(task))
        command = [
            sys.executable,
            "-m",
            "lpp.experiments.peers.worker",
            str(task_file),
            str(result_file),
        ]
        search = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
        ended = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | environment | {"PYTHONPATH": search},
        )
        if not result_file.is_file():
            error = (ended.stderr.strip() or f"exit status {ended.returncode}").splitlines()[-1]
            log.warning("%s %s failed: %s", name, setting, error)
            return {"error": error}
        result = json.loads(result_file.read_text())
    log.info(
        "%s %s, run %d: %.2f samples/s",
        name,
        setting,
        repeat + 1,
        len(workload.prompts) / result["seconds"],
    )
    return result | {"setting": setting}


def _row(name: str, trials: list[Row], ours: list[Row], workload: Workload) -> Row:
    def times(runs: list[Row]) -> list[float]:
        return [trial["seconds"] for trial in runs if "seconds" in trial]

    first, count, seconds = trials[0], len(workload.prompts), median(times(trials))
    limits = [trial["limit_s"] for trial in ours if "limit_s" in trial]
    return {
        "name": name,
        "samples_per_s": count / seconds,
        "spread": [count / max(times(trials)), count / min(times(trials))],
        "lpp_lead": seconds / median(times(ours)),
        "share_of_limit": min(limits) / seconds if limits else None,
        "peak_gib": first["peak_bytes"] / 2**30,
        "tokens_per_s": sum(workload.lengths) / seconds,
        "attention": first.get("attention"),
        **{key: first[key] for key in ("weights", "kv", "path", "largest_batch") if key in first},
        "setting": ", ".join(f"{key}={value}" for key, value in first["setting"].items()),
    }
