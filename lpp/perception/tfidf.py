"""A baseline with no neural network: TF-IDF of words and word pairs into a linear model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from safetensors.numpy import load_file, save_file
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVR

from lpp.data.records import Prompt, Query
from lpp.engine import Work
from lpp.perception.predictor import Log, Predictor
from lpp.perception.prompting import as_text
from lpp.scheduling import Forecast
from lpp.settings import Positive, settings

_FEATURES = 1 << 18  # hashed, so that the saved predictor holds none of the prompts' words
_WORDS = HashingVectorizer(
    n_features=_FEATURES,
    ngram_range=(1, 2),
    alternate_sign=False,
    norm=None,
    token_pattern=r"\w+|[^\w ]",
)


@settings
class Tfidf(Predictor):
    """Support vector regression on absolute error, which makes it answer with a median."""

    reads_with_model: ClassVar[bool] = False

    c: Positive = 0.5  # the inverse of the regularisation

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        counts = _WORDS.transform([as_text(query.prompt, self.engine) for query in queries])
        documents = np.bincount(counts.indices, minlength=_FEATURES)
        idf = (np.log((1 + len(queries)) / (1 + documents)) + 1) * (documents > 0)
        labels = np.sqrt([self.label(query) / self.limit for query in queries])
        svr = LinearSVR(C=self.c, random_state=seed, max_iter=20_000).fit(
            _weigh(counts, idf), labels
        )
        weights = {"idf": idf, "coef": svr.coef_, "intercept": svr.intercept_}
        save_file(
            {k: v.astype(np.float32) for k, v in weights.items()}, folder / "linear.safetensors"
        )

    def load(self, folder: Path) -> None:
        self._weights = load_file(folder / "linear.safetensors")

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        counts = _WORDS.transform([as_text(prompt, self.engine) for prompt in prompts])
        self.work += Work(tokens=len(prompts))  # no forward pass, but not free either
        weights = self._weights
        roots = _weigh(counts, weights["idf"]) @ weights["coef"] + weights["intercept"]
        return self.from_shares((roots.clip(0) ** 2).tolist())


def _weigh(counts: Any, idf: Any) -> Any:
    counts.data = (1 + np.log(counts.data)) * idf[counts.indices]
    return normalize(counts)
