"""Stage 2: each predictor that a run asks for, as saved, shipped or cached, or else trained."""

import copy
import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from lpp.atomic import staged
from lpp.data.datasets import BUNDLED
from lpp.engine import Engine, ModelSpec
from lpp.errors import UserError
from lpp.experiments.environment import source_version
from lpp.model.hub import folder_version, revision
from lpp.perception import Predictor, load_predictor, saved, train_predictor
from lpp.settings import cache_dir, digest

log = logging.getLogger(__name__)

SHIPPED = BUNDLED / "predictors"


class Predictors:
    """Every method takes a predictor's settings.

    recipe: what a predictor is to be trained on.
    track: receives a predictor's name with its training metrics.
    """

    def __init__(
        self,
        engine: Engine,
        recipe: Callable[[Predictor], saved.Recipe],
        use_shipped: bool,
        track: Callable[[str, dict[str, float]], None],
    ) -> None:
        self._engine, self._recipe, self._track = engine, recipe, track
        self._use_shipped = use_shipped
        self._sources: dict[str, Path] = {}
        self._sound: set[Path] = set()
        self._loaded: dict[str, Predictor] = {}

    def ready(self, settings: Predictor) -> Predictor:
        """Loaded, and ready to predict."""
        if (key := digest(settings)) not in self._loaded:
            self._loaded[key] = load_predictor(self.folder(settings), self._engine)
        return self._loaded[key]

    def unload(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].engine.unload()

    def folder(self, settings: Predictor) -> Path:
        if not (source := self._source(settings)).is_dir():
            self._train(settings.as_trained(), source)
        if saved.read_settings(source) == replace(settings, saved=None):
            return source
        variant = self._cached(settings, folder_version(source))
        with _lock(variant):
            if not variant.is_dir():
                saved.copy_predictor(source, variant, settings)
        return variant

    def version(self, settings: Predictor) -> str:
        """For the keys of results that depend on the trained predictor."""
        return folder_version(self.folder(settings))

    def is_trained(self, settings: Predictor) -> bool:
        return self._source(settings).is_dir()

    def origin(self, settings: Predictor) -> str | None:
        """Says that it was not trained here."""
        if settings.saved:
            return "saved"
        return "shipped" if self._source(settings).is_relative_to(SHIPPED) else None

    def reader(self, settings: Predictor) -> ModelSpec | None:
        """The language model that it reads prompts with."""
        model = self._engine.model
        if settings.saved:
            model = saved.reading_model(saved.read_manifest(settings.saved), model)
        return settings.reader_spec(model) if settings.reads_with_model else None

    def has_own_weights(self, settings: Predictor) -> bool:
        """Whether it needs room on the device beside the model that generates."""
        model, reader = self._engine.model, self.reader(settings)
        return settings.has_own_weights(model) or bool(reader and reader is not model)

    def _source(self, settings: Predictor) -> Path:
        """Where its training is, or will be."""
        if (key := digest(settings)) not in self._sources:
            self._sources[key] = self._find(settings.as_trained(), settings.saved)
        return self._sources[key]

    def _find(self, settings: Predictor, given: Path | None) -> Path:
        if given:
            if saved.read_settings(given).as_trained() != settings:
                raise UserError(f"predictor: {given} was trained with other settings than these")
            return given
        engine, recipe = self._engine, self._recipe(settings)
        if self._use_shipped and (found := saved.find_predictor(SHIPPED, settings, engine, recipe)):
            return found
        reader = self.reader(settings)
        weights = revision(reader) if settings.learns and reader else None
        return self._cached(settings, engine.model, weights, recipe, source_version(settings))

    def _cached(self, settings: Predictor, *inputs: object) -> Path:
        """Its place in the cache, which is cleared if what is there does not load."""
        key = digest(saved.FORMAT, settings, *inputs)
        folder = cache_dir() / "predictors" / f"{settings.name}-{key}"
        if folder.is_dir() and folder not in self._sound:
            try:
                load_predictor(folder, self._engine)
            except UserError as error:
                log.warning("It will be made again, because %s", error)
                shutil.rmtree(folder)
        self._sound.add(folder)
        return folder

    def _train(self, settings: Predictor, folder: Path) -> None:
        with _lock(folder):
            if folder.is_dir():  # another run has just trained it
                return
            recipe = self._recipe(settings)
            if settings.learns:
                log.info("Stage 2: training %s on %d prompts", settings.name, len(recipe.queries))
            if self.has_own_weights(settings):
                self._engine.unload()  # its KV cache has all of a GPU's memory
            with staged(folder) as draft:
                track = partial(self._track, settings.name)
                train_predictor(copy.copy(settings), self._engine, recipe, draft, track)


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))
