"""OpenAI's batch results, as vLLM's batch runner writes them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lpp.llm import Output


def response(custom_id: Any, model: str, output: "Output") -> dict[str, Any]:
    """Ids come from the row's place, and there is no time, so a resumed job gives the same line."""
    body = error = None
    if output.error:
        error = {"code": "invalid_request", "message": output.error}
    else:
        message = {"role": "assistant", "content": output.text}
        body = {
            "id": f"chatcmpl-{output.index}",
            "object": "chat.completion",
            "created": 0,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": output.finish_reason}],
            "usage": {
                "prompt_tokens": output.prompt_tokens,
                "completion_tokens": len(output.token_ids),
                "total_tokens": output.prompt_tokens + len(output.token_ids),
            },
        }
    status = 400 if error else 200
    return {
        "id": f"lpp-{output.index}",
        "custom_id": custom_id,
        "response": {"status_code": status, "request_id": f"lpp-{output.index}", "body": body},
        "error": error,
    }
