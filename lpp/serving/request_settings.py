"""A request's own settings, or a row's, over the defaults."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

from lpp.data.json_text import dumps
from lpp.data.shapes import LIMITS
from lpp.engine.tools import Tools
from lpp.errors import UserError
from lpp.scheduling import SamplingParams

_SAMPLING = {field.name for field in fields(SamplingParams)} - {"max_tokens", "logprobs"}
_READ = {*_SAMPLING, *LIMITS, "logprobs", "response_format", "chat_template_kwargs"}
_FOR_CHATS = {"top_logprobs", "tools", "tool_choice", "parallel_tool_calls"}
_NO_EFFECT = {
    "model", "user", "metadata", "store", "stream", "service_tier", "stream_options",
    "prompt_cache_key", "safety_identifier",
}  # fmt: skip
# Settings that lpp lacks are accepted only at the value that switches them off.
_OFF = {"best_of": 1, "echo": False, "suffix": "", "add_generation_prompt": True}
_HOTTEST = 2  # OpenAI's own bound; a column above it is likely about the weather


class Own(NamedTuple):
    params: SamplingParams
    template_args: dict[str, Any]
    draws: int | None  # with a seed of its own, it draws as a lone prompt does, wherever it stands
    tools: Tools | None  # a chat request's


def own_settings(
    given: dict[str, Any], defaults: SamplingParams, is_request: bool, is_chat: bool = True
) -> Own:
    if not (given or is_request):
        return Own(defaults, {}, None, None)
    for key, value in given.items():
        known = key in _READ or key in _NO_EFFECT or (is_chat and key in _FOR_CHATS)
        if not known and value != _OFF.get(key):
            raise UserError(f"the setting {key}: {dumps(value):.60} is not supported")
    if not isinstance(template_args := given.get("chat_template_kwargs", {}), dict):
        raise UserError("chat_template_kwargs must be an object")
    sampling = {key: given[key] for key in _SAMPLING if key in given}
    if limits := [given[key] for key in LIMITS if key in given]:
        sampling["max_tokens"] = limits[-1]
    sampling |= _logprobs(given, is_chat) | _response_format(given)
    hint = "" if is_request else "; if that column is no setting, rename it"
    try:
        params = replace(defaults, **sampling)
    except UserError as error:
        raise UserError(f"{error}{hint}") from None
    if not is_request and "temperature" in given and params.temperature > _HOTTEST:
        raise UserError(f"temperature: {params.temperature:g} is above {_HOTTEST}{hint}")
    tools = Tools(
        given.get("tools", ()), given.get("tool_choice"), given.get("parallel_tool_calls", True)
    )
    draws = 0 if "seed" in given else None
    return Own(params, template_args, draws, tools if is_request and is_chat else None)


def _logprobs(given: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """A text completion's `logprobs` is a count, and a chat's is a switch for `top_logprobs`."""
    wanted, count = given.get("logprobs"), given.get("top_logprobs", 0)
    if is_chat and (wanted not in (None, True, False) or (count and not wanted)):
        raise UserError(
            "in a chat, logprobs is true or false, and top_logprobs needs it to be true"
        )
    if wanted is None:
        return {}
    return {"logprobs": (count if wanted else None) if is_chat or wanted is False else wanted}


def _response_format(given: dict[str, Any]) -> dict[str, Any]:
    if (form := given.get("response_format")) is None:
        return {}
    if "structured_outputs" in given:
        raise UserError("give response_format or structured_outputs, and not both")
    match form:
        case {"type": "text"}:
            return {"structured_outputs": None}
        case {"type": "json_object"}:
            return {"structured_outputs": {"json_object": True}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"structured_outputs": {"json": schema}}
    raise UserError("response_format must be text, json_object, or json_schema with a schema")
