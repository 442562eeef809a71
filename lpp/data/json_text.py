"""JSON that comes out as it went in."""

import base64
import json
import math
from decimal import Decimal
from typing import Any


class Number(float):
    """A float that remembers its spelling, so that `1.10` and long decimals survive."""

    def __init__(self, text: str) -> None:
        self.text = text


DECODER = json.JSONDecoder(parse_float=Number, parse_constant=Number)
_encode = json.JSONEncoder(ensure_ascii=False).encode


def dumps(value: Any) -> str:
    """One line of JSON. Parquet's values that JSON has no type for become text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_encode(k)}: {dumps(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dumps, value)) + "]"
    if isinstance(value, Number):
        return value.text
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):
        return _encode(base64.b64encode(value).decode())
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return _encode(value)
    return _encode(str(value))


def deeper_than(value: Any, limit: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(deeper_than(item, limit - 1) for item in items)
