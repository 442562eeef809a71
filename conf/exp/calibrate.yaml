# @package _global_
experiment:
  _target_: lpp.experiments.scheduling.calibration.Calibration
  authors: false
