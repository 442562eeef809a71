# @package experiment.routers.preble_length
router: { _target_: lpp.cluster.PrebleLength, imbalance: 1.2 }
queue: { _target_: lpp.cluster.HitRatioGroups }
lengths: predicted
