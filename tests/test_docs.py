"""The manual's links lead somewhere, and its plug-ins run outside the checkout."""

import os
import re
import shlex
from pathlib import Path

import pytest
from scripts import command

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                name,
                anchor,
            )


@pytest.mark.parametrize(
    ("number", "row", "smaller"),
    [
        (0, "surest", ["experiment.burst=20", "experiment.seeds=1"]),
        (1, "shortest", ["data.limit=20"]),
        (2, "echo", []),
        (3, "fewest", ["experiment.workload.seconds=1"]),
    ],
)
def test_each_plug_in_runs_as_the_guide_says(number, row, smaller, tmp_path, monkeypatch):
    guide = (ROOT / "docs" / "extending.md").read_text()
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", guide, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    script, *arguments = shlex.split(
        re.findall(r"^PYTHONPATH=. lpp (.*)", guide, re.MULTILINE)[number]
    )
    assert row in command(script.replace("-", "_"), tmp_path / "out", *arguments, *smaller)
