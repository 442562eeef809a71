"""What the three scripts run: compose a config with Hydra, check it, and run its experiment."""

import logging
import os
import sys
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
from lpp.experiments.config import check
from lpp.experiments.experiment import Experiment
from lpp.experiments.perception.scores import Perception
from lpp.experiments.perception.training import Training
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.scheduling.comparison import Comparison
from lpp.gc_tuning import whole_process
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

    def task(composed: DictConfig) -> None:
        job = HydraConfig.get()
        out = Path(job.runtime.output_dir)
        if job.mode == RunMode.MULTIRUN and not outs:
            _check_sweep(script, out)
        experiment, plan = _planned(script, composed, out)
        unused = overrides.unused(job.overrides.task, composed, plan.reads)
        if job.mode != RunMode.MULTIRUN:
            _refuse(unused)
        elif unused:
            log.info("This run of the sweep does not use %s", ", ".join(unused))
        outs.append(out)
        _carry_out(experiment, plan)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("lpp").setLevel(logging.INFO)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors come here, to be made one line
    try:
        names = [file.stem for file in (_FOLDER / "predictor").glob("*.yaml")]
        sys.argv = [script, *(overrides.for_hydra(argument, names) for argument in argv)]
        hydra.main(CONF, "config")(task)()
        if len(outs) > 1:
            _gather(outs)
    except (UserError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_one_line(error)}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command goes on from what was finished")


def execute(script: str, composed: DictConfig, out: Path) -> list[Row]:
    """Run `script` on a composed config, and return the rows of its `results.json`."""
    return _carry_out(*_planned(script, composed, out))


def _planned(script: str, composed: DictConfig, out: Path) -> tuple[Experiment, Plan]:
    raw = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    default = _DEFAULTS[script]
    target = {"_target_": f"{default.__module__}.{default.__name__}"}
    config = check(raw | {"out": out, "experiment": target | (raw.get("experiment") or {})})
    raw["model"]["quantization"] = config.model.quantization
    experiment, plan = config.experiment, Plan(Run(config, raw, script))
    if experiment and not isinstance(experiment, Experiment):
        raise UserError(f"experiment: {type(experiment).__name__} is no Experiment")
    if not experiment or (script != "bench_schedule" and not isinstance(experiment, default)):
        experiment, plan.reads["experiment"] = default(), False
    experiment.plan(plan)
    return experiment, plan


def _carry_out(experiment: Experiment, plan: Plan) -> list[Row]:
    with plan.run as run:
        preflight.start(plan)
        experiment.run(run)
    return run.results.rows


def _check_sweep(script: str, out: Path) -> None:
    """Plan all its runs before the first, and refuse what none of them would use."""
    unused = []
    for given in overrides.swept():
        composed = hydra.compose("config", given)
        unused.append(overrides.unused(given, composed, _planned(script, composed, out)[1].reads))
    _refuse([key for key in unused[0] if all(key in keys for keys in unused)])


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
