"""`--log`: a line for each generation, which `lpp replay` and `lpp train-predictor` read."""

import json
import logging
import os
import time
from pathlib import Path

from lpp.errors import UserError
from lpp.serving.call import NO_LIMIT, Call, limit_of, settings_of

log = logging.getLogger(__name__)

FORMAT = 1


class TrafficLog:
    def __init__(self, path: Path) -> None:
        if path.suffix not in (".jsonl", ".ndjson"):
            raise UserError(f"--log writes JSON Lines, so {path} should end in .jsonl")
        try:
            self._file = open(path, "a+b", 0, opener=lambda p, flags: os.open(p, flags, 0o600))  # noqa: SIM115
            if self._file.seek(0, os.SEEK_END):
                self._continue(path)
            path.chmod(0o600)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from error
        self._epoch, self._failing = time.time() - time.monotonic(), False

    def write(self, call: Call, now: float) -> None:
        times = {"timestamp": call.arrived, "dispatch_time": call.dispatched, "finish_time": now}
        row = {
            "lpp_log": FORMAT,
            **{key: at and round(self._epoch + at, 4) for key, at in times.items()},
            "upstream": call.upstream,
            "finish_reason": call.finish_reason,
            "prompt_tokens": call.prompt_tokens,
            "completion_tokens": call.length,
            "max_tokens": None if (limit := limit_of(call.body)) == NO_LIMIT else limit,
            "request_settings": settings_of(call.body),
            "messages": call.chat,
        }
        line, end = json.dumps(row).encode() + b"\n", self._file.seek(0, os.SEEK_END)
        try:
            if self._file.write(line) != len(line):
                self._file.truncate(end)
                raise OSError("the disk is full")
            self._failing = False
        except OSError as error:  # the clients are served all the same
            if not self._failing:
                log.warning("Cannot write to the log, so requests are missing from it: %s", error)
            self._failing = True

    def close(self) -> None:
        self._file.close()

    def _continue(self, path: Path) -> None:
        self._file.seek(0)
        if not self._file.read(10).startswith(b'{"lpp_log"'):
            raise UserError(f"{path} is not a log that lpp wrote; choose another name")
