# @package engine.cost
origin: SmolLM2-135M-Instruct in bfloat16 on 2 cores of AMD EPYC with AVX2 alone
step_s: 0.007771
token_s: 0.001549
sample_s: 0.0002868
key_s: 1.556e-06
pair_s: 4.633e-08
overlap_s: 0.0
kv_tokens: 443680
idle_tokens: 65536
parameters: 106202880
