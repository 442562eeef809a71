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
from lpp.engine import Engine, encoded_request, suited
from lpp.engine.hub import revision
from lpp.errors import UserError
from lpp.experiments.store import Store
from lpp.scheduling import Continuous, Request, SamplingParams
from lpp.settings import digest, plain

log = logging.getLogger(__name__)

FORMAT = 1
SHIPPED = BUNDLED / "lengths.json"


@dataclass
class Sampler:
    engine: Engine
    max_tokens: int
    seed: int
    use_shipped: bool = True
    replicas: int = 1

    def label(self, queries: Sequence[Query]) -> list[Query]:
        """`queries` with their lengths. One that the model cannot answer is left out."""
        prompts = {digest(query.prompt): query.prompt for query in queries if not query.lengths}
        known = self._shipped() if prompts and self.use_shipped else {}
        if missing := {key: prompt for key, prompt in prompts.items() if key not in known}:
            known |= self._cached_or_sampled(missing)
        labelled = (
            self._clipped(q)
            if q.lengths
            else Query(q.prompt, tuple(known.get(digest(q.prompt), ())))
            for q in queries
        )
        if not (answered := [query for query in labelled if query.lengths]):
            raise UserError("the model could answer none of the prompts")
        return answered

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

    def _cached_or_sampled(self, prompts: dict[str, str | Messages]) -> dict[str, list[int]]:
        store, engine = Store("lengths"), self.engine
        # A KV budget too small for a response would cut it short.
        run = digest(
            self._settings(), engine.model.dtype, engine.spec.kv_tokens, revision(engine.model)
        )
        stored = store.get([run + key for key in prompts])
        known = {key.removeprefix(run): lengths for key, lengths in stored.items()}
        if todo := [key for key in prompts if key not in known]:
            log.info("Stage 1: sampling %d prompts; %d are already done", len(todo), len(known))
            sampled = self._sample([prompts[key] for key in todo])
            for index, lengths in tqdm(sampled, "Sampling lengths", len(todo), unit="prompt"):
                if lengths:
                    store.put(run + todo[index], lengths)
                    known[todo[index]] = lengths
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

        job = server.job(suited(Continuous(), server.paged))
        finished: dict[int, list[Request]] = defaultdict(list)
        for request in job.run(requests(), window=4096):
            index = request.id // count
            finished[index].append(request)
            if len(finished[index]) == count:
                if request.error:
                    log.warning("Leaving out a prompt: %s", request.error)
                responses = sorted(finished.pop(index), key=lambda r: r.id)
                yield index, [r.length for r in responses if not r.error]
