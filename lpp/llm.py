"""The Python API."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, cast

from lpp.cluster.replicas import Replicas
from lpp.data.chats import as_prompt, continued, is_message, token_ids
from lpp.data.records import Prompt, Raw
from lpp.engine import CostModel, Engine, EngineSpec, Job, ModelSpec, encoded_request, suited
from lpp.engine.detokenizer import detokenized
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
    short_of_memory: bool = field(default=False, compare=False)  # which cut or refused it


class Item(NamedTuple):
    """A prompt with all that is its own."""

    id: int
    prompt: Any
    params: SamplingParams
    template_args: Mapping[str, Any] = {}
    draws: object = None  # with the seed, it fixes the random draws; the id unless given
    prepare: Callable[[Any], Prompt] = as_prompt  # what it raises is this prompt's error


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
        prompts: str | Iterable[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        lengths: Sequence[int] | None = None,
    ) -> list[Output]:
        """One output for each prompt, in order. A bad prompt gives an `error` output.

        continue_final_message: each answer goes on from its chat's last, assistant's message.
        """
        prepare = (lambda p: continued(as_prompt(p))) if continue_final_message else as_prompt
        return self._all(prompts, sampling_params, prepare, template_args, lengths)

    @seldom_collected()
    def complete(
        self,
        prompts: str | Iterable[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lengths: Sequence[int] | None = None,
    ) -> list[Output]:
        """Like `generate`, with no chat template. Control tokens in the text are taken as such."""
        return self._all(prompts, sampling_params, _raw, None, lengths)

    def stream(
        self,
        items: Iterable[tuple[int, Prompt, SamplingParams] | Item],
        *,
        window: int | None = None,
        template_args: Mapping[str, Any] | None = None,
        lengths: Mapping[int, int] | None = None,
    ) -> Iterator[Output]:
        """Answer (index, prompt, params) items, yielding each output as it finishes.

        Indices must differ; with the seed they fix the random draws. No more than `window`
        unanswered items are scheduled at a time. An item may also be an `Item`.
        """
        job = self.server.job(self.policy, self.backend, lengths)
        tokenizer = None if self.backend == "simulate" else self.engine.tokenizer

        def paired(item: Item) -> tuple[Prompt, Request]:
            prompt = item.prompt

            def encode(given: Prompt) -> list[int]:
                nonlocal prompt
                prompt, args = item.prepare(given), {**(template_args or {}), **item.template_args}
                return tokenizer.encode(prompt, args) if tokenizer else approximate_tokens(prompt)

            request = encoded_request(item.id, prompt, encode, item.params, item.draws)
            return prompt, request

        pairs = (paired(Item(*item)) for item in items)
        if self.predictor and self.policy.uses_forecasts:
            requests = self.predictor.forecasting(cast(Job, job), self.engine, pairs)
        else:
            requests = (request for _, request in pairs)
        return map(self._output, job.run(requests, window))

    def _all(
        self,
        prompts: Any,
        params: SamplingParams | Sequence[SamplingParams] | None,
        prepare: Callable[[Any], Prompt],
        template_args: Mapping[str, Any] | None,
        lengths: Sequence[int] | None,
    ) -> list[Output]:
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if prompts and (isinstance(prompts[0], Integral) or is_message(prompts[0])):
            prompts = [prompts]
        params = params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        for name, values in (("sampling params", each), ("lengths", lengths)):
            if values is not None and len(values) != len(prompts):
                raise UserError(f"{len(values)} {name} were given for {len(prompts)} prompts")
        outputs = self.stream(
            (Item(i, prompts[i], own, prepare=prepare) for i, own in enumerate(each)),
            template_args=template_args,
            lengths=None if lengths is None else dict(enumerate(lengths)),
        )
        return sorted(outputs, key=lambda output: output.index)

    def _output(self, request: Request) -> Output:
        assert request.finish_reason
        tokens, text, params = request.response, "", request.params
        if self.backend != "simulate" and tokens:
            ended = tokens[-1] in self.server.eos and not params.ignore_eos
            text = detokenized(self.engine.tokenizer, tokens[:-1] if ended else tokens, params.stop)
        short = request.short_of_memory and request.finish_reason != "stop"
        return Output(
            request.id, text, tokens, request.finish_reason, request.prompt_len, request.error,
            request.forecast, short,
        )  # fmt: skip


def _raw(value: Any) -> Prompt:
    if isinstance(prompt := as_prompt(value), str):
        return Raw(prompt)
    if token_ids(prompt) is None:
        raise UserError("LLM.complete takes text or token ids; LLM.generate takes chats")
    return prompt
