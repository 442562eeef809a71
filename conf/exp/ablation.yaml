# @package _global_
defaults:
  - /predictor@experiment.others.constant: constant
  - /predictor@experiment.others.tfidf: tfidf
  - /predictor@experiment.others.lora_paper: lora_paper
  - /predictor@experiment.probe: probe
  - _self_

experiment:
  _target_: lpp.experiments.scheduling.ablation.Ablation
  repeats: 1
  probe:
    reader: null # the generating model, whose prefill it shares
  group_sizes: [16, 32, 64, 128, 256, 512, 1024]
