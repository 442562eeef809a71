# For simulating Vicuna-7B: tfidf's forecasts, at the price of the paper's adapter.
defaults:
  - tfidf
  - _self_

_target_: lpp.perception.stand_in.StandIn
