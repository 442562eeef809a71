# @package engine.cost
origin: SmolLM2-135M-Instruct in bfloat16 on 2 cores of AMD EPYC
step_s: 0.007476
token_s: 0.0002563
sample_s: 7.488e-05
key_s: 6.29e-07
pair_s: 8.806e-08
overlap_s: 0.000175
kv_tokens: 335778
idle_tokens: 65536
parameters: 106202880
