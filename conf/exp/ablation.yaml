# @package _global_
defaults:
  - /predictor@experiment.probe: probe

experiment:
  _target_: lpp.experiments.ablation.Ablation
  group_sizes: [16, 32, 64, 128, 256, 512, 1024]
