# @package engine.cost
origin: SmolLM2-135M-Instruct in bfloat16 on 2 cores of AMD EPYC
step_s: 0.006002
token_s: 0.0002521
sample_s: 3.183e-05
key_s: 3.62e-07
pair_s: 1.097e-07
kv_tokens: 392089
parameters: 106202880
