# @package _global_
experiment:
  _target_: lpp.experiments.calibration.Calibration
  authors: false
