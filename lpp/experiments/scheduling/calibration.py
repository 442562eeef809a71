"""`+exp=calibrate`: fit the cost model that `simulate` runs on."""

import logging
import random
from dataclasses import asdict, replace

from omegaconf import OmegaConf
from tqdm import tqdm

from lpp.engine import CostModel, Work
from lpp.engine.timing import Timings, time_steps
from lpp.experiments.environment import hardware
from lpp.experiments.experiment import Timed
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.reporting.published import ALWAYS_512
from lpp.reporting.tables import Column, Table
from lpp.settings import settings

log = logging.getLogger(__name__)

_AUTHORS_PROMPT = 60
_VICUNA_PARAMETERS = 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008)
# The figure cannot tell a token's cost from its context's. This is the price at which a batch's
# prompts take the "1 to 4 tokens' time" that the paper gives for them.
_AUTHORS_TOKEN_S = 1e-4


@settings
class Calibration(Timed):
    """Times the present model on this machine or, with `authors`, fits their published figure."""

    authors: bool = False

    def plan(self, plan: Plan) -> None:
        plan.read("experiment.repeats", only_if=not self.authors)
        if self.authors:
            plan.other.append("fit a cost model to the paper's figure")
        else:
            plan.load(plan.config.model)
            plan.other.append("fit a cost model to the times of jobs on random tokens")

    def run(self, run: Run) -> None:
        cost, timings = fit_authors() if self.authors else _fit_here(run, self.repeats)
        misfit = sum(abs(cost.seconds(w) - s) for w, s in timings) / sum(s for _, s in timings)
        row = {"name": "fit", **asdict(cost), "misfit": misfit}
        row |= {} if self.authors else run.engine.facts()
        prices = [Column(key, key, ".3g") for key in row if key.endswith("_s")]
        columns = [Column("origin", "Origin"), *prices, Column("misfit", "Misfit", ".1%")]
        run.report(Table("calibration", "Seconds for each unit of work", columns, [row]))
        path = run.out / "cost" / "measured.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"# @package engine.cost\n{OmegaConf.to_yaml(asdict(cost))}")
        log.info("To simulate with it, add: cost=measured --config-dir %s", run.out)


def _fit_here(run: Run, repeats: int) -> tuple[CostModel, Timings]:
    rng, rows = random.Random(0), run.engine.capacity().limits.rows
    # Rows, prompt tokens and the longest response. Responses must be long and uneven: blocks
    # taken while decoding lie scattered, and are slower to read than a prompt's.
    shapes = [(1, 48, 48), (4, 32, 128), (16, 32, 384), (64, 32, 384), (rows, 32, 256)]
    shapes += [(16, 256, 48), (2, 1000, 16)]
    time_steps(run.engine, 48, [2, 2], rng)  # only warms up
    timings: Timings = []
    for count, prompt, longest in tqdm(shapes * repeats, "Timing", leave=False):
        lengths = [rng.randint(longest // 8 + 1, longest) for _ in range(count)]
        timings += time_steps(run.engine, prompt, lengths, rng)
    device = hardware(run.config.engine.device)
    dtype = run.engine.runner.dtype_name
    origin = f"{run.config.model.name.rpartition('/')[2]} in {dtype} on {device}"
    runner = run.engine.runner
    cost = CostModel.fit(timings, origin, runner.capacity.kv_tokens)
    return replace(
        cost, idle_tokens=runner.capacity.idle_tokens, parameters=runner.parameters
    ), timings


def fit_authors(token_s: float = _AUTHORS_TOKEN_S) -> tuple[CostModel, Timings]:
    timings = []
    for rows, speed in ALWAYS_512.items():
        tokens, keys = _AUTHORS_PROMPT + 511, sum(range(_AUTHORS_PROMPT, _AUTHORS_PROMPT + 512))
        timings.append((Work(steps=512, tokens=rows * tokens, keys=rows * keys), rows / speed))
    rest = [(replace(w, tokens=0), s - w.tokens * token_s) for w, s in timings]
    # The KV budget is what an 80 GB GPU has left beside the weights, at 512 KiB a token.
    cost = CostModel.fit(rest, "Vicuna-7B on the paper's machine", kv_tokens=110_000)
    return replace(cost, token_s=token_s, parameters=_VICUNA_PARAMETERS), timings
