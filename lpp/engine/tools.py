"""The tools that a chat offers, in OpenAI's form, and the grammar that makes the model call one."""

import json
from dataclasses import dataclass, replace
from typing import Any

from lpp.errors import UserError
from lpp.scheduling.sampling import SamplingParams, StructuredOutputsParams

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Tools:
    """With none offered, an answer is still read as a message, for its reasoning."""

    offered: Any = ()
    choice: Any = None  # auto, none, required, or {"type": "function", "function": {"name": ...}}
    parallel: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.offered, list | tuple) or not all(map(_name, self.offered)):
            raise UserError('each of tools must be {"type": "function", "function": {"name": ...}}')
        if self.choice not in (None, "auto", "none") and not self.forced:
            raise UserError("tool_choice must be auto, none, required or one of the tools")
        if not isinstance(self.parallel, bool):
            raise UserError("parallel_tool_calls must be true or false")

    @property
    def forced(self) -> list[dict[str, Any]]:
        """The functions of which one must be called."""
        named = _name(self.choice)
        return [
            t["function"] for t in self.offered if self.choice == "required" or _name(t) == named
        ]

    @property
    def template_args(self) -> dict[str, Any]:
        return {"tools": list(self.offered)} if self.offered else {}

    def constrained(self, params: SamplingParams) -> SamplingParams:
        """A forced call is written as JSON, whatever the model's own form for one."""
        if params.structured_outputs and self.offered and self.choice != "none":
            raise UserError("an answer with a format could call no tool; set tool_choice to none")
        if not self.forced:
            return params
        from lpp.engine.grammar import JSON_STYLE

        calls, rules = [], []
        for i, function in enumerate(self.forced):
            schema = function.get("parameters") or _NO_PARAMETERS
            if not isinstance(schema, dict):
                raise UserError(f"the parameters of {function['name']} must be a JSON schema")
            opening = f'{{"name": {json.dumps(function["name"])}, "arguments": '
            calls.append(f'{json.dumps(opening)} arguments{i} "}}"')
            # Each schema is a root of its own, so that its references hold.
            whole = {"type": "object"} | schema | {"x-guidance": JSON_STYLE}
            rules.append(f"arguments{i}: %json {json.dumps(whole)}")
        grammar = "\n".join([f"start: {' | '.join(calls)}", *rules])
        return replace(params, structured_outputs=StructuredOutputsParams(grammar=grammar))


def _name(tool: Any) -> str | None:
    function = tool.get("function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None
