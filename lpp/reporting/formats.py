"""A table as Markdown, CSV or booktabs LaTeX. In each, a name stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from lpp.reporting.tables import Row, Table

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # Bare, these could be an argument of the line break before them.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
)


def markdown(table: Table) -> str:
    columns = table.shown()
    lines = [
        [_markdown(column.full_title) for column in columns],
        ["---:" if table.is_numeric(column) else "---" for column in columns],
        *([_markdown(cell) for cell in cells] for cells in table.cells()),
    ]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines) if columns else ""
    parts = f"**{_markdown(table.title)}**", _markdown(table.caption), grid, _markdown(table.note)
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown(text: str) -> str:
    """An underscore inside a word is no markup."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def comma_separated(table: Table) -> str:
    """Every key of every row, unrounded. An interval is two columns."""
    rows = [_flat(row) for row in (*table.rows, *table.unmeasured)]
    if table.skipped:
        rows = [row | {"skipped": table.skipped} for row in rows or [{}]]
    present = [key for row in rows for key in row]
    keys = dict.fromkeys([*(c.key for c in table.columns if c.key in present), *present])
    text = io.StringIO()
    lines: list[list[Any]] = [list(keys), *([row.get(key) for key in keys] for row in rows)]
    csv.writer(text).writerows([map(no_formula, line) for line in lines])
    return text.getvalue()


def _flat(row: Row) -> Row:
    flat = {}
    for key, value in row.items():
        if isinstance(value, list | tuple):
            flat[f"{key}_low"], flat[f"{key}_high"] = value
        elif value is not None or key.startswith("published_"):
            flat[key] = value
    return flat


def no_formula(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky and not re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", value) else value


def latex(table: Table) -> str:
    """A `table` environment that needs booktabs. With graphicx, it shrinks to fit the line."""
    columns = table.shown()
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex(table.title)}. {_latex(table.caption)}}}",
        rf"\label{{tab:{table.name}}}",
    ]
    if columns:
        sides = "".join("r" if table.is_numeric(column) else "l" for column in columns)
        lines += [
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{sides}}}",
            r"\toprule",
        ]
        if published := sum(column.published for column in columns):
            ours = len(columns) - published
            lines += [
                "& " * ours + rf"\multicolumn{{{published}}}{{c}}{{Published}} \\",
                rf"\cmidrule(l){{{ours + 1}-{len(columns)}}}",
            ]
        lines += [_latex_row([column.title for column in columns]), r"\midrule"]
        lines += [*map(_latex_row, table.cells()), r"\bottomrule", r"\end{tabular}}"]
    if table.note:
        lines.append(rf"\par\smallskip{{\footnotesize {_latex(table.note)}\par}}")
    return "\n".join([*lines, r"\end{table}"]) + "\n"


def latex_document(tables: Sequence[Table]) -> str:
    """All the tables, on pages that are long enough for any of them."""
    rows = max(len(table.rows) + len(table.unmeasured) for table in tables)
    body = "\\clearpage\n".join(map(latex, tables))
    return "\n".join(
        [
            r"\documentclass{article}",
            r"\usepackage[T1]{fontenc}",
            r"\usepackage{lmodern,booktabs,graphicx,geometry}",
            rf"\geometry{{margin=10mm,paperwidth=250mm,paperheight={min(5000, 70 + 4 * rows)}mm}}",
            r"\setlength{\belowcaptionskip}{4pt}",
            r"\pagestyle{empty}",
            # pdfLaTeX stops at a letter that it has no font for, so that one is given by number.
            *(
                rf"\ifdefined\DeclareUnicodeCharacter\ifcsname u8:\detokenize{{{sign}}}\endcsname"
                rf"\else\DeclareUnicodeCharacter{{{ord(sign):04X}}}{{(U+{ord(sign):04X})}}\fi\fi"
                for sign in sorted(set(body))
                if not sign.isascii()
            ),
            r"\begin{document}",
            body + "\\end{document}\n",
        ]
    )


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_latex, cells)) + r" \\"


def _latex(text: str) -> str:
    return re.sub(r"([-',])(?=\1)", r"\1{}", _one_line(text).translate(_LATEX))


def _one_line(text: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text)
