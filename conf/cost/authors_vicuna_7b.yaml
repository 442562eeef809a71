# @package engine.cost
origin: Vicuna-7B on the paper's machine
step_s: 0.02633
token_s: 0.0001
sample_s: 0.0
key_s: 8.056e-06
pair_s: 0.0
kv_tokens: 110000
parameters: 6476005376
