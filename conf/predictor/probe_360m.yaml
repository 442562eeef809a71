# A lighter proxy than the default, at a quarter of the work: one that a router can wait for.
defaults:
  - probe
  - _self_

reader: HuggingFaceTB/SmolLM2-360M-Instruct
depths: [0.47, 0.6, 0.73, 0.8]
