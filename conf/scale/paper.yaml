# @package _global_
# Vicuna-7B and the paper's settings.
defaults:
  - override /model: vicuna_7b
  - override /data: alpaca_vicuna
  - override /cost: authors_vicuna_7b

scale:
  name: paper
  sample_limit: 10000
  live_limit: null
  simulate_sweeps: false
  fetch_wild: true
  epochs: 3
  batch_size: 32
  learning_rate: 2.0e-5
