# @package _global_
defaults:
  - round_robin
  - least_outstanding
  - sglang
  - lmetric
  - preble
  - preble_length
  - preble_length_oracle
  - lpp
