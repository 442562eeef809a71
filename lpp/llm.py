"""The Python API."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

from lpp.cluster.replicas import Replicas
from lpp.data.records import Prompt
from lpp.engine import CostModel, Engine, EngineSpec, Job, ModelSpec, encoded_request, suited
from lpp.engine.spec import BackendName, DType, Quantization
from lpp.engine.tokenizer import approximate_tokens
from lpp.errors import UserError
from lpp.garbage import seldom_collected
from lpp.perception import load_predictor
from lpp.scheduling import Forecast, LengthAware, Policy, Request, SamplingParams
from lpp.scheduling.request import FinishReason

__all__ = ["LLM", "Output", "SamplingParams"]


@dataclass(frozen=True, slots=True)
class Output:
    index: int  # of its prompt
    text: str
    token_ids: list[int]  # with the end-of-sequence token, if the model wrote one
    finish_reason: FinishReason
    prompt_tokens: int
    error: str | None = None
    forecast: Forecast | None = field(default=None, compare=False)  # what it was scheduled on


class LLM:
    """A model that answers many prompts at once. Whatever is left unset is chosen from the device.

    model: a hub id or a folder.
    predictor: a folder saved by `train_predictor.py`, for the policy to schedule on.
    replicas: with more than one, each is a Ray actor with its own GPU or share of the cores.
    backend: `replay` and `simulate` end responses at the `lengths` given to `generate`, and
        `simulate` needs a `cost` model instead of weights.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        dtype: DType = "auto",
        quantization: Quantization | None = None,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
        device: str = "auto",
        kv_tokens: int | None = None,
        max_rows: int | None = None,
        policy: Policy | None = None,
        predictor: str | Path | None = None,
        replicas: int = 1,
        backend: BackendName = "live",
        cost: CostModel | None = None,
    ) -> None:
        if backend not in ("live", "replay", "simulate"):
            raise UserError(f"backend must be live, replay or simulate, not {backend!r}")
        if not isinstance(replicas, int) or replicas < 1:
            raise UserError(f"replicas must be a whole number above 0, not {replicas!r}")
        if replicas > 1 and backend == "simulate":
            raise UserError("replicas are real; bench_schedule.py +exp=routing simulates a cluster")
        if policy and not predictor:
            policy.check_without_forecasts("give a predictor")
        spec = ModelSpec(
            name=str(model),
            dtype=dtype,
            quantization=quantization,
            chat_template=chat_template,
            trust_remote_code=trust_remote_code,
        )
        limits = EngineSpec(device=device, kv_tokens=kv_tokens, max_rows=max_rows, cost=cost)
        self.engine = Engine(spec, limits)
        self.backend = backend
        # Replicas are placed on forecasts, so those are made here, beforehand.
        reader = self.engine if replicas == 1 else Engine(spec, limits.for_helper())
        self.predictor = load_predictor(predictor, reader) if predictor else None
        if self.predictor:
            self.predictor.warm_up()  # before the KV cache takes the rest of the GPU
        self.server = self.engine if replicas == 1 else Replicas(spec, limits, replicas)
        paged = backend == "simulate" or self.server.paged
        self.policy = policy or suited(LengthAware(), paged)

    @seldom_collected()
    def generate(
        self,
        prompts: str | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        template_args: Mapping[str, Any] | None = None,
        lengths: Sequence[int] | None = None,
    ) -> list[Output]:
        """One output for each prompt, in order. A bad prompt gives an `error` output."""
        if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], dict | int)):
            prompts = [prompts]
        params = sampling_params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        for name, values in (("sampling params", each), ("lengths", lengths)):
            if values is not None and len(values) != len(prompts):
                raise UserError(f"{len(values)} {name} were given for {len(prompts)} prompts")
        outputs = self.stream(
            zip(range(len(prompts)), prompts, each, strict=True),
            template_args=template_args,
            lengths=None if lengths is None else dict(enumerate(lengths)),
        )
        return sorted(outputs, key=lambda output: output.index)

    def stream(
        self,
        items: Iterable[tuple[int, Prompt, SamplingParams]],
        *,
        window: int | None = None,
        template_args: Mapping[str, Any] | None = None,
        lengths: Mapping[int, int] | None = None,
    ) -> Iterator[Output]:
        """Answer (index, prompt, params) items, yielding each output as it finishes.

        Indices must differ; with the seed they fix the random draws. No more than `window`
        unanswered items are scheduled at a time.
        """
        job = self.server.job(self.policy, self.backend, lengths)
        encode: Callable[[Prompt], list[int]] = approximate_tokens
        if self.backend != "simulate":
            encode = partial(self.engine.tokenizer.encode, template_args=template_args)
        pairs = (
            (prompt, encoded_request(i, prompt, encode, params)) for i, prompt, params in items
        )
        if self.predictor and self.policy.uses_forecasts:
            requests = self.predictor.forecasting(cast(Job, job), self.engine, pairs)
        else:
            requests = (request for _, request in pairs)
        return map(self._output, job.run(requests, window))

    def _output(self, request: Request) -> Output:
        assert request.finish_reason
        tokens, text = request.response, ""
        if self.backend != "simulate" and tokens:
            ended = tokens[-1] in self.server.eos and not request.params.ignore_eos
            text = self.engine.tokenizer.decode(tokens[:-1] if ended else tokens)
        text = text[: min((text.index(s) for s in request.params.stop if s in text), default=None)]
        return Output(
            request.id, text, tokens, request.finish_reason, request.prompt_len, request.error,
            request.forecast,
        )  # fmt: skip
