"""Teaches a length model from traffic, and keeps score of its forecasts."""

from collections import OrderedDict, deque
from math import nan
from typing import NamedTuple

import numpy as np

from lpp.data.records import Messages
from lpp.perception.features import Features, features
from lpp.perception.length_model import LengthModel
from lpp.scheduling import Forecast

_MOST_HELD = 2048  # finished answers that wait to be learned
_SCORED = 500  # the latest answers


class _Lesson(NamedTuple):
    row: Features
    length: int
    cut: bool


class Learner:
    """Answers are learned in the order in which they began. Taken as they end, short ones would
    come first and seem commoner than they are."""

    def __init__(self, model: LengthModel | None = None) -> None:
        self.model = model or LengthModel()
        self._rows: dict[int, Features] = {}  # of the requests that have yet to end
        self._begun = OrderedDict[int, _Lesson | None]()

    def forecast(self, chat: Messages, id: int | None = None) -> Forecast:
        """With an `id`, the request's end must be reported."""
        row = features(chat)
        if id is not None:
            self._rows[id] = row
        return self.model.forecast(row)

    def began(self, id: int) -> None:
        self._begun[id] = None

    def ended(self, id: int, length: int, cut: bool) -> None:
        """An answer that was `cut` or abandoned gives only a lower bound. One of 0 gives none."""
        row = self._rows.pop(id, None)
        if row and length and id in self._begun:
            self._begun[id] = _Lesson(row, length, cut)
        else:
            self._begun.pop(id, None)
        # Answers come faster than they are learned, or an early one goes on and on.
        while len(self._begun) > _MOST_HELD + len(self._rows):
            self._begun.popitem(last=False)

    def learn_one(self) -> bool:
        """Whether there was an answer whose turn had come."""
        if lesson := next(iter(self._begun.values()), None):
            self._begun.popitem(last=False)
            self.model.learn(*lesson)
        return bool(lesson)


class Scorecard:
    """How well the latest forecasts did."""

    def __init__(self, size: int | None = _SCORED) -> None:
        self._latest = deque[tuple[float, float, int, bool]](maxlen=size)

    def add(self, forecast: Forecast, length: int, cut: bool) -> None:
        self._latest.append((forecast.quantile(0.5), forecast.quantile(0.9), length, cut))

    def kendall_tau(self) -> float:
        """Over the pairs whose order is known: the shorter answer was not cut."""
        if not self._latest:
            return nan
        median, _, length, cut = np.array(self._latest).T
        known = (length[:, None] < length) & (cut == 0)[:, None]
        return float(np.sign(median - median[:, None])[known].mean()) if known.any() else nan

    def coverage(self) -> float:
        """The share within the 0.9 quantile. One that was cut below it could be on either side."""
        known = [
            length <= high for _, high, length, cut in self._latest if not cut or length > high
        ]
        return sum(known) / len(known) if known else nan
