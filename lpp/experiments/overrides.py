"""The command line's KEY=VALUE: forms that Hydra lacks, and those that a run would not read."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from lpp.errors import UserError
from lpp.perception.saved import MANIFEST, read_manifest, read_settings
from lpp.reporting.gather import flattened
from lpp.settings import digest, plain

# These name a class, whose fields need not all be in its YAML. The schema refuses any other key.
_OPEN = re.compile(r"(predictor|policy|order|experiment)\.[\w.]+=")
# Where a config group's choice goes, when that is not under its own name.
_GROUPS = {
    "exp": "experiment",
    "router": "experiment.routers",
    "cost": "engine.cost",
    "data": "data.name",
    "model": "model.name",
    "scale": "scale.name",
}


def for_hydra(argument: str, conf: Sequence[str]) -> str:
    """`argument` as Hydra must be given it. `conf` has the names of the predictors' configs."""
    key, _, value = argument.partition("=")
    if key == "predictor" and value == "null":
        raise UserError("predictor: name one; policy=continuous and policy=vanilla use none")
    if key == "predictor":
        whole = value.strip("'\"")
        choices = [whole] if Path(whole).is_dir() else value.split(",")
        return f"predictor={','.join(c if c in conf else _predictor(c) for c in choices)}"
    return f"++{argument}" if _OPEN.match(argument) else argument


def _predictor(choice: str) -> str:
    """A saved predictor's folder becomes a config. Any other choice is left to Hydra."""
    folder = Path(choice.strip("'\"")).expanduser()
    if not ((folder / MANIFEST).exists() or folder.is_absolute() or choice.startswith(".")):
        return choice
    settings = plain(read_settings(folder)) | {"saved": str(folder)}
    del settings["type"]
    # A folder's text must not be taken for an interpolation.
    node = {k: v.replace("${", r"\${") if isinstance(v, str) else v for k, v in settings.items()}
    name = f"saved_{digest(folder)}"
    node["_target_"] = read_manifest(folder).kind
    ConfigStore.instance().store(name, node, "predictor", replace=True)
    return name


def swept() -> list[list[str]]:
    """The overrides of each run of the sweep that Hydra is now in."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    given = parser.parse_overrides(get_args_parser().parse_args().overrides)
    return BasicSweeper.split_arguments([o for o in given if not o.is_hydra_override()], None)[0]


def unused(overrides: Sequence[str], config: DictConfig, reads: Mapping[str, bool]) -> list[str]:
    """The keys of the overrides that set nothing that is read, either itself or through `${}`."""
    reads, leaves = dict(reads), flattened(OmegaConf.to_container(config))
    for key, value in leaves.items():
        if _is_read(key, reads):
            reads |= dict.fromkeys(re.findall(r"\$\{([\w.]+)\}", str(value)), True)
    keys = (
        o.package or o.key_or_group for o in OverridesParser.create().parse_overrides([*overrides])
    )
    return [key for key in keys if not _is_read(_GROUPS.get(key, key), reads)]


def _is_read(key: str, reads: Mapping[str, bool]) -> bool:
    while key and key not in reads:
        key = key.rpartition(".")[0]
    return reads.get(key, False)
