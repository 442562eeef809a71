"""OpenAI's answers and errors, as lpp's own engine gives them over HTTP and in batch files."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lpp.outputs import Output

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


class Reply(NamedTuple):
    """What all the parts of one answer have in common."""

    is_chat: bool
    id: str
    model: str
    created: int

    def whole(self, outputs: Sequence["Output"]) -> Json:
        choices = [
            {"index": i}
            | (
                {"message": {"role": "assistant", "content": o.text}}
                if self.is_chat
                else {"text": o.text}
            )
            | {"finish_reason": o.finish_reason}
            for i, o in enumerate(outputs)
        ]
        return self._envelope("chat.completion", choices) | {"usage": usage(outputs)}

    def chunk(self, index: int, text: str, reason: str | None, first: bool) -> bytes:
        delta = {"role": "assistant", "content": text} if first else {"content": text}
        choice = {"index": index, **({"delta": delta} if self.is_chat else {"text": text})}
        return event(self._envelope("chat.completion.chunk", [choice | {"finish_reason": reason}]))

    def usage_chunk(self, outputs: Sequence["Output"]) -> bytes:
        return event(self._envelope("chat.completion.chunk", []) | {"usage": usage(outputs)})

    def _envelope(self, chat_object: str, choices: list[Any]) -> Json:
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.id}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }


def usage(outputs: Sequence["Output"]) -> Json:
    read, written = sum(o.prompt_tokens for o in outputs), sum(len(o.token_ids) for o in outputs)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(o.cached_tokens for o in outputs)},
    }


def event(data: Any) -> bytes:
    return b"data: %s\n\n" % json.dumps(data, separators=(",", ":")).encode()


def batch_result(custom_id: Any, model: str, output: "Output") -> Json:
    """Ids come from the row's place, and there is no time, so a resumed job gives the same line."""
    body = error = None
    if output.error:
        error = {"code": "invalid_request", "message": output.error}
    else:
        body = Reply(True, str(output.index), model, 0).whole([output])
        del body["usage"]["prompt_tokens_details"]  # it depends on what ran before
    status = 400 if error else 200
    return {
        "id": f"lpp-{output.index}",
        "custom_id": custom_id,
        "response": {"status_code": status, "request_id": f"lpp-{output.index}", "body": body},
        "error": error,
    }
