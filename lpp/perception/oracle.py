"""The upper bound: the one predictor that may read recorded lengths."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from lpp.data.records import Prompt, Query
from lpp.errors import UserError
from lpp.perception.predictor import Predictor
from lpp.scheduling import Forecast
from lpp.settings import digest, settings


@settings
class Oracle(Predictor):
    """With the target `exact`, it knows the length of the very response that will be generated."""

    learns: ClassVar[bool] = False
    reads_with_model: ClassVar[bool] = False

    target: Literal["exact", "max", "mean"] = "exact"  # type: ignore[assignment]

    def reveal(self, queries: Sequence[Query], exact: Sequence[int]) -> None:
        self._known = {
            digest(query.prompt): length if self.target == "exact" else self.label(query)
            for query, length in zip(queries, exact, strict=True)
        }

    def warm_up(self) -> None:
        pass

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        if not hasattr(self, "_known"):
            raise UserError("the oracle knows only the recorded lengths of an experiment")
        return [
            self._forecast(min(self.limit, round(self._known.get(digest(p), self.limit))))
            for p in prompts
        ]

    def _forecast(self, length: int) -> Forecast:
        return Forecast.exact(length) if self.target == "exact" else Forecast(length)
