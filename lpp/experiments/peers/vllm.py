"""vLLM's offline engine, where it is installed."""

import os
import tempfile
from typing import ClassVar

from transformers import AutoConfig

from lpp.experiments.peers.peer import Peer, Workload


class Vllm(Peer):
    package: ClassVar[str] = "vllm"

    def load(self, workload: Workload) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        from vllm import LLM

        name, options = self.model.name, dict(self.setting)
        if self.model.random_config:
            self._folder = tempfile.TemporaryDirectory()
            name, options["load_format"] = self._folder.name, "dummy"
            config = AutoConfig.for_model(
                **self.model.random_config, architectures=["LlamaForCausalLM"]
            )
            config.save_pretrained(name)
        self._llm = LLM(name, dtype=self.model.dtype, skip_tokenizer_init=True, **options)

    def answer(self, workload: Workload) -> list[list[int]]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts]
        params = [
            SamplingParams(
                max_tokens=n, temperature=workload.temperature, ignore_eos=True, detokenize=False
            )
            for n in workload.lengths
        ]
        outputs = self._llm.generate(prompts, params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]
