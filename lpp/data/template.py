"""`--template`: a prompt with a row's cells filled in."""

import re
from collections.abc import Mapping
from typing import Any

from lpp.data.chats import as_text, folded
from lpp.data.json_text import dumps
from lpp.errors import UserError

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
DOUBLE = "write {{ and }} for braces that are mere text"


class Template:
    """All that is between braces is a column's name, so nothing is ever evaluated."""

    def __init__(self, text: str) -> None:
        self._parts = [""]  # text and names in turn
        for i, piece in enumerate(_BRACES.split(text)):
            if i % 2 == 0 or piece in ("{{", "}}"):
                self._parts[-1] += piece[0] if i % 2 else piece
            elif name := folded(piece[1:-1]):
                self._parts += [name, ""]
            else:
                raise UserError(f"--template: {piece} names no column; {DOUBLE}")
        self.columns = tuple(dict.fromkeys(self._parts[1::2]))
        if not self.columns:
            raise UserError("--template must name a column in braces, as in 'Describe {product}'")

    def fill(self, values: Mapping[str, Any]) -> list[str]:
        """The template's own text and the cells' in turn. `values` has folded names."""
        if missing := [name for name in self.columns if values.get(name) is None]:
            raise UserError(f"the row has no {missing[0]}, which the template needs")
        parts = [_cell(values[part]) if i % 2 else part for i, part in enumerate(self._parts)]
        if not "".join(parts[1::2]).strip():
            raise UserError("every cell that the template needs is empty")
        return parts


def _cell(value: Any) -> str:
    return dumps(value) if isinstance(value, list | dict) else as_text(value)
