"""Stage 1: the lengths of four responses to each query, one at each of the paper's temperatures."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lpp.cluster.replicas import Replicas
from lpp.data.datasets import BUNDLED
from lpp.data.records import TEMPERATURES, Messages, Prompt, Query
from lpp.engine import Engine, answers, encoded_request
from lpp.errors import UserError
from lpp.experiments.store import Store
from lpp.model.hub import revision
from lpp.scheduling import Request, SamplingParams
from lpp.settings import digest, plain

log = logging.getLogger(__name__)

FORMAT = 1
SHIPPED = BUNDLED / "lengths.json"

Prompts = dict[str, str | Messages]  # by their digests


@dataclass
class LengthSampler:
    engine: Engine
    max_tokens: int
    seed: int
    use_shipped: bool = True
    replicas: int = 1

    def label(self, queries: Sequence[Query]) -> list[Query]:
        """`queries` with their lengths. One that the model cannot answer is left out."""
        known, todo = self._known(queries)
        if todo:
            log.info("Stage 1: sampling %d prompts; %d are already done", len(todo), len(known))
            known |= self._sampled(todo)
        labelled = (
            self._clipped(q)
            if q.lengths
            else Query(q.prompt, tuple(known.get(digest(q.prompt), ())))
            for q in queries
        )
        if not (answered := [query for query in labelled if query.lengths]):
            raise UserError("the model could answer none of the prompts")
        return answered

    def unsampled(self, queries: Sequence[Query]) -> set[str]:
        """A digest of each prompt that `label` would have to sample."""
        return set(self._known(queries)[1])

    def request(
        self, id: int, prompt: Prompt, encode: Callable[[Prompt], list[int]], temperature: float
    ) -> Request:
        """Its draws follow the prompt, so that stage 3 meets the responses recorded here."""
        params = SamplingParams(max_tokens=self.max_tokens, temperature=temperature, seed=self.seed)
        return encoded_request(id, prompt, encode, params, key=(prompt, temperature))

    def ship(self, queries: Sequence[Query], path: Path = SHIPPED) -> None:
        lengths = {digest(query.prompt): query.lengths for query in self.label(queries)}
        text = json.dumps({"settings": self._settings(), "lengths": lengths})
        path.write_text(text.replace("], ", "],\n") + "\n")

    def _clipped(self, query: Query) -> Query:
        """Lengths recorded under a higher limit, as they would be under this one."""
        # The paper scores a few that pass its limit by 1 or 2, from being tokenized again.
        if max(query.lengths) <= self.max_tokens + 2:
            return query
        return Query(query.prompt, tuple(min(n, self.max_tokens) for n in query.lengths))

    def _settings(self) -> dict[str, Any]:
        """What decides the lengths' distribution; the device and the dtype only round."""
        return {
            "format": FORMAT,
            "model": plain(replace(self.engine.model, dtype="auto")),
            "max_tokens": self.max_tokens,
            "temperatures": list(TEMPERATURES),
            "seed": self.seed,
        }

    def _shipped(self) -> dict[str, list[int]]:
        shipped = json.loads(SHIPPED.read_bytes())
        return shipped["lengths"] if shipped["settings"] == self._settings() else {}

    def _known(self, queries: Sequence[Query]) -> tuple[dict[str, list[int]], Prompts]:
        """The lengths that are shipped or cached, and the prompts that are left to sample."""
        todo = {digest(query.prompt): query.prompt for query in queries if not query.lengths}
        shipped = self._shipped() if todo and self.use_shipped else {}
        known = {key: shipped[key] for key in todo if key in shipped}
        if len(known) < len(todo):
            run = self._run_key()
            stored = Store("lengths").get([run + key for key in todo if key not in known])
            known |= {key.removeprefix(run): lengths for key, lengths in stored.items()}
        return known, {key: prompt for key, prompt in todo.items() if key not in known}

    def _run_key(self) -> str:
        model = self.engine.model
        # A KV budget too small for a response would cut it short.
        return digest(self._settings(), model.dtype, self.engine.spec.kv_tokens, revision(model))

    def _sampled(self, prompts: Prompts) -> dict[str, list[int]]:
        store, run, keys, known = Store("lengths"), self._run_key(), list(prompts), {}
        sampled = self._sample(list(prompts.values()))
        for index, lengths in tqdm(sampled, "Sampling lengths", len(keys), unit="prompt"):
            if lengths:
                store.put(run + keys[index], lengths)
                known[keys[index]] = lengths
        return known

    def _sample(self, prompts: list[str | Messages]) -> Iterator[tuple[int, list[int]]]:
        if self.replicas == 1:
            yield from self._sample_on(self.engine, prompts)
            return
        self.engine.unload()  # the replicas need its device now, and stage 2 needs it back
        with closing(Replicas(self.engine.model, self.engine.spec, self.replicas)) as replicas:
            yield from self._sample_on(replicas, prompts)

    def _sample_on(
        self, server: Engine | Replicas, prompts: list[str | Messages]
    ) -> Iterator[tuple[int, list[int]]]:
        count = len(TEMPERATURES)

        def requests() -> Iterator[Request]:
            # Side by side, so that the prefix cache gives all four one prefill.
            for i, prompt in enumerate(prompts):
                for j, temperature in enumerate(TEMPERATURES):
                    yield self.request(
                        i * count + j, prompt, self.engine.tokenizer.encode, temperature
                    )

        finished: dict[int, list[Request]] = defaultdict(list)
        for request in answers(server.core(), requests(), window=4096):
            index = request.id // count
            finished[index].append(request)
            if len(finished[index]) == count:
                if request.error:
                    log.warning("Leaving out a prompt: %s", request.error)
                responses = sorted(finished.pop(index), key=lambda r: r.id)
                yield index, [r.length for r in responses if not r.error]
