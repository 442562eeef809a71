"""Runs the three scripts in this process."""

import json
import os
import sys
from unittest.mock import patch

from hydra import compose, initialize_config_dir

from lpp.experiments.main import CONF, execute, main


def composed(*overrides):
    with initialize_config_dir(CONF):
        return compose("config", ["wandb.mode=disabled", "policy_name=paper", *overrides])


def run(script, out, *overrides):
    """The rows of its results.json, by name."""
    execute(script, composed(*overrides), out)
    return rows_in(out)


def command(script, out, *arguments):
    """As from a shell: the rows of its results.json by name, or its one line of error."""
    with (
        patch.object(sys, "argv", []),
        patch.dict(os.environ),
        patch("lpp.experiments.run.write_report"),
    ):
        try:
            main(script, [*arguments, "wandb.mode=disabled", f"out={out}"])
        except SystemExit as stop:
            assert "\n" not in stop.code
            return stop.code
    return rows_in(out) if (out / "results.json").exists() else None


def rows_in(out):
    return {row["name"]: row for row in json.loads((out / "results.json").read_text())["rows"]}
