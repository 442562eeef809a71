# @package _global_
# With train_predictor.py: remakes the lengths and predictors in lpp/data/bundled.
defaults:
  - /predictor@experiment.predictors.lora: lora
  - /predictor@experiment.predictors.lora_paper: lora_paper
  - /predictor@experiment.predictors.len_token: len_token
  - /predictor@experiment.predictors.probe: probe
  - _self_

use_shipped: false
experiment:
  _target_: lpp.experiments.perception.training.Shipping
