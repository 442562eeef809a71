"""`lpp replay`: what ordering by learned lengths would gain on a log of the user's own traffic."""

import asyncio
import logging
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from math import isnan
from typing import Any, NamedTuple

import numpy as np

from lpp.cluster.metrics import Floats, latencies
from lpp.cluster.slots import Job, Servers, Speed
from lpp.cluster.workloads import arrival_times
from lpp.data.chats import as_chat
from lpp.data.records import text_of
from lpp.data.timed_logs import Logged, read_log, seconds
from lpp.errors import UserError
from lpp.perception.features import SETTINGS
from lpp.perception.learner import Learner, Scorecard
from lpp.reporting import replay as reporting
from lpp.reporting.console import show
from lpp.reporting.report import PAGE, write_report
from lpp.reporting.results import FILE, Results
from lpp.reporting.tables import Row
from lpp.scheduling import Forecast
from lpp.serving.call import NO_LIMIT, limit_of, settings_of, with_settings
from lpp.settings import plain

log = logging.getLogger(__name__)

_SLOTS, _LOAD, _TOKEN_S = 4, 0.9, 0.02  # where neither the log nor the options say
_WARM_UP = 500  # requests that are not scored, or a fifth of a log of under 750
_LOADS, _CURVE_REQUESTS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95), 3000
_WINDOW = 250  # answers in each point of the learning curve


class _Traffic(NamedTuple):
    jobs: list[Job]
    times: list[float]
    servers: Servers
    assumed: list[str]
    logged: Floats | None  # the latencies that the log records, if its times are kept


