# @package _global_
defaults:
  - /order@experiment.orders.arrival: arrival
  - /order@experiment.orders.shortest_prompt: shortest_prompt
  - /order@experiment.orders.least_served: least_served
  - /order@experiment.orders.shortest_predicted: shortest_predicted
  - /order@experiment.orders.lpp: lpp
  - override /predictor: online
  - override /policy: continuous # any other gets a row of its own
  - _self_

experiment:
  _target_: lpp.experiments.serving.online.Latency
  arrivals: [burst, poisson] # also bursty, and log for the times in data.path=
  kv_tokens: [8192, null] # null is all that the engine has
  burst: 200 # requests that come at once
  requests: 600 # in a run of the other arrivals; a log is replayed whole
  variation: 3 # of the gaps between bursty arrivals, where Poisson's is 1
  loads: [0.3, 0.6, 0.9, 1.2] # as shares of the rate at which arrival order clears a flood
  rates: null # requests/s, instead of the loads
  target_s: 20 # a mean latency, to find the highest rate that each order holds
  seeds: 3 # how many, from seed= on
