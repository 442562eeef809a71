"""What `/metrics` shows. No label holds anything that a client sent."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from lpp.serving.call import Call
from lpp.serving.lengths import Lengths
from lpp.serving.service import Service

_SECONDS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    def __init__(self, service: Service, lengths: Lengths) -> None:
        self._service, self._lengths = service, lengths
        own = self._registry = CollectorRegistry()
        self._ends = Counter("lpp_requests", "Generations, by their end", ["reason"], registry=own)
        self._errors = Counter("lpp_errors", "Errors that lpp gave", ["code"], registry=own)
        self._tokens = Counter("lpp_generated_tokens", "Tokens of answers", registry=own)
        self._queue, self._first, self._whole = (
            Histogram(
                f"lpp_{name}_seconds", f"From arrival to {until}", buckets=_SECONDS, registry=own
            )
            for name, until in (
                ("queue", "leaving the queue"),
                ("time_to_first_token", "the first token"),
                ("request", "the end of an answer"),
            )
        )
        own.register(self)

    def ended(self, call: Call, now: float) -> None:
        self._ends.labels(call.finish_reason).inc()
        self._tokens.inc(call.length)
        answered = now if call.finish_reason in ("stop", "length") else None
        for times, at in (
            (self._queue, call.dispatched),
            (self._first, call.first_token),
            (self._whole, answered),
        ):
            if at is not None:
                times.observe(at - call.arrived)

    def refused(self, code: str) -> None:
        self._errors.labels(code).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        service, scorecard = self._service, self._lengths.scorecard
        for name, meaning, value in (
            ("requests_waiting", "Requests in the queue", service.waiting),
            ("requests_running", "Requests that are being answered", service.running),
            ("forecast_kendall_tau", "Rank correlation, of late", scorecard.kendall_tau()),
            ("forecast_p90_coverage", "Answers within the 0.9 quantile", scorecard.coverage()),
            ("forecast_answers_learned", "Answers learned from", self._lengths.learned),
        ):
            yield GaugeMetricFamily(f"lpp_{name}", meaning, value)
        for name, values in service.by_upstream().items():
            family = GaugeMetricFamily(f"lpp_upstream_{name}", "By --upstream", labels=["upstream"])
            for upstream, value in enumerate(values):
                family.add_metric([str(upstream)], value)
            yield family
