"""A request's own settings, or a row's, over the defaults."""

from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from lpp.data.json_text import dumps
from lpp.data.shapes import LIMITS
from lpp.errors import UserError, describe
from lpp.scheduling import SamplingParams

_SAMPLING = ("temperature", "top_p", "top_k", "seed", "stop", "ignore_eos")
_READ = (*_SAMPLING, *LIMITS, "chat_template_kwargs")
_NO_EFFECT: tuple[str, ...] = ("model", "user", "metadata", "store", "stream", "service_tier")
_NO_EFFECT += ("stream_options", "prompt_cache_key", "safety_identifier", "parallel_tool_calls")
# Settings that lpp lacks are accepted only at the value that switches them off.
_OFF = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "add_generation_prompt": True,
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
_HOTTEST = 2  # OpenAI's own bound; a column above it is likely about the weather


class Own(NamedTuple):
    params: SamplingParams
    template_args: dict[str, Any]
    draws: int | None  # with a seed of its own, it draws as a lone prompt does, wherever it stands


def own_settings(given: dict[str, Any], defaults: SamplingParams, is_request: bool) -> Own:
    if not given:
        return Own(defaults, {}, None)
    for key, value in given.items():
        if key not in _READ and key not in _NO_EFFECT and value != _OFF.get(key):
            raise UserError(f"the setting {key}: {dumps(value):.60} is not supported")
    if not isinstance(template_args := given.get("chat_template_kwargs", {}), dict):
        raise UserError("chat_template_kwargs must be an object")
    sampling = {key: given[key] for key in _SAMPLING if key in given}
    if limits := [given[key] for key in LIMITS if key in given]:
        sampling["max_tokens"] = limits[-1]
    hint = "" if is_request else "; if that column is no setting, rename it"
    try:
        params = replace(defaults, **sampling)
    except ValidationError as error:
        raise UserError(describe(error) + hint) from None
    if not is_request and "temperature" in given and params.temperature > _HOTTEST:
        raise UserError(f"temperature: {params.temperature:g} is above {_HOTTEST}{hint}")
    return Own(params, template_args, 0 if "seed" in given else None)
