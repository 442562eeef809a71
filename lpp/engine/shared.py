"""One core for many threads, whose requests are batched together."""

import atexit
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from lpp.engine.core import Delta, Steppable
from lpp.engine.job import STALL_S, idle_clock
from lpp.errors import UserError
from lpp.model.threads import release_threads
from lpp.scheduling import Request

# Is given its requests' deltas after each step, or the error that has ended them all.
Listener = Callable[[list[Delta] | Exception], None]


class Clearable(Steppable, Protocol):
    now: Callable[[], float]

    def clear(self) -> None: ...


class SharedCore:
    """Any thread may call it. A background thread steps the core while it has work.

    A lone `Channel` steps the core itself instead, so that a batch job's steps are the same in
    every run. The background thread takes over if its caller stays away.
    """

    def __init__(self, core: Clearable) -> None:
        self._core = core
        self._state = threading.Condition()  # guards the rest, and is never held for long
        self._stepping = threading.Lock()
        # Without this, the stepping thread would take its lock straight back from `paused`.
        self._turnstile = threading.Lock()
        self._calls: list[Callable[[], None]] = []  # for the core, before its next step
        self._listeners: dict[int, Listener] = {}
        self._thread: threading.Thread | None = None
        self._in_background = self._closed = False
        self._attended = 0.0  # on `idle_clock`, when there was last a step or no work

    def add(
        self, request: Request, length: int | None, listener: Listener, attended: bool = False
    ) -> None:
        """`attended`: the caller will call `step_for`."""
        with self._state:
            if self._closed:
                raise UserError("this engine is closed")
            request.arrival_time = self._core.now()
            self._attended = self._attended if self._listeners else idle_clock()
            if not attended or next(iter(self._listeners.values()), listener) != listener:
                self._hand_over()
            self._listeners[request.id] = listener
            self._calls.append(partial(self._core.add, request, length))
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="lpp-core", daemon=True)
                self._thread.start()
                atexit.register(self.close)  # a thread that computes as Python exits would crash it

    def abort(self, id: int) -> None:
        with self._state:
            if id in self._listeners:
                self._calls.append(partial(self._core.abort, id))
                self._hand_over()

    def step_for(self, inbox: SimpleQueue[list[Delta] | Exception]) -> None:
        """Step until `inbox` has something, unless the background thread is stepping."""
        while inbox.empty() and not self._in_background:
            self._step()
        if self._in_background or not self._listeners:
            release_threads()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Between two steps."""
        with self._turnstile, self._stepping:
            yield
            release_threads()

    def close(self) -> None:
        """Wait for the present step, and end whatever is unanswered with an error."""
        with self.paused():
            self._fail(UserError("this engine is closed"), for_good=True)
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _hand_over(self) -> None:
        if not self._in_background:
            self._in_background = True
            self._state.notify()

    def _serve(self) -> None:
        while self._await_turn():
            with suppress(Exception):  # the listeners have it
                self._step()

    def _await_turn(self) -> bool:
        with self._state:
            while self._listeners and not self._in_background:
                self._state.wait(STALL_S)
                if idle_clock() - self._attended > STALL_S and not self._stepping.locked():
                    self._in_background = True
            if not self._listeners:
                self._thread, self._in_background = None, False
                atexit.unregister(self.close)
            return bool(self._listeners)

    def _step(self) -> None:
        with self._turnstile:
            pass
        with self._stepping:
            try:
                with self._state:
                    calls, self._calls = self._calls, []
                for call in calls:
                    call()
                self._deliver(self._core.step() if self._listeners else [])
            except BaseException as error:
                lost = UserError(f"the engine was interrupted by {type(error).__name__}")
                self._fail(error if isinstance(error, Exception) else lost)
                raise

    def _deliver(self, deltas: list[Delta]) -> None:
        own: dict[Listener, list[Delta]] = defaultdict(list)
        with self._state:
            for delta in deltas:
                own[self._listeners[delta.id]].append(delta)
                if delta.finish_reason:
                    del self._listeners[delta.id]
            self._attended = idle_clock()
            if not self._listeners:
                self._state.notify()
        for listener, theirs in own.items():
            listener(theirs)

    def _fail(self, error: Exception, for_good: bool = False) -> None:
        with self._state:
            listeners, self._listeners, self._calls = set(self._listeners.values()), {}, []
            self._closed |= for_good
            self._state.notify()
        for listener in listeners:
            listener(error)
        self._core.clear()


class Channel:
    """One caller's view of a shared core: `step` gives the deltas of its own requests alone."""

    def __init__(self, shared: SharedCore, attended: bool = True) -> None:
        self._shared, self._attended, self._unanswered = shared, attended, 0
        self._inbox = SimpleQueue[list[Delta] | Exception]()
        self._listener = self._inbox.put

    def add(self, request: Request, length: int | None = None) -> None:
        self._shared.add(request, length, self._listener, self._attended)
        self._unanswered += 1

    def abort(self, id: int) -> None:
        self._shared.abort(id)

    def step(self, timeout: float | None = None) -> list[Delta]:
        """Wait for deltas, and return all that there are. After `timeout` there may be none."""
        if not self._unanswered:
            return []
        if self._attended:
            self._shared.step_for(self._inbox)
        deltas: list[Delta] = []
        with suppress(Empty):
            while not deltas or not self._inbox.empty():
                if isinstance(news := self._inbox.get(timeout=timeout), Exception):
                    self._inbox.put(news)  # for any later call
                    if deltas:
                        break
                    raise news
                deltas += news
        self._unanswered -= sum(delta.finish_reason is not None for delta in deltas)
        return deltas
