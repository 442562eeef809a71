"""`train_predictor.py`: stages 1 and 2, and a first score on held-out prompts."""

import logging

from lpp.errors import UserError
from lpp.experiments.config import AnyPredictor
from lpp.experiments.experiment import Timed
from lpp.experiments.perception.scores import Perception, plan_scores
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.stages.predictors import SHIPPED
from lpp.perception import Predictor
from lpp.perception.constant import Constant
from lpp.perception.saved import MANIFEST, copy_predictor
from lpp.settings import settings

log = logging.getLogger(__name__)


@settings
class Training(Timed):
    def plan(self, plan: Plan) -> None:
        target = plan.run.out / "predictor"
        if target.exists() and not (target / MANIFEST).is_file():
            raise UserError(f"{target} exists and is not a predictor; choose another out=")
        if folder := plan.config.predictor.saved:
            raise UserError(f"{folder} is trained already; eval_perception.py scores it")
        plan_scores(plan, self._scored(plan.run))

    def run(self, run: Run) -> None:
        predictor, target = run.config.predictor, run.out / "predictor"
        copy_predictor(run.predictors.folder(predictor), target, predictor)
        Perception(predictors=self._scored(run), repeats=self.repeats).run(run)
        log.info("The predictor is in %s", target)

    def _scored(self, run: Run) -> dict[str, Predictor]:
        own = {run.config.predictor.name: run.config.predictor}
        return own | {"constant": own.get("constant", Constant())}


@settings
class Shipping(Training):
    """Remakes the lengths and predictors that ship in the package."""

    predictors: dict[str, AnyPredictor]

    def plan(self, plan: Plan) -> None:
        Perception(predictors=self.predictors).plan(plan)

    def run(self, run: Run) -> None:
        run.sampler.ship(run.train_queries + run.data.eval)
        for name, predictor in self.predictors.items():
            copy_predictor(run.predictors.folder(predictor), SHIPPED / name, predictor)
        Perception(predictors=self.predictors, repeats=self.repeats).run(run)
