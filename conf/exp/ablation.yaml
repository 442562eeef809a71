# @package _global_
defaults:
  - /predictor@experiment.probe: probe
  - _self_

experiment:
  _target_: lpp.experiments.ablation.Ablation
  probe:
    reader: null # the generating model, whose prefill it shares
  group_sizes: [16, 32, 64, 128, 256, 512, 1024]
