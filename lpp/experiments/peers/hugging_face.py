"""Transformers' `generate` in static batches, and its continuous batching."""

from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from lpp.experiments.peers.peer import Peer, Workload
from lpp.model.device import pick_device
from lpp.model.loading import load_model


class _Transformers(Peer):
    package: ClassVar[str] = "transformers"

    def load(self, workload: Workload) -> None:
        self._model = load_model(self.model, pick_device(self.engine.device))
        sampling = {"temperature": workload.temperature, "top_k": 0} if workload.temperature else {}
        self._model.generation_config = GenerationConfig(
            do_sample=bool(sampling), pad_token_id=0, **sampling
        )

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"attention": self._model.config._attn_implementation}


class Generate(_Transformers):
    def answer(self, workload: Workload) -> list[list[int]]:
        size, responses = self.setting["batch_size"], []
        for i in range(0, len(workload.prompts), size):
            rows, lengths = workload.prompts[i : i + size], workload.lengths[i : i + size]
            ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, "left").to(
                self._model.device
            )
            output = self._model.generate(
                ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=max(lengths)
            )
            responses += [
                row[:n] for row, n in zip(output[:, ids.shape[1] :].tolist(), lengths, strict=True)
            ]
        return responses


class ContinuousBatching(_Transformers):
    def load(self, workload: Workload) -> None:
        super().load(workload)
        # On a CPU its default is most of the machine's memory.
        budget = {"max_memory_percent": 0.3} if self._model.device.type == "cpu" else {}
        self._model.generation_config.eos_token_id = -1
        self._manager = self._model.init_continuous_batching(
            generation_config=self._model.generation_config,
            continuous_batching_config=ContinuousBatchingConfig(**budget | self.setting),
        )
        self._manager.warmup()
        self._manager.start()

    def answer(self, workload: Workload) -> list[list[int]]:
        pairs = zip(workload.prompts, workload.lengths, strict=True)
        ids = [self._manager.add_request(prompt, max_new_tokens=length) for prompt, length in pairs]
        responses: dict[str, list[int]] = {}
        for result in self._manager:
            if result.error:
                raise RuntimeError(result.error)
            responses[result.request_id] = result.generated_tokens
            if len(responses) == len(ids):
                break
        return [responses[id] for id in ids]
