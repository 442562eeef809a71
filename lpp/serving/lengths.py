"""The server's forecasts: from what it learns as it serves, or from a trained predictor."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from lpp.data.records import Messages
from lpp.errors import UserError
from lpp.perception.learner import Learner, Scorecard
from lpp.perception.length_model import FILE, LengthModel
from lpp.scheduling import Forecast
from lpp.serving.call import NO_LIMIT, Call, settings_of, with_settings

log = logging.getLogger(__name__)

_SAVE_EVERY_S = 60
_AFTER_DISPATCH_S = 0.003  # the next request goes to the freed slot before this answer is learned


class Lengths:
    """A trained predictor's forecasts. It runs on a thread, since it may take a model's pass."""

    learned = 0

    def __init__(self, predict: Callable[[Messages], Forecast], on_arrival: bool = True) -> None:
        """Without `on_arrival`, our engine makes the forecasts for its own queue."""
        self.scorecard = Scorecard()
        self._predict, self._on_arrival, self._thread = predict, on_arrival, ThreadPoolExecutor(1)

    async def forecast(self, call: Call, queued: bool = True) -> Forecast | None:
        if queued and not self._on_arrival:
            return None
        try:
            return await asyncio.wrap_future(self._thread.submit(self._predict, call.chat))
        except Exception as error:  # the request is answered all the same
            log.warning("The predictor failed on a prompt, with %s", type(error).__name__)
            return Forecast.point(None, NO_LIMIT)

    def began(self, call: Call) -> None:
        pass

    def ended(self, call: Call) -> None:
        if call.forecast and _teaches(call):
            self.scorecard.add(call.forecast, call.length, call.finish_reason != "stop")

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class LearnedLengths(Lengths):
    """state: a folder to keep the model in. What is there already goes before a `head_start`."""

    def __init__(self, head_start: LengthModel | None, state: Path | None) -> None:
        self.scorecard, self._file = Scorecard(), state and state / FILE
        self._saving: asyncio.TimerHandle | None = None
        self._learning = False
        kept = self._open(state) if state else None
        if kept and head_start:
            log.info("Going on from the state in %s, and not from --predictor", state)
        self._learner = Learner(kept or head_start)

    @property
    def learned(self) -> int:  # type: ignore[override]
        return self._learner.model.seen

    async def forecast(self, call: Call, queued: bool = True) -> Forecast:
        chat = with_settings(call.chat, settings_of(call.body))
        return self._learner.forecast(chat, call.id if queued else None)

    def began(self, call: Call) -> None:
        self._learner.began(call.id)

    def ended(self, call: Call) -> None:
        super().ended(call)
        length = call.length if _teaches(call) else 0
        self._learner.ended(call.id, length, call.finish_reason != "stop")
        if not self._learning:
            self._learning = True
            asyncio.get_running_loop().call_later(_AFTER_DISPATCH_S, self._learn)

    def close(self) -> None:
        while self._learner.learn_one():
            pass
        self._save()
        if self._file:
            self._lock.release()

    def _learn(self) -> None:
        """One answer at a time, so that a backlog holds up no request."""
        loop = asyncio.get_running_loop()
        self._learning = self._learner.learn_one()
        if self._learning:
            loop.call_soon(self._learn)
            self._saving = self._saving or loop.call_later(_SAVE_EVERY_S, self._save)

    def _open(self, state: Path) -> LengthModel | None:
        try:
            state.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = FileLock(state / "lock", thread_local=False)
            self._lock.acquire(timeout=0)
            return LengthModel.load(state / FILE) if (state / FILE).exists() else None
        except Timeout:
            raise UserError(f"another lpp serve keeps its state in {state}") from None
        except OSError as error:
            raise UserError(f"cannot keep the state in {state}: {error}") from error
        except (SafetensorError, KeyError, ValueError) as error:
            cause = error if isinstance(error, UserError) else f"{state / FILE} is damaged"
            raise UserError(f"{cause}; move it away to start afresh") from error

    def _save(self) -> None:
        self._saving = None
        try:
            if self._file:
                self._learner.model.save(self._file)
        except (OSError, SafetensorError) as error:
            log.warning("Cannot save %s: %s", self._file, error)


def _teaches(call: Call) -> bool:
    return call.length > 0 and call.finish_reason != "error" and call.choices == 1
