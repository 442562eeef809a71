# @package _global_
# Remakes lpp/cluster/errors.json, as <out>/errors.json.
defaults:
  - override /data: alpaca_vicuna
  - override /predictor: bert

experiment:
  _target_: lpp.experiments.serving.forecasts.Errors
