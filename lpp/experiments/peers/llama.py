"""A native llama.cpp, through llama-cpp-python's bindings to its C interface."""

import ctypes
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from lpp.engine import ModelSpec
from lpp.experiments.peers.peer import Peer, Workload
from lpp.model.device import pick_device
from lpp.model.loading import load_model
from lpp.scheduling.blocks import common

_STEP_TOKENS = 2048
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class LlamaCpp(Peer):
    """Continuous batching as its server does it. A prompt also takes the longest prefix that any
    slot has of it, which that server would compute again."""

    package: ClassVar[str] = "llama_cpp"

    def load(self, workload: Workload) -> None:
        import llama_cpp as c

        own = "Q8_0" if self.eight_bits else _TYPES[self.model.dtype]
        self._weights = self.setting.get("weights", own)
        path = self.converted(
            f"{self._weights}.gguf", partial(_write_gguf, self.model, self._weights)
        )
        c.llama_backend_init()
        options = c.llama_model_default_params()
        options.n_gpu_layers = 999 if pick_device(self.engine.device).type == "cuda" else 0
        model = c.llama_model_load_from_file(bytes(path), options)
        self._vocab_size = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))

        self._slots = min(self.setting["sequences"], len(workload.prompts))
        longest = max(len(p) + n for p, n in zip(workload.prompts, workload.lengths, strict=True))
        params = c.llama_context_default_params()
        params.n_seq_max, params.n_ctx = self._slots, self._slots * -(-longest // 256) * 256
        params.n_batch = _STEP_TOKENS
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.kv_unified = self.setting.get("unified_kv", False)
        params.flash_attn_type = int(self.setting.get("flash_attention", True))
        self._c, self._context = c, c.llama_init_from_model(model, params)
        self._batch = c.llama_batch_init(_STEP_TOKENS, 0, 1)
        self._sampler = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        c.llama_sampler_chain_add(self._sampler, c.llama_sampler_init_temp(workload.temperature))
        c.llama_sampler_chain_add(self._sampler, c.llama_sampler_init_dist(0))

    def answer(self, workload: Workload) -> list[list[int]]:
        c = self._c
        c.llama_memory_clear(c.llama_get_memory(self._context), False)
        texts = [list(prompt) for prompt in workload.prompts]
        waiting, running = deque(range(len(texts))), dict[int, int]()  # a slot's request
        cached: list[list[int]] = [[] for _ in range(self._slots)]
        while waiting or running:
            self._batch.n_tokens, sampled, computed = 0, {}, list(map(len, cached))
            for slot in range(self._slots):
                if slot not in running and waiting:
                    running[slot] = waiting.popleft()
                    self._reuse(slot, texts[running[slot]][:-1], cached, computed)
                if slot in running and self._add(slot, texts[running[slot]], cached[slot]):
                    sampled[slot] = self._batch.n_tokens - 1
                if not any(computed):
                    break  # the first prompt goes alone, so that the others can share its prefix
            if status := c.llama_decode(self._context, self._batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for slot, row in sampled.items():
                request = running[slot]
                texts[request].append(self._sample(row, workload.temperature))
                if (
                    len(texts[request])
                    == len(workload.prompts[request]) + workload.lengths[request]
                ):
                    del running[slot]
        return [text[len(prompt) :] for text, prompt in zip(texts, workload.prompts, strict=True)]

    def facts(self) -> dict[str, Any]:
        return {"weights": self._weights, "kv": "F16"}

    def _reuse(
        self, slot: int, text: list[int], cached: list[list[int]], computed: list[int]
    ) -> None:
        """Leave in `slot` the longest prefix of `text` that is computed anywhere."""
        c, memory = self._c, self._c.llama_get_memory(self._context)
        found = [min(common(tokens, text), n) for tokens, n in zip(cached, computed, strict=True)]
        # Between caches of their own, a copy is made only at the next step, and of everything.
        can_copy = self.setting.get("unified_kv") or not cached[slot]
        if can_copy and found[slot] < max(found):
            c.llama_memory_seq_rm(memory, slot, 0, -1)
            c.llama_memory_seq_cp(memory, found.index(max(found)), slot, -1, -1)
            found[slot] = max(found)
        c.llama_memory_seq_rm(memory, slot, found[slot], -1)
        cached[slot], computed[slot] = text[: found[slot]], found[slot]

    def _add(self, slot: int, text: list[int], cached: list[int]) -> bool:
        """Put what the slot has yet to compute in the batch, and say whether all of it fitted."""
        batch = self._batch
        for token in text[len(cached) :][: _STEP_TOKENS - batch.n_tokens]:
            i = batch.n_tokens
            batch.token[i], batch.pos[i] = token, len(cached)
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, slot
            cached.append(token)
            batch.logits[i] = len(cached) == len(text)
            batch.n_tokens += 1
        return len(cached) == len(text)

    def _sample(self, row: int, temperature: float) -> int:
        if temperature:
            return self._c.llama_sampler_sample(self._sampler, self._context, row)
        # Faster than its own greedy sampler, which first lists every candidate.
        logits = ctypes.cast(
            self._c.llama_get_logits_ith(self._context, row),
            ctypes.POINTER(ctypes.c_float * self._vocab_size),
        )
        return int(np.frombuffer(logits.contents, np.float32).argmax())


def _write_gguf(spec: ModelSpec, weights: str, path: Path) -> None:
    """The weights alone, as the GGML type `weights`. Prompts come as token ids."""
    import gguf

    model: Any = load_model(replace(spec, dtype="float32"), torch.device("cpu"))
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise NotImplementedError("only plain Llama models are converted for it")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, not a head's two halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        kind = gguf.GGMLQuantizationType[weights if weight.ndim > 1 else "F32"]
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")) or name,
            gguf.quantize(weight.contiguous().numpy(), kind),
            raw_dtype=kind,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
