# @package _global_
# lpp with one part taken away at a time, and the best other router with lpp's queue.
defaults:
  - /router@experiment.routers.lpp: lpp
  - /router@experiment.routers.lpp_no_prefixes: lpp
  - /router@experiment.routers.lpp_no_balance: lpp
  - /router@experiment.routers.lpp_no_order: lpp
  - /router@experiment.routers.lpp_no_lengths: lpp
  - /router@experiment.routers.lpp_oracle: lpp
  - /router@experiment.routers.lmetric: lmetric
  - /router@experiment.routers.lmetric_lpp_queue: lpp
  - _self_

experiment:
  routers:
    lpp_no_prefixes:
      router: { prefixes: false }
    lpp_no_balance: # always the longest match, if it is a tenth of the prompt
      router: { _target_: lpp.cluster.CacheAware, threshold: 0.1, balance_abs: 1000000 }
    lpp_no_order:
      queue: { _target_: lpp.scheduling.Continuous }
    lpp_no_lengths:
      lengths: none
    lpp_oracle:
      lengths: oracle
    lmetric_lpp_queue:
      router: { _target_: lpp.cluster.LMetric }
