# @package experiment.routers.lmetric
router: { _target_: lpp.cluster.LMetric }