def run(args: Namespace) -> int:
    if args.output.exists() and not args.output.is_dir():
        raise UserError(f"{args.output} is a file; -o takes a folder")
    if (args.output / FILE).exists() and "replay" not in Results.read(args.output / FILE).config:
        raise UserError(f"{args.output} holds another run's {FILE}; choose another folder")
    traffic = _traffic(args)
    jobs, times, servers = traffic[:3]
    live = [_live(args.url, jobs, times)] if args.url else []
    if live:
        traffic.assumed.append("The live row sent only messages and max_tokens, to one model.")

    learner, kept, points = Learner(), list[Forecast](), list[Row]()
    scorecard = Scorecard(_WINDOW)

    def learned(i: int) -> Forecast:
        forecast = learner.forecast(jobs[i].chat, i)
        scorecard.add(forecast, jobs[i].length, jobs[i].cut)
        kept.extend([forecast] * (i < _CURVE_REQUESTS))
        if i + 1 == len(jobs) or (i + 1) % max(_WINDOW // 5, len(jobs) // 200) == 0:
            figures = {"tau": scorecard.kendall_tau(), "coverage": scorecard.coverage()}
            points.append(
                {"requests": i + 1} | {k: None if isnan(v) else v for k, v in figures.items()}
            )
        return forecast

    runs = _orders(servers, jobs, times, learned, learner)
    lengths, skipped = np.array([job.length for job in jobs], float), _skipped(jobs)
    rate = (len(jobs) - 1) / times[-1] if times[-1] else None
    rows = [
        {"name": name, "backend": "simulate"} | _figures(*run, lengths)
        for name, run in runs.items()
    ]
    logged = None if traffic.logged is None else float(traffic.logged[skipped:].mean())
    load = rate and rate / servers.capacity(jobs)
    summary = reporting.summary([*rows, *live], load, len(jobs), skipped, traffic.assumed, logged)
    by_length = reporting.by_length(
        {name: (end - sent)[skipped:] for name, (sent, _, end) in runs.items()}, lengths[skipped:]
    )

    config = {"replay": plain(vars(args) | {"servers": servers.replicas, "slots": servers.slots})}
    charts = [*reporting.against_load(_curves(traffic, kept)), reporting.learning(points, _WINDOW)]
    results = Results(config, tables=[summary, by_length], figures=charts)
    try:
        results.write(args.output)
        write_report(results, args.output)
    except OSError as error:
        raise UserError(f"cannot write to {args.output}: {error.strerror}") from error
    finally:
        show(summary)
    log.info("\nThe report is %s", args.output / PAGE)
    return 0


def _orders(
    servers: Servers, jobs: Sequence[Job], times: Sequence[float],
    forecast: Callable[[int], Forecast], learner: Learner | None = None,
) -> dict[str, tuple[Floats, Floats, Floats]]:  # fmt: skip
    """Under each: when the requests came, began and ended."""
    runs = {
        "arrival": servers.serve(jobs, times, "arrival"),
        "lpp": servers.serve(jobs, times, "lpp", forecast, learner),
        "oracle": servers.serve(jobs, times, "lpp", lambda i: Forecast.exact(jobs[i].length)),
    }
    return {name: (np.array(times), *run) for name, run in runs.items()}


def _figures(sent: Floats, began: Floats, ended: Floats, lengths: Floats) -> Row:
    scored = slice(_skipped(lengths), None)
    figures = latencies(sent[scored], began[scored], ended[scored], lengths[scored])
    return figures | {"median_latency_s": figures["p50_latency_s"]}


def _skipped(requests: Any) -> int:
    return _WARM_UP if len(requests) >= 1.5 * _WARM_UP else len(requests) // 5


def _curves(traffic: _Traffic, forecasts: list[Forecast]) -> list[Row]:
    """On the log's first requests, with the forecasts that they got, and their gaps scaled."""
    jobs, times = traffic.jobs[: len(forecasts)], np.array(traffic.times[: len(forecasts)])
    lengths, rows = np.array([job.length for job in jobs], float), []
    for load in _LOADS if times[-1] else ():
        rate = load * traffic.servers.capacity(jobs)
        scaled = (times * (len(jobs) - 1) / rate / times[-1]).tolist()
        for name, run in _orders(traffic.servers, jobs, scaled, forecasts.__getitem__).items():
            rows.append({"name": name, "rate": rate} | _figures(*run, lengths))
    return rows


def _traffic(args: Namespace) -> _Traffic:
    read = [(_job(row), row.time, *_served(row)) for row in read_log(args.log, args.column)]
    if 0 < (untimed := sum(row[1] is None for row in read)) < len(read):
        raise UserError(f"{args.log}: {untimed} rows have no timestamp, though the others do")
    if len(read) < 2:
        raise UserError(f"{args.log} has one request, and a queue needs more")
    read.sort(key=lambda row: row[1] or 0)
    jobs, assumed = [row[0] for row in read], list[str]()
    sent, began, ended, server = np.array([row[1:] for row in read], float).T
    timed = ended >= began  # false where either is missing

    speed = Speed(args.token_time or _TOKEN_S)
    if timed.sum() >= 20 and not args.token_time:
        own = [job for job, known in zip(jobs, timed, strict=True) if known]
        speed = Speed.fit(own, began[timed], ended[timed], server[timed])
        assumed.append(
            f"By the log's times, a token takes {1e3 * speed.token_s:.3g} ms, and "
            f"{1e3 * speed.shared_s:.3g} ms more for each other answer on its server. "
            f"A prompt's token, or four characters, takes {1e3 * speed.prompt_s:.2g} ms."
        )
    else:
        assumed.append(
            f"A token is taken to need {1e3 * speed.token_s:g} ms, and a "
            "prompt no time (--token-time)."
        )
    servers = Servers(args.servers or len(np.unique(server)), args.slots or _SLOTS, speed)
    assumed.append(
        f"Servers: {servers.replicas} (--servers), with {servers.slots} slots each (--slots)."
    )

    rate = args.rate or (args.load or _LOAD) * servers.capacity(jobs)
    if untimed:
        assumed.append(
            "The log has no timestamps, so its requests come at random, in its order (--load)."
        )
        return _Traffic(
            jobs,
            arrival_times(len(jobs), rate, 1, np.random.default_rng(0)),
            servers,
            assumed,
            None,
        )
    times, logged = sent - sent[0], ended - sent if timed.all() else None
    if args.load or args.rate:
        if not times[-1]:
            raise UserError(
                f"{args.log}: all of its requests have one timestamp, so it has no rate to change"
            )
        assumed.append("The gaps between the log's timestamps are scaled to that load.")
        times, logged = times * (len(jobs) - 1) / rate / times[-1], None
    return _Traffic(jobs, times.tolist(), servers, assumed, logged)


def _job(row: Logged) -> Job:
    fields, chat = row.fields, as_chat(row.prompt)
    size = _whole(fields.get("prompt_tokens")) or len(text_of(chat)) // 4
    settings = fields.get("request_settings")
    settings = settings if isinstance(settings, str) else settings_of(fields)
    return Job(with_settings(chat, settings), size, limit_of(fields), row.length, row.cut)


def _served(row: Logged) -> tuple[float | None, float | None, int]:
    """When a server began and ended it, and which."""
    try:
        began, ended = (seconds(row.fields.get(key)) for key in ("dispatch_time", "finish_time"))
    except UserError:
        began = ended = None
    return began, ended, _whole(row.fields.get("upstream"))


def _whole(value: object) -> int:
    """A table's cell holds a number as text. Anything else counts as 0."""
    digits = str(value).strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else 0


def _live(url: str, jobs: Sequence[Job], times: Sequence[float]) -> Row:
    from lpp.serving.client import send_all
    from lpp.serving.upstream import address

    bodies = [
        {"messages": [message for message in job.chat if message["role"] != SETTINGS]}
        | {"stream": True, "stream_options": {"include_usage": True}}
        | ({} if job.limit == NO_LIMIT else {"max_tokens": job.limit})
        for job in jobs
    ]
    log.info("Sending %d requests over %.0f s", len(jobs), times[-1])
    ends = asyncio.run(
        send_all(address(url, "--url"), bodies, times, os.environ.get("LPP_API_KEY"))
    )
    answered = [
        (c.arrived, c.first_token, end, max(1, c.length))
        for c, end in ends
        if c.finish_reason != "error"
    ]
    if not answered:
        raise UserError(f"{url} answered none of the requests")
    failed = len(jobs) - len(answered) or None
    return {"name": "live", "backend": "live", "failed": failed} | _figures(
        *np.array(answered, float).T
    )
