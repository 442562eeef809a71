"""OpenAI's routes, errors and events."""

import json
from typing import Any

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
DONE = b"data: [DONE]\n\n"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Its message goes to the client, and never to a log."""

    def __init__(self, status: int, code: str, message: str, retry_after_s: int = 0) -> None:
        self.status, self.code, self.retry_after_s = status, code, retry_after_s
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def event(self, route: str) -> bytes:
        """For a stream that has begun. The two newer protocols name their events."""
        if route in (CHAT, COMPLETIONS):
            return event(self.body)
        return b"event: error\n" + event(self.body["error"] | {"type": "error"} | self.body)


def event(data: Any) -> bytes:
    return b"data: %s\n\n" % json.dumps(data, separators=(",", ":")).encode()
