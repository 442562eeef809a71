# Vicuna-7B's shape with random weights: its speed under backend=replay, with no download.
defaults:
  - vicuna_7b

name: vicuna_7b_random
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
random_config:
  model_type: llama
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048
