"""A run's start: check what its plan needs, say what it will do and for how long, and prepare."""

import logging
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from lpp.data.records import TEMPERATURES
from lpp.engine import Engine, ModelSpec, timing
from lpp.errors import UserError
from lpp.experiments.environment import hardware
from lpp.experiments.plan import Plan
from lpp.model.tokenizer import approximate_tokens
from lpp.perception import Predictor
from lpp.perception.prompting import MAX_TOKENS
from lpp.perception.tuning import LoraTuned
from lpp.settings import digest

log = logging.getLogger(__name__)

_CPU_PARAMETERS = 3e9  # a larger model would take days on a CPU
_TIMED = "the timed rows, if none is cached or faster than vanilla"
# For the estimate of time, as measured with SmolLM2-135M on a CPU.
_SAMPLING_PASSES = 2.5  # a sampled token costs this many prefilled ones
_TRAINING_PASSES = 4  # and so does a token in training
_STEP_GROWTH = 1.3  # a batch's mean step over its first, as the contexts grow


def start(plan: Plan) -> None:
    run = plan.run
    stage_one = (run.sampler, plan.labelled), (run.own_sampler, plan.afresh)
    unsampled = len({key for sampler, queries in stage_one for key in sampler.unsampled(queries)})
    if unsampled:
        plan.load(plan.config.model)
    for model in plan.models.values():
        _check(model, plan)

    untrained = _untrained(plan)
    log.info("This run will\n  %s", "\n  ".join(_steps(plan, unsampled, untrained)))
    _estimate(plan, unsampled, untrained)

    for sampler, queries in stage_one:
        if unsampled and queries:
            sampler.label(queries)
    for predictor in plan.predictors.values():
        run.predictors.folder(predictor)
    if plan.config.model.name in plan.models:
        _load_helpers(plan)


def _check(model: ModelSpec, plan: Plan) -> None:
    """Its files can be had, its tokenizer loads, and it will not crawl on a CPU."""
    from lpp.model.device import pick_device
    from lpp.model.loading import count_parameters

    device, engine = plan.config.engine.device, plan.run.engine
    on_cpu, size = pick_device(device).type == "cpu", count_parameters(model)
    if on_cpu and device == "auto" and size > _CPU_PARAMETERS:
        raise UserError(
            f"{model.name} has {size / 1e9:.1f} billion parameters, and this machine has no GPU to "
            "run it; backend=simulate needs none, and engine.device=cpu runs it here all the same"
        )
    _ = (engine if model is engine.model else Engine(model)).tokenizer


def _untrained(plan: Plan) -> list[Predictor]:
    """Until the lengths are sampled, no training on them can be found."""
    run, learning = plan.run, [p for p in plan.predictors.values() if p.learns]
    sampling = any(not p.saved for p in learning) and run.sampler.unsampled(run.data.train)
    found = run.predictors.is_trained
    todo = [p.as_trained() for p in learning if (sampling and not p.saved) or not found(p)]
    return list({digest(predictor): predictor for predictor in todo}.values())


def _steps(plan: Plan, unsampled: int, untrained: list[Predictor]) -> Iterator[str]:
    run = plan.run
    if unsampled:
        yield f"sample {len(TEMPERATURES)} responses to each of {unsampled:,} prompts"
    if untrained:
        names = ", ".join(predictor.name for predictor in untrained)
        yield f"train {names} on {len(run.data.train):,} prompts"
    kept: dict[str, set[str]] = {}
    for predictor in plan.predictors.values():
        if predictor.learns and (predictor.saved or predictor.as_trained() not in untrained):
            kept.setdefault(run.predictors.origin(predictor) or "cached", set()).add(predictor.name)
    for origin, group in kept.items():
        yield f"use the {origin} {', '.join(sorted(group))}"
    for (backend, prompts), rows in plan.rows.items():
        verb = {"live": "answer", "replay": "replay", "simulate": "simulate"}[backend]
        yield f"{verb} {prompts:,} prompts {len(rows)} times"
    yield from plan.other


def _estimate(plan: Plan, unsampled: int, untrained: list[Predictor]) -> None:
    """Loading now also shows a slow path or a lack of memory before hours go into training."""
    run, seconds = plan.run, dict[str, float]()
    passes: Counter[str] = Counter()  # over the training prompts, by model
    for predictor in untrained:
        if reader := run.predictors.reader(predictor):
            epochs = predictor.epochs if isinstance(predictor, LoraTuned) else 0
            passes[reader.name] += epochs * _TRAINING_PASSES or 1
    answers = sum(n * len(rows) for (on, n), rows in plan.rows.items() if on != "simulate")
    responses = unsampled * len(TEMPERATURES) / plan.config.replicas

    token_s, own = {}, plan.config.model.name
    for name in passes.keys() - {own}:
        helper = Engine(plan.models[name], plan.config.engine.for_helper())
        token_s[name] = timing.speed(helper).token_s
        helper.unload()
    if answers or responses or own in passes:
        token_s[own], step_s = _speed(run.engine)
        seconds["sampling"] = responses * run.max_tokens / 2 * _SAMPLING_PASSES * token_s[own]
        steps = answers / timing.ROWS * run.max_tokens
        seconds[_TIMED] = steps * _STEP_GROWTH * step_s
    if passes:
        sizes = [min(MAX_TOKENS, len(approximate_tokens(q.prompt))) for q in run.data.train[:1000]]
        each = sum(count * token_s[name] for name, count in passes.items())
        seconds["training"] = fmean(sizes) * len(run.data.train) * each
    stages = (stage for stage in ("sampling", "training", _TIMED) if seconds.get(stage))
    if parts := [f"{_duration(seconds[stage])} for {stage}" for stage in stages]:
        log.info("Expect about %s", "; ".join(parts))


def _speed(engine: Engine) -> timing.Speed:
    speed, runner = timing.speed(engine), engine.runner
    log.info(
        "It runs on %s in %s, on the %s path, with KV for %s tokens; %d rows take %.1f ms a step",
        hardware(engine.spec.device), runner.dtype_name, runner.path_name,
        f"{runner.capacity.kv_tokens:,}", timing.ROWS, 1e3 * speed.step_s,
    )  # fmt: skip
    return speed


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _load_helpers(plan: Plan) -> None:
    """Predictors with weights of their own go first, since the KV cache takes all the rest."""
    predictors = plan.run.predictors
    if helpers := list(filter(predictors.has_own_weights, plan.predictors.values())):
        plan.run.engine.unload()
        for helper in helpers:
            predictors.ready(helper).warm_up()
