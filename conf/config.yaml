# The schema is lpp/experiments/config.py.
defaults:
  - _self_
  - model: smollm2_135m
  - data: bundled
  - predictor: lora
  - policy: paper
  - order: null # one more row for +exp=online
  - cost: cpu_smollm2_135m
  - scale: quick
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  dtype: auto
  quantization: null # or 4bit, 8bit, w8a8, llm_int8
  tokenizer: null
  chat_template: null
  trust_remote_code: false
engine: # null: chosen from the device
  device: auto
  kv_tokens: null
  max_rows: null
  max_step_tokens: null
data:
  path: null # your own file
  hub: null # or any hub data set
  split: train
  column: null
  limit: null # on evaluated prompts
  train_limit: null
  sample_limit: ${scale.sample_limit}
  proxy: null
predictor:
  target: max
  reader: null # a model that reads the prompts in place of the one that generates
wandb:
  mode: offline
  project: lpp
  entity: null

experiment: null # set by +exp=
policy_name: ${hydra:runtime.choices.policy}
backend: null # live, replay or simulate for every row; null lets the experiment choose
trace: null
replicas: 1 # engines on Ray for stage 1; experiment.replicas is the size of a simulated cluster
max_tokens: null # 512, or the longest length that your data records if that is more
temperature: 0.0 # of the scheduled responses
seed: 0 # a replicate: another order of the prompts in bench_schedule.py, and elsewhere of training
sample_seed: 0 # of the responses' own draws; another means new lengths, and new training
out: outputs/${now:%Y-%m-%d_%H-%M-%S}
use_shipped: true # the lengths and predictors in the package, when they match
rerun: false # measure again what an earlier run has measured

hydra:
  run:
    dir: ${out}
  sweep:
    dir: ${out}
  output_subdir: null
