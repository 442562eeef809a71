"""OpenAI's batch format, as vLLM's batch runner reads and writes it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from lpp.data.json_text import dumps
from lpp.errors import UserError, describe
from lpp.scheduling import SamplingParams

if TYPE_CHECKING:
    from lpp.llm import Output

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "ignore_eos")
_READ = (*_SAMPLING, "max_completion_tokens", "messages", "chat_template_kwargs")
_NO_EFFECT = ("model", "user", "metadata", "store", "stream", "service_tier")
# Settings that lpp lacks are accepted only at the value that switches them off.
_OFF = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}


def request_settings(
    body: dict[str, Any], defaults: SamplingParams
) -> tuple[SamplingParams, dict[str, Any]]:
    """The request's own sampling settings over the command's, and its template arguments."""
    given = {key: value for key, value in body.items() if value is not None}
    for key, value in given.items():
        if key not in _READ and key not in _NO_EFFECT and value != _OFF.get(key):
            raise UserError(f"the setting {key}: {dumps(value):.60} is not supported")
    if "max_completion_tokens" in given:
        given["max_tokens"] = given["max_completion_tokens"]
    if not isinstance(template_args := given.get("chat_template_kwargs", {}), dict):
        raise UserError("chat_template_kwargs must be an object")
    try:
        params = replace(defaults, **{key: given[key] for key in _SAMPLING if key in given})
    except ValidationError as error:
        raise UserError(describe(error)) from None
    return params, template_args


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
