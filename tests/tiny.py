"""Small random models that need no download."""

import json
import string

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

START, END, TURN = 0, 1, 2
TOKENS = 12  # of an answer, in the tests of the commands
TEMPLATE = (
    "<s>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "<turn>assistant\n{% if thinking is defined and not thinking %}done thinking\n{% endif %}"
)
SHAPE = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # large, so that the context matters and near ties are rare
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": END,
}


def tokenizer(template=TEMPLATE):
    """One token for each byte."""
    tokens = ["<s>", "</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    core.add_special_tokens(tokens[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def save(folder, family="llama", template=TEMPLATE, generation=None, **config):
    """Write a model and its tokenizer to `folder`, and return the folder's name."""
    torch.manual_seed(0)
    shape = {key: value for key, value in (SHAPE | config).items() if value is not None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases and norms start as constants, which would hide faults
                parameter += 0.1 * torch.randn_like(parameter)
    model.generation_config.update(**(generation or {}))
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def save_like_vicuna(folder):
    """In the files of lmsys/vicuna-7b-v1.1, which predate safetensors and fast tokenizers."""
    folder.mkdir(parents=True)
    text = (
        "A chat between a curious user and an artificial intelligence assistant. USER: ASSISTANT:"
    )
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(  # with Llama's settings
            sentence_iterator=iter([text, "Task 0123456789", " ".join(string.ascii_letters)] * 9),
            model_writer=file, model_type="bpe", vocab_size=416, byte_fallback=True,
            split_digits=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
            minloglevel=2,
        )  # fmt: skip
    flags = {"lstrip": False, "normalized": True, "rstrip": False, "single_word": False}
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    special = {name: {"content": token, **flags} for name, token in named.items()}
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu",
        "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2,
        "num_hidden_layers": 2, "initializer_range": 0.2, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "torch_dtype": "float16",
        "transformers_version": "4.28.0.dev0", "vocab_size": 416, "pad_token_id": -1, **ids,
    }  # fmt: skip

    torch.manual_seed(0)
    weights = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).half().state_dict()
    weights["lm_head.weight"][2] *= 2  # so that some responses end by themselves
    for i in range(2):
        weights[f"model.layers.{i}.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    shards = {key: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, key in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({key: weights[key] for key in weights if shards[key] == shard}, folder / shard)
    files = {
        "config": config,
        "generation_config": {"_from_model_config": True, "pad_token_id": 0, **ids},
        "pytorch_model.bin.index": {"metadata": {"total_size": 0}, "weight_map": shards},
        "special_tokens_map": special,
        "tokenizer_config": {
            "add_bos_token": True, "add_eos_token": False, "clean_up_tokenization_spaces": False,
            "pad_token": None, "sp_model_kwargs": {}, "tokenizer_class": "LlamaTokenizer",
            **{name: {"__type": "AddedToken", **token} for name, token in special.items()},
        },
    }  # fmt: skip
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
