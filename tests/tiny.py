"""Small random models that need no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

START, END, TURN = 0, 1, 2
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
