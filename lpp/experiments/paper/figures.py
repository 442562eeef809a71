"""Measures what the figures of `+exp=paper` show."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lpp.data.records import TEMPERATURES, Query
from lpp.experiments.scheduling.bench import Bench, Case
from lpp.experiments.scheduling.recording import Recorder
from lpp.reporting import published
from lpp.reporting.results import Chart
from lpp.reporting.tables import Row, caption
from lpp.scheduling import Vanilla

_BINS = 32
_SWEPT_PROMPTS, _TIMELINE_PROMPTS = 1024, 128
_TIMED_BATCHES = (4, 16, 64)
_RANGES = "Bands are the range over repeats."


def lengths(bench: Bench) -> Chart:
    run = bench.run
    limit, queries = run.max_tokens, run.sampler.label(bench.queries)
    recorded = np.array([query.lengths for query in queries]).clip(max=limit).T
    series = {"recorded": recorded[0]}
    if len(recorded) > 1:
        series = {f"temperature {t}": n for t, n in zip(TEMPERATURES, recorded, strict=True)}
        series["longest of the four"] = recorded.max(0)
    edges = np.linspace(0, limit, _BINS + 1)
    shares = {name: (np.histogram(n, edges)[0] / len(n)).tolist() for name, n in series.items()}
    note = caption({"model": run.lengths_model, "data": bench.setting["data"]})
    data = {"edges": edges.tolist(), "shares": shares}
    return Chart(
        "lengths", "Response lengths", data, f"{note} The last bin has those cut at the limit."
    )


def batch_size(bench: Bench, endless: Bench, paper: Case, sizes: Sequence[int]) -> Chart:
    """`endless` is a bench that ends responses at the lengths that it is given."""
    bench, sizes = bench.on(bench.queries[:_SWEPT_PROMPTS]), sorted(sizes)
    plain = [Case(f"vanilla_{size}", Vanilla(batch_size=size)) for size in sizes]
    sorting = [replace(paper, policy=replace(paper.policy, batch_size=n)) for n in sizes]  # type: ignore[type-var]
    always = [_to_the_limit(endless, case.policy).rows([case])[0] for case in plain]  # type: ignore[arg-type]
    ours = {
        "until all have finished": _speeds(sizes, bench.rows(plain)),
        f"always {bench.run.max_tokens} tokens": _speeds(sizes, always),
        "sequence scheduling": _speeds(sizes, bench.rows(sorting)),
    }
    theirs = {
        "until all have finished": list(published.UNTIL_FINISHED.items()),
        "always 512 tokens": list(published.ALWAYS_512.items()),
    }
    note = f"{caption(bench.setting)} {_RANGES} The published curves are for Vicuna-7B."
    data = {"ours": ours, "published": theirs}
    return Chart("batch_size", "Throughput against batch size", data, note)


def group_size(bench: Bench, groups: Sequence[Case]) -> Chart:
    rows = bench.rows(groups)
    (vanilla,) = bench.rows([Case("vanilla", bench.baseline)])
    curve = _speeds([row["group_size"] for row in rows], rows)
    data = {"curves": {"sequence scheduling": curve}, "vanilla": vanilla["samples_per_s"]}
    note = f"{caption(bench.setting)} {_RANGES} We do not have the published curve."
    return Chart("group_size", "Throughput against group size", data, note)


def step_time(endless: Bench) -> Chart:
    def measure(bench: Bench, case: Case) -> list[list[float]]:
        recorder = Recorder()
        bench.serve(case, watch=recorder.watch)
        steps = np.array(
            [(at, 1e3 * s) for at, each in recorder.step_seconds.items() for s in each]
        )
        bins = np.array_split(steps, min(_BINS, len(steps))) if len(steps) else []
        return [[b[:, 0].mean(), *np.quantile(b[:, 1], [0.5, 0.25, 0.75])] for b in bins]

    curves = {}
    for size in _TIMED_BATCHES:
        policy = Vanilla(batch_size=size)
        bench, case = _to_the_limit(endless, policy), Case(f"batch of {size}", policy)
        if curve := bench.recall("step_time", case, partial(measure, bench, case)):
            curves[case.name] = curve
    setting = caption(endless.run.setting(endless.backend))
    note = f"{setting} Medians and quartiles of neighbouring steps of one static batch."
    return Chart("step_time", "Step time against position", {"curves": curves}, note)


def overhead(rows: Sequence[Row]) -> Chart:
    """`rows` are from one bench."""
    paid = {
        ", ".join(dict.fromkeys((row["name"], row["predictor"]))): row
        for row in rows
        if row["predictor"] not in (None, "oracle")
    }
    each = {name: row["predict_s"] / row["n"] for name, row in paid.items()}
    data = {
        "shares": {name: each[name] * row["samples_per_s"] for name, row in paid.items()},
        "ms_per_query": {name: 1e3 * seconds for name, seconds in each.items()},
    }
    return Chart("overhead", "The cost of predicting", data, caption(rows[0]))


def timeline(bench: Bench, cases: Sequence[Case]) -> Chart:
    """`bench` is a simulated one, whose clock starts at zero."""
    bench = bench.on(bench.queries[:_TIMELINE_PROMPTS])

    def measure(case: Case) -> tuple[str, list[list[tuple[str, float, float]]]]:
        recorder = Recorder()
        served = bench.serve(case, watch=recorder.watch)
        wasted = 1 - sum(request.length for request in served.requests) / served.core.work.samples
        title = f"{case.name}: {served.seconds:.0f} s, {wasted:.0%} of generated tokens wasted"
        return title, [
            [(kind, round(began, 3), round(ended, 3)) for kind, began, ended in own]
            for own in recorder.spans.values()
        ]

    jobs = dict(bench.recall(("timeline", c.name), c, partial(measure, c)) for c in cases)
    setting = caption(bench.setting | {"repeats": None})
    note = f"{setting} Each line is a request. A gap before the first is the time to predict."
    return Chart("timeline", "Each policy's batches", {"jobs": jobs}, note)


def _to_the_limit(bench: Bench, policy: Vanilla) -> Bench:
    """One batch whose responses all run to the limit."""
    limit, prompts = bench.run.max_tokens, [query.prompt for query in bench.queries]
    batch = bench.on([Query(prompts[i % len(prompts)], (limit,)) for i in range(policy.batch_size)])
    batch.baseline = policy
    return batch


def _speeds(sizes: Sequence[int], rows: Sequence[Row]) -> list[list[float]]:
    return [
        [size, row["samples_per_s"], *row.get("samples_per_s_range", [row["samples_per_s"]] * 2)]
        for size, row in zip(sizes, rows, strict=True)
    ]
