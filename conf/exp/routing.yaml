# @package _global_
defaults:
  - /router: peers # or router=ablation, or router=[preble,lpp]

experiment:
  _target_: lpp.experiments.serving.routing.Routing
  cost: { _target_: lpp.cluster.MistralA6000 }
  replicas: 8
  kv_tokens: null # of each replica; null takes the cost model's
  workload:
    _target_: lpp.experiments.serving.workloads.Paper
    seconds: 30
    prefixes: 10
    prefix_tokens: 1900
  trace: # the workload instead, when trace= names a file
    requests: null # in each seed's stretch of it; null replays it whole
  rates: null # requests/s; null takes the workload's own, or for a trace the loads below
  loads: [0.3, 0.6, 0.9, 1.1] # as shares of the rate that saturates the cluster
  seeds: null # how many, from seed= on; null takes the workload's own
  target_s: null # a mean latency, to find the highest rate that each router holds
  overload: null # also run at this multiple of the highest rate that preble holds
