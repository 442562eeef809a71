# @package _global_
defaults:
  - /predictor@experiment.probe: probe
  - _self_

experiment:
  _target_: lpp.experiments.scheduling.fidelity.Fidelity
  probe:
    reader: null # the generating model, whose prefill it shares
  batch_sizes: [4, 8, 16, 32, 64, 128, 256]
