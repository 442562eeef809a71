# @package engine.cost
origin: SmolLM2-135M-Instruct in bfloat16 on 2 cores of AMD EPYC
step_s: 0.006111
token_s: 0.0002535
sample_s: 5.95e-05
key_s: 5.587e-07
pair_s: 1.164e-07
kv_tokens: 338386
parameters: 106202880
