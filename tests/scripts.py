"""Runs the three scripts in this process."""

import json

from hydra import compose, initialize_config_dir

from lpp.experiments.main import CONF, execute


def composed(*overrides):
    with initialize_config_dir(CONF, version_base="1.3"):
        return compose("config", ["wandb.mode=disabled", "policy_name=paper", *overrides])


def run(script, out, *overrides):
    """The rows of its results.json, by name."""
    execute(script, composed(*overrides), out)
    return {row["name"]: row for row in json.loads((out / "results.json").read_text())["rows"]}
