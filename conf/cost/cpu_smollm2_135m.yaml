# @package engine.cost
origin: SmolLM2-135M on 2 CPU cores
step_s: 0.007
token_s: 0.00025
sample_s: 0.0001
key_s: 7.0e-7
kv_tokens: 500000
