# @package _global_
defaults:
  - /predictor@experiment.predictors.constant: constant
  - /predictor@experiment.predictors.tfidf: tfidf
  - /predictor@experiment.predictors.online: online
  - /predictor@experiment.predictors.bert: bert
  - /predictor@experiment.predictors.pia: pia
  - /predictor@experiment.predictors.po: po
  - /predictor@experiment.predictors.pooling: pooling
  - /predictor@experiment.predictors.len_token: len_token
  - /predictor@experiment.predictors.lora_paper: lora_paper
  - /predictor@experiment.predictors.lora: lora
  - /predictor@experiment.predictors.probe: probe

experiment:
  _target_: lpp.experiments.perception.scores.Perception
  advance:
    models: [HuggingFaceTB/SmolLM2-135M-Instruct, HuggingFaceTB/SmolLM2-360M-Instruct]
    limit: 175
  schedule: true
