"""A run's results as files: each table in three formats, each figure in two, and one page."""

import base64
import re
from dataclasses import replace
from pathlib import Path

import jinja2

from lpp.reporting import formats
from lpp.reporting.results import Results

PAGE = "report.html"
_WRITERS = {"md": formats.markdown, "csv": formats.comma_separated, "tex": formats.latex}


def write_report(results: Results, folder: Path) -> None:
    """Everything is drawn before anything is written."""
    tables = [replace(t, name=re.sub(r"[^A-Za-z0-9-]", "_", t.name)) for t in results.tables]
    files = {
        f"tables/{table.name}.{suffix}": write(table).encode()
        for table in tables
        for suffix, write in _WRITERS.items()
    }
    files["tables.tex"] = formats.latex_document(tables).encode()
    pictures = []
    for chart in results.figures:
        from lpp.reporting.figures import draw  # matplotlib is slow to import

        files |= draw(chart)
        pictures.append((chart, base64.b64encode(files[f"{chart.name}.png"]).decode()))
    template = Path(__file__).with_name(f"{PAGE}.jinja").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    files[PAGE] = page.render(results=results, tables=tables, pictures=pictures).encode()

    (folder / "tables").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
