"""How a core's requests get their forecasts."""

from lpp.engine.backends import Backend
from lpp.scheduling import Request


class Forecaster:
    """This one gives none. `lpp.perception.forecasters` has those that ask a predictor."""

    seconds = 0.0  # spent so far

    def watching(self, backend: Backend) -> Backend:
        """The backend for the core to run on, which may be one around `backend`."""
        return backend

    def annotate(self, requests: list[Request]) -> None:
        """Give new arrivals their forecasts, before they are queued."""
