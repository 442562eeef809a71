"""Saved predictors: a folder of safetensors and JSON, described by `predictor.json`."""

import gc
import json
import pkgutil
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lpp.atomic import staged
from lpp.damage import damaged
from lpp.data.records import Query
from lpp.engine import Engine, ModelSpec
from lpp.errors import UserError, describe, one_line
from lpp.gc_tuning import seldom_collected
from lpp.perception.predictor import Log, Predictor
from lpp.settings import Count, digest, settings

FORMAT = 2
MANIFEST = "predictor.json"
# Classes that a manifest of format 1 calls by another name.
_RENAMED = {"lpp.perception.lora.Lora": "lpp.perception.lora_paper.PaperLora"}


@dataclass(frozen=True)
class Recipe:
    """What a predictor is trained on."""

    queries: Sequence[Query]
    trained_for: str  # the model whose response lengths these are
    limit: int  # on those responses
    seed: int = 0


@settings
class Manifest:
    format: int
    kind: str  # the predictor's class
    settings: dict[str, Any]
    model: ModelSpec  # what it reads prompts with, unless its settings name a reader
    trained_for: str
    limit: Count
    examples: int
    recipe: str  # a digest
    train_s: float


def train_predictor(
    predictor: Predictor, engine: Engine, recipe: Recipe, folder: Path, log: Log = lambda _: None
) -> None:
    """Fit `predictor` and save it in `folder`, for `load_predictor`."""
    folder.mkdir(parents=True, exist_ok=True)
    predictor.bind(engine, recipe.limit)
    began = time.perf_counter()
    predictor.fit(recipe.queries, folder, recipe.seed, log)
    manifest = Manifest(
        format=FORMAT,
        kind=_kind(predictor),
        settings=_settings(predictor),
        model=_portable(engine.model),
        trained_for=recipe.trained_for,
        limit=recipe.limit,
        examples=len(recipe.queries),
        recipe=digest(recipe),
        train_s=round(time.perf_counter() - began, 1),
    )
    _write_manifest(manifest, folder)
    gc.collect()  # a tuned model is held by cycles, and the next one needs its memory


def copy_predictor(source: Path, target: Path, wanted: Predictor) -> None:
    """With the settings of `wanted`, which may differ in how the training is read out."""
    with staged(target) as draft:
        shutil.copytree(source, draft)
        _write_manifest(replace(read_manifest(source), settings=_settings(wanted)), draft)


def find_predictor(parent: Path, wanted: Predictor, engine: Engine, recipe: Recipe) -> Path | None:
    """The folder in `parent` that training would reproduce, on whichever device."""
    for folder in sorted(path.parent for path in parent.glob(f"*/{MANIFEST}")):
        saved = read_manifest(folder)
        model = replace(_portable(engine.model), dtype=saved.model.dtype)
        if (
            (saved.kind, saved.model) == (_kind(wanted), model)
            and type(wanted)(**saved.settings) == wanted
            and saved.recipe == digest(recipe)
        ):
            return folder
    return None


def read_manifest(folder: Path) -> Manifest:
    try:
        data = json.loads((folder / MANIFEST).read_bytes())
        if data["format"] > FORMAT:
            raise UserError(f"its format is {data['format']}, which needs a newer lpp")
        if data["format"] == 1:
            data |= {"format": 2, "kind": _RENAMED.get(data["kind"], data["kind"])}
        return TypeAdapter(Manifest).validate_python(data)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else error
        cause = damaged(folder, MANIFEST) or cause
        raise UserError(
            f"{folder} is not a predictor saved by train_predictor.py: {cause}"
        ) from error


def read_settings(folder: Path) -> Predictor:
    """The predictor in `folder`, neither bound nor loaded."""
    manifest = read_manifest(folder)
    # A downloaded folder must not be able to run code, the hub's or an imported module's.
    module = manifest.kind.rpartition(".")[0]
    trusted = module.startswith("lpp.perception.") or module in sys.modules
    try:
        kind = pkgutil.resolve_name(manifest.kind) if trusted else None
        if isinstance(kind, type) and issubclass(kind, Predictor):
            return kind(**manifest.settings)
    except (ImportError, AttributeError, ValueError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else error
        raise UserError(f"{folder / MANIFEST} does not fit this lpp: {cause}") from error
    raise UserError(
        f"{folder} holds a {manifest.kind}; import that class's module first or, in an "
        "experiment, name its config and add predictor.saved="
    )


def reading_model(manifest: Manifest, model: ModelSpec) -> ModelSpec:
    """`model` if the predictor was trained on it, and otherwise the one that it was."""
    own = _own_model(manifest)
    return model if _portable(model).name == own.name else own


@seldom_collected()
def load_predictor(folder: str | Path, engine: Engine | None = None) -> Predictor:
    """It shares `engine` if that runs the model it was trained on, and otherwise loads its own."""
    folder = Path(folder)
    manifest, predictor = read_manifest(folder), read_settings(folder)
    if engine is None:
        engine = Engine(_own_model(manifest))
    elif (model := reading_model(manifest, engine.model)) is not engine.model:
        engine = Engine(model, engine.spec.for_helper())

    predictor.bind(engine, manifest.limit)
    predictor.train_s = manifest.train_s
    try:
        predictor.load(folder)
    except UserError:
        raise
    except Exception as error:  # each format's parser fails in its own way
        cause = damaged(folder) or one_line(error)
        raise UserError(f"the predictor in {folder} is incomplete: {cause}") from error
    return predictor


def _write_manifest(manifest: Manifest, folder: Path) -> None:
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=2) + "\n")


def _settings(predictor: Predictor) -> dict[str, Any]:
    return {key: value for key, value in asdict(predictor).items() if key != "saved"}


def _kind(predictor: Predictor) -> str:
    return f"{type(predictor).__module__}.{type(predictor).__name__}"


def _own_model(manifest: Manifest) -> ModelSpec:
    """Not in w8a8, which only some devices have."""
    model = _portable(manifest.model)
    return model if model.uses_bitsandbytes else replace(model, quantization=None)


def _portable(model: ModelSpec) -> ModelSpec:
    name = str(Path(model.name).resolve()) if model.is_folder else model.name
    return replace(model, name=name, trust_remote_code=False)
