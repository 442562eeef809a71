"""`lpp report`: draw saved results again, or gather several runs into one set of tables."""

import logging
from argparse import Namespace
from pathlib import Path

from lpp.errors import UserError
from lpp.reporting.gather import gather
from lpp.reporting.report import PAGE, write_report
from lpp.reporting.results import FILE, Results

log = logging.getLogger(__name__)


def run(args: Namespace) -> int:
    if not args.output and len(args.runs) > 1:
        raise UserError("give -o DIR, the folder for the gathered tables")
    paths = {path.resolve(): path for given in args.runs for path in _files(given)}
    runs = {
        str(path.parent if path.name == FILE else path): Results.read(path)
        for path in paths.values()
    }
    folder = args.output or (args.runs[0] if args.runs[0].is_dir() else args.runs[0].parent)
    try:
        write_report(gather(runs) if len(runs) > 1 else next(iter(runs.values())), folder)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{', '.join(runs)}: the results do not fit their layout: {error!r}"
        ) from error
    log.info("The report is %s", folder / PAGE)
    if args.publish:
        log.info("It is published at %s", _publish(list(runs.values()), args.publish))
    return 0


def _files(path: Path) -> list[Path]:
    """A file, a run's folder, or a folder of those, as a sweep leaves it."""
    if not path.is_dir():
        return [path]
    if (path / FILE).is_file():
        return [path / FILE]
    if not (found := list(path.glob(f"*/{FILE}"))):
        raise UserError(f"there is no {FILE} in {path} or in its folders")
    return sorted(found, key=lambda file: file.parent.name.rjust(9))  # a sweep numbers them


def _publish(runs: list[Results], entity: str) -> str:
    import wandb

    from lpp.reporting.wandb_report import build

    try:
        return build(runs, entity).save().url
    except wandb.Error as error:
        raise UserError(f"W&B did not take the report: {error}") from error
