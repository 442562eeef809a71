# @package experiment.routers.preble_length_oracle
router: { _target_: lpp.cluster.PrebleLength, imbalance: 1.2 }
queue: { _target_: lpp.cluster.HitRatioGroups }
lengths: oracle
