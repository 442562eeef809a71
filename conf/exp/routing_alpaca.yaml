# @package _global_
# Real predictors read real prompts, and requests queue for memory.
defaults:
  - routing
  - /predictor@experiment.predictors.preble_length: bert # the others take predictor=
  - override /data: alpaca_vicuna
  - override /predictor: probe_360m
  - _self_

data:
  proxy: HuggingFaceTB/SmolLM2-360M-Instruct # the reader that is priced below

experiment:
  kv_tokens: 32768
  workload:
    _target_: lpp.experiments.serving.workloads.Prompts
    seconds: 120
    prefix_tokens: null # 1,900 before our data sets, and none before your own prompts
    # 26 of SmolLM2-360M's 32 layers, and MiniLM, against Mistral-7B. TF-IDF is priced as MiniLM.
    reader_shares: { probe: 0.0406, bert: 0.0031, tfidf: 0.0031 }
  target_s: 8
  overload: 1.2
