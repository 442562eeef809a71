"""The Python API."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from numbers import Integral
from pathlib import Path
from typing import Any

from lpp.cluster.replicas import Replicas
from lpp.cluster.router import Router
from lpp.data.chats import as_prompt, continued, is_message
from lpp.data.records import Prompt
from lpp.engine import (
    CostModel,
    Engine,
    EngineSpec,
    ModelSpec,
    answers,
)
from lpp.engine.engine import default_policy
from lpp.engine.shared import Channel, SharedCore
from lpp.engine.spec import BackendName
from lpp.engine.tools import Tools
from lpp.errors import UserError
from lpp.gc_tuning import seldom_collected
from lpp.items import Item, as_raw, group_of
from lpp.model.precision import resolved
from lpp.model.spec import DType, Quantization
from lpp.outputs import Group, Handle, Output
from lpp.perception import load_predictor
from lpp.perception.forecasters import forecaster_for
from lpp.scheduling import Forecast, LengthAware, Policy, Request, SamplingParams
from lpp.scheduling.sampling import StructuredOutputsParams

__all__ = ["LLM", "Output", "SamplingParams", "StructuredOutputsParams"]


class LLM:
    """A model that answers many prompts at once. Whatever is left unset is chosen from the device.

    Any number of threads may use it at once, and their requests are batched together.

    model: a hub id or a folder. An adapter's folder stands for its base model with that adapter.
    adapter: the folder of a peft LoRA adapter, which is merged into the weights.
    predictor: a folder saved by `train_predictor.py`, for the policy to schedule on.
    replicas: with more than one, each is a Ray actor with its own GPU or share of the cores.
    router: places requests on the replicas.
    backend: `replay` and `simulate` end responses at the `lengths` given to `generate`, and
        `simulate` needs a `cost` model instead of weights.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        dtype: DType = "auto",
        quantization: Quantization | None = None,
        adapter: str | Path | None = None,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
        device: str = "auto",
        kv_tokens: int | None = None,
        max_rows: int | None = None,
        policy: Policy | None = None,
        predictor: str | Path | None = None,
        replicas: int = 1,
        router: Router | None = None,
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
            adapter=None if adapter is None else str(adapter),
            chat_template=chat_template,
            trust_remote_code=trust_remote_code,
        )
        spec = spec if backend == "simulate" else resolved(spec, device)
        limits = EngineSpec(device=device, kv_tokens=kv_tokens, max_rows=max_rows, cost=cost)
        self.engine = Engine(spec, limits)
        self.backend = backend
        # Replicas are placed on forecasts, so those are made here, beforehand.
        reader = self.engine if replicas == 1 else Engine(spec, limits.for_helper())
        self.predictor = load_predictor(predictor, reader) if predictor else None
        if self.predictor:
            self.predictor.warm_up()  # before the KV cache takes the rest of the GPU
        self.server = self.engine if replicas == 1 else Replicas(spec, limits, replicas, router)
        paged = backend == "simulate" or self.server.paged
        self.policy = policy or default_policy(paged, LengthAware())
        self._tokenizer = None if backend == "simulate" else self.engine.tokenizer
        prefilling = self.engine if replicas == 1 and backend != "simulate" else None
        forecaster = forecaster_for(self.predictor, self.policy, prefilling)
        core = self.server.core(self.policy, backend, forecaster, text=True)
        self.core, self.capacity = SharedCore(core), core.capacity
        self._ids = count()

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
    def chat(
        self,
        messages: str | Iterable[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """Like `generate`, but each answer is parted into `text`, `reasoning` and `tool_calls`.

        tools, tool_choice: as OpenAI's API takes them.
        """
        offered = Tools(tools or (), tool_choice)
        return self._all(messages, sampling_params, as_prompt, chat_template_kwargs, None, offered)

    @seldom_collected()
    def complete(
        self,
        prompts: str | Iterable[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lengths: Sequence[int] | None = None,
    ) -> list[Output]:
        """Like `generate`, with no chat template. Control tokens in the text are taken as such."""
        return self._all(prompts, sampling_params, as_raw, None, lengths)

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
        return self._answers((Item(*item) for item in items), window, template_args, lengths)

    def submit(
        self,
        prompt: Any,
        params: SamplingParams | None = None,
        *,
        template_args: Mapping[str, Any] | None = None,
        length: int | None = None,
    ) -> Handle:
        """Start on one prompt, and return at once. It gets the answer that `generate` would give.

        length: where `replay` and `simulate` end it.
        """
        self._check_lengths(length)
        group = self.group(Item(0, prompt, params or SamplingParams()), template_args)
        for request in group.requests:
            request.streamed = True
        return Handle(self.core, group, length)

    def forecast(self, prompt: Any) -> Forecast:
        """The predictor's, with nothing generated."""
        if not self.predictor:
            raise UserError("this LLM was given no predictor")
        with self.core.paused():  # the predictor may read with the very model that generates
            return self.predictor.predict([prompt])[0]

    def close(self) -> None:
        """End what is unanswered with an error, and free the model's memory."""
        self.core.close()
        if isinstance(self.server, Replicas):
            self.server.close()
        self.engine.unload()

    def _answers(
        self,
        items: Iterable[Item],
        window: int | None,
        template_args: Mapping[str, Any] | None,
        lengths: Mapping[int, int] | None,
    ) -> Iterator[Output]:
        self._check_lengths(lengths)
        if window is not None and window < 1:
            raise UserError(f"window must be above 0, not {window}")
        groups: dict[int, Group] = {}  # by request id, which must differ between calls too
        unanswered: dict[int, int] = {}  # the samples left, by index

        def requests(item: Item) -> list[Request]:
            if item.id in unanswered:
                raise UserError(f"two prompts have the index {item.id}; each needs its own")
            group = self.group(item, template_args)
            groups.update((request.id, group) for request in group.requests)
            unanswered[item.id] = len(group.requests)
            return group.requests

        def length(id: int) -> int | None:
            if lengths is not None and (index := groups[id].prompt_index) not in lengths:
                raise UserError(f"there is no length for the prompt with the index {index}")
            return None if lengths is None else lengths[index]

        def outputs(source: Iterable[Request]) -> Iterator[Output]:
            for done in answers(Channel(self.core), source, length, window):
                group = groups.pop(done.id)
                unanswered[group.prompt_index] -= 1
                if not unanswered[group.prompt_index]:
                    del unanswered[group.prompt_index]
                    yield group.output()

        lazily = chain.from_iterable(map(requests, items))
        return outputs(list(lazily) if isinstance(items, list) else lazily)

    def group(self, item: Item, template_args: Mapping[str, Any] | None = None) -> Group:
        """A request to `core` for each sample."""
        return group_of(item, template_args, self._tokenizer, self._ids, self.capacity.longest)

    def _check_lengths(self, lengths: object) -> None:
        if lengths is None and self.backend != "live":
            raise UserError(f"the {self.backend} backend needs a recorded length for each prompt")

    def _all(
        self,
        prompts: Any,
        params: SamplingParams | Sequence[SamplingParams] | None,
        prepare: Callable[[Any], Prompt],
        template_args: Mapping[str, Any] | None,
        lengths: Sequence[int] | None,
        tools: Tools | None = None,
    ) -> list[Output]:
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if prompts and (isinstance(prompts[0], Integral) or is_message(prompts[0])):
            prompts = [prompts]
        params = params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        for name, values in (("sampling params", each), ("lengths", lengths)):
            if values is not None and len(values) != len(prompts):
                raise UserError(f"{len(values)} {name} were given for {len(prompts)} prompts")
        items = [
            Item(i, prompts[i], own, prepare=prepare, tools=tools) for i, own in enumerate(each)
        ]
        by_index = None if lengths is None else dict(enumerate(lengths))
        outputs = self._answers(items, None, template_args, by_index)
        return sorted(outputs, key=lambda output: output.index)
