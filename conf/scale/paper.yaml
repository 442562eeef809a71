# @package _global_
# Vicuna-7B and the paper's settings.
defaults:
  - override /model: vicuna_7b
  - override /data: alpaca_vicuna
  - override /predictor: lora_paper
  - override /cost: authors_vicuna_7b

scale:
  name: paper
  sample_limit: 10000
  live_limit: 1024 # as in the authors' README
  simulate_sweeps: false
  fetch_wild: true
  epochs: 3
  batch_size: 32
  learning_rate: 2.0e-5
  lora_learning_rate: 2.0e-4 # the usual one at this size; not tuned
