"""OpenVINO GenAI's continuous batching, on a CPU."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from lpp.experiments.peers.peer import Peer, Workload
from lpp.model.torch_private import cpu_has_bfloat16


class OpenVino(Peer):
    package: ClassVar[str] = "openvino_genai"

    def load(self, workload: Workload) -> None:
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        import openvino_genai as genai

        exact = self.model.dtype == "float32"
        self._weights = "int8" if self.eight_bits else "fp32" if exact else "fp16"
        folder = self.converted(f"openvino-{self._weights}", self._export)
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = self.setting.get("cache_gb", 4)
        scheduler.max_num_batched_tokens = self.setting.get("step_tokens", 256)
        scheduler.enable_prefix_caching = self.setting.get("prefix_caching", True)
        native = cpu_has_bfloat16() and torch.backends.cpu.get_cpu_capability() == "AVX512"
        # Its quantized activations, which suit 8-bit weights, come with float32 alone.
        computed = self.setting.get("compute", "bf16" if native and not exact else "f32")
        unquantized = "f32" if exact else "bf16" if computed == "bf16" else "f16"
        self._kv = self.setting.get("kv", unquantized)
        properties = {
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": computed,
            "KV_CACHE_PRECISION": self._kv,
        }
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def answer(self, workload: Workload) -> list[list[int]]:
        from openvino import Tensor
        from openvino_genai import GenerationConfig

        heat = workload.temperature
        sampling = {"do_sample": True, "temperature": heat} if heat else {}
        results = self._pipeline.generate(
            [Tensor(np.array([prompt], np.int64)) for prompt in workload.prompts],
            [
                GenerationConfig(max_new_tokens=n, ignore_eos=True, **sampling)
                for n in workload.lengths
            ],
        )
        return [list(result.m_generation_ids[0]) for result in results]

    def facts(self) -> dict[str, Any]:
        return {"weights": self._weights, "kv": self._kv}

    def _export(self, folder: Path) -> None:
        """By optimum-intel, which needs an older transformers, and so an environment of its own."""
        if not (program := shutil.which("optimum-cli")):
            raise RuntimeError("optimum-cli, which converts the model, is not on the path")
        command = [program, "export", "openvino", "--task", "text-generation-with-past"]
        options = ["--model", self.model.name, "--weight-format", self._weights, str(folder)]
        subprocess.run(command + options, check=True, env=os.environ | {"PYTHONPATH": ""})
