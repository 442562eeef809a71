"""`train_predictor.py`: stages 1 and 2, and a first score on held-out prompts."""

import logging

from lpp.atomic import copy_folder
from lpp.errors import UserError
from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.perception import Perception
from lpp.experiments.run import SHIPPED_PREDICTORS, Run
from lpp.perception.constant import Constant
from lpp.perception.saved import MANIFEST
from lpp.settings import settings

log = logging.getLogger(__name__)


@settings
class Training(Experiment):
    def run(self, run: Run) -> None:
        predictor, target = run.config.predictor, run.out / "predictor"
        if target.exists() and not (target / MANIFEST).is_file():
            raise UserError(f"{target} exists and is not a predictor; choose another out=")
        source = run.predictor_folder(predictor)
        if source.is_relative_to(SHIPPED_PREDICTORS):
            log.info("This predictor ships with lpp; use_shipped=false samples and trains it anew")
        copy_folder(source, target)
        Perception(predictors={predictor.name: predictor, "constant": Constant()}).run(run)
        log.info("The predictor is in %s", target)


@settings
class Shipping(Training):
    """Remakes the lengths and predictors that ship in the package."""

    predictors: dict[str, AnyPredictor]

    def run(self, run: Run) -> None:
        run.sampler.ship(run.train_queries + run.eval_queries())
        for name, predictor in self.predictors.items():
            copy_folder(run.predictor_folder(predictor), SHIPPED_PREDICTORS / name)
        Perception(predictors=self.predictors).run(run)
