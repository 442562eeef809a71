# @package experiment.routers.preble
router: { _target_: lpp.cluster.Preble, imbalance: 1.2 }
queue: { _target_: lpp.cluster.HitRatioGroups }
