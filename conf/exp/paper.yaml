# @package _global_
defaults:
  - routing
  - /predictor@experiment.methods.pooling: pooling
  - /predictor@experiment.methods.len_token: len_token
  - /predictor@experiment.methods.po: po
  - /predictor@experiment.methods.lora_paper: lora_paper
  - /predictor@experiment.baselines.constant: constant
  - /predictor@experiment.baselines.tfidf: tfidf
  - /predictor@experiment.baselines.online: online
  - /predictor@experiment.probe: probe
  - _self_

experiment:
  _target_: lpp.experiments.paper.reproduction.Reproduction
  repeats: 3
  probe:
    reader: null # the generating model, whose prefill it shares
  advance:
    models: ["${model.name}", HuggingFaceTB/SmolLM2-360M-Instruct]
    limit: ${scale.live_limit}
  batch_sizes: [1, 2, 4, 8, 16, 32, 64]
  group_sizes: [16, 32, 64, 128, 256, 512, 1024]
  rates: [16, 32, 64, 128]
