"""Generating with a LoRA adapter gives peft's tokens, or is refused."""

import pytest
import tiny
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from reference import engine_for, random_prompts
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lpp import LLM, SamplingParams
from lpp.engine import ModelSpec
from lpp.errors import UserError
from lpp.model.adapter import Adapter
from lpp.model.loading import load_model
from lpp.perception.lora import Lora
from lpp.perception.reading import read_logits
from lpp.perception.tuning import final_states, padded

VARIANTS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "ranks": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
}


def saved(base, folder, config):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)


def lora(**options):
    return LoraConfig(r=4, target_modules=["v_proj", "up_proj"], task_type="CAUSAL_LM", **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_gives_pefts_tokens(variant, tiny_llama, tmp_path):
    peft, prompts = saved(tiny_llama, tmp_path, lora(**VARIANTS[variant])), random_prompts((7, 20))
    expected = [
        peft.generate(torch.tensor([p]), max_new_tokens=12)[0, len(p) :].tolist() for p in prompts
    ]
    for model, adapter in ((tiny_llama, tmp_path), (tmp_path, None)):
        llm = LLM(model, adapter=adapter, dtype="float32", kv_tokens=1024, device="cpu")
        assert [
            o.token_ids for o in llm.generate(prompts, SamplingParams(max_tokens=12))
        ] == expected
        assert llm.engine.runner.path_name == "fused"

    if variant not in ("plain", "rsLoRA"):
        with pytest.raises(UserError, match="which a predictor's cannot"):
            Adapter(tmp_path)
        return
    with Adapter(tmp_path).applied((engine := engine_for(tiny_llama)).runner.model):
        logits, _ = read_logits(engine, prompts[:1], list(range(288)))
    torch.testing.assert_close(
        logits[0], peft(torch.tensor(prompts[:1])).logits[0, -1], atol=1e-4, rtol=0
    )


def test_what_would_be_wrong_is_refused(tiny_llama, tmp_path):
    saved(tiny_llama, tmp_path / "ia3", IA3Config(task_type="CAUSAL_LM"))
    saved(tiny.save(tmp_path / "deep", num_hidden_layers=3), tmp_path / "other", lora())
    saved(tiny_llama, tmp_path / "short", lora())
    weights = load_file(file := tmp_path / "short" / "adapter_model.safetensors")
    save_file({key: value.clone() for key, value in list(weights.items())[1:]}, file)
    faults = {"ia3": "only LoRA", "other": "unused", "short": "lacks", "deep": "not the folder"}
    for name, fault in faults.items():
        with pytest.raises(UserError, match=fault):
            LLM(tiny_llama, adapter=tmp_path / name, kv_tokens=1024)
    with pytest.raises(UserError, match="bitsandbytes"):
        LLM(tiny_llama, adapter=tmp_path / "short", quantization="4bit")


@pytest.mark.parametrize(("family", "config"), [("qwen3", {}), ("mistral", {"sliding_window": 9})])
def test_training_on_our_kernels_has_pefts_gradients(family, config, tmp_path):
    predictor, rows = Lora(), random_prompts((50, 70, 46))
    predictor.bind(engine_for(tiny.save(tmp_path, family, **config), device="cpu"), 9)
    model = predictor.with_lora(seed=0)
    if not hasattr(model, "packed"):
        pytest.skip("needs AVX2")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data += 0.05 * torch.randn_like(parameter)
    own = model.get_decoder()(padded(rows, model.device)).last_hidden_state[:, 45:]
    got, expected = (
        torch.autograd.grad((states[:, 0].sum() + states[1].sin().sum()), trained)
        for states in (final_states(model, rows, 45), own)
    )
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(tmp_path):
    base, tokens = tiny.save(tmp_path / "base", tie_word_embeddings=True), torch.tensor([[5, 9, 7]])
    peft = saved(base, tmp_path / "head", LoraConfig(r=4, target_modules=["lm_head"]))
    spec = ModelSpec(name=base, dtype="float32", adapter=str(tmp_path / "head"))
    merged = load_model(spec, torch.device("cpu"))
    torch.testing.assert_close(merged(tokens).logits, peft(tokens).logits, atol=1e-4, rtol=0)
