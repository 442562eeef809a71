"""Reads an upstream's answer as it passes: its length, and whether and how it ended."""

import json
import re
from contextlib import suppress
from typing import Any

from lpp.serving.call import Call
from lpp.serving.protocol import event

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("abort", "content_filter", "refusal", "pause_turn"), "abort"),
    "error": "error",
}  # any other is a stop
_JOINED = ("content", "text", "reasoning", "reasoning_content", "refusal", "arguments")


class Events:
    """Splits a stream into whole events. They stay bytes, so no character is ever cut in two."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def add(self, data: bytes) -> list[bytes]:
        start, searched, whole = 0, max(0, len(self.rest) - 3), []
        self.rest += data
        for end in _EVENT_END.finditer(self.rest, searched):
            whole.append(bytes(self.rest[start : end.end()]))
            start = end.end()
        del self.rest[:start]
        return whole


class Tally:
    """Notes on a call what its answer shows. Whatever it cannot read, it passes over.

    hide_usage: lpp asked for the usage, and the client did not.
    """

    def __init__(self, call: Call, hide_usage: bool = False) -> None:
        self._call, self._hide_usage = call, hide_usage
        self.ended = self.has_reason = False
        self.response_id: str | None = None
        self.chunk: dict[str, Any] | None = None  # the latest event's

    def event(self, raw: bytes) -> bytes:
        """What the client is to get of this event."""
        lines = [line for line in raw.splitlines() if line.startswith((b"data:", b"error:"))]
        data, self.chunk = b"\n".join(line.partition(b":")[2] for line in lines), None
        if data.strip() == b"[DONE]":
            self.end()
        elif chunk := self.document(data):
            self.chunk = chunk
            if lines[0].startswith(b"error:"):  # an older llama-server's
                self.chunk, self._call.finish_reason, self.ended = {"error": chunk}, "error", True
            elif self._hide_usage and "usage" in chunk and not chunk.get("error"):
                if not chunk.get("choices") and chunk["usage"]:
                    return b""
                if chunk["usage"] is None:
                    return event({key: value for key, value in chunk.items() if key != "usage"})
        return raw

    def document(self, data: bytes) -> dict[str, Any] | None:
        """An event's JSON, or a whole answer's."""
        with suppress(ValueError, RecursionError):
            if isinstance(chunk := json.loads(data), dict):
                with suppress(AttributeError, LookupError, TypeError):
                    self._read(chunk)
                return chunk
        return None

    def end(self) -> None:
        self.ended = True
        if self._call.finish_reason == "abort" and not self.has_reason:
            self._call.finish_reason = "stop"

    def _read(self, chunk: dict[str, Any]) -> None:
        call, kind = self._call, chunk.get("type")
        if chunk.get("error") or kind in ("error", "response.failed"):
            call.finish_reason, self.ended = "error", True
        # Each protocol keeps these in a place of its own.
        inner = chunk.get("response") or chunk.get("message") or chunk
        choice = (chunk.get("choices") or [chunk])[0]
        if inner.get("object") == "response":
            self.response_id = inner.get("id")
        delta = choice.get("delta")
        stopped = delta.get("stop_reason") if isinstance(delta, dict) else None
        reason = choice.get("finish_reason") or inner.get("stop_reason") or stopped
        if reason or inner.get("status") == "incomplete":
            self.has_reason = True
            call.finish_reason = _REASONS.get(reason or "length", "stop")
        elif choice.get("text") or _has_content(delta):
            call.length += 1  # about a token, until the server gives the count
        usage = inner.get("usage") or {}
        counts = (
            usage.get("completion_tokens"),
            usage.get("output_tokens"),
            chunk.get("timings", {}).get("predicted_n"),
        )
        call.length = next((n for n in counts if type(n) is int and 0 < n < 1 << 30), call.length)
        if type(read := usage.get("prompt_tokens") or usage.get("input_tokens")) is int:
            call.prompt_tokens = read
        if kind in _LAST_EVENTS:
            self.end()


def _has_content(delta: Any) -> bool:
    return (
        any(v for k, v in delta.items() if k != "role") if isinstance(delta, dict) else bool(delta)
    )


def joined(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    """The whole answer that llama-server would have given in place of this stream of one choice."""
    whole: dict[str, Any] = {}
    for chunk in chunks:
        _merge(whole, chunk)
    whole["object"] = str(whole.get("object")).removesuffix(".chunk")
    for choice in whole.get("choices", ()):
        if "delta" in choice:
            message = choice["message"] = choice.pop("delta")
            message["content"] = message.get("content") or ""
            for call in message.get("tool_calls", ()):
                call.pop("index", None)
    return whole


def _merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for key, value in part.items():
        if key in ("choices", "tool_calls") and isinstance(value, list):
            known = whole.setdefault(key, [])
            for item in value:
                if not (same := [old for old in known if old.get("index") == item.get("index")]):
                    known += (same := [{}])
                _merge(same[0], item)
        elif isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _merge(whole[key], value)
        elif key in _JOINED and isinstance(value, str):
            whole[key] = (whole.get(key) or "") + value
        elif value is not None or key not in whole:
            whole[key] = value
