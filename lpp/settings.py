"""Settings are dataclasses that check their types and ranges when they are made."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Annotated, Any, cast, dataclass_transform

import platformdirs
import pydantic

Count = Annotated[int, pydantic.Field(gt=0)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field,))
def settings[T](cls: type[T]) -> type[T]:
    """Make `cls` a validated dataclass that refuses unknown keys."""
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True, defer_build=True)
    return cast(type[T], pydantic.dataclasses.dataclass(cls, config=config, kw_only=True))


def plain(value: Any) -> Any:
    """`value` as JSON data; settings objects are named by their class."""
    if dataclasses.is_dataclass(value):
        fields = {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
        for name in getattr(value, "unnamed_if_none", ()):
            if fields[name] is None:
                del fields[name]
        return {"type": type(value).__name__, **fields}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def digest(*values: Any) -> str:
    """A name for `values` that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(plain(values), sort_keys=True).encode()).hexdigest()[:24]


def cache_dir() -> Path:
    return Path(os.environ.get("LPP_CACHE_DIR") or platformdirs.user_cache_dir("lpp")).expanduser()
