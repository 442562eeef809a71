"""What the three scripts run: compose a config with Hydra, check it, and run its experiment."""

import logging
import os
import sys
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lpp.errors import UserError
from lpp.experiments.comparison import Comparison
from lpp.experiments.config import Config, Experiment, check
from lpp.experiments.perception import Perception
from lpp.experiments.run import Run
from lpp.experiments.training import Training
from lpp.garbage import whole_process
from lpp.reporting.console import show
from lpp.reporting.gather import gather
from lpp.reporting.report import PAGE, write_report
from lpp.reporting.results import FILE, Results
from lpp.reporting.tables import Row

# An installed package has `conf` inside it; a checkout has it alongside.
_CHECKOUT = Path(__file__).parents[2] / "conf"
CONF = "pkg://lpp.conf" if (Path(__file__).parents[1] / "conf").is_dir() else str(_CHECKOUT)


@whole_process()
def main(script: str, argv: list[str]) -> None:
    outs: list[Path] = []  # a sweep has several

    def task(composed: DictConfig) -> None:
        outs.append(Path(HydraConfig.get().runtime.output_dir))
        execute(script, composed, outs[-1])

    logging.basicConfig(format="%(message)s")
    logging.getLogger("lpp").setLevel(logging.INFO)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors come here, to be made one line
    sys.argv = [script, *argv]
    try:
        hydra.main(CONF, "config", version_base="1.3")(task)()
    except (UserError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_one_line(error)}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command goes on from what was finished")
    if len(outs) > 1:
        _gather(outs)


def execute(script: str, composed: DictConfig, out: Path) -> list[Row]:
    """Run `script` on a composed config, and return the rows of its `results.json`."""
    raw = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    config = check(raw | {"out": out})
    with Run(config, raw, script) as run:
        _experiment(script, config).run(run)
    return run.results.rows


def _gather(outs: list[Path]) -> None:
    gathered = gather({out.name: Results.read(out / FILE) for out in outs})
    for table in gathered.tables:
        show(table)
    folder = Path(os.path.commonpath(outs))
    write_report(gathered, folder)
    logging.getLogger(__name__).info("\nThe whole sweep is in %s", folder / PAGE)


def _experiment(script: str, config: Config) -> Experiment:
    if script == "train_predictor":
        return config.experiment if isinstance(config.experiment, Training) else Training()
    if script == "eval_perception":
        return config.experiment if isinstance(config.experiment, Perception) else Perception()
    return config.experiment or Comparison()


def _one_line(error: Exception) -> str:
    message = str(error).split("Config search path")[0]
    if message.startswith("Could not override"):  # Hydra's advice, to add a +, would not help
        message = (
            message.splitlines()[0].replace("Could not override", "no such setting:").rstrip(".")
        )
    return " ".join(message.split())
