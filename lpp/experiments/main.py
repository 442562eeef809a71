"""What the three scripts run: compose a config with Hydra, check it, and run its experiment."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lpp.errors import UserError
from lpp.experiments import overrides, preflight
from lpp.experiments.comparison import Comparison
from lpp.experiments.config import Experiment, check
from lpp.experiments.perception import Perception
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.training import Training
from lpp.garbage import whole_process
from lpp.reporting.console import show
from lpp.reporting.gather import gather
from lpp.reporting.report import PAGE, write_report
from lpp.reporting.results import FILE, Results
from lpp.reporting.tables import Row

log = logging.getLogger(__name__)

# An installed package has `conf` inside it; a checkout has it alongside.
_INSTALLED = Path(__file__).parents[1] / "conf"
_FOLDER = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[2] / "conf"
CONF = "pkg://lpp.conf" if _INSTALLED.is_dir() else str(_FOLDER)
_DEFAULTS: dict[str, type[Experiment]] = {
    "train_predictor": Training,
    "eval_perception": Perception,
    "bench_schedule": Comparison,
}


@whole_process()
def main(script: str, argv: list[str]) -> None:
    outs: list[Path] = []  # a sweep has several
    unread: list[list[str]] = []

    def task(composed: DictConfig) -> None:
        job = HydraConfig.get()

        def check_overrides(plan: Plan) -> None:
            unread.append(overrides.unused(job.overrides.task, composed, plan.reads))
            if job.mode != RunMode.MULTIRUN:
                _refuse(unread[-1])
            elif unread[-1]:  # another run of the sweep may
                log.info("This run of the sweep does not use %s", ", ".join(unread[-1]))

        outs.append(Path(job.runtime.output_dir))
        execute(script, composed, outs[-1], check_overrides)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("lpp").setLevel(logging.INFO)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors come here, to be made one line
    try:
        names = [file.stem for file in (_FOLDER / "predictor").glob("*.yaml")]
        sys.argv = [script, *(overrides.for_hydra(argument, names) for argument in argv)]
        hydra.main(CONF, "config", version_base="1.3")(task)()
        if len(outs) > 1:
            _gather(outs)
        if unread:
            _refuse([key for key in unread[0] if all(key in keys for keys in unread)])
    except (UserError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_one_line(error)}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command goes on from what was finished")


def execute(
    script: str, composed: DictConfig, out: Path, vet: Callable[[Plan], None] = lambda _: None
) -> list[Row]:
    """Run `script` on a composed config, and return the rows of its `results.json`.

    `vet` is shown the plan before any of it is done.
    """
    raw = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    default = _DEFAULTS[script]
    target = {"_target_": f"{default.__module__}.{default.__name__}"}
    config = check(raw | {"out": out, "experiment": target | (raw.get("experiment") or {})})
    experiment, run = config.experiment, Run(config, raw, script)
    plan = Plan(run)
    if not experiment or (script != "bench_schedule" and not isinstance(experiment, default)):
        experiment, plan.reads["experiment"] = default(), False
    experiment.plan(plan)
    vet(plan)
    with run:
        preflight.start(plan)
        experiment.run(run)
    return run.results.rows


def _refuse(keys: list[str]) -> None:
    if keys:
        raise UserError(
            f"nothing in this run would use {', '.join(keys)}; leave that out, or choose the "
            "script, +exp=, backend or policy that does"
        )


def _gather(outs: list[Path]) -> None:
    gathered = gather({out.name: Results.read(out / FILE) for out in outs})
    for table in gathered.tables:
        show(table)
    folder = Path(os.path.commonpath(outs))
    write_report(gathered, folder)
    log.info("\nThe whole sweep is in %s", folder / PAGE)


def _one_line(error: Exception) -> str:
    message = str(error).split("Config search path")[0]
    if message.startswith("Could not override"):  # Hydra's advice, to add a +, would not help
        message = (
            message.splitlines()[0].replace("Could not override", "no such setting:").rstrip(".")
        )
    return " ".join(message.split())
